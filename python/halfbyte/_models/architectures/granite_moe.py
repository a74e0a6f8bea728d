"""Granite MoE: a Granite whose MLPs are mixtures of experts. Its files stack them."""

from halfbyte import _core
from halfbyte._models.architectures import granite
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import size_or_default, use_experts

CLASS_NAME = "GraniteMoeForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = (*granite.OWN_KEYS, "num_local_experts")


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = granite.layer_spec(keys, decoder, layer)
    block = f"model.layers.{layer}.block_sparse_moe"
    use_experts(spec.mlp, keys, size_or_default(keys, "num_local_experts"), block, router="router.layer")
    return spec
