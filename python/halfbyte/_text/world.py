"""RWKV's World tokenizer: its vocabulary file, and where one is found."""

import ast
import importlib.util
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, CheckpointError, blame
from halfbyte._formats import read_text

VOCABULARY_FILE = "rwkv_vocab_v20230424.txt"

_LINE = re.compile(r"""\s*([0-9]{1,7})\s+(b?(['"]).*\3)\s+([0-9]{1,7})\s*""")


class WorldTokenizer:
    """The tokenizer of RWKV's World and G1 models.

    Args:
        vocabulary_path: A file such as `rwkv_vocab_v20230424.txt`. By default that of the `rwkv` package.
    """

    def __init__(self, vocabulary_path: str | os.PathLike[str] | None = None) -> None:
        path = packaged_vocabulary() if vocabulary_path is None else vocabulary_path
        if path is None:
            raise ArgumentError(f"vocabulary_path: name a copy of {VOCABULARY_FILE}, or `pip install rwkv`")
        self._path = _arguments.path("vocabulary_path", path)
        with blame(CheckpointError, f"{self._path}: "):
            self._tokenizer = _core.WorldTokenizer(_read_vocabulary(self._path))

    def __repr__(self) -> str:
        return f"halfbyte.WorldTokenizer({str(self._path)!r})"

    @property
    def vocabulary_size(self) -> int:
        """One more than the largest id."""
        return self._tokenizer.size()

    def encode(self, text_or_bytes: str | bytes) -> list[int]:
        """The token ids of a text, or of any bytes."""
        if isinstance(text_or_bytes, bytes | bytearray | memoryview):
            return self._tokenizer.encode(bytes(text_or_bytes))
        if not isinstance(text_or_bytes, str):
            raise ArgumentError(f"text: expected a string or bytes, found {type(text_or_bytes).__name__}")
        try:
            return self._tokenizer.encode(text_or_bytes.encode())
        except UnicodeEncodeError as error:
            raise ArgumentError(f"text: character {error.start} is not valid Unicode") from None

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of token ids, with U+FFFD for bytes that are no whole character."""
        return self.decode_bytes(token_ids).decode(errors="replace")

    def decode_bytes(self, token_ids: Sequence[int]) -> bytes:
        """The bytes of token ids. The end token 0 and ids beyond the vocabulary have none."""
        return self._tokenizer.decode(_arguments.token_ids("token_ids", token_ids, 2**31))


def packaged_vocabulary() -> Path | None:
    """The file in RWKV's own package, which is not imported."""
    package = importlib.util.find_spec("rwkv")
    folders = (package and package.submodule_search_locations) or []
    return next((path for folder in folders if (path := Path(folder, VOCABULARY_FILE)).is_file()), None)


def _read_vocabulary(path: Path) -> list[bytes]:
    """Each line has an id, the token as a Python literal, and its length in bytes."""
    tokens: dict[int, bytes] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        fields = _LINE.fullmatch(line)
        token = _token_bytes(fields[2]) if fields else None
        if not fields or not token:
            raise CheckpointError(
                f"{path}: line {number}: expected an id, a quoted token and its length, found {line[:40]!r}"
            )
        if len(token) != int(fields[4]):
            raise CheckpointError(f"{path}: line {number}: expected {fields[4]} bytes, found {len(token)}")
        if int(fields[1]) in tokens:
            raise CheckpointError(f"{path}: line {number}: id {fields[1]} is given twice")
        tokens[int(fields[1])] = token
    return [tokens.get(token_id, b"") for token_id in range(max(tokens, default=0) + 1)]


def _token_bytes(literal: str) -> bytes | None:
    if literal[0] != "b" and "\\" not in literal:  # Nearly all, and the parser takes ten times as long.
        return literal[1:-1].encode()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # For an unknown escape.
            value = ast.literal_eval(literal)
        value = value.encode() if isinstance(value, str) else value
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, bytes) else None
