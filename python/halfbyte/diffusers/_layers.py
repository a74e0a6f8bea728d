"""The quantized layers of a FLUX.1 file, and the diffusers modules that each stands for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

HEAD_SIZE = 128


@dataclass(frozen=True)
class Layer:
    name: str
    sources: tuple[str, ...]
    """The diffusers modules whose outputs it stacks."""

    out_features: int
    in_features: int
    shifted: bool = False
    first_input: int = 0
    """A single block's `proj_out` is the sum of two layers, which share out its inputs."""

    chunks: int = 0
    """Of a modulation layer, which is W4A16; 0 for the others."""

    @property
    def inputs(self) -> slice:
        return slice(self.first_input, self.first_input + self.in_features)


def quantized_layers(config: Any) -> Iterator[Layer]:
    width = config["num_attention_heads"] * HEAD_SIZE
    for prefix, layers in (
        ("transformer_blocks", _double(width)),
        ("single_transformer_blocks", _single(width)),
    ):
        for block in _blocks(config, prefix):
            for layer in layers:
                sources = tuple(f"{block}.{source}" for source in layer.sources)
                yield replace(layer, name=f"{block}.{layer.name}", sources=sources)


def norm_names(config: Any) -> dict[str, str]:
    """The weight of each Q and K norm, from its name in the file to that in diffusers."""
    norms = {
        "transformer_blocks": ("norm_q", "norm_k", "norm_added_q", "norm_added_k"),
        "single_transformer_blocks": ("norm_q", "norm_k"),
    }
    return {
        f"{block}.{name}.weight": f"{block}.attn.{name}.weight"
        for prefix, names in norms.items()
        for block in _blocks(config, prefix)
        for name in names
    }


def interleaved(rows: torch.Tensor, chunks: int) -> torch.Tensor:
    """A modulation's outputs, from diffusers' order to the file's."""
    return rows.unflatten(0, (chunks, -1)).transpose(0, 1).flatten(0, 1)


def chunked(rows: torch.Tensor, chunks: int) -> torch.Tensor:
    """The way back."""
    return interleaved(rows, len(rows) // chunks)


def bias_offset(layer: Layer) -> torch.Tensor:
    """What the file adds to a modulation's bias, in its order: the 1 of `1 + scale`."""
    return (torch.arange(layer.out_features) % 3 == 1).float()


def _blocks(config: Any, prefix: str) -> list[str]:
    count = config["num_layers" if prefix == "transformer_blocks" else "num_single_layers"]
    return [f"{prefix}.{index}" for index in range(count)]


def _double(width: int) -> list[Layer]:
    return [
        Layer("norm1.linear", ("norm1.linear",), 6 * width, width, chunks=6),
        Layer("norm1_context.linear", ("norm1_context.linear",), 6 * width, width, chunks=6),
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
        Layer("norm.linear", ("norm.linear",), 3 * width, width, chunks=3),
        Layer("qkv_proj", ("attn.to_q", "attn.to_k", "attn.to_v"), 3 * width, width),
        Layer("out_proj", ("proj_out",), width, width),
        Layer("mlp_fc1", ("proj_mlp",), 4 * width, width),
        Layer("mlp_fc2", ("proj_out",), width, 4 * width, shifted=True, first_input=width),
    ]
