"""Which LoRAs a model has, and how strong each is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from diffusers.utils import is_peft_available
from torch.nn import functional

from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._lora_changes import FLUX_INPUT, Lora
from halfbyte.diffusers._lora_layers import add_lora, remove_lora, set_strength


@dataclass(eq=False)
class Entry:
    key: str
    """What the layers call it."""

    name: str | None
    """None once it is unloaded while fused, which makes it a part of the model."""

    layers: tuple[str, ...]
    norms: dict[str, torch.Tensor]
    inputs: int
    """How many inputs FLUX.1 needs for it."""

    strength: float
    active: bool = True
    fused: float | None = None
    """The strength that `fuse_lora` has fixed."""

    applied: float = 0.0
    """The strength that the layers have."""


class LoraTable(torch.nn.Module):
    """A child of the model. Whoever changes it or its entries calls `apply_to` afterwards."""

    lora_A: ClassVar[Mapping[str, object]] = {}  # A pipeline's `set_lora_device` finds nothing to move.

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.enabled = True
        self.scale = 1.0
        self.is_stale = False
        self._count = 0
        self._own_norms: dict[str, torch.Tensor] = {}
        self._own_inputs = 0

    @property
    def named(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.entries if entry.name is not None}

    @property
    def active_adapters(self) -> list[str]:
        return [name for name, entry in self.named.items() if entry.active]

    @property
    def merged_adapters(self) -> list[str]:
        return [name for name, entry in self.named.items() if entry.fused is not None]

    def unmerge(self) -> None:
        """A pipeline calls this without the model, whose next call then applies what has changed."""
        for entry in self.named.values():
            entry.fused = None
        self.is_stale = any(self._strength(entry) != entry.applied for entry in self.entries)

    def add(
        self, model: torch.nn.Module, layers: Sequence[Layer], lora: Lora, name: str, strength: float
    ) -> Entry:
        self._count += 1
        key = f"lora{self._count}"
        changed = add_lora(model, layers, key, lora.changes)
        inputs = lora.changes[FLUX_INPUT].down.shape[1] if FLUX_INPUT in lora.changes else 0
        if inputs and not self._own_inputs:
            self._own_inputs = model.get_submodule(FLUX_INPUT).in_features
        self.entries.append(Entry(key, name, changed, lora.norms, inputs, strength))
        return self.entries[-1]

    def remove(self, model: torch.nn.Module, entry: Entry) -> None:
        if entry.fused is None:
            remove_lora(model, entry.layers, entry.key)
            self.entries.remove(entry)
        entry.name = None
        self.enabled = self.enabled or not self.named

    def apply_to(self, model: torch.nn.Module, head_norms: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        for entry in self.entries:
            if (strength := self._strength(entry)) != entry.applied:
                set_strength(model, entry.layers, entry.key, strength)
                entry.applied = strength
        if self._own_norms or any(entry.norms for entry in self.entries):
            self._replace_norms(head_norms())
        if self._own_inputs:
            self._fit_inputs(model)
        self.is_stale = False

    def _strength(self, entry: Entry) -> float:
        if not self.enabled and entry.name is not None:
            return 0.0
        if entry.fused is not None:
            return entry.fused
        return entry.strength * self.scale if entry.active else 0.0

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def _replace_norms(self, weights: Mapping[str, torch.Tensor]) -> None:
        """The last LoRA that runs has its way. The copy is in place, where CUDA graphs see it."""
        wanted = {name: each for entry in self.entries if entry.applied for name, each in entry.norms.items()}
        own = {name: weights[name].clone() for name in wanted} | self._own_norms
        for name, weight in (own | wanted).items():
            weights[name].copy_(weight)
        self._own_norms = {name: own[name] for name in wanted}

    def _fit_inputs(self, model: torch.nn.Module) -> None:
        """The model takes as many inputs as its widest LoRA. Its own weights for the further ones are 0."""
        layer = model.get_submodule(FLUX_INPUT)
        inputs = max([self._own_inputs, *(entry.inputs for entry in self.entries)])
        if inputs != layer.in_features:
            weight = functional.pad(layer.weight, (0, inputs - layer.in_features))
            layer.weight, layer.in_features = torch.nn.Parameter(weight, requires_grad=False), inputs
            model.register_to_config(in_channels=inputs, out_channels=model.out_channels)


# For `get_active_adapters` and `unfuse_lora`, a pipeline does not ask the model, but looks for PEFT's layers.
if is_peft_available():
    from peft.tuners.tuners_utils import BaseTunerLayer

    BaseTunerLayer.register(LoraTable)
