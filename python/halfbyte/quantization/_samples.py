"""Text for calibration and for scoring, cut into sequences of tokens."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arguments
from halfbyte.errors import ArgumentError, CheckpointError
from halfbyte.formats import read_text

Sample = str | os.PathLike[str] | Sequence[int] | NDArray[np.integer[Any]]
"""A string is the text itself, and a path names a text file."""

# Far more than tokens have on average. A huge file is cut down by it before it is tokenized.
_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    prefix: list[int]
    """What the tokenizer puts in front of every text. It is not in `ids`."""


def read_sample(name: str, sample: Sample) -> str | list[object]:
    """The text, or what should be token ids."""
    if not isinstance(sample, os.PathLike):
        if isinstance(sample, str):
            return sample
        return _arguments.as_list(name, sample, "text, a path or token ids")
    try:
        text = read_text(Path(sample))
    except CheckpointError as error:
        raise ArgumentError(str(error)) from None
    if "\0" in text or text.startswith(("%PDF-", "{\\rtf")):
        raise ArgumentError(f"{os.fspath(sample)}: not a plain text file; save it as UTF-8 text")
    if not text.strip():
        raise ArgumentError(f"{os.fspath(sample)}: the file holds no text")
    return text


def tokenize(
    name: str,
    sample: str | list[object],
    encode: Callable[[str], list[int]],
    vocabulary_size: int,
    wanted: int | None,
    places: int = 1,
) -> Tokens:
    """Of a text with far more than `wanted` tokens, only `places` evenly spaced parts are read."""
    if not isinstance(sample, str):
        return Tokens(_arguments.token_ids(name, sample, vocabulary_size), [])
    if wanted is not None and len(sample) > wanted * _CHARACTERS_PER_TOKEN:
        starts = (len(sample) * i // places for i in range(places))
        sample = "".join(sample[start : start + wanted * _CHARACTERS_PER_TOKEN // places] for start in starts)
    ids = _arguments.token_ids(name, encode(sample), vocabulary_size)
    prefix = ids[:1] if encode("")[:1] == ids[:1] else []
    return Tokens(ids[len(prefix) :], prefix)


def spread_windows(tokens: Tokens, context: int, max_tokens: int) -> list[list[int]]:
    """Sequences of one length, from all over the text. They do not overlap."""
    length = min(context, max_tokens, len(tokens.prefix) + len(tokens.ids))
    body = length - len(tokens.prefix)
    count = min(max_tokens // length, len(tokens.ids) // body)
    starts = (len(tokens.ids) * i // count for i in range(count))
    return [tokens.prefix + tokens.ids[start : start + body] for start in starts]


def consecutive_windows(tokens: Tokens, context: int, max_tokens: int | None) -> list[list[int]]:
    """The start of the text, in sequences of 2 to `context` tokens."""
    ids, body = tokens.ids[:max_tokens], context - len(tokens.prefix)
    windows = (tokens.prefix + ids[start : start + body] for start in range(0, len(ids), body))
    return [window for window in windows if len(window) > 1]
