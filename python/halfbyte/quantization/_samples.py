"""Text for calibration and for scoring, cut into sequences of tokens."""

import contextlib
import os
import re
from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arguments
from halfbyte._errors import ArgumentError
from halfbyte._formats.files import decode_text
from halfbyte._text.pieces import Encode, encode_pieces, slices

Sample = str | os.PathLike[str] | Sequence[int] | NDArray[np.integer[Any]]
"""A string is the text itself, and a path names a text file."""

Text = str | Path

# Far more than tokens have on average. A huge text is cut down by it before it is tokenized.
_CHARACTERS_PER_TOKEN = 32

_FILE_NAME = re.compile(r"\S{1,4096}\.(txt|text|md|raw|csv|jsonl?)", re.IGNORECASE)
_NOT_TEXT = ("%PDF-", "{\\rtf", "version https://git-lfs")


@dataclass(frozen=True)
class Tokens:
    ids: Sequence[int]
    prefix: list[int]
    """What the tokenizer puts in front of every text. It is not in `ids`."""


def read_sample(name: str, sample: Sample) -> Text | list[Any]:
    """A text, a file that begins like one, or what should be token ids."""
    if isinstance(sample, str):
        if _FILE_NAME.fullmatch(sample) or (len(sample) < 4096 and os.path.isfile(sample)):  # noqa: PTH113
            raise ArgumentError(
                f"{name}: a string is the text itself, but {sample!r} is a file's name; pass a pathlib.Path"
            )
        return sample
    if not isinstance(sample, os.PathLike):
        return _arguments.as_list(name, sample, "text, a path or token ids")
    path = _arguments.path(name, sample)
    # A pipe can be read only once.
    text = path if os.path.isfile(path) else "".join(_parts(path))  # noqa: PTH113, as Path.is_file may raise
    with contextlib.closing(_parts(text)) as parts:
        start = next((part for part in parts if part.strip()), None)
    if start is None:
        raise ArgumentError(f"{path}: the file holds no text")
    if start.startswith(_NOT_TEXT):
        raise ArgumentError(f"{path}: not a plain text file, as it begins with {start[:24]!r}")
    return text


def tokenize(
    name: str,
    sample: Text | list[Any],
    encode: Encode,
    vocabulary_size: int,
    wanted: int | None,
    places: int | None = None,
) -> Tokens:
    """The first `wanted` tokens of a text. With `places`, all of them; but of a text with far more than
    `wanted`, only those of so many evenly spaced parts."""
    if isinstance(sample, list):
        return Tokens(_arguments.token_ids(name, sample, vocabulary_size), [])
    ids = array("i")
    with contextlib.closing(_parts(sample)) as parts:
        chosen: Iterable[str] = parts
        if wanted and places:
            length, size = sum(map(len, _parts(sample))), wanted * _CHARACTERS_PER_TOKEN
            if length > size:
                chosen = _spans(parts, [length * i // places for i in range(places)], size // places)
            wanted = None
        for run in encode_pieces(encode, chosen):
            ids.extend(_arguments.token_ids(name, run, vocabulary_size))
            if wanted is not None and len(ids) > wanted:
                break
    prefix = list(ids[:1]) if encode("")[:1] == list(ids[:1]) else []
    del ids[: len(prefix)]
    return Tokens(ids[:wanted], prefix)


def spread_windows(tokens: Tokens, context: int, max_tokens: int) -> list[list[int]]:
    """Sequences of one length, from all over the text. They do not overlap."""
    length = min(context, max_tokens, len(tokens.prefix) + len(tokens.ids))
    body = length - len(tokens.prefix)
    count = min(max_tokens // length, len(tokens.ids) // body)
    starts = (len(tokens.ids) * i // count for i in range(count))
    return [[*tokens.prefix, *tokens.ids[start : start + body]] for start in starts]


def consecutive_windows(tokens: Tokens, context: int, max_tokens: int | None) -> list[Sequence[int]]:
    """The start of the text, in sequences of 2 to `context` tokens."""
    ids, body = tokens.ids[:max_tokens], context - len(tokens.prefix)
    windows = (array("i", [*tokens.prefix, *ids[start : start + body]]) for start in range(0, len(ids), body))
    return [window for window in windows if len(window) > 1]


def _parts(text: Text) -> Generator[str, None, None]:
    if isinstance(text, str):
        yield from slices(text)
        return
    try:
        with text.open("rb") as file:
            yield from decode_text(text, file, ArgumentError)
    except OSError as error:
        raise ArgumentError(f"{text}: {(error.strerror or 'cannot be read').lower()}") from None


def _spans(parts: Iterator[str], starts: list[int], length: int) -> Iterator[str]:
    """The `length` characters from each of the `starts`, which are at least that far apart."""
    part, offset = "", 0
    for start in starts:
        while True:
            yield part[max(start - offset, 0) : start + length - offset]
            if offset + len(part) >= start + length or (following := next(parts, None)) is None:
                break
            part, offset = following, offset + len(part)
