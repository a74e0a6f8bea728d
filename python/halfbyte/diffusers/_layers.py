"""A checkpoint's linear layer, and the diffusers modules that it stands for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    sources: tuple[str, ...]
    """The diffusers modules whose outputs it stacks."""

    out_features: int
    in_features: int
    kind: Literal["svdq", "w4a16", "dense"] = "svdq"
    shifted: bool = False
    needs_bias: bool = True
    first_input: int = 0
    """The `proj_out` of FLUX.1's single block is the sum of two layers, which share out its inputs."""

    chunks: int = 0
    """Of a modulation layer, whose chunks are interleaved; 0 for the others."""

    order: torch.Tensor | None = None
    """`rows`, where the layer is no modulation and does not simply stack its sources."""

    @property
    def inputs(self) -> slice:
        return slice(self.first_input, self.first_input + self.in_features)

    @property
    def rows(self) -> torch.Tensor:
        """[sources, outputs of a source]: where each lies among the layer's outputs. The rest is padding."""
        if self.order is not None:
            return self.order
        rows = torch.arange(self.out_features)
        return (chunked(rows, self.chunks) if self.chunks else rows).view(len(self.sources), -1)


def modulation(name: str, width: int, chunks: int) -> Layer:
    return Layer(name, (name,), chunks * width, width, "w4a16", chunks=chunks)


def in_blocks(prefix: str, count: int, layers: Iterable[Layer]) -> Iterator[Layer]:
    """The layers of one block, for each block of a list."""
    layers = list(layers)
    for block in (f"{prefix}.{index}" for index in range(count)):
        for layer in layers:
            sources = tuple(f"{block}.{source}" for source in layer.sources)
            yield replace(layer, name=f"{block}.{layer.name}", sources=sources)


def interleaved(rows: torch.Tensor, chunks: int) -> torch.Tensor:
    """From one chunk after another, as in diffusers, to the file's order."""
    return rows.unflatten(0, (chunks, -1)).transpose(0, 1).flatten(0, 1)


def chunked(rows: torch.Tensor, chunks: int) -> torch.Tensor:
    """The way back."""
    return interleaved(rows, len(rows) // chunks)


def bias_offset(layer: Layer) -> torch.Tensor:
    """What the file adds to a modulation's bias, in its order: the 1 of `1 + scale`."""
    return (torch.arange(layer.out_features) % 3 == 1).float()
