"""Reads a generation's tokens into its continuations, and answers them with masks."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from halfbyte import _core
from halfbyte._errors import ArgumentError
from halfbyte._generation.continuations import Continuation, TokenLogprobs
from halfbyte._generation.sampling import TokenMask


class Reader:
    """One thread reads at a time, and any may close it. A continuation has only the tokens read so far."""

    def __init__(
        self,
        generation: _core.Generation,
        continuations: Sequence[Continuation],
        token_masks: Sequence[TokenMask | None],
        vocabulary_size: int,
    ) -> None:
        self.generation = generation
        self.continuations = continuations
        self._token_masks = token_masks
        self._vocabulary_size = vocabulary_size
        self._events: deque[_core.TokenEvent] = deque()
        self.ended = False
        try:
            for index in range(len(continuations)):
                self._allow(index)
        except BaseException:
            self.close()
            raise

    def read(self, wait: bool) -> tuple[int, Any] | None:
        """The next piece with the index of its request, or None at the end. An exception ends all requests.

        Without `wait`, it is also None if no piece is there yet.
        """
        try:
            while not self.ended:
                if self._events:
                    if piece := self._take(self._events.popleft()):
                        return piece
                elif self.generation.done():
                    self._finish()
                else:
                    self._events += self.generation.wait() if wait else self.generation.poll()
                    if not self._events and not wait and not self.generation.done():
                        break
        except BaseException:
            self.close()
            raise
        return None

    def advance(self) -> None:
        """In place of `read`, for continuations that keep their pieces: gives them the waiting tokens."""
        try:
            for event in self.generation.poll():
                self._take(event)
            if self.generation.done():
                self._finish()
        except BaseException:
            self.close()
            raise

    def prompt_logprobs(self, index: int) -> list[TokenLogprobs]:
        tokens = self.continuations[index].prompt[1:]
        scores = zip(tokens, self.generation.prompt_logprobs(index), strict=False)
        return [TokenLogprobs(token, score.logprob, score.top) for token, score in scores]

    def close(self) -> None:
        self.ended = True
        self.generation.cancel_all()

    def _finish(self) -> None:
        if not self.ended:  # Another thread may have closed it.
            for continuation in self.continuations:
                continuation.finish_reason = continuation.finish_reason or "length"  # With max_tokens = 0.
        self.ended = True

    def _take(self, event: _core.TokenEvent) -> tuple[int, Any] | None:
        index = event.request
        continuation = self.continuations[index]
        if continuation.finish_reason:
            return None
        if (logprobs := event.logprobs) is not None:
            continuation.logprobs.append(TokenLogprobs(event.token, logprobs.logprob, logprobs.top))
        pieces = continuation.push(event.token, event.finish)
        if not continuation.finish_reason:
            self._allow(index)
        elif event.finish is _core.Finish.none:
            self.generation.cancel(index)
        return (index, pieces[0]) if pieces else None

    def _allow(self, index: int) -> None:
        if (token_mask := self._token_masks[index]) is not None:
            try:
                mask = token_mask(self.continuations[index].tokens.copy())
            except (StopIteration, StopAsyncIteration) as error:  # A loop would take it for the stream's end.
                raise ArgumentError(f"token_mask: raised {type(error).__name__}") from error
            self.generation.allow(index, _mask_words(mask, self._vocabulary_size))


def _mask_words(mask: ArrayLike | None, vocabulary_size: int) -> NDArray[np.int32]:
    count = (vocabulary_size + 31) // 32
    if mask is None:
        return np.full(count, -1, np.int32)
    try:
        given = np.asarray(mask)
    except ValueError as error:
        raise ArgumentError(f"token_mask: expected an array: {error}") from None
    if given.dtype == np.bool_ and given.shape == (vocabulary_size,):
        return np.packbits(np.pad(given, (0, -vocabulary_size % 32)), bitorder="little").view(np.int32)
    if given.dtype in (np.int32, np.uint32) and given.shape == (count,):
        return np.ascontiguousarray(given).view(np.int32)
    raise ArgumentError(
        f"token_mask: expected None, {vocabulary_size} booleans or {count} words of 32 bits, "
        f"found {given.dtype} {list(given.shape)}"
    )
