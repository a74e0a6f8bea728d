"""One request to generate, from its first byte to the last of its answer.

The event loop only moves tokens to sockets. Parsing, tokenizing, templates and grammars run on other threads.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from halfbyte._errors import DeviceError
from halfbyte._generation import awaiting
from halfbyte._serve import limits
from halfbyte._serve.answers import Answer, to_json
from halfbyte._serve.errors import ApiError, api_error, log
from halfbyte._serve.grammars import STACK_BYTES
from halfbyte._serve.metrics import Metrics
from halfbyte._serve.queue import Place, Queue
from halfbyte._serve.served import ServedModel

Start = Callable[[ServedModel, bytes, Callable[[int], None]], Answer]
_Result = TypeVar("_Result")

_GONE = 499  # What nginx logs for a client that has left.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")


def error_response(error: ApiError) -> Response:
    return Response(to_json(error.body()), error.status, error.headers, "application/json")


class Service:
    """What all exchanges share."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.queue = Queue()
        self.metrics = Metrics(served.model)
        self.metrics.queue.set_function(lambda: self.queue.length)
        self.device_failed = False
        # Two pools, so that no running answer waits behind a long prompt.
        self.starters = _pool_with_stacks(4, "halfbyte-start", STACK_BYTES)
        self.readers = ThreadPoolExecutor(4, "halfbyte-read")

    def close(self) -> None:
        for pool in (self.starters, self.readers):
            pool.shutdown(cancel_futures=True)


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service = service
        self._scope = scope
        self._receive = receive
        self._send = send
        self._began = time.perf_counter()
        self._answer: Answer | None = None
        self._streaming = False

    async def run(self, start: Start) -> None:
        status = 200
        try:
            with closing(Place(self._service.queue)) as place:
                body = await self._body(place)
                await self._while_connected(asyncio.ensure_future(self._respond(start, body, place.reserve)))
        except asyncio.CancelledError:  # The time to drain is over.
            status = await self._fail(ApiError(503, "the server is shutting down"))
        except Exception as error:
            self._service.device_failed |= isinstance(error, DeviceError)
            refusal = api_error(error)
            # Its frames hold the request, and futures that hold the error: a cycle that is seldom collected.
            error.__traceback__ = None
            status = await self._fail(refusal)
        self._record(status)

    async def _body(self, place: Place) -> bytes:
        too_large = f"a request's body may have {limits.BODY_BYTES} bytes"
        if int(Headers(scope=self._scope).get("content-length", 0)) > limits.BODY_BYTES:
            raise ApiError(413, too_large)
        body = bytearray()
        while True:
            left = self._began + limits.BODY_SECONDS - time.perf_counter()
            try:
                message = await asyncio.wait_for(self._receive(), left)
            except asyncio.TimeoutError:
                late = f"a request's body must arrive within {limits.BODY_SECONDS} seconds"
                raise ApiError(408, late, headers={"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ApiError(_GONE, "the client has gone")
            place.add_body(len(piece := message.get("body", b"")))
            body += piece
            if len(body) > limits.BODY_BYTES:
                raise ApiError(413, too_large)
            if not message.get("more_body"):
                return bytes(body)

    async def _while_connected(self, work: asyncio.Future[None]) -> None:
        async def disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass

        gone = asyncio.ensure_future(disconnect())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ApiError(_GONE, "the client has gone")
            work.result()
        finally:
            work.cancel()
            gone.cancel()

    async def _respond(self, start: Start, body: bytes, reserve: Callable[[int], None]) -> None:
        starting = self._service.starters.submit(start, self._service.served, body, reserve)
        try:
            self._answer = answer = await asyncio.wrap_future(starting)
            await (self._stream(answer) if answer.streaming else self._collect(answer))
        finally:
            starting.add_done_callback(_close)  # Its thread may still be at work.

    async def _stream(self, answer: Answer) -> None:
        send, reader = self._send, answer.reader
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streaming = True
        if first := answer.first_events():
            await send({"type": "http.response.body", "body": first, "more_body": True})
        await self._first_token(answer)
        while True:
            events = await self._off_loop(answer.next_events) if answer.laborious else answer.next_events()
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": not reader.ended})
            if reader.ended:
                return
            await awaiting.ready(reader.generation)

    async def _collect(self, answer: Answer) -> None:
        reader = answer.reader
        await self._first_token(answer)
        while True:
            if answer.laborious:
                await self._off_loop(reader.advance)
            else:
                reader.advance()
            if reader.ended:
                break
            await awaiting.ready(reader.generation)
        body = await self._off_loop(answer.whole) if answer.laborious else answer.whole()
        await Response(body, media_type="application/json")(self._scope, self._receive, self._send)

    async def _first_token(self, answer: Answer) -> None:
        await awaiting.ready(answer.reader.generation)
        self._service.metrics.first_token.observe(time.perf_counter() - self._began)

    def _off_loop(self, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        return asyncio.wrap_future(self._service.readers.submit(work))

    async def _fail(self, error: ApiError) -> int:
        if self._streaming:
            event = f"data: {to_json(error.body())}\n\n".encode()
            await self._send({"type": "http.response.body", "body": event})
        else:
            await error_response(error)(self._scope, self._receive, self._send)
        return error.status

    def _record(self, status: int) -> None:
        seconds, path = time.perf_counter() - self._began, self._scope["path"]
        self._service.metrics.requests.labels(path, status).inc()
        if status != 200 or self._answer is None:
            log.info("%s %d in %.2f s", path, status, seconds)
            return
        self._service.metrics.duration.observe(seconds)
        usage = self._answer.usage()
        counts = usage["prompt_tokens"], usage["completion_tokens"]
        log.info("%s 200 in %.2f s: %d prompt tokens, %d new tokens", path, seconds, *counts)


def _pool_with_stacks(threads: int, name: str, stack_bytes: int) -> ThreadPoolExecutor:
    """The size of new stacks is one setting for the process, so all threads are started now."""
    pool, all_started = ThreadPoolExecutor(threads, name), threading.Event()
    usual = threading.stack_size(stack_bytes)
    try:
        for _ in range(threads):
            pool.submit(all_started.wait)
    finally:
        threading.stack_size(usual)
        all_started.set()
    return pool


def _close(starting: Future[Answer]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().reader.close()
