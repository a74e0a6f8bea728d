"""Drives the engine step by step, and turns each request's tokens into its continuation."""

import secrets
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypedDict, TypeVar

from halfbyte import _core
from halfbyte._arguments import INT32_MAX, as_list, real_number, token_ids, whole_number
from halfbyte._errors import ArgumentError
from halfbyte._models.rwkv_state import RwkvState
from halfbyte._text.streaming import Decoder, ReplyStart, StopFilter

_Piece = TypeVar("_Piece", str, int)
FinishReason = Literal["stop", "length"]


class SamplingOptions(TypedDict, total=False):
    """The keywords that every generating method takes: the optional fields of `Sampling`."""

    top_k: int
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_tokens: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    penalty_decay: float
    state: RwkvState | None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_decay: float = 1.0
    state: RwkvState | None = None

    @staticmethod
    def of(
        max_tokens: int, temperature: float | None, options: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> "Sampling":
        """A call's arguments over the `defaults`. Asking for `top_k` or `top_p` is asking for sampling."""
        for name in sorted(options.keys() - SamplingOptions.__annotations__.keys()):
            known = ", ".join(["max_tokens", "temperature", *SamplingOptions.__annotations__])
            raise ArgumentError(f"{name}: no such option; there are {known}")
        if temperature is None:
            top_k = whole_number("top_k", options.get("top_k", 0), 0)
            cut = top_k > 0 or real_number("top_p", options.get("top_p", 1)) < 1
            temperature = defaults.get("temperature") or float(cut)
        return Sampling(max_tokens, **{**defaults, **options, "temperature": temperature})

    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else as_list("stop", self.stop, "strings")
        for stop in stops:
            if not isinstance(stop, str) or not stop:
                raise ArgumentError(f"stop: expected strings that are not empty, found {stop!r}")
        return [str(stop) for stop in stops]

    def requests(
        self,
        prompts: list[list[int]],
        end_tokens: list[int],
        vocabulary_size: int,
        state: _core.RwkvState | None,
    ) -> list[_core.Request]:
        """Prompt i draws with the seed `seed + i`."""
        seed = secrets.randbits(64) if self.seed is None else whole_number("seed", self.seed, 0, 2**64 - 1)
        max_tokens = whole_number("max_tokens", self.max_tokens, 0, 2**63 - 1)
        temperature = real_number("temperature", self.temperature)
        top_k = whole_number("top_k", self.top_k, 0, INT32_MAX)
        top_p = real_number("top_p", self.top_p)
        stop_tokens = token_ids("stop_tokens", self.stop_tokens, vocabulary_size)
        if not self.ignore_eos:
            stop_tokens += end_tokens
        presence = real_number("presence_penalty", self.presence_penalty)
        frequency = real_number("frequency_penalty", self.frequency_penalty)
        decay = real_number("penalty_decay", self.penalty_decay)
        seeds = [(seed + index) % 2**64 for index in range(len(prompts))]
        rest = (stop_tokens, presence, frequency, decay, state)
        return [
            _core.Request(prompt, max_tokens, temperature, top_k, top_p, own_seed, *rest)
            for prompt, own_seed in zip(prompts, seeds, strict=True)
        ]


class Continuation:
    """What one request has made, as token ids."""

    def __init__(self, prompt: list[int]) -> None:
        self.prompt = prompt
        self.generated_tokens = 0
        self.finish_reason: FinishReason | None = None

    def push(self, token: int, finish: _core.Finish) -> list[Any]:
        """Takes the next token, and returns the pieces that can now be shown."""
        self.generated_tokens += 1
        if finish is not _core.Finish.none:
            self.finish_reason = "stop" if finish is _core.Finish.stop else "length"
        return [] if finish is _core.Finish.stop else [token]

    def join(self, pieces: list[Any]) -> Any:
        return pieces


class TextContinuation(Continuation):
    """The same as text."""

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


def run(
    generation: _core.Generation, continuations: Sequence[Continuation]
) -> Generator[tuple[int, Any], None, None]:
    """Yields each piece with the index of its request. Python sees Ctrl-C between two steps."""
    try:
        while not generation.done():
            for event in generation.step():
                continuation = continuations[event.request]
                if continuation.finish_reason:
                    continue
                pieces = continuation.push(event.token, event.finish)
                if continuation.finish_reason and event.finish is _core.Finish.none:
                    generation.cancel(event.request)
                for piece in pieces:
                    yield event.request, piece
        for continuation in continuations:
            continuation.finish_reason = continuation.finish_reason or "length"  # With max_tokens = 0.
    finally:
        generation.cancel_all()


class Stream(Iterator[_Piece], Generic[_Piece]):
    """A continuation as it is made: pieces of text, or token ids. Closing or dropping it ends the request."""

    def __init__(self, generation: _core.Generation, continuation: Continuation) -> None:
        self._generation = generation
        self._continuation = continuation
        self._pieces = run(generation, [continuation])

    def __next__(self) -> _Piece:
        piece: _Piece = next(self._pieces)[1]
        return piece

    def close(self) -> None:
        self._pieces.close()
        self._generation.cancel_all()

    @property
    def prompt_tokens(self) -> int:
        return len(self._continuation.prompt)

    @property
    def generated_tokens(self) -> int:
        """So far, a stop token included."""
        return self._continuation.generated_tokens

    @property
    def finish_reason(self) -> FinishReason | None:
        """Once it has ended: "stop" at a stop token or string, "length" at `max_tokens` or a full context."""
        return self._continuation.finish_reason
