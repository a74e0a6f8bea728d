"""What a request has made, as one JSON object or as server-sent events."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from halfbyte._generation.continuations import TextContinuation, TokenLogprobs
from halfbyte._generation.reader import Reader
from halfbyte._serve.parameters import Parameters

# In ASCII, since some clients end a line at U+2028 and the like.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Choice(TextContinuation, ABC):
    """Keeps its pieces until they are taken."""

    reasoning_tokens = 0
    ended = False  # Its finish reason has been taken.
    _taken = 0

    @abstractmethod
    def opening(self) -> dict[str, Any] | None:
        """The fields of a stream's first chunk, which needs no token."""

    @abstractmethod
    def take(self, reader: Reader, index: int, streaming: bool) -> dict[str, Any] | None:
        """The fields for what it has made since the last call, or None if nothing can be shown yet."""

    def _new_tokens(self) -> tuple[list[int], list[TokenLogprobs]]:
        """Those since the last call. Their log-probabilities are not kept."""
        start, self._taken = self._taken, len(self.tokens)
        scores, self.logprobs = self.logprobs, []
        return self.tokens[start:], scores


class Answer:
    def __init__(
        self,
        kind: str,
        model_name: str,
        parameters: Parameters,
        choices: Sequence[Choice],
        reader: Reader,
        laborious: bool,
    ) -> None:
        """`kind` is the `object` of the response. A `laborious` one is not read on the event loop."""
        self.reader = reader
        self.laborious = laborious
        self.streaming = parameters.stream
        self._choices = choices
        self._samples = parameters.n
        self._chat = kind == "chat.completion"
        self._shows_usage = bool(parameters.stream_options and parameters.stream_options.include_usage)
        head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": f"{kind}.chunk" if self._chat and self.streaming else kind,
            "created": int(time.time()),
            "model": model_name,
        }
        self._head = to_json(head)[:-1] + ',"choices":['
        self._tail = '],"usage":null}\n\n' if self._shows_usage else "]}\n\n"

    def first_events(self) -> bytes:
        openings = [(index, choice.opening()) for index, choice in enumerate(self._choices)]
        return "".join(self._event({"index": index, **first}) for index, first in openings if first).encode()

    def next_events(self) -> bytes:
        """For the tokens that are waiting: one event for each choice that has something to show."""
        reader = self.reader
        reader.advance()
        events = ""
        for index, choice in enumerate(self._choices):
            if not choice.ended and (fields := choice.take(reader, index, True)):
                choice.ended = choice.finish_reason is not None
                events += self._event(fields)
        if reader.ended:
            if self._shows_usage:
                events += f'data: {self._head}],"usage":{to_json(self.usage())}}}\n\n'
            events += "data: [DONE]\n\n"
        return events.encode()

    def whole(self) -> bytes:
        """Once the reader has ended."""
        choices = (to_json(choice.take(self.reader, i, False)) for i, choice in enumerate(self._choices))
        return f'{self._head}{",".join(choices)}],"usage":{to_json(self.usage())}}}'.encode()

    def usage(self) -> dict[str, Any]:
        """A prompt counts once, however many samples it has."""
        firsts = range(0, len(self._choices), self._samples)
        prompt = sum(len(self._choices[index].prompt) for index in firsts)
        cached = sum(
            min(map(self.reader.generation.cached_tokens, range(index, index + self._samples)))
            for index in firsts
        )
        made = sum(len(choice.tokens) for choice in self._choices)
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": made,
            "total_tokens": prompt + made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        if self._chat:
            reasoning = sum(choice.reasoning_tokens for choice in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def _event(self, choice: dict[str, Any]) -> str:
        return f"data: {self._head}{to_json(choice)}{self._tail}"
