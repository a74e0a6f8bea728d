"""Text from tokens as they come, in pieces that are never taken back."""

from collections.abc import Sequence
from typing import Protocol


class Decoder(Protocol):
    """Holds tokens back until they end on a whole character."""

    def push(self, token: int) -> str: ...

    def flush(self) -> str:
        """What is left at the end, without a last character that never became whole."""


class StopFilter:
    """Passes text on up to the first stop string, holding back an end that may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        # The string that is complete first wins, so the result does not depend on how the text was cut.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        safe = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


class ReplyStart:
    """Shows `added` before a reply, and leaves out a `dropped` text and white space at its start."""

    def __init__(self, added: str, dropped: str) -> None:
        self._added = added
        self._dropped = dropped
        self._begun = False

    def push(self, piece: str) -> str:
        if self._begun or not piece:
            return piece
        text, self._dropped = piece.removeprefix(self._dropped).lstrip(), ""
        self._begun = bool(text)
        return self._added + text if text else ""
