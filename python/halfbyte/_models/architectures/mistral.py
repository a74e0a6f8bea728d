"""Mistral: a Llama without biases, whose attention may slide."""

from halfbyte import _core
from halfbyte._models.config_keys import Keys

CLASS_NAME = "MistralForCausalLM"
ALWAYS_SLIDING = True
OWN_KEYS: tuple[str, ...] = ()


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    return decoder.layer_spec(layer)
