"""Qwen3.5-MoE: a Qwen3.5 whose MLPs are mixtures of experts, each beside a shared expert with a gate."""

import dataclasses

from halfbyte import _core
from halfbyte._models.architecture import Block
from halfbyte._models.architectures import qwen3_5
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import COUNT_KEYS, expert_count, use_experts


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = qwen3_5.layer_spec(keys, block)
    name, shared = f"{block.name}.mlp", spec.mlp.shared
    use_experts(spec.mlp, keys, expert_count(keys, "num_experts"), name)
    spec.mlp.intermediate_size = keys.size("moe_intermediate_size")
    shared.intermediate_size = keys.size("shared_expert_intermediate_size")
    shared.gate, shared.up, shared.down = (
        f"{name}.shared_expert.{part}_proj" for part in ("gate", "up", "down")
    )
    shared.router = f"{name}.shared_expert_gate"
    return spec


_DENSE = qwen3_5.ARCHITECTURE
ARCHITECTURE = dataclasses.replace(
    _DENSE,
    class_stem="Qwen3_5Moe",
    layer_spec=layer_spec,
    own_keys=(*_DENSE.own_keys, *COUNT_KEYS),
    fixed_values={
        **_DENSE.fixed_values,
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    },
    defaulted=(*_DENSE.defaulted, "moe_intermediate_size", "shared_expert_intermediate_size"),
)
