"""LoRAs that run beside a layer, since it has no low-rank branch or that branch cannot express them."""

from typing import Any

import torch
from torch.nn import functional

_CHILD = "side_loras"


class SideLora(torch.nn.Module):
    """Adds `strength * (x @ down.T @ up.T + bias)`. A `down` with fewer columns takes the first inputs.

    A DoRA then scales each output but for the layer's own bias, so that its weights have a given norm. Its
    `norms` are that norm, and the square of the unscaled norm as a polynomial in the strength: [4, outputs].
    """

    def __init__(
        self,
        down: torch.Tensor,
        up: torch.Tensor,
        bias: torch.Tensor | None,
        norms: torch.Tensor | None,
        layer_bias: torch.Tensor | None,
    ) -> None:
        super().__init__()
        self.strength, self.is_dora, self._norms = 0.0, norms is not None, norms
        buffers = {"down": down, "up": up, "bias": bias, "layer_bias": layer_bias, "growth": None}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def set_strength(self, strength: float) -> None:
        self.strength = strength
        if self._norms is not None:
            wanted, constant, linear, square = self._norms.double()
            found = (constant + strength * linear + strength**2 * square).clamp(min=0).sqrt()
            # The factor less 1, since 16 bits would round a factor near 1 by as much as it changes.
            self.growth = torch.where(found > 0, wanted / found - 1, 0).to(self.up)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        ranks = functional.linear(x[..., : self.down.shape[1]], self.down)
        y = y + functional.linear(ranks, self.up, self.bias) * self.strength
        return torch.addcmul(y, self.growth, y - self.layer_bias) if self.is_dora else y

    def merged(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 layer on the CPU that does the same."""
        own = {name: tensor.float().cpu() for name, tensor in self.named_buffers(remove_duplicate=False)}
        change = self.strength * own["up"] @ own["down"]
        weight = weight + functional.pad(change, (0, weight.shape[1] - change.shape[1]))
        bias = bias + self.strength * own.get("bias", 0)
        if self.is_dora:
            return weight + own["growth"][:, None] * weight, bias + own["growth"] * (bias - own["layer_bias"])
        return weight, bias


class SideLoras(torch.nn.ModuleDict):
    """Also lists its keys as a constant. PyTorch 2.11's compiled code does not notice a new member."""

    def __init__(self) -> None:
        super().__init__()
        self.order: tuple[str, ...] = ()

    def __setitem__(self, key: str, lora: torch.nn.Module) -> None:
        super().__setitem__(key, lora)
        self.order = tuple(self)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self.order = tuple(self)


def attach_side_loras(layer: torch.nn.Module) -> None:
    """Before the first call, since compiled code does not notice a hook that comes later."""
    layer.add_module(_CHILD, SideLoras())
    layer.register_forward_hook(_add_loras)


def side_loras(layer: torch.nn.Module) -> SideLoras:
    """The layer's `SideLora`s, in the order in which they apply. Its own weights never change."""
    loras: SideLoras = getattr(layer, _CHILD)
    return loras


def running_side_loras(layer: torch.nn.Module) -> list[SideLora]:
    loras = side_loras(layer)
    return [loras[key] for key in loras.order if loras[key].strength != 0]


def has_side_loras(layer: torch.nn.Module) -> bool:
    return len(running_side_loras(layer)) > 0


def _add_loras(layer: torch.nn.Module, arguments: tuple[Any, ...], y: torch.Tensor) -> torch.Tensor:
    for lora in running_side_loras(layer):
        y = lora(arguments[0], y)
    return y
