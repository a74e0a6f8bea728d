"""LoRAs for the layers that have no low-rank branch of their own: the dense and the modulation layers."""

from typing import Any

import torch
from torch.nn import functional

_CHILD = "side_loras"


class _Lora(torch.nn.Module):
    def __init__(self, name: str, down: torch.Tensor, up: torch.Tensor, strength: float) -> None:
        super().__init__()
        self.name, self.strength = name, strength
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)


class SideLoras(torch.nn.Module):
    """A child of a layer, which adds to its output. The weights stay as they are, so unloading is exact."""

    def __init__(self) -> None:
        super().__init__()
        self.loras = torch.nn.ModuleList()

    @staticmethod
    def attach(layer: torch.nn.Module) -> None:
        """Before the first call, since compiled code does not notice a hook that comes later."""
        layer.add_module(_CHILD, SideLoras())
        layer.register_forward_hook(_add_loras)

    @staticmethod
    def of(layer: torch.nn.Module) -> "SideLoras":
        side: SideLoras = getattr(layer, _CHILD)
        return side

    def load_lora(self, name: str, down: torch.Tensor, up: torch.Tensor, strength: float) -> None:
        self.loras.append(_Lora(name, down, up, strength))

    def set_lora_strength(self, name: str, strength: float) -> None:
        for lora in self.loras:
            if lora.name == name:
                lora.strength = strength

    def unload_lora(self, name: str) -> None:
        self.loras = torch.nn.ModuleList(lora for lora in self.loras if lora.name != name)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        for lora in self.loras:
            if lora.strength != 0:
                y = y + functional.linear(functional.linear(x, lora.down) * lora.strength, lora.up)
        return y


def with_side_loras(layer: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """The layer's float32 weights on the CPU, with its LoRAs added."""
    for lora in SideLoras.of(layer).loras:
        weight = weight + lora.strength * lora.up.float().cpu() @ lora.down.float().cpu()
    return weight


def _add_loras(layer: torch.nn.Module, arguments: tuple[Any, ...], y: torch.Tensor) -> torch.Tensor:
    return getattr(layer, _CHILD)(arguments[0], y)
