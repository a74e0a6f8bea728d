"""Continue a prompt, or answer it with --chat."""

import argparse

from halfbyte._cli import common, terminal
from halfbyte._cli.save_state import continue_and_save
from halfbyte._errors import ArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    parser.add_argument("--chat", action="store_true", help="send it as a message, through the chat template")
    parser.add_argument("--save-state", metavar="FILE", help="save an RWKV-7 model's state after the text")
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    common.add_sampling_arguments(parser, max_tokens=256)


def run(arguments: argparse.Namespace) -> int:
    if arguments.system is not None and not arguments.chat:
        raise ArgumentError("--system: only a conversation has a system message; add --chat")
    if arguments.think is not None and not arguments.chat:
        raise ArgumentError("--think: only a conversation has this choice; add --chat")
    if arguments.save_state is not None and arguments.chat:
        raise ArgumentError("--save-state: saves the state after a plain prompt; leave out --chat")
    prompt = "\n".join(terminal.input_lines()) if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        source = "standard input" if arguments.prompt == "-" else "PROMPT"
        raise ArgumentError(f"{source}: expected some text, found none")
    if arguments.save_state is not None:
        continue_and_save(prompt, arguments)
        return 0
    model = common.load_model(arguments)
    options = common.sampling_options(model, arguments)
    if arguments.chat:
        common.show(common.start_reply(model, [{"role": "user", "content": prompt}], arguments, options))
        return 0
    stream = model.stream(prompt, arguments.max_tokens, arguments.temperature, **options)
    silent = not common.show(stream).strip() and stream.finish_reason == "stop" and not arguments.stop
    if silent and model.has_chat_template:
        terminal.note("The model ended the text at once. To have it answer the prompt, add --chat.")
    return 0
