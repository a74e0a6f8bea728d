"""`halfbyte.quantization.perplexity`, and the text files that it and `quantize` read."""

import os
from pathlib import Path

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
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(model, tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert perplexity(model, tmp_path / "text") == perplexity(model, TEXT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café".encode("cp1252"), "byte 3 is not valid UTF-8"),
        (b"a" * 40_000 + b"\xe9 ", "byte 40000 is not valid UTF-8"),
        ("text".encode("utf-16-le"), "zero bytes"),
        ("text".encode("utf-32"), "zero bytes"),
        (b"version https://git-lfs.github.com/spec/v1", "git-lfs"),
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        (b"PK\x03\x04\x14\x00\x00\x00", "not a plain text file"),
        (b"{\\rtf1\\ansi Hello}", "not a plain text file"),
        (None, "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_with_the_cause(model, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(halfbyte.ArgumentError, match=f"text: .*{cause}"):
        perplexity(model, tmp_path / "text")


def test_a_files_name_is_not_scored_as_text(model, tmp_path):
    (tmp_path / "corpus").write_text(TEXT, "utf-8")
    for name in (str(tmp_path / "corpus"), "misspelled.txt"):
        with pytest.raises(halfbyte.ArgumentError, match=r"pass a pathlib\.Path"):
            perplexity(model, name)


def test_a_file_is_read_only_as_far_as_needed(model, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode() * 10_000 + b"\xff")
    assert perplexity(model, tmp_path / "text", max_tokens=50) == perplexity(model, TEXT * 2, max_tokens=50)


def test_a_pipe_is_read_once(model):
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode())
    os.close(writing)
    assert perplexity(model, Path(f"/dev/fd/{reading}")) == perplexity(model, TEXT)
    os.close(reading)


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
    write_tokenizer(tmp_path, added_tokens_decoder={"258": {"content": "café"}})
    with pytest.raises(halfbyte.ArgumentError, match="tokenizers give different tokens"):
        perplexity(model, TEXT, halfbyte.load(tmp_path, "cpu"))


def test_calibration_samples_the_whole_text(tmp_path):
    assert spread_windows(Tokens(list(range(100)), [-1]), 3, 13) == [[-1, i, i + 1] for i in (0, 25, 50, 75)]
    assert spread_windows(Tokens([1, 2, 3], []), 512, 1024) == [[1, 2, 3]]
    huge = "".join(letter * 100_000 for letter in "abcd")
    (tmp_path / "text").write_text(huge, "utf-16")
    for sample in (huge, tmp_path / "text"):
        tokens = tokenize("text", sample, lambda text: list(text.encode()), 256, wanted=16, places=4)
        assert len(tokens.ids) < 1000
        assert [bytes(window) for window in spread_windows(tokens, 4, 16)] == [
            b"aaaa",
            b"bbbb",
            b"cccc",
            b"dddd",
        ]
        tokens = tokenize("text", sample, lambda text: list(text.encode()), 256, wanted=5000, places=2)
        assert list(tokens.ids) == list(b"a" * 80_000 + b"c" * 80_000)
