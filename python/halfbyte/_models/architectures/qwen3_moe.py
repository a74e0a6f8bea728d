"""Qwen3-MoE: a Qwen3 in which some or all MLPs are mixtures of experts."""

from halfbyte import _core
from halfbyte._models.architectures import qwen3
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import expert_count, size_or_default, use_experts

CLASS_NAME = "Qwen3MoeForCausalLM"
ALWAYS_SLIDING = False
OWN_KEYS: tuple[str, ...] = ("num_experts", "num_local_experts")


def layer_spec(keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
    spec = qwen3.layer_spec(keys, decoder, layer)
    if layer in keys.integers("mlp_only_layers") or (layer + 1) % keys.size("decoder_sparse_step", 1):
        return spec
    use_experts(spec.mlp, keys, expert_count(keys, "num_experts"), f"model.layers.{layer}.mlp")
    spec.mlp.intermediate_size = size_or_default(keys, "moe_intermediate_size")
    spec.mlp.normalize = keys.flag("norm_topk_prob")
    return spec
