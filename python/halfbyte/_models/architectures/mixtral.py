"""Mixtral: a Mistral whose MLPs are mixtures of experts."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import mistral
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import COUNT_KEYS, expert_count, use_experts


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = mistral.layer_spec(keys, block)
    experts = expert_count(keys, "num_local_experts")
    use_experts(spec.mlp, keys, experts, f"{block.name}.block_sparse_moe", parts=("w1", "w3", "w2"))
    return spec


ARCHITECTURE = Architecture("Mixtral", layer_spec, own_keys=COUNT_KEYS)
