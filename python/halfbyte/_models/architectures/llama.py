"""Llama, whose config may give the attention and the MLP biases."""

from halfbyte import _core
from halfbyte._models.config_keys import Keys

CLASS_NAME = "LlamaForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = ()


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = decoder.layer_spec(layer)
    attention = spec.attention
    for linear in (attention.query, attention.key, attention.value, attention.output):
        linear.bias = keys.flag("attention_bias")
    for linear in (spec.mlp.gate, spec.mlp.up, spec.mlp.down):
        linear.bias = keys.flag("mlp_bias")
    return spec
