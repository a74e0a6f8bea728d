"""Counts the choices and the bodies of the requests in progress."""

import threading

from halfbyte._serve import limits
from halfbyte._serve.errors import ApiError


class Queue:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.length = 0
        self.body_bytes = 0


class Place:
    """One request's share of the queue, which is at first one choice. Any thread may make it larger."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._choices = self._body_bytes = 0
        self._left = False
        self.reserve(1)

    def reserve(self, choices: int) -> None:
        with self._queue.lock:
            if self._left:
                raise ApiError(499, "the client has gone")
            if self._queue.length + choices - self._choices > limits.QUEUE:
                raise _full(f"{limits.QUEUE} choices")
            self._queue.length += choices - self._choices
            self._choices = choices

    def add_body(self, size: int) -> None:
        with self._queue.lock:
            if self._queue.body_bytes + size > limits.QUEUE_BYTES:
                raise _full(f"{limits.QUEUE_BYTES} bytes of requests")
            self._queue.body_bytes += size
            self._body_bytes += size

    def close(self) -> None:
        with self._queue.lock:
            self._queue.length -= self._choices
            self._queue.body_bytes -= self._body_bytes
            self._left = True


def _full(size: str) -> ApiError:
    message = f"the queue of {size} is full; try again later"
    return ApiError(429, message, "rate_limit_exceeded", {"retry-after": "1"})
