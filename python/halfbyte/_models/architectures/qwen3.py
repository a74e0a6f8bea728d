"""Qwen3, which normalizes each query and key head."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block, bias_attention, normalize_heads
from halfbyte._models.architectures import qwen2
from halfbyte._models.config_keys import Keys


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    normalize_heads(spec.attention, block)
    bias_attention(spec.attention, keys)
    spec.attention.window = qwen2.window(keys, block)
    return spec


ARCHITECTURE = Architecture("Qwen3", layer_spec)
