"""Phi-3 and Phi-4: a Mistral with fused projections, and perhaps a partial rope or LongRoPE."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import mistral
from halfbyte._models.config_keys import Keys
from halfbyte._models.rope import FRACTION, ORIGINAL, rope_config, rope_parameters


def rope(keys: Keys) -> _core.RopeConfig:
    parameters = rope_parameters(keys)
    if parameters.get("rope_type") in ("su", "yarn"):  # The first releases' names for it.
        parameters["rope_type"] = "longrope"
    if parameters.get("rope_type") == "longrope" and ORIGINAL not in parameters:
        parameters[ORIGINAL] = keys.default(ORIGINAL)
    return rope_config(keys, parameters, partial=True)


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = mistral.layer_spec(keys, block)
    attention, mlp = spec.attention, spec.mlp
    attention.query.name = f"{block.name}.self_attn.qkv_proj"
    mlp.gate.name = f"{block.name}.mlp.gate_up_proj"
    attention.key.name = attention.value.name = mlp.up.name = ""
    return spec


ARCHITECTURE = Architecture("Phi3", layer_spec, rope=rope, own_keys=(FRACTION,))
