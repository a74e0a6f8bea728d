"""What a diffusers model gains when its layers are quantized."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from diffusers import FluxTransformer2DModel
from diffusers.loaders import SanaLoraLoaderMixin

from halfbyte._arguments import real_number
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte.diffusers._dense import dense_sources, float_copy
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._lora_files import read_converted, read_lora
from halfbyte.diffusers._lora_keys import Targets
from halfbyte.diffusers._lora_table import Entry, LoraTable
from halfbyte.diffusers._side_loras import attach_side_loras
from halfbyte.torch import Linear, SvdqLinear

_ATTENTION_OPTIONS = ("joint_attention_kwargs", "attention_kwargs", "cross_attention_kwargs")
_HEAD_NORM = re.compile(r"\.norm_(added_)?[qk]\.weight$")


class SvdqTransformer(torch.nn.Module):
    """What `load_transformer` returns, which is also an instance of diffusers' class for the model.

    Its `state_dict()` is the checkpoint's tensors, under the checkpoint's names.
    """

    _supports_gradient_checkpointing = False
    _tp_plan = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if SvdqTransformer in cls.__bases__:
            cls.forward = _with_lora_scale(cls.forward)

    @property
    def nbytes(self) -> int:
        """The memory that the weights take on the model's device."""
        packed = sum(module.nbytes for module in self.modules() if isinstance(module, Linear))
        packed += sum(module.layer.nbytes for module in self.modules() if isinstance(module, SvdqLinear))
        return int(packed + sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers())))

    def dequantize(self) -> dict[str, torch.Tensor]:
        """The float32 state dict of the stock model that this is with "float" activations, LoRAs included."""
        self._rescale(1.0)
        layers = self._layers()
        names = {layer.name for layer in layers}
        state = self.state_dict()
        others = {key: float_copy(state[key]) for key in state if key.rpartition(".")[0] not in names}
        return self._as_stock(others | dense_sources(self, layers, loras=True))

    def save_pretrained(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("this model cannot be saved: keep the file or folder that it came from")

    def load_lora(
        self, source: str | os.PathLike[str] | Mapping[str, Any], name: str = "default", strength: float = 1.0
    ) -> None:
        """Adds a LoRA from a safetensors file or a state dict. If that fails, the model stays as it was."""
        self._check_new("name", name)
        strength = _strength("strength", strength)
        self.lora_table.add(self, self._layers(), read_lora(source, self._targets()), name, strength)
        self._apply_loras()

    def set_lora_strength(self, name: str, strength: float) -> None:
        """At 0 the results have the bits that they have without the LoRA."""
        entry, strength = self._entry("name", name), _strength("strength", strength)
        entry.strength, entry.active, entry.fused = strength, True, None
        self._apply_loras()

    def unload_lora(self, name: str | None = None) -> None:
        """Removes one LoRA, or all."""
        self._remove(self.lora_table.named.values() if name is None else [self._entry("name", name)])

    @property
    def loras(self) -> dict[str, float]:
        """The strength of each LoRA. One that `set_adapters` has left out has 0."""
        return {
            name: entry.strength if entry.active else 0.0 for name, entry in self.lora_table.named.items()
        }

    # diffusers' interface for adapters, which its pipelines call.

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        network_alphas: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """As in diffusers, the new adapter becomes the only active one, unless it is swapped for another."""
        tensors, table = pretrained_model_name_or_path_or_dict, self.lora_table
        if not isinstance(tensors, Mapping):  # This pipeline's reader finds the file and converts nothing.
            tensors, header = SanaLoraLoaderMixin.lora_state_dict(
                tensors, return_lora_metadata=True, **options
            )
            metadata = metadata or header
        lora = read_converted(tensors, prefix, network_alphas, metadata, self._targets())
        if not lora.changes and not lora.norms:  # It is for the text encoders alone.
            return
        if adapter_name is None:
            free = (f"default_{number}" for number in itertools.count(len(table.named)))
            adapter_name = next(name for name in free if name not in table.named)
        if hotswap:
            replaced, active = self._entry("adapter_name", adapter_name), table.active_adapters
        else:
            self._check_new("adapter_name", adapter_name)
            replaced, active = None, [adapter_name]
        table.add(self, self._layers(), lora, adapter_name, 1.0)
        if replaced:
            table.remove(self, replaced)
        self.set_adapter(active)

    def set_adapters(self, adapter_names: list[str] | str, weights: Any = None) -> None:
        """A pipeline also names the adapters that only its text encoders have."""
        names = _listed(adapter_names)
        weights = weights if isinstance(weights, list) else [weights] * len(names)
        if len(weights) != len(names):
            raise ArgumentError(f"weights: expected {len(names)}, one for each name, found {len(weights)}")
        strengths = [1.0 if weight is None else _strength("weights", weight) for weight in weights]
        wanted = dict(zip(names, strengths, strict=True))
        for name, entry in self.lora_table.named.items():
            entry.active, entry.strength = name in wanted, wanted.get(name, entry.strength)
        self._apply_loras()

    def set_adapter(self, adapter_name: Any) -> None:
        names = _listed(adapter_name)
        self.set_adapters(names, [self._entry("adapter_name", name).strength for name in names])

    def active_adapters(self) -> list[str]:
        return list(self.lora_table.active_adapters)

    def delete_adapters(self, adapter_names: list[str] | str) -> None:
        self._remove(entry for name, entry in self.lora_table.named.items() if name in _listed(adapter_names))

    def disable_lora(self) -> None:
        self.lora_table.enabled = False
        self._apply_loras()

    def enable_lora(self) -> None:
        self.lora_table.enabled = True
        self._apply_loras()

    disable_adapters, enable_adapters = disable_lora, enable_lora

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: list[str] | None = None
    ) -> None:
        """Fixes the adapters' strengths, and keeps them in the model when they are unloaded."""
        scale = _strength("lora_scale", lora_scale)
        names = self.active_adapters() if adapter_names is None else _listed(adapter_names)
        for name, entry in self.lora_table.named.items():
            if name in names and entry.fused is None:
                entry.fused = entry.strength = entry.strength * scale
        self._apply_loras()

    def unfuse_lora(self) -> None:
        self.lora_table.unmerge()
        self._apply_loras()

    @property
    def peft_config(self) -> dict[str, None]:
        """Where a pipeline reads the names of the adapters. As in diffusers, it is absent without any."""
        if not self.lora_table.named:
            raise AttributeError("peft_config")
        return dict.fromkeys(self.lora_table.named)

    def add_adapter(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("quantized layers have no backward pass, so no adapter can be trained on them")

    def save_lora_adapter(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("a loaded LoRA cannot be saved: keep the file that it came from")

    def _finish(self, layers: tuple[Layer, ...]) -> None:
        """For the loader, once `layers` are in their places."""
        self._layout = layers
        self.lora_table = LoraTable()
        for layer in self._layers():
            attach_side_loras(self.get_submodule(layer.name))
        self.requires_grad_(False).eval()

    def _as_stock(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gives diffusers' names and shapes to what the checkpoint holds otherwise, linear layers apart."""
        return tensors

    def _layers(self) -> list[Layer]:
        """Every linear layer, the dense ones too."""
        listed = {layer.name for layer in self._layout}
        others = [
            Layer(
                name, (name,), each.out_features, each.in_features, "dense", needs_bias=each.bias is not None
            )
            for name, each in self.named_modules()
            if isinstance(each, torch.nn.Linear) and name not in listed
        ]
        return [*self._layout, *others]

    def _targets(self) -> Targets:
        # Of two layers that share a source, the later has its last inputs.
        shapes = {
            source: (layer.rows.shape[1], layer.inputs.stop)
            for layer in self._layers()
            for source in layer.sources
        }
        return Targets(shapes, self._head_norms(), isinstance(self, FluxTransformer2DModel))

    def _head_norms(self) -> dict[str, torch.Tensor]:
        weights = self._as_stock(dict(self.named_parameters()))
        return {name.removesuffix(".weight"): weights[name] for name in weights if _HEAD_NORM.search(name)}

    def _apply_loras(self) -> None:
        self.lora_table.apply_to(self, self._head_norms)

    # A handle that compiled code made would lie in a CUDA graph's own memory.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _rescale(self, scale: object) -> None:
        self.lora_table.scale = _strength("scale", scale)
        self._apply_loras()

    def _remove(self, entries: Iterable[Entry]) -> None:
        for entry in list(entries):
            self.lora_table.remove(self, entry)
        self._apply_loras()

    def _entry(self, argument: str, name: object) -> Entry:
        named: dict[str, Entry] = self.lora_table.named
        if not isinstance(name, str) or name not in named:
            raise ArgumentError(f"{argument}: expected a loaded LoRA, of {list(named)}, found {name!r}")
        return named[name]

    def _check_new(self, argument: str, name: object) -> None:
        if not isinstance(name, str) or name in self.lora_table.named:
            raise ArgumentError(f"{argument}: expected a string that no loaded LoRA has, found {name!r}")


def _with_lora_scale(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Takes `scale` out of the attention's options. The layers keep it until a call has another."""

    @functools.wraps(forward)
    def scaled(model: SvdqTransformer, *arguments: Any, **options: Any) -> Any:
        scale = 1.0
        for name in _ATTENTION_OPTIONS:
            if options.get(name):
                options[name] = dict(options[name])
                scale = options[name].pop("scale", scale)
        if scale != model.lora_table.scale or model.lora_table.is_stale:
            model._rescale(scale)
        return forward(model, *arguments, **options)

    return scaled


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _strength(name: str, value: object) -> float:
    if not math.isfinite(strength := real_number(name, value)) or abs(strength) > torch.finfo().max:
        raise ArgumentError(f"{name}: expected a finite number, found {value!r}")
    return strength
