"""Granite MoE: a Granite whose MLPs are mixtures of experts. Its files stack them."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import granite
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import size_or_default, use_experts


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = granite.layer_spec(keys, block)
    experts = size_or_default(keys, "num_local_experts")
    use_experts(spec.mlp, keys, experts, f"{block.name}.block_sparse_moe", router="router.layer")
    return spec


ARCHITECTURE = Architecture(
    "GraniteMoe", layer_spec, granite.adjust, own_keys=(*granite.SCALE_KEYS, "num_local_experts")
)
