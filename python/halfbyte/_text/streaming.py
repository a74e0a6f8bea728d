"""Text from tokens as they come, in pieces that are never taken back."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"
_LONGEST_CONTEXT = 8
_MOST_HELD = 32


class CharacterStream:
    """Holds tokens back until they end on a whole character.

    A token's text depends on what precedes it: a tokenizer may drop the space at the start of a text. So new
    tokens are decoded behind the last ones that were shown, or behind the end of `prompt`.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._held: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        for count in range(1, min(len(prompt), _LONGEST_CONTEXT) + 1):
            text = decode(prompt[-count:])
            if text and _REPLACEMENT not in text:
                self._context, self._context_text = list(prompt[-count:]), text
                break

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_REPLACEMENT):
            return self._give_way(text) if len(self._held) > _MOST_HELD else ""
        self._context, self._held = self._held, []
        self._context_text = self._decode(self._context)
        return text

    def flush(self) -> str:
        """What is left at the end, without a last character that never became whole."""
        text = self._held_text().rstrip(_REPLACEMENT)
        self._held = []
        return text

    def _give_way(self, text: str) -> str:
        """Shows all but the unfinished last character, so that a long run is not decoded again and again."""
        if text:
            visible = [token for token in self._context + self._held if self._decode([token])]
            self._context = visible[-_LONGEST_CONTEXT:]
            self._context_text = self._decode(self._context)[:-1]
        self._held = []
        return text[:-1]

    def _held_text(self) -> str:
        text = self._decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # Some decoders give up on a whole run of byte tokens when its end is not valid.
        return self._decode(self._held)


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
