"""FLUX.1 as Nunchaku's files hold it."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

from halfbyte.diffusers._architecture import Architecture, Config, with_rotated_heads, with_sizes
from halfbyte.diffusers._flux_blocks import DoubleBlock, RotaryTable, SingleBlock
from halfbyte.diffusers._layers import Layer, in_blocks, modulation
from halfbyte.diffusers._stages import HEAD_SIZE
from halfbyte.diffusers._transformer import SvdqTransformer

MODEL_CLASS = "NunchakuFluxTransformer2dModel"

_SIZES = {
    "num_layers": 19,
    "num_single_layers": 38,
    "num_attention_heads": 24,
    "attention_head_dim": HEAD_SIZE,
    "in_channels": 64,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 768,
    "patch_size": 1,
}
_BLOCK_LISTS = {"num_layers": "transformer_blocks", "num_single_layers": "single_transformer_blocks"}
_NORMS = {
    "num_layers": ("norm_q", "norm_k", "norm_added_q", "norm_added_k"),
    "num_single_layers": ("norm_q", "norm_k"),
}


class SvdqFluxTransformer(SvdqTransformer, FluxTransformer2DModel):
    """What `load_transformer` returns for one of Nunchaku's FLUX.1 files."""

    _no_split_modules = _repeated_blocks = ("DoubleBlock", "SingleBlock")
    _cp_plan = None  # The blocks do not gather the tokens of other ranks.

    def _as_stock(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = norm_names(self.config)
        return {names.get(name, name): tensor for name, tensor in tensors.items()}


def check_config(config: Config) -> dict[str, Any]:
    return with_rotated_heads(with_sizes(config, _SIZES))


def quantized_layers(config: Config) -> Iterator[Layer]:
    width = config["num_attention_heads"] * HEAD_SIZE
    for (key, prefix), layers in zip(_BLOCK_LISTS.items(), (_double(width), _single(width)), strict=True):
        yield from in_blocks(prefix, config[key], layers)


def norm_names(config: Config) -> dict[str, str]:
    """The weight of each Q and K norm, from its name in the file to that in diffusers."""
    return {
        f"{prefix}.{index}.{name}.weight": f"{prefix}.{index}.attn.{name}.weight"
        for key, prefix in _BLOCK_LISTS.items()
        for index in range(config[key])
        for name in _NORMS[key]
    }


def _double(width: int) -> list[Layer]:
    return [
        modulation("norm1.linear", width, 6),
        modulation("norm1_context.linear", width, 6),
        Layer("qkv_proj", ("attn.to_q", "attn.to_k", "attn.to_v"), 3 * width, width),
        Layer(
            "qkv_proj_context", ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), 3 * width, width
        ),
        Layer("out_proj", ("attn.to_out.0",), width, width),
        Layer("out_proj_context", ("attn.to_add_out",), width, width),
        Layer("mlp_fc1", ("ff.net.0.proj",), 4 * width, width),
        Layer("mlp_fc2", ("ff.net.2",), width, 4 * width, shifted=True),
        Layer("mlp_context_fc1", ("ff_context.net.0.proj",), 4 * width, width),
        Layer("mlp_context_fc2", ("ff_context.net.2",), width, 4 * width, shifted=True),
    ]


def _single(width: int) -> list[Layer]:
    return [
        modulation("norm.linear", width, 3),
        Layer("qkv_proj", ("attn.to_q", "attn.to_k", "attn.to_v"), 3 * width, width),
        Layer("out_proj", ("proj_out",), width, width),
        Layer("mlp_fc1", ("proj_mlp",), 4 * width, width),
        Layer("mlp_fc2", ("proj_out",), width, 4 * width, shifted=True, first_input=width),
    ]


def _skeleton(config: Config) -> SvdqFluxTransformer:
    with torch.device("meta"):
        model: SvdqFluxTransformer = SvdqFluxTransformer.from_config(
            {**config, **dict.fromkeys(_BLOCK_LISTS, 0)}
        )
        model.transformer_blocks.extend(DoubleBlock() for _ in range(config["num_layers"]))
        model.single_transformer_blocks.extend(SingleBlock() for _ in range(config["num_single_layers"]))
    model.register_to_config(**{key: config[key] for key in _BLOCK_LISTS})
    model.pos_embed = RotaryTable(model.pos_embed)
    return model


FLUX = Architecture(
    "FLUX.1",
    (MODEL_CLASS, "NunchakuFluxTransformer2DModelV2", "FluxTransformer2DModel"),
    _BLOCK_LISTS,
    check_config,
    quantized_layers,
    _skeleton,
)
