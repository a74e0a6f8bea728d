"""Tokenizing a long text in pieces. In one call it would take 150 bytes a character, and ignore Ctrl-C."""

from collections.abc import Callable, Iterable, Iterator

from halfbyte._errors import ArgumentError

Encode = Callable[[str], list[int]]

_PIECE = 2**15
_OVERLAP = 2**11
_LONGEST_PERIOD = 128  # Of the tokens in a run of one character, or of digits.
_LONGEST_PIECE = 2**20


class PromptTooLongError(ArgumentError):
    """A prompt that the context cannot hold."""


def slices(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def encode_pieces(encode: Encode, parts: Iterable[str]) -> Iterator[list[int]]:
    """The ids that `encode` gives the joined `parts`, a run at a time. It reads them only as far as asked.

    Pieces overlap, and one takes over from another in the middle of the overlap, where both have the same
    tokens. So neither the start nor the end of a piece shows in the result.
    """
    text, given, enough = "", 0, _PIECE
    for part in parts:
        if len(text) >= enough:
            ids = encode(text)
            if handover := _handover(encode, text, ids):
                text, skipped, left = handover
                yield ids[given:-left]
                given, enough = skipped, _PIECE
            elif len(text) < _LONGEST_PIECE:
                enough = 2 * len(text)
            else:
                raise ArgumentError(f"text: no place between two tokens in {_LONGEST_PIECE} characters")
        text += part
    yield encode(text)[given:]


def encode_text(encode: Encode, text: str, context: int | None = None) -> list[int]:
    """A prompt far beyond `context` is refused without reading it to its end."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"prompt: character {error.start} is not valid Unicode") from None
    ids: list[int] = []
    for run in encode_pieces(encode, slices(text)):
        if context is not None and len(ids) > context:
            raise PromptTooLongError(
                f"prompt: expected at most the context of {context} tokens, found more than {len(ids)}"
            )
        ids += run
    return ids


def _handover(encode: Encode, text: str, ids: list[int]) -> tuple[str, int, int] | None:
    """The end of `text` that begins the next piece, and how many of its tokens lie before and after the
    point where that takes over."""
    for length in range(_OVERLAP, _OVERLAP + _LONGEST_PERIOD):
        own = encode(text[-length:])
        left = len(own) // 2
        if left and own[-left:] == ids[-left:]:
            return text[-length:], len(own) - left, left
    return None
