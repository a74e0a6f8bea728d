"""Qwen2, whose queries, keys and values have biases."""

from halfbyte import _core
from halfbyte._models.config_keys import Keys

CLASS_NAME = "Qwen2ForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = ()


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = decoder.layer_spec(layer)
    attention = spec.attention
    for linear in (attention.query, attention.key, attention.value):
        linear.bias = True
    return spec
