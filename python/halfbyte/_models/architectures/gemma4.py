"""Gemma 4: Gemma 3 with wider heads in the blocks without a window, and perhaps experts beside the MLP."""

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import gemma3
from halfbyte._models.architectures.gemma3 import FULL, SLIDING
from halfbyte._models.config_keys import Keys
from halfbyte._models.experts import use_experts
from halfbyte._models.rope import FRACTION, rope_config

_USUAL_ROPES: dict[str, dict[str, object]] = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, FRACTION: 0.25},
    SLIDING: {"rope_theta": 1e4},
}


def rope(keys: Keys, layer_type: str = FULL) -> _core.RopeConfig:
    given = gemma3.given_rope(keys, layer_type)
    usual = _USUAL_ROPES[layer_type]
    return rope_config(keys, {"rope_theta": usual["rope_theta"]} | given if given else usual)


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = gemma3.gemma_block(keys, block)
    spec.output_scale = f"{block.name}.layer_scalar"
    attention = spec.attention
    attention.score_scale, attention.normalize_values = 1, True
    last = block.index + 1 == block.decoder.layers  # It is full whatever the config says, as in Transformers.
    slides = block.is_of_type(SLIDING, (block.index + 1) % 6 != 0) and not last
    if slides:
        attention.window, attention.rope = block.window(keys, True), rope(keys, SLIDING)
    elif keys.flag("attention_k_eq_v"):
        attention.value.name = ""
    sizes = _own_sizes(keys, block, slides)
    attention.head_size = sizes.size("head_dim", attention.head_size)
    attention.kv_heads = sizes.size("num_key_value_heads", attention.kv_heads)
    if keys.flag("enable_moe_block"):
        spec.side_mlp = _experts(keys, block)
    return spec


def _own_sizes(keys: Keys, block: Block, slides: bool) -> Keys:
    """The keys in which this block differs from the config."""
    if "per_layer_config" not in keys.values:
        heads = keys.values.get("num_global_key_value_heads") if keys.flag("attention_k_eq_v") else None
        return Keys(
            {} if slides else {"head_dim": keys.size("global_head_dim", 512), "num_key_value_heads": heads}
        )
    layers = keys.table("per_layer_config")
    for number in layers.values:
        if not number.isdecimal():
            raise CheckpointError(f"per_layer_config: expected the numbers of layers, found {number!r:.60}")
        if number.lstrip("0") == str(block.index).lstrip("0"):
            for key in sorted(layers.table(number).values.keys() - {"head_dim", "num_key_value_heads"}):
                raise UnsupportedError(f"per_layer_config: {key!r:.60} is not supported")
            return layers.table(number)
    return Keys({})


def _experts(keys: Keys, block: Block) -> _core.SideMlpSpec:
    side = _core.SideMlpSpec()
    side.norm = f"{block.name}.pre_feedforward_layernorm_2"
    side.output_norm = f"{block.name}.post_feedforward_layernorm_2"
    side.own_output_norm = f"{block.name}.post_feedforward_layernorm_1"
    mlp = side.mlp
    in_moe = f"{block.name}.moe.experts.0.down_proj" in block.modules  # As some quantizers write them.
    parent = f"{block.name}.moe" if in_moe else block.name
    use_experts(mlp, keys, keys.size("num_experts"), parent, top_k="top_k_experts")
    mlp.intermediate_size = keys.size("moe_intermediate_size")
    mlp.gating = _core.Gating.gelu()
    mlp.router.name = f"{block.name}.router.proj"
    mlp.router_scale = f"{block.name}.router.scale"
    mlp.expert_scales = f"{block.name}.router.per_expert_scale"
    return side


ARCHITECTURE = Architecture(
    "Gemma4",
    layer_spec,
    gemma3.scale_ends,
    rope,
    own_keys=("final_logit_softcapping", "num_experts"),
    fixed_values={
        **gemma3.GELU,
        "hidden_size_per_layer_input": (0,),
        "num_kv_shared_layers": (0,),
        "rope_scaling": (),
        "use_bidirectional_attention": (False, "vision"),
    },
    defaulted=(*gemma3.SIZES, "hidden_size_per_layer_input"),
    multimodal=True,
)
