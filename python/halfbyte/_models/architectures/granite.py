"""Granite: a Llama that scales its embedding, its scores, its branches and its logits."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import llama
from halfbyte._models.config_keys import Keys

SCALE_KEYS = ("attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier")


def adjust(keys: Keys, decoder: _core.DecoderConfig) -> None:
    decoder.embedding_scale = keys.number("embedding_multiplier", 1)
    decoder.residual_scale = keys.number("residual_multiplier", 1)
    decoder.logit_scale = 1 / keys.number("logits_scaling", 1)


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = llama.layer_spec(keys, block)
    spec.attention.score_scale = keys.number("attention_multiplier", 1)
    return spec


ARCHITECTURE = Architecture("Granite", layer_spec, adjust, own_keys=SCALE_KEYS)
