"""Measures `halfbyte serve`, which runs in a process of its own on a checkpoint of random weights."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from halfbyte._errors import Error
from halfbyte.bench import _checkpoints, _traffic
from halfbyte.bench._cases import Decoder, ServeCase
from halfbyte.bench._rwkv_model import Rwkv

_CONTEXT = 65536


@contextmanager
def running_server(model: Decoder | Rwkv, device: str, time_limit: float) -> Iterator[_traffic.Server]:
    with tempfile.TemporaryDirectory(prefix="halfbyte-bench-") as folder:
        if isinstance(model, Decoder):
            path, options = _checkpoints.write_decoder(Path(folder), model, _CONTEXT), []
            vocabulary_size = model.vocabulary_size
        else:
            path, options = _checkpoints.write_rwkv(Path(folder), model.sizes), ["--state-dtype", "float16"]
            vocabulary_size = model.sizes.vocabulary_size
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [
            sys.executable,
            "-m",
            "halfbyte",
            "serve",
            str(path),
            "--device",
            device,
            "--port",
            str(port),
        ]
        log = Path(folder, "log")
        with (
            log.open("wb") as output,
            subprocess.Popen([*command, *options], stdout=output, stderr=output) as process,
        ):
            try:
                _wait_until_listening(process, port, log, time.monotonic() + time_limit)
                server = _traffic.Server(port, str(path), vocabulary_size)
                asyncio.run(asyncio.wait_for(_traffic.warm_up(server), time_limit))
                yield server
            finally:
                process.kill()


def _wait_until_listening(process: "subprocess.Popen[bytes]", port: int, log: Path, deadline: float) -> None:
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as connection:
            if connection.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    said = log.read_text(errors="replace").strip().rpartition("\n")[2]
    raise Error(f"the server did not start: {said or 'it took too long'}")


def measure(case: ServeCase, server: _traffic.Server, time_limit: float) -> dict[str, Any]:
    if case.long_prompt:
        return asyncio.run(asyncio.wait_for(_traffic.longest_pause(server, case.long_prompt), time_limit))
    return asyncio.run(asyncio.wait_for(_traffic.throughput(server, case.clients), time_limit))
