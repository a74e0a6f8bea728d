"""`generate --save-state`: continues a prompt, and keeps an RWKV-7 model's state."""

import argparse

from halfbyte import _output
from halfbyte.cli import _common


def continue_and_save(prompt: str, arguments: argparse.Namespace) -> None:
    """The state is that after the prompt and the text that was shown."""
    with _output.new_file(arguments.save_state, arguments.force, inputs=[arguments.model]) as path:
        model = _common.load_model(arguments)
        options = _common.sampling_options(model, arguments)
        state = model.prefill(prompt, options["state"])  # First, as other models than RWKV-7 refuse it.
        text = _common.show(model.stream(prompt, arguments.max_tokens, arguments.temperature, **options))
        (model.prefill(text, state) if text else state).save(path)
