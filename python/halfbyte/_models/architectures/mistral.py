"""Mistral: a Llama without biases, whose attention may slide."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.config_keys import Keys


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    spec.attention.window = block.window(keys, True)
    return spec


ARCHITECTURE = Architecture("Mistral", layer_spec)
