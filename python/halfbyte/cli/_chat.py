"""Talk with a model, one line at a time."""

import argparse
import contextlib
import importlib
import io
import json
import sys

import halfbyte
from halfbyte.cli import _common, _terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    _common.add_sampling_arguments(parser, max_tokens=1024)


def run(arguments: argparse.Namespace) -> int:
    model = _common.load_model(arguments)
    options = _common.sampling_options(model, arguments)
    # A missing template or a wrong option should show before the user has typed anything.
    _common.start_reply(model, [{"role": "user", "content": ""}], arguments, options).close()
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and a history.
        _terminal.note("/clear starts over, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    else:
        _expect_saved_text()

    turns: list[dict[str, str]] = []
    while (line := _read_line(interactive)) not in (None, "/exit"):
        if line == "/clear":
            turns = []
        elif line:
            asked = [*turns, {"role": "user", "content": line}]
            try:
                reply = _common.show(_common.start_reply(model, asked, arguments, options))
                turns = [*asked, {"role": "assistant", "content": reply}]
            except (KeyboardInterrupt, halfbyte.Error) as error:
                # The conversation goes on without this turn. A GPU that has faulted stays unusable.
                if not interactive or isinstance(error, halfbyte.DeviceError):
                    raise
                if isinstance(error, halfbyte.Error):
                    _terminal.report("error", f"{error} (/clear starts over)")
    return 0


def _expect_saved_text() -> None:
    """A pipe or a file is Unicode with any line ends, whatever the locale. It is still read line by line."""
    if isinstance(sys.stdin, io.TextIOWrapper) and isinstance(sys.stdin.buffer, io.BufferedReader):
        encoding = json.detect_encoding(sys.stdin.buffer.peek(4))
        sys.stdin.reconfigure(encoding=encoding, errors="strict", newline=None)


def _read_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").lstrip("\ufeff").strip()
    except UnicodeDecodeError as error:
        raise halfbyte.ArgumentError(f"standard input: not valid {error.encoding}") from None
    except (EOFError, KeyboardInterrupt) as signal:
        if interactive:
            _terminal.note("")
        if isinstance(signal, KeyboardInterrupt):
            raise
        return None
