"""Text and JSON files as people save them, and errors that name the file."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfbyte.errors import CheckpointError, UnsupportedError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts `place` in front of the checkpoint errors raised inside."""
    try:
        yield
    except (CheckpointError, UnsupportedError) as error:
        raise type(error)(f"{place}: {error}") from None


def first_of(names: list[str]) -> str:
    return f"{names[0]!r:.200}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """The file, or its first `limit` bytes. Refuses the pointer that Git leaves when LFS is not installed."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise CheckpointError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    if data.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path}: a Git LFS pointer, not the file itself (run `git lfs pull`)")
    return data


def read_text(path: Path) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, with or without a byte order mark. Lines end in a line feed."""
    data = read_bytes(path)
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        name = codecs.lookup(encoding).name.removesuffix("-sig").upper()
        raise CheckpointError(f"{path}: byte {error.start} is not valid {name}; save it as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{path}: not valid JSON {_json_mistake(error)}") from None
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: expected a JSON object, found {type(value).__name__}")
    return value


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _json_mistake(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "(the file is empty)"
    if rest.startswith(("//", "/*", "#")):
        cause = "comments are not allowed"
    elif before.endswith(",") and rest.startswith(("}", "]")):
        cause = "a comma may not follow the last entry"
    else:
        cause = f"{error.msg}, found {rest[:20]!r}" if rest else "the file ends too early"
    return f"at line {error.lineno}, column {error.colno}: {cause}"
