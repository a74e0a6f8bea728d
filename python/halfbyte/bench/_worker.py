"""Runs measurements in a child process, so that a kernel that faults or hangs costs only its own result."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from halfbyte import _core
from halfbyte._errors import DeviceError, Error

_T = TypeVar("_T")


class WorkerError(Error):
    """A call failed. `fatal` says that it took the process, and what that had prepared, with it."""

    def __init__(self, message: str, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class Worker:
    """A child process that calls module-level functions. It may be lost `lives` times in all."""

    def __init__(self, device: str, lives: int = 1) -> None:
        self._device = device
        self._lives = lives
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, seconds: float, function: Callable[..., _T], *arguments: object) -> _T:
        self.submit(function, *arguments)
        return cast(_T, self.result(seconds))

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """Starts a call without waiting for it."""
        if self._lives == 0:
            raise WorkerError("not run, after earlier faults")
        if self._child is None:
            context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork.
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._device), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        with contextlib.suppress(ConnectionError):  # `result` says how it died.
            self._child[1].send((function, arguments))

    def result(self, seconds: float) -> Any:
        """What the submitted call returns within `seconds`."""
        assert self._child is not None
        process, connection = self._child
        try:
            answered = connection.poll(seconds)
            value, failure, fatal = (
                connection.recv() if answered else (None, f"no result in {seconds:g} s", True)
            )
        except (EOFError, ConnectionError):
            process.join()
            value, failure, fatal = None, _death(process.exitcode or 0), True
        if fatal:
            self._lives -= 1
            self.close(patience=0)
        if failure is not None:
            raise WorkerError(failure, fatal)
        return value

    def close(self, patience: float = 3) -> None:
        """An idle child ends by itself and cleans up. A busy one is killed after `patience` seconds."""
        if self._child is not None:
            process, connection = self._child
            self._child = None
            connection.close()
            process.join(patience)
            process.kill()
            process.join()


def _death(status: int) -> str:
    return f"its process ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"


def _serve(connection: Connection, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this process.
    reply: tuple[object, str | None, bool]  # The value, the failure, and whether that is fatal.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = connection.recv()
            try:
                reply = function(*arguments), None, False
            except Exception as error:
                reply = None, _one_line(error), not _usable(device)
            connection.send(reply)


def _one_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"


def _usable(device: str) -> bool:
    """After a fault in a kernel, every later CUDA call of the process fails."""
    try:
        _core.synchronize(_core.Device(device))
    except DeviceError:
        return False
    return True
