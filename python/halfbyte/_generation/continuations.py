"""What a request has made, as token ids or as text."""

from typing import Any, Literal, NamedTuple

from halfbyte import _core
from halfbyte._text.streaming import Decoder, ReplyStart, StopFilter

FinishReason = Literal["stop", "length"]


class TokenLogprobs(NamedTuple):
    """A token's log-probability in the model's own softmax, and those of the likeliest in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Continuation:
    """What one request has made, as token ids."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.tokens: list[int] = []  # A stop token included.
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None

    def push(self, token: int, finish: _core.Finish) -> list[Any]:
        """Takes the next token, and returns the pieces that can now be shown."""
        self.tokens.append(token)
        if finish is not _core.Finish.none:
            self.finish_reason = "stop" if finish is _core.Finish.stop else "length"
        return [] if finish is _core.Finish.stop else [token]

    def join(self, pieces: list[Any]) -> Any:
        return pieces


class TextContinuation(Continuation):
    """What one request has made, as text."""

    def __init__(
        self,
        prompt: list[int],
        characters: Decoder,
        stops: list[str],
        start: ReplyStart | None = None,
    ) -> None:
        super().__init__(prompt)
        self._characters = characters
        self._stops = StopFilter(stops)
        self._start = start

    def push(self, token: int, finish: _core.Finish) -> list[Any]:
        text = "".join(map(self._characters.push, super().push(token, finish)))
        if self.finish_reason:
            text += self._characters.flush()
        text = self._stops.push(text)
        if self._stops.stopped:
            self.finish_reason = "stop"
        elif self.finish_reason:
            text += self._stops.flush()
        if self._start:
            text = self._start.push(text)
        return [text] if text else []

    def join(self, pieces: list[Any]) -> Any:
        return "".join(pieces)
