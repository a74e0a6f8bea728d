"""`halfbyte.quantization.perplexity`, and the text files that it and `quantize` read."""

import numpy as np
import pytest
from tiny_models import (
    BOS,
    expected_logits,
    random_ids,
    random_tensors,
    tiny_config,
    write_model,
    write_tokenizer,
)

import halfbyte
from halfbyte.quantization import perplexity
from halfbyte.quantization._samples import Tokens, spread_windows, tokenize

CONFIG = tiny_config()
TEXT = "Größe,\nnaïve café — 数字.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, CONFIG)
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return halfbyte.load(folder, "cpu")


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def test_every_window_of_a_text_starts_with_bos(model):
    ids, losses = list(TEXT.encode()), []
    for start in range(0, len(ids), 9):
        targets = ids[start : start + 9]
        logits = expected_logits(CONFIG, random_tensors(CONFIG), [BOS, *targets[:-1]])
        losses += list(-log_softmax(logits)[range(len(targets)), targets])
    result = perplexity(model, TEXT, context=10)
    assert (result.tokens, result.kl_divergence) == (len(ids), None)
    assert result.perplexity == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)


def test_against_another_model(folder, model):
    rounded, ids, calls = halfbyte.load(folder, "cpu", weights="int4"), random_ids(99), []
    result = perplexity(rounded, ids, model, max_tokens=60, progress=lambda *call: calls.append(call))
    exact, found = (log_softmax(each.logits(ids[:59])) for each in (model, rounded))
    assert calls == [(0, 59), (59, 59)]
    assert result.kl_divergence == pytest.approx(
        np.mean(np.sum(np.exp(exact) * (exact - found), 1)), rel=1e-5
    )
    assert result.top1_agreement == np.mean(exact.argmax(1) == found.argmax(1)) < 1
    assert result.reference_perplexity == perplexity(model, ids[:60]).perplexity != result.perplexity


def test_a_model_agrees_with_itself(model):
    result = perplexity(model, TEXT, model)
    assert (result.kl_divergence, result.top1_agreement) == (0, 1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(model, tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert perplexity(model, tmp_path / "text") == perplexity(model, TEXT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("cp1252"), "byte 3 is not valid UTF-8"),
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a plain text file"),
        (b"{\\rtf1\\ansi Hello}", "not a plain text file"),
        (None, "no such file"),
    ],
)
def test_other_files_are_refused_with_the_cause(model, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(halfbyte.ArgumentError, match=f"text: .*{cause}"):
        perplexity(model, tmp_path / "text")


def test_wrong_arguments(model, tmp_path):
    with pytest.raises(halfbyte.ArgumentError, match="at least 2 tokens, found 1"):
        perplexity(model, [5])
    with pytest.raises(halfbyte.ArgumentError, match="context: expected a whole number from 2 to 512"):
        perplexity(model, TEXT, context=513)
    with pytest.raises(halfbyte.ArgumentError, match=r"expected what halfbyte\.load returns, found str"):
        perplexity(model, TEXT, "dense")
    write_model(tmp_path, tiny_config(vocab_size=280))
    with pytest.raises(halfbyte.ArgumentError, match="against: expected a vocabulary of 272, found 280"):
        perplexity(model, TEXT, halfbyte.load(tmp_path, "cpu"))
    write_model(tmp_path, CONFIG)
    write_tokenizer(tmp_path, add_bos_token=False)
    with pytest.raises(halfbyte.ArgumentError, match="tokenizers give different tokens"):
        perplexity(model, TEXT, halfbyte.load(tmp_path, "cpu"))


def test_calibration_samples_the_whole_text():
    assert spread_windows(Tokens(list(range(100)), [-1]), 3, 13) == [[-1, i, i + 1] for i in (0, 25, 50, 75)]
    assert spread_windows(Tokens([1, 2, 3], []), 512, 1024) == [[1, 2, 3]]
    huge = "".join(letter * 100_000 for letter in "abcd")
    tokens = tokenize("text", huge, lambda text: list(text.encode()), 256, wanted=16, places=4)
    assert len(tokens.ids) < 1000
    assert [bytes(window) for window in spread_windows(tokens, 4, 16)] == [b"aaaa", b"bbbb", b"cccc", b"dddd"]
