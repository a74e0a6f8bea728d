"""Waiting for a generation in an asyncio loop, without a thread."""

import asyncio
import itertools
from weakref import WeakKeyDictionary

from halfbyte import _core


class _Waiters:
    """Those of one event loop. One read wakes all that a step has brought tokens for."""

    def __init__(self) -> None:
        self.doorbell = _core.Doorbell()
        self.keys = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for key in self.doorbell.take():
            if (future := self.futures.get(key)) is not None and not future.done():
                future.set_result(None)


_waiters: WeakKeyDictionary[asyncio.AbstractEventLoop, _Waiters] = WeakKeyDictionary()


async def ready(generation: _core.Generation) -> None:
    """Returns once `generation.poll()` has something to say."""
    loop = asyncio.get_running_loop()
    if (waiters := _waiters.get(loop)) is None:
        waiters = _waiters[loop] = _Waiters()
        loop.add_reader(waiters.doorbell.fileno(), waiters.wake)
    key = next(waiters.keys)
    waiters.futures[key] = loop.create_future()
    try:
        generation.ring_when_ready(waiters.doorbell, key)
        await waiters.futures[key]
    finally:
        del waiters.futures[key]
