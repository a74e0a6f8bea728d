"""The `halfbyte` command."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import halfbyte
from halfbyte._cli import chat, generate, inspect, perplexity, quantize, serve, terminal
from halfbyte._devices import build_summary
from halfbyte.bench import _command

# Each module has `add_arguments(parser)` and `run(arguments)`, which returns the exit status. The first line
# of its docstring is its help.
_SUBCOMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "inspect": inspect,
    "quantize": quantize,
    "perplexity": perplexity,
    "bench": _command,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.report("error", f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="halfbyte", description=halfbyte.__doc__)
    version = f"halfbyte {halfbyte.__version__}, built for {build_summary()}"
    parser.add_argument("--version", action="version", version=version, help="show what was built, and exit")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in _SUBCOMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    # Python has no object for a standard stream that was closed before it started.
    if not sys.stdout:
        return 128 + signal.SIGPIPE
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    sys.stderr = sys.stderr or io.StringIO()
    try:
        try:
            arguments = _parser().parse_args(argv)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: terminal.report("warning", str(message))
                status: int = arguments.run(arguments)
        finally:
            _flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (halfbyte.Error, OSError, MemoryError) as error:
        terminal.report("error", str(error) or "out of memory")
        return 1
    return status


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes once more when it exits, and would complain again then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
