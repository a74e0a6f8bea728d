"""RWKV's World tokenizer."""

import hashlib
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_rwkv import WORDS, write_vocabulary

import halfbyte


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return halfbyte.WorldTokenizer(write_vocabulary(tmp_path_factory.mktemp("vocabulary")))


@pytest.fixture(scope="module")
def world(fixtures):
    return halfbyte.WorldTokenizer(fixtures / "rwkv7/tokenizer/rwkv_vocab_v20230424.txt")


def test_it_encodes_as_the_upstream_tokenizer(world, fixtures):
    lines = (fixtures / "rwkv7/tokenizer/vectors.jsonl").read_text("utf-8").splitlines()
    assert len(lines) == 52
    for case in map(json.loads, lines):
        data = bytes.fromhex(case["hex"])
        assert world.encode(data) == case["ids"], case["name"]
        assert world.decode_bytes(case["ids"]) == data


def test_every_token_of_the_published_vocabulary_is_read_right(world):
    assert world.vocabulary_size == 65530
    tokens = [world.decode_bytes([token]) for token in range(1, 65530)]
    digest = hashlib.sha256(b"".join(bytes([len(token)]) + token for token in tokens)).hexdigest()
    assert digest == "f747db51f279e854ff92d888b7a051cda3ddd99d9befc492cf2355b25007f031"
    assert [world.encode(token) for token in tokens] == [[token] for token in range(1, 65530)]


@given(st.lists(st.sampled_from([*WORDS, b"ab", b"abc", b"a", b"\0", b"\xff"]) | st.binary(max_size=3)))
def test_each_token_is_the_longest_that_matches(small, pieces):
    rest = b"".join(pieces)
    for token in small.encode(rest):
        longest = max((word for word in [rest[:1], *WORDS] if rest.startswith(word)), key=len)
        assert small.decode_bytes([token]) == longest
        rest = rest[len(longest) :]
    assert rest == b""


def test_text_is_utf8_and_some_ids_have_no_bytes(small):
    assert small.encode("é") == small.encode(b"\xc3\xa9") == [0xC4, 0xAA]
    assert small.decode([0, 0xC4, 0xAA, 60000, 0xC4]) == "é\ufffd"
    for call, argument in [(small.encode, "\ud800"), (small.encode, 3), (small.decode, [-1])]:
        with pytest.raises(halfbyte.ArgumentError):
            call(argument)


def test_a_vocabulary_saved_on_windows_is_the_same(small, tmp_path):
    path = write_vocabulary(tmp_path)
    path.write_text(path.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    ids = range(small.vocabulary_size)
    assert halfbyte.WorldTokenizer(path).decode_bytes(ids) == small.decode_bytes(ids)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("300 'xyz' 2", "expected 2 bytes, found 3"),
        ("300 xyz 3", "expected an id, a quoted token"),
        ("300 '\\n' + str(exit()) + '' 1", "expected an id, a quoted token"),
        ("10000000 'xyz' 3", "expected an id, a quoted token"),
        ("5 'xyz' 3", "id 5 is given twice"),
        ("300 'a' 1", "expected no two alike, found 98 and 300"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, message):
    path = write_vocabulary(tmp_path)
    path.write_text(path.read_text("utf-8") + line, "utf-8")
    with pytest.raises(halfbyte.CheckpointError, match=f"{path.name}: .*{message}"):
        halfbyte.WorldTokenizer(path)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from(["", "b"]), st.text("'\"\\xuUN{}0d8f,() \0\ré", max_size=8), st.integers(0, 4))
def test_any_literal_is_a_token_or_a_named_line(tmp_path_factory, prefix, body, length):
    path = write_vocabulary(tmp_path_factory.getbasetemp())
    with path.open("a", encoding="utf-8") as file:
        file.write(f"300 {prefix}'{body}' {length}")
    try:
        outcome = len(halfbyte.WorldTokenizer(path).decode_bytes([300]))
    except halfbyte.CheckpointError as error:
        outcome = str(error)
    assert outcome == length or (outcome.startswith(f"{path}: ") and outcome.isprintable())


def test_every_byte_needs_a_token(tmp_path):
    (tmp_path / "short.txt").write_text("1 '\\x00' 1\n")
    with pytest.raises(halfbyte.CheckpointError, match="none for byte 1"):
        halfbyte.WorldTokenizer(tmp_path / "short.txt")


def test_the_rwkv_package_lends_its_vocabulary_without_being_imported(small, tmp_path, monkeypatch):
    (tmp_path / "rwkv").mkdir()
    (tmp_path / "rwkv/__init__.py").write_text("raise SystemExit")
    monkeypatch.delitem(sys.modules, "rwkv", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(halfbyte.ArgumentError, match="pip install rwkv"):
        halfbyte.WorldTokenizer()
    write_vocabulary(tmp_path / "rwkv")
    assert halfbyte.WorldTokenizer().vocabulary_size == small.vocabulary_size
