"""Tokenizers, chat templates and streamed text."""

import json
import subprocess
import sys

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import BOS, EOS, write_reciting_model, write_tokenizer

import halfbyte
from halfbyte._text.pieces import encode_pieces, slices
from halfbyte._text.streaming import StopFilter
from halfbyte._text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Like Llama 2's: a marker for spaces, one of which is dropped in front, and bytes for the rest."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁▁", "<s>", "</s>", "<unk>"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.LlamaTokenizer(vocabulary, [("▁", "a"), ("▁", "▁")], add_bos_token=True).save_pretrained(
        folder
    )
    return Tokenizer(folder)


def streamed(tokenizer, prompt, tokens):
    stream = tokenizer.decoder(prompt, [])
    return [*map(stream.push, tokens), stream.flush()]


@settings(deadline=None, derandomize=True)
@given(st.text("ab 녕é😀\n", min_size=1), st.text("ab 녕é😀\n"))
def test_streamed_pieces_carry_on_the_prompt(sentencepiece, prompt, text):
    for end in ("b", "😀"):
        ids, whole = sentencepiece.encode(prompt + end), sentencepiece.encode(prompt + end + text)
        assert "".join(streamed(sentencepiece, ids, whole[len(ids) :])) == text


def test_a_character_appears_once_it_is_whole(tmp_path, sentencepiece):
    write_tokenizer(tmp_path)
    for tokenizer in (Tokenizer(tmp_path), sentencepiece):
        assert streamed(tokenizer, None, [0xEB, 0x85, 0x95]) == ["", "", "\ub155", ""]
        assert streamed(tokenizer, None, [0xEB, 0x85, 0x95, 0xEB, 0x85]) == ["", "", "\ub155", "", "", ""]
        assert streamed(tokenizer, tokenizer.encode("b\ufffd"), [0xC3, 0xA9]) == ["", "é", ""]
    assert "".join(streamed(sentencepiece, None, [0xC3, 0xA9, 0xFF, 257, 259])) == "é\ufffda a"


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_stop_filter_cuts_at_the_first_whole_stop(pieces, stops):
    text = "".join(pieces)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    expected = text if end is None else text[: end - max(len(s) for s in stops if text[:end].endswith(s))]

    stop_filter = StopFilter(stops)
    shown = ""
    for piece in pieces:
        shown += stop_filter.push(piece)
        if stop_filter.stopped:
            break
    assert shown + stop_filter.flush() == expected
    assert stop_filter.stopped == (end is not None)


def test_one_bos_token(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("a") == tokenizer.encode("<s>a") == [BOS, 97]
    assert tokenizer.encode_chat(HELLO, None) == [BOS, *b"[user]hi", EOS, *b"[assistant]"]


def test_the_ids_are_those_of_transformers(tmp_path):
    added = {"258": {"content": "<|turn|>", "special": True}, "259": {"content": "plain", "special": False}}
    write_tokenizer(tmp_path, added_tokens_decoder=added)
    text = "<|turn|>a plain é</s>"
    expected = [BOS, 258, *b"a ", 259, *" é".encode(), EOS]
    assert (
        Tokenizer(tmp_path).encode(text)
        == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
        == expected
    )


def test_a_vocabulary_with_merges_needs_no_tokenizer_json(tmp_path):
    (write_reciting_model(tmp_path, "a") / "tokenizer.json").unlink()
    with pytest.raises(halfbyte.ArgumentError, match="takes token ids"):
        halfbyte.load(tmp_path, "cpu").encode("a")
    (tmp_path / "tokenizer.model").write_bytes(b"damaged")
    with pytest.raises(halfbyte.ArgumentError, match=r"no other that loads .* takes token ids"):
        halfbyte.load(tmp_path, "cpu").encode("a")
    (tmp_path / "tokenizer.model").unlink()
    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert halfbyte.load(tmp_path, "cpu").encode("bab") == [1, 2]


def test_a_checkpoints_code_is_never_run(tmp_path):
    write_tokenizer(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(halfbyte.CheckpointError, match="custom code"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tokenizer_files_with_a_byte_order_mark(tmp_path, encoding):
    write_tokenizer(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(), encoding)
    assert Tokenizer(tmp_path).encode_chat(HELLO, None) == [BOS, *b"[user]hi", EOS, *b"[assistant]"]


@pytest.mark.parametrize("unit", ["The 12345 naïve  foxes\n\n  ran.", "数字😀", "1", " ", "="])
def test_a_text_in_pieces_has_the_ids_of_the_whole(real_model, sentencepiece, unit):
    text = "a" + unit * (70_001 // len(unit))
    for whole in (transformers.AutoTokenizer.from_pretrained(real_model), sentencepiece._tokenizer):
        runs = list(encode_pieces(whole.encode, slices(text)))
        assert len(runs) > 1
        assert [token for run in runs for token in run] == whole.encode(text)


def test_a_prompt_far_beyond_the_context_is_not_read_to_its_end(tmp_path):
    model = halfbyte.load(write_reciting_model(tmp_path, "a"), "cpu")
    text = "word " * 2_000_000
    for call, prompt in ((model.generate, text), (model.chat, [{"role": "user", "content": text}])):
        with pytest.raises(halfbyte.ArgumentError, match=r"context of 512 tokens, found more than \d{5}$"):
            call(prompt)


def test_importing_halfbyte_leaves_transformers_alone():
    code = "import sys, halfbyte._cli, halfbyte.rwkv_ops; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_saved_padding_and_truncation_are_not_applied(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    padding = {"strategy": {"Fixed": 4}, "pad_id": EOS, "pad_type_id": 0, "pad_token": "</s>"}
    saved = {
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": {"direction": "Right", "pad_to_multiple_of": None, **padding},
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | saved))
    for text in ("a", "abcdefgh"):
        assert Tokenizer(tmp_path).encode(text) == [BOS, *text.encode()]


def test_ids_beyond_the_tokenizer_have_no_text(tmp_path):
    """Models pad their vocabulary."""
    write_tokenizer(tmp_path)
    assert Tokenizer(tmp_path).decode([97, EOS + 5, 98]) == "ab"


def render(folder, template, **variables):
    write_tokenizer(folder, chat_template=template)
    return bytes(Tokenizer(folder).encode_chat(HELLO, variables)).decode()


def test_where_templates_are_kept(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert render(tmp_path, named) == "plain"
    assert render(tmp_path, named, tools=[{"name": "clock"}]) == "tools"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert render(tmp_path, named) == "a\nb"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ {'a': '<é>'} | tojson }}", '{"a": "<é>"}'),
        ("  {% if tools is none %}\nx{% endif %}", "x"),
        ("{% for i in range(9) %}{{ i }}{% break %}{% endfor %}", "0"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hi"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ enable_thinking }}", "False"),
    ],
)
def test_what_templates_may_use(tmp_path, template, text):
    assert render(tmp_path, template, enable_thinking=False) == text


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", halfbyte.CheckpointError, "unsafe"),
        ("{{ messages.append(1) }}", halfbyte.CheckpointError, "unsafe"),
        ("{{ raise_exception.__globals__['json'] }}", halfbyte.CheckpointError, "unsafe"),
        ("{% include 'tokenizer.json' %}", halfbyte.CheckpointError, "no loader"),
        ("{{ range(10**9) | list }}", halfbyte.CheckpointError, "Range too big"),
        ("{% if %}", halfbyte.CheckpointError, "tokenizer_config.json: the chat template failed"),
        ("{{ 'a' * 10**15 }}", halfbyte.CheckpointError, "failed: MemoryError"),
        ("{{ 1 / 0 }}", halfbyte.CheckpointError, "division by zero"),
        ("{{ raise_exception('roles must\nalternate') }}", halfbyte.ArgumentError, "roles must alternate"),
        (None, halfbyte.UnsupportedError, "no chat template"),
    ],
)
def test_templates_that_fail(tmp_path, template, error, message):
    with pytest.raises(error, match=message):
        render(tmp_path, template)


def test_chat(tmp_path, device):
    model = halfbyte.load(write_reciting_model(tmp_path, "Yes."), device)
    assert model.chat(HELLO) == "Yes."
    assert list(model.stream_chat(HELLO, stop="s")) == ["Y", "e"]
    assert model.decode(model.encode("né")) == "né"
    for wrong in ("hi", [], [{"role": "user"}], ["hi"], [{"role": "user", "content": "\ud800"}]):
        with pytest.raises(halfbyte.ArgumentError, match=r"messages|Unicode"):
            model.chat(wrong)


def test_a_damaged_tokenizer(tmp_path):
    (write_reciting_model(tmp_path, "a") / "tokenizer.json").write_text("{")
    with pytest.raises(halfbyte.CheckpointError, match=r"tokenizer\.json: not valid JSON"):
        halfbyte.load(tmp_path, "cpu")
