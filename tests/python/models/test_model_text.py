"""Tokenizers, chat templates and streamed text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import BOS, EOS, write_reciting_model, write_tokenizer

import halfbyte
from halfbyte._text.streaming import CharacterStream, StopFilter
from halfbyte._text.tokenizer import Tokenizer, parse_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


def sentencepiece_tokenizer():
    """Like Llama 2's: a marker for spaces, one of which is dropped in front, and bytes for the rest."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁▁"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    marking = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    unmarking = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": len(pieces), "content": "</s>", "special": True, "normalized": True, **flags}
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a", "▁ ▁"], "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "decoder": {"type": "Sequence", "decoders": unmarking},
    }
    return parse_tokenizer(json.dumps(tokenizer))


SENTENCEPIECE = sentencepiece_tokenizer()


def streamed(decode, prompt, tokens):
    stream = CharacterStream(decode, prompt)
    return [*map(stream.push, tokens), stream.flush()]


@settings(deadline=None, derandomize=True)
@given(st.text("ab 녕é😀\n", min_size=1), st.text("ab 녕é😀\n"))
def test_streamed_pieces_carry_on_the_prompt(prompt, text):
    ids = SENTENCEPIECE.encode(prompt + "b").ids
    whole = SENTENCEPIECE.encode(prompt + "b" + text).ids
    assert "".join(streamed(SENTENCEPIECE.decode, ids, whole[len(ids) :])) == text
    ids = SENTENCEPIECE.encode(prompt + "😀").ids
    whole = SENTENCEPIECE.encode(prompt + "😀" + text).ids
    assert "".join(streamed(SENTENCEPIECE.decode, ids, whole[len(ids) :])) == text


def test_a_special_token_needs_no_space_before_it():
    assert SENTENCEPIECE.encode("a</s>").ids == [
        *SENTENCEPIECE.encode("a").ids,
        SENTENCEPIECE.token_to_id("</s>"),
    ]


def test_a_character_appears_once_it_is_whole(tmp_path):
    write_tokenizer(tmp_path)
    for decode in (Tokenizer(tmp_path).decode, SENTENCEPIECE.decode):
        assert streamed(decode, [], [0xEB, 0x85, 0x95]) == ["", "", "\ub155", ""]
        assert streamed(decode, [], [0xEB, 0x85, 0x95, 0xEB, 0x85]) == ["", "", "\ub155", "", "", ""]
    assert "".join(streamed(SENTENCEPIECE.decode, [], [0xC3, 0xA9, 0xFF, 257])) == "é\ufffda"


@pytest.mark.parametrize(
    "run",
    [[b"\xff"], [b""], [b"\xeb", b"\x85"], [b"\xef", b"\xbf", b"\xbd"], [b"\x95\xeb", b"", b"\x85"]],
    ids=["invalid", "no-text", "cut-short", "replacements", "characters-across-tokens"],
)
def test_a_long_run_without_a_whole_end_takes_linear_time(run):
    pieces, decoded = [b"a", *run], []

    def decode(ids):
        decoded.append(len(ids))
        return b"".join(pieces[i] for i in ids).decode(errors="replace")

    tokens = [*range(1, len(pieces))] * 1000 + [0]
    text = "".join(streamed(decode, [0], tokens))
    assert sum(decoded) < 100 * len(tokens)
    assert text == decode(tokens)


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
    write_tokenizer(tmp_path, add_bos_token=False)
    assert Tokenizer(tmp_path).encode("a") == [97]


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
        ("{% if %}", halfbyte.CheckpointError, "tokenizer_config.json: the chat template failed"),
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
    with pytest.raises(halfbyte.CheckpointError, match=r"tokenizer\.json: not a valid tokenizer"):
        halfbyte.load(tmp_path, "cpu")
