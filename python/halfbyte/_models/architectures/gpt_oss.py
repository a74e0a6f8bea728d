"""gpt-oss: biases, attention sinks, a window in every other block, and experts with a clamped gate."""

from halfbyte import _core
from halfbyte._errors import CheckpointError
from halfbyte._models.architecture import Architecture, Block, bias_attention, projections
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import COUNT_KEYS, expert_count, use_experts
from halfbyte._models.rope import ORIGINAL, rope_config, rope_parameters

_USUAL_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096}


def rope(keys: Keys) -> _core.RopeConfig:
    given = keys.values.keys() & {"rope_parameters", "rope_scaling"}
    return rope_config(keys, ({} if given else _USUAL_ROPE) | rope_parameters(keys))


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    attention, mlp = spec.attention, spec.mlp
    bias_attention(attention, keys)
    attention.window = block.window(keys, block.index % 2 == 0)
    attention.sinks = f"{block.name}.self_attn.sinks"

    use_experts(mlp, keys, expert_count(keys, "num_local_experts"), f"{block.name}.mlp", router="router")
    if (other := keys.size("experts_per_token", mlp.top_k)) != mlp.top_k:
        raise CheckpointError(
            f"experts_per_token: expected {mlp.top_k} as in num_experts_per_tok, found {other}"
        )
    mlp.gating = _core.Gating.clamped(keys.number("swiglu_limit", 7))
    for linear in (mlp.router, *projections(mlp)):
        linear.bias = True
    return spec


ARCHITECTURE = Architecture(
    "GptOss",
    layer_spec,
    rope=rope,
    own_keys=COUNT_KEYS,
    fixed_values={"swiglu_alpha": (1.702,)},
    defaulted=("attention_bias",),
    overflows_float16=True,
)
