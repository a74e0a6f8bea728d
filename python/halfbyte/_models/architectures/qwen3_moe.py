"""Qwen3-MoE: a Qwen3 in which some or all MLPs are mixtures of experts."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block, bias_attention, normalize_heads
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import COUNT_KEYS, expert_count, size_or_default, use_experts


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    normalize_heads(spec.attention, block)
    bias_attention(spec.attention, keys)
    spec.attention.window = block.window(keys, keys.flag("use_sliding_window"))
    if block.index in keys.integers("mlp_only_layers") or (block.index + 1) % keys.size(
        "decoder_sparse_step", 1
    ):
        return spec
    use_experts(spec.mlp, keys, expert_count(keys, "num_experts"), f"{block.name}.mlp")
    spec.mlp.intermediate_size = size_or_default(keys, "moe_intermediate_size")
    spec.mlp.normalize = keys.flag("norm_topk_prob")
    return spec


ARCHITECTURE = Architecture("Qwen3Moe", layer_spec, own_keys=COUNT_KEYS)
