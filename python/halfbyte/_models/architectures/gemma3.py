"""Gemma 3: a norm on both sides of each branch, a GELU gate, and windowed blocks with a rope of their own."""

from typing import Any

from halfbyte import _core
from halfbyte._errors import UnsupportedError
from halfbyte._models.architecture import Architecture, Block, bias_attention, normalize_heads
from halfbyte._models.config_keys import Keys
from halfbyte._models.rope import rope_config, with_rope_type

FULL, SLIDING = "full_attention", "sliding_attention"
GELU: dict[str, tuple[object, ...]] = dict.fromkeys(
    ("hidden_act", "hidden_activation"), ("gelu_pytorch_tanh",)
)

# A multimodal config leaves out whatever has its default.
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def scale_ends(keys: Keys, decoder: _core.DecoderConfig) -> None:
    decoder.embedding_scale = decoder.hidden_size**0.5
    if "final_logit_softcapping" in keys.values:
        decoder.logit_cap = keys.number("final_logit_softcapping")


def adjust(keys: Keys, decoder: _core.DecoderConfig) -> None:
    scale_ends(keys, decoder)
    decoder.norm_offset = 1


def given_rope(keys: Keys, layer_type: str) -> dict[str, Any]:
    """What `rope_parameters` has for the blocks of this type."""
    tables = keys.table("rope_parameters")
    for key in sorted(tables.values.keys() - {FULL, SLIDING}):
        raise UnsupportedError(f"the rope parameter {key!r} is not supported outside {FULL} and {SLIDING}")
    return with_rope_type(tables.table(layer_type))


def rope(keys: Keys, layer_type: str = FULL) -> _core.RopeConfig:
    full = layer_type == FULL
    theta = keys.number("rope_theta", 1e6) if full else keys.number("rope_local_base_freq", 1e4)
    scaling = with_rope_type(keys.table("rope_scaling")) if full else {}
    return rope_config(keys, {"rope_theta": theta} | given_rope(keys, layer_type) | scaling)


def gemma_block(keys: Keys, block: Block) -> _core.LayerSpec:
    """What Gemma 3 and 4 share."""
    spec = block.plain()
    normalize_heads(spec.attention, block)
    bias_attention(spec.attention, keys)
    spec.attention_output_norm = f"{block.name}.post_attention_layernorm"
    spec.mlp_norm = f"{block.name}.pre_feedforward_layernorm"
    spec.mlp_output_norm = f"{block.name}.post_feedforward_layernorm"
    spec.mlp.gating = _core.Gating.gelu()
    return spec


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = gemma_block(keys, block)
    spec.attention.score_scale = keys.number("query_pre_attn_scalar") ** -0.5
    if block.is_of_type(SLIDING, (block.index + 1) % keys.size("sliding_window_pattern", 6) != 0):
        spec.attention.window = block.window(keys, True)
        spec.attention.rope = rope(keys, SLIDING)
    return spec


ARCHITECTURE = Architecture(
    "Gemma3",
    layer_spec,
    adjust,
    rope,
    own_keys=("final_logit_softcapping", "query_pre_attn_scalar"),
    fixed_values=GELU,
    defaulted=(*SIZES, "query_pre_attn_scalar"),
    overflows_float16=True,
    multimodal=True,
)
