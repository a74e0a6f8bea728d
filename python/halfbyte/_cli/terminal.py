"""Results go to stdout, and all else to stderr. Text from a model or a file is only ever shown as text."""

import io
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from halfbyte._errors import ArgumentError
from halfbyte._formats.files import decode_text

# All control characters but tab and line feed.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_LOG_SECONDS = 30


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def console(*, stderr: bool = False) -> Console:
    """Reads no markup. Lines are cut to a width only on a terminal."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 1000
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def input_lines() -> Iterator[str]:
    """The lines of a pipe or a file as they arrive, whatever the locale, and without their ends."""
    begun: list[str] = []
    for text in decode_text("standard input", cast(io.BufferedIOBase, sys.stdin.buffer), ArgumentError):
        *ended, rest = text.split("\n")
        for end in ended:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)
    if last := "".join(begun):
        yield last


def typed_messages() -> Iterator[str]:
    """What is typed or pasted on a terminal, until Ctrl-D. A message may have several lines."""
    # Importing these would slow every command's start.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = None if sys.stdout.isatty() else create_output(sys.stderr)
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def printable(text: str) -> str:
    """Spells out the characters that a terminal would take as commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    """To stdout, at once. A pipe or a file gets the text unchanged."""
    _write(sys.stdout, printable(text.replace("\r", "")) if sys.stdout.isatty() else text)


def note(text: str) -> None:
    _write(sys.stderr, printable(text) + "\n")


def report(kind: str, message: str) -> None:
    """An error or a warning, on one line."""
    note(f"halfbyte: {kind}: {' '.join(message.splitlines())}")


def size_text(size_bytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= factor:
            return f"{size_bytes / factor:.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{size_bytes:.0f} B"


@contextmanager
def progress_bar(label: str, logged: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Appears at the first call, so that it does not share its line with a download's bar.

    Where there is no terminal, work that is `logged` prints a line now and then.
    """
    if logged and not sys.stderr.isatty():
        yield _progress_lines(label)
        return
    columns = (TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(
        *columns,
        console=console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        speed_estimate_period=math.inf,  # One step may take longer than the default.
    )
    task = bar.add_task(label)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _progress_lines(label: str) -> Callable[[int, int], None]:
    started = shown = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= _LOG_SECONDS and 0 < done < total:
            shown = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            note(f"{label}: {done / total:.0%}, about {left} left")

    return update


def _write(file: TextIO, text: str) -> None:
    encoding = file.encoding or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()
