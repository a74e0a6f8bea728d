"""Qwen3, which normalizes each query and key head."""

from halfbyte import _core
from halfbyte._models.config_keys import Keys

CLASS_NAME = "Qwen3ForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = ()


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = decoder.layer_spec(layer)
    attention = spec.attention
    attention.query_norm = f"model.layers.{layer}.self_attn.q_norm"
    attention.key_norm = f"model.layers.{layer}.self_attn.k_norm"
    for linear in (attention.query, attention.key, attention.value, attention.output):
        linear.bias = keys.flag("attention_bias")
    return spec
