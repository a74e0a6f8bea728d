"""Counts the choices of the requests in progress."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from halfbyte._serve import limits
from halfbyte._serve.errors import ApiError


class Queue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.length = 0

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """A place for one choice, and a function with which any thread can make it one for more."""
        held, left = 0, False

        def reserve(choices: int) -> None:
            nonlocal held
            with self._lock:
                if left:
                    raise ApiError(499, "the client has gone")
                if self.length + choices - held > limits.QUEUE:
                    message = f"the queue of {limits.QUEUE} choices is full; try again later"
                    raise ApiError(429, message, "rate_limit_exceeded", {"retry-after": "1"})
                self.length += choices - held
                held = choices

        reserve(1)
        try:
            yield reserve
        finally:
            with self._lock:
                self.length -= held
                left = True
