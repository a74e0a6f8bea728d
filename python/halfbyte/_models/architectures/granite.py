"""Granite: a Llama that scales its embedding, its scores, its branches and its logits."""

from halfbyte import _core
from halfbyte._models.architectures import llama
from halfbyte._models.config_keys import Keys

CLASS_NAME = "GraniteForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = (
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "residual_multiplier",
)


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = llama.layer_spec(keys, decoder, layer)
    spec.attention.score_scale = keys.number("attention_multiplier", 1)
    return spec
