"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import logging
import os

from halfbyte._cli import common, terminal
from halfbyte._errors import UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    add = parser.add_argument_group("batching").add_argument
    add("--max-batch", type=int, metavar="N", help="the most requests that run at once (default: 256)")
    add("--prefill-chunk", type=int, metavar="N", help="the tokens of a step that reads prompts")
    add("--max-cache-tokens", type=int, metavar="N", help="limit the cache; by default the free memory does")
    add("--no-reuse-prefixes", action="store_true", help="read every prompt in full")
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help="require this bearer token (default: $HALFBYTE_API_KEY)")
    add("--name", help="the model's name in the API (default: MODEL)")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let this site's pages use it")


def run(arguments: argparse.Namespace) -> int:
    try:
        from halfbyte import _serve
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"serve needs {error.name}: pip install 'halfbyte[serve]'") from None

    key = os.environ.get("HALFBYTE_API_KEY") if arguments.api_key is None else arguments.api_key
    _serve.check_settings(arguments.host, arguments.port, key, arguments.allow_origin)
    sizes = {name: getattr(arguments, name) for name in ("max_batch", "prefill_chunk", "max_cache_tokens")}
    model = common.load_model(
        arguments,
        reuse_prefixes=not arguments.no_reuse_prefixes,
        **{name: size for name, size in sizes.items() if size is not None},
    )
    name = arguments.name or arguments.model

    handler = _Notes()
    _serve.log.setLevel(logging.INFO)
    _serve.log.addHandler(handler)
    try:
        _serve.serve(model, name, arguments.host, arguments.port, key, origins=arguments.allow_origin)
    finally:
        _serve.log.removeHandler(handler)
    return 0


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            if record.levelno > logging.INFO:
                terminal.report(record.levelname.lower(), record.getMessage())
            else:
                terminal.note(record.getMessage())
        except OSError:  # The server outlives whatever reads its log.
            pass
