"""Llama, whose config may give the attention and the MLP biases."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block, bias_attention, projections
from halfbyte._models.config_keys import Keys


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    bias_attention(spec.attention, keys)
    spec.attention.window = block.window(keys, keys.flag("use_sliding_window"))
    for linear in projections(spec.mlp):
        linear.bias = keys.flag("mlp_bias")
    return spec


ARCHITECTURE = Architecture("Llama", layer_spec)
