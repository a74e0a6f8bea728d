"""SANA as Nunchaku's files hold it."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers import SanaTransformer2DModel

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte.diffusers._architecture import Architecture, Config, check_head_size, with_sizes
from halfbyte.diffusers._building import without_weights
from halfbyte.diffusers._layers import Layer, chunked, in_blocks
from halfbyte.diffusers._sana_blocks import SanaBlock
from halfbyte.diffusers._stages import LINEAR_HEAD_SIZE
from halfbyte.diffusers._transformer import SvdqTransformer

_SIZES = {
    "num_layers": 20,
    "num_attention_heads": 70,
    "attention_head_dim": LINEAR_HEAD_SIZE,
    "num_cross_attention_heads": 20,
    "cross_attention_head_dim": 112,
    "cross_attention_dim": 2240,
    "caption_channels": 2304,
    "in_channels": 32,
    "sample_size": 32,
    "patch_size": 1,
}
_NUMBERS = {"mlp_ratio": 2.5, "norm_eps": 1e-6}
_LARGEST_NUMBER = 64


class SvdqSanaTransformer(SvdqTransformer, SanaTransformer2DModel):
    _no_split_modules = _repeated_blocks = ("SanaBlock",)

    def _as_stock(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        stock, (width, hidden) = {}, _widths(self.config)
        for name, tensor in tensors.items():
            if ".depth_conv." in name:
                name, tensor = name.replace("depth_conv", "conv_depth"), chunked(tensor[: 2 * hidden], 2)
                tensor = tensor.movedim(-1, 1).contiguous() if tensor.ndim == 4 else tensor
            elif name.endswith(("conv_inverted.weight", "conv_point.weight")):
                tensor = tensor[..., None, None]
            stock[name] = tensor
        for block in (f"transformer_blocks.{index}" for index in range(self.config.num_layers)):
            stock.setdefault(f"{block}.attn1.to_out.0.bias", torch.zeros(width))
        return stock


def _widths(config: Config) -> tuple[int, int]:
    """Of the model, and inside its feed-forward part."""
    width = config["num_attention_heads"] * LINEAR_HEAD_SIZE
    return width, int(config["mlp_ratio"] * width)


def _check_config(config: Config) -> dict[str, Any]:
    config = _NUMBERS | with_sizes(config, _SIZES)
    check_head_size(config, LINEAR_HEAD_SIZE)
    for key in _NUMBERS:
        if type(config[key]) not in (int, float) or not 0 < config[key] <= _LARGEST_NUMBER:
            raise CheckpointError(
                f"config: {key}: expected a positive number up to {_LARGEST_NUMBER}, found {config[key]!r}"
            )
    for key in ("qk_norm", "norm_elementwise_affine"):
        if config.get(key):
            raise UnsupportedError(f"config: {key} is not supported, as Nunchaku's SANA has no such weights")
    width = _widths(config)[0]
    cross = (
        config["cross_attention_dim"],
        config["num_cross_attention_heads"] * config["cross_attention_head_dim"],
    )
    if cross != (width, width):
        raise UnsupportedError(
            f"config: cross-attention of {cross[0]} by {cross[1]} is not supported, only of {width}"
        )
    return config


def _layers(config: Config) -> Iterator[Layer]:
    """The biases of self-attention are optional, since Nunchaku loads none."""
    width, hidden = _widths(config)
    third = -(-width // 128) * 128
    queries = torch.arange(width)
    keys = third + queries + queries // LINEAR_HEAD_SIZE * LINEAR_HEAD_SIZE
    layers = [
        Layer(
            "attn.qkv_proj",
            ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
            3 * third,
            width,
            needs_bias=bool(config.get("attention_bias")),
            order=torch.stack((queries, keys, keys + LINEAR_HEAD_SIZE)),
        ),
        Layer("attn.out_proj", ("attn1.to_out.0",), width, width, needs_bias=False),
        Layer("cross_attn.q_linear", ("attn2.to_q",), width, width),
        Layer("cross_attn.kv_linear", ("attn2.to_k", "attn2.to_v"), 2 * width, width, "dense"),
        Layer("cross_attn.out_proj", ("attn2.to_out.0",), width, width),
        Layer(
            "ff.inverted_conv",
            ("ff.conv_inverted",),
            2 * hidden,
            width,
            order=chunked(torch.arange(2 * hidden), 2)[None],
        ),
        Layer("ff.point_conv", ("ff.conv_point",), width, hidden, needs_bias=False),
    ]
    return in_blocks("transformer_blocks", config["num_layers"], layers)


def _skeleton(config: Config) -> SvdqTransformer:
    model = without_weights(SvdqSanaTransformer, {**config, "num_layers": 0})
    sizes = *_widths(config), config["num_cross_attention_heads"], config["norm_eps"]
    with torch.device("meta"):
        model.transformer_blocks.extend(SanaBlock(*sizes) for _ in range(config["num_layers"]))
    model.register_to_config(num_layers=config["num_layers"])
    return model


SANA = Architecture(
    "SANA",
    ("NunchakuSanaTransformer2DModel", "SanaTransformer2DModel"),
    {"num_layers": "transformer_blocks"},
    _check_config,
    _layers,
    _skeleton,
    unread=("pag_to_v",),
)
