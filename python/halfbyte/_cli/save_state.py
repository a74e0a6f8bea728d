"""`generate --save-state`: continues a prompt, and keeps an RWKV-7 model's state."""

import argparse

from halfbyte import _output
from halfbyte._cli import common
from halfbyte._cli.signals import unwinding_on_signals
from halfbyte._models import rwkv_state


def continue_and_save(prompt: str, arguments: argparse.Namespace) -> None:
    """The state is that after the prompt and the text that was shown."""
    # Only a saved state is ever replaced. That may be the one of `--state`, which is then carried on.
    output = _output.new_file(arguments.save_state, rwkv_state.SAVED_STATE, arguments.force)
    with unwinding_on_signals(), output as path:
        model = common.load_model(arguments)
        options = common.sampling_options(model, arguments)
        state = model.prefill(prompt, options["state"])  # First, as other models than RWKV-7 refuse it.
        text = common.show(model.stream(prompt, arguments.max_tokens, arguments.temperature, **options))
        path.write_bytes(rwkv_state.file_content(model.prefill(text, state) if text else state))
