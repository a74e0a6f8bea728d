"""Qwen3.5: most blocks have Gated DeltaNet, and the others gated attention with a partial rope."""

from halfbyte import _core
from halfbyte._models.architecture import Architecture, Block, bias_attention, normalize_heads
from halfbyte._models.config_keys import Keys
from halfbyte._models.rope import FRACTION, rope_config, rope_parameters

_DELTA_NET_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
)


def adjust(keys: Keys, decoder: _core.DecoderConfig) -> None:
    decoder.norm_offset = 1


def rope(keys: Keys) -> _core.RopeConfig:
    parameters = {FRACTION: 0.25} | rope_parameters(keys)
    for key in ("mrope_section", "mrope_interleaved"):  # A text has the same position on all three axes.
        parameters.pop(key, None)
    return rope_config(keys, parameters, partial=True)


def layer_spec(keys: Keys, block: Block) -> _core.LayerSpec:
    spec = block.plain()
    if block.is_of_type("linear_attention", (block.index + 1) % keys.size("full_attention_interval", 4) != 0):
        spec.delta_net = _delta_net(keys, f"{block.name}.linear_attn")
    else:
        normalize_heads(spec.attention, block)
        bias_attention(spec.attention, keys)
        spec.attention.gated = True
    return spec


def _delta_net(keys: Keys, name: str) -> _core.DeltaNetSpec:
    net = _core.DeltaNetSpec()
    net.key_heads, net.value_heads, net.key_size, net.value_size = map(keys.size, _DELTA_NET_SIZES)
    net.qkv, net.gate, net.decay, net.rate = (f"{name}.in_proj_{part}" for part in ("qkv", "z", "a", "b"))
    net.convolution = f"{name}.conv1d.weight"
    net.decay_logs, net.decay_biases = f"{name}.A_log", f"{name}.dt_bias"
    net.norm, net.output = f"{name}.norm", f"{name}.out_proj"
    return net


ARCHITECTURE = Architecture(
    "Qwen3_5",
    layer_spec,
    adjust,
    rope,
    layer_types=("full_attention", "linear_attention"),
    own_keys=(FRACTION,),
    fixed_values={
        "attn_output_gate": (True,),
        "linear_conv_kernel_dim": (4,),
        "output_gate_type": ("silu", "swish"),
    },
    defaulted=_DELTA_NET_SIZES,
    multimodal=True,
)
