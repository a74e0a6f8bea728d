"""Talk with a model, one line at a time."""

import argparse
import contextlib
import importlib
import sys
from collections.abc import Iterator

import halfbyte
from halfbyte._cli import common, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    common.add_sampling_arguments(parser, max_tokens=1024)


def run(arguments: argparse.Namespace) -> int:
    model = common.load_model(arguments)
    options = common.sampling_options(model, arguments)
    # A missing template or a wrong option should show before the user has typed anything.
    common.start_reply(model, [{"role": "user", "content": ""}], arguments, options).close()
    interactive = sys.stdin.isatty()

    turns: list[dict[str, str]] = []
    for line in map(str.strip, _typed_lines() if interactive else terminal.input_lines()):
        if line == "/exit":
            break
        if line == "/clear":
            turns = []
        elif line:
            asked = [*turns, {"role": "user", "content": line}]
            try:
                reply = common.show(common.start_reply(model, asked, arguments, options))
                turns = [*asked, {"role": "assistant", "content": reply}]
            except (KeyboardInterrupt, halfbyte.Error) as error:
                # The conversation goes on without this turn. A GPU that has faulted stays unusable.
                if not interactive or isinstance(error, halfbyte.DeviceError):
                    raise
                if isinstance(error, halfbyte.Error):
                    terminal.report("error", f"{error} (/clear starts over)")
    return 0


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing and a history.
    terminal.note("/clear starts over, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    try:
        while True:
            yield input("> ")
    except UnicodeDecodeError as error:
        raise halfbyte.ArgumentError(f"standard input: not valid {error.encoding}") from None
    except EOFError:
        terminal.note("")
    except KeyboardInterrupt:
        terminal.note("")
        raise
