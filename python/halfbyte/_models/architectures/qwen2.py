"""Qwen2, whose queries, keys and values have biases."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.config_keys import Keys


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    attention = spec.attention
    attention.window = window(keys, block)
    for linear in (attention.query, attention.key, attention.value):
        linear.bias = True
    return spec


def window(keys: Keys, block: Block) -> int:
    """The first `max_window_layers` blocks have none."""
    slides = keys.flag("use_sliding_window")
    if slides and keys.values.get("max_window_layers") != 0:
        slides = block.index >= keys.with_defaults("max_window_layers").size("max_window_layers")
    return block.window(keys, slides)


ARCHITECTURE = Architecture("Qwen2", layer_spec)
