"""Text and JSON files as people save them, and errors that name the file."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from halfbyte._errors import CheckpointError, Error, UnsupportedError

_LFS_POINTER = b"version https://git-lfs"
_CHUNK_BYTES = 2**15


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Puts `place` in front of the checkpoint errors raised inside."""
    try:
        yield
    except (CheckpointError, UnsupportedError) as error:
        raise type(error)(f"{place}: {error}") from None


def first_of(names: list[str], shown: int = 1) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(f"{name!r:.200}" for name in names[:shown]) + more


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


def decode_text(name: object, file: io.BufferedIOBase, failure: type[Error]) -> Iterator[str]:
    """UTF-8, or UTF-16 with its byte order mark, as far as it has arrived. Lines end in a line feed."""
    size = 0

    def chunks() -> Iterator[bytes]:
        nonlocal size
        while chunk := file.read1(_CHUNK_BYTES):
            size += len(chunk)
            yield chunk

    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in webencodings.iter_decode(chunks(), webencodings.UTF8, errors="strict")[0]:
            if "\0" in text:
                raise failure(f"{name}: not a plain text file, as it holds zero bytes; save it as UTF-8")
            yield line_ends.decode(text)
    except UnicodeDecodeError as error:
        place = size - len(error.object) + error.start
        raise failure(
            f"{name}: byte {place} is not valid {error.encoding.upper()}; save it as UTF-8"
        ) from None
    yield line_ends.decode("", final=True)


def read_text(path: Path) -> str:
    return "".join(decode_text(path, io.BytesIO(read_bytes(path)), CheckpointError))


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    return parse_json(path, read_text(path))


def parse_json(name: object, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{name}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{name}: expected a JSON object, found {type(value).__name__}")
    return value


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
