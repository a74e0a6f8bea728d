"""One continuation as it is made."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Iterator
from typing import Generic, TypeVar, cast

from halfbyte._errors import ArgumentError
from halfbyte._generation.continuations import FinishReason, TokenLogprobs
from halfbyte._generation.reader import Reader

_Piece = TypeVar("_Piece", str, int)


class Stream(Iterator[_Piece], AsyncIterator[_Piece], Generic[_Piece]):
    """Pieces of text, or token ids, for `for` and `async for`.

    Closing it, leaving its `with` block or dropping it ends the request.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._continuation = reader.continuations[0]
        self._reading = threading.Lock()
        self._awaited = False
        self._owes_turn = False

    def __next__(self) -> _Piece:
        with self._reading:
            found = self._reader.read(wait=True)
        if found is None:
            raise StopIteration
        return cast(_Piece, found[1])

    async def __anext__(self) -> _Piece:
        import asyncio  # It would slow every command's start.

        from halfbyte._generation import awaiting

        if self._awaited:
            raise ArgumentError("a stream can be awaited by only one task at a time")
        self._awaited = True
        try:
            if self._owes_turn:  # Other tasks must run even if pieces are always waiting.
                self._owes_turn = False
                await asyncio.sleep(0)
            while (found := self._reader.read(wait=False)) is None:
                if self._reader.ended:
                    raise StopAsyncIteration
                await awaiting.ready(self._reader.generation)
        finally:
            self._awaited = False
        self._owes_turn = True
        return cast(_Piece, found[1])

    def __enter__(self) -> Stream[_Piece]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[_Piece]:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Never waits, and may be called from any thread. Whoever is waiting for a piece sees the end."""
        self._reader.close()

    @property
    def prompt_tokens(self) -> int:
        return len(self._continuation.prompt)

    @property
    def cached_tokens(self) -> int:
        """How many tokens of the prompt were reused. It is known from the first generated token on."""
        return self._reader.generation.cached_tokens(0)

    @property
    def generated_tokens(self) -> int:
        """So far, a stop token included."""
        return len(self._continuation.tokens)

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        """If they were asked for, one for each of `generated_tokens`. It grows as the stream is read."""
        return self._continuation.logprobs

    @property
    def prompt_logprobs(self) -> list[TokenLogprobs]:
        """If they were asked for, one for each token of the prompt but the first.

        They are known from the first generated token on, or with `max_tokens=0` at the end.
        """
        return self._reader.prompt_logprobs(0)

    @property
    def finish_reason(self) -> FinishReason | None:
        """At the end: "stop" at a stop token or string, "length" at `max_tokens` or a full context."""
        return self._continuation.finish_reason
