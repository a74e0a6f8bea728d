"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

from halfbyte import _core
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import expert_count, use_experts

CLASS_NAME = "MixtralForCausalLM"
ALWAYS_SLIDING = True
OWN_KEYS: tuple[str, ...] = ("num_experts", "num_local_experts")


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = decoder.layer_spec(layer)
    block = f"model.layers.{layer}.block_sparse_moe"
    use_experts(spec.mlp, keys, expert_count(keys, "num_local_experts"), block, parts=("w1", "w3", "w2"))
    return spec
