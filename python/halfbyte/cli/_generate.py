"""Continue a prompt, or answer it with --chat."""

import argparse
import json
import sys

from halfbyte.cli import _common
from halfbyte.errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _common.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    parser.add_argument("--chat", action="store_true", help="send it as a message, through the chat template")
    _common.add_sampling_arguments(parser, max_tokens=256)


def run(arguments: argparse.Namespace) -> int:
    if arguments.system is not None and not arguments.chat:
        raise ArgumentError("--system: only a conversation has a system message; add --chat")
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    model = _common.load_model(arguments)
    if arguments.chat:
        stream = _common.start_reply(model, [{"role": "user", "content": prompt}], arguments)
    else:
        options = _common.sampling_options(arguments)
        stream = model.stream(prompt, arguments.max_tokens, arguments.temperature, **options)
    _common.show(stream)
    return 0


def _read_standard_input() -> str:
    """As people save text: in any Unicode encoding, with any line ends. The last line end is dropped."""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"standard input: byte {error.start} is not valid {error.encoding}") from None
    return text.replace("\r\n", "\n").removesuffix("\n")
