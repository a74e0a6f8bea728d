"""Streaming clients of a server on this machine. They are as light as can be, since they share its cores."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from halfbyte._errors import Error

REQUESTS_OF_A_CLIENT = 8
_PAUSE_RUNS = 3


@dataclass
class _Reply:
    sent: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # Of its events.


@dataclass(frozen=True)
class Server:
    port: int
    model: str
    vocabulary_size: int

    def prompt(self, rng: np.random.Generator, length: int) -> list[int]:
        prompt: list[int] = rng.integers(0, self.vocabulary_size, length).tolist()
        return prompt

    async def complete(
        self, prompt: list[int], tokens: int, on_event: Callable[[_Reply], None] | None = None
    ) -> _Reply:
        """Fails unless the server says that it read all of the prompt and made all of the tokens."""
        settings = {"temperature": 0.7, "top_p": 0.9, "ignore_eos": True, "max_tokens": tokens}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps({"model": self.model, "prompt": prompt, **settings, **streamed}).encode()
        headers = f"Host: 127.0.0.1:{self.port}\r\nContent-Type: application/json\r\nConnection: close"
        reply, last = _Reply(), b""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=2**24)
        with closing(writer):
            writer.write(
                f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            )
            writer.write(body)
            async for line in reader:
                if line.startswith((b"data: {", b"{")):
                    reply.times.append(time.perf_counter())
                    last = line
                    if on_event:
                        on_event(reply)
        usage = json.loads(last.removeprefix(b"data: ") or "{}").get("usage") or {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), tokens):
            raise Error(f"wrong result: expected {tokens} tokens, found the event {last[:200]!r}")
        return reply


def _lengths(rng: np.random.Generator, mean: float, deviation: float, most: int) -> list[int]:
    lengths: list[int] = (
        np.clip(rng.lognormal(mean, deviation, REQUESTS_OF_A_CLIENT), 8, most).astype(int).tolist()
    )
    return lengths


async def warm_up(server: Server) -> None:
    """The driver loads each kernel at its first launch."""
    rng = np.random.default_rng(0)
    await asyncio.gather(*(server.complete(server.prompt(rng, 8 << i), 8) for i in range(6)))


async def throughput(server: Server, clients: int) -> dict[str, Any]:
    """Each client sends its requests one after another, with log-normal lengths."""
    rng = np.random.default_rng(clients)
    plans = [
        [
            (server.prompt(rng, prompt), tokens)
            for prompt, tokens in zip(
                _lengths(rng, 5.5, 0.9, 2000), _lengths(rng, 5.0, 0.7, 600), strict=True
            )
        ]
        for _ in range(clients)
    ]

    async def client(plan: list[tuple[list[int], int]]) -> list[_Reply]:
        return [await server.complete(prompt, tokens) for prompt, tokens in plan]

    replies = [reply for own in await asyncio.gather(*map(client, plans)) for reply in own]
    seconds = max(reply.times[-1] for reply in replies) - min(reply.sent for reply in replies)
    waits = [reply.times[0] - reply.sent for reply in replies]
    gaps = np.concatenate([np.diff(reply.times[:-1]) for reply in replies])  # The last event is the usage.
    return {
        "value": sum(tokens for plan in plans for _, tokens in plan) / seconds,
        "seconds": seconds,
        "first_token_ms": (1e3 * np.percentile(waits, [50, 99])).tolist(),
        "between_tokens_ms": (1e3 * np.percentile(gaps, [50, 99])).tolist(),
    }


async def longest_pause(server: Server, prompt_tokens: int) -> dict[str, Any]:
    """Of one stream, while each of a few long prompts is read."""
    rng = np.random.default_rng(prompt_tokens)
    prompts = [server.prompt(rng, prompt_tokens) for _ in range(_PAUSE_RUNS)]
    times: list[float] = []
    progress = asyncio.Event()

    def note(reply: _Reply) -> None:
        times.append(reply.times[-1])
        progress.set()

    stream = asyncio.create_task(server.complete(server.prompt(rng, 8), prompt_tokens, note))

    async def next_token() -> None:
        progress.clear()
        waiting = asyncio.create_task(progress.wait())
        await asyncio.wait([waiting, stream], return_when=asyncio.FIRST_COMPLETED)
        if stream.done():
            stream.result()
            raise Error("the stream ended before the prompts had been read")

    try:
        await next_token()
        readings = [await server.complete(prompt, 1) for prompt in prompts]
        await next_token()
    finally:
        stream.cancel()
    return {
        "value": 1e3 * float(np.diff(times).max()),
        "prompt_seconds": float(np.median([reply.times[0] - reply.sent for reply in readings])),
    }
