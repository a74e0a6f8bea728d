"""The FLUX.1 transformer with SVDQuant layers."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from diffusers import FluxTransformer2DModel

from halfbyte._arguments import real_number
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte.diffusers._layers import Layer, bias_offset, chunked, interleaved, norm_names, quantized_layers
from halfbyte.diffusers._lora_files import Matrices, read_lora
from halfbyte.diffusers._side_loras import SideLoras, with_side_loras
from halfbyte.torch import Linear, SvdqLinear

_BLOCK_PREFIXES = ("transformer_blocks.", "single_transformer_blocks.")


class SvdqFluxTransformer(FluxTransformer2DModel):
    """What `load_transformer` returns. Its `state_dict()` is the file's tensors, under the file's names."""

    _no_split_modules = _repeated_blocks = ("DoubleBlock", "SingleBlock")
    _supports_gradient_checkpointing = False

    # For each LoRA, its strength and the layers that have it. The table is replaced, never changed.
    _loaded: Mapping[str, tuple[float, tuple[str, ...]]] = {}
    _lora_scale = 1.0

    @functools.wraps(FluxTransformer2DModel.forward)
    def forward(self, *arguments: Any, **options: Any) -> Any:
        attention = dict(options.get("joint_attention_kwargs") or {})
        if (scale := attention.pop("scale", 1.0)) != self._lora_scale:
            self._rescale(scale)
        if options.get("joint_attention_kwargs"):
            options["joint_attention_kwargs"] = attention
        return super().forward(*arguments, **options)

    def load_lora(
        self, source: str | os.PathLike[str] | Mapping[str, Any], name: str = "default", strength: float = 1.0
    ) -> None:
        """Adds a LoRA from a safetensors file or a state dict, in diffusers' or kohya's naming.

        If that fails, the model stays as it was.
        """
        if not isinstance(name, str) or name in self._loaded:
            raise ArgumentError(f"name: expected a string that no loaded LoRA has, found {name!r}")
        strength = _strength("strength", strength)
        layers = list(self._layers())
        matrices = read_lora(source, _source_shapes(layers))
        changed: list[str] = []
        try:
            for layer in layers:
                if not any(module in matrices for module in layer.sources):
                    continue
                down, up = _fused(layer, matrices)
                if isinstance(holder := self._lora_holder(layer.name), SideLoras):
                    down, up = (matrix.to(self.device, self.dtype) for matrix in (down, up))
                holder.load_lora(name, down, up, strength * self._lora_scale)
                changed.append(layer.name)
        except BaseException:
            for module in changed:
                self._lora_holder(module).unload_lora(name)
            raise
        self._loaded = {**self._loaded, name: (strength, tuple(changed))}

    def set_lora_strength(self, name: str, strength: float) -> None:
        """At 0 the results have the bits that they have without the LoRA."""
        modules, strength = self._modules_with(name), _strength("strength", strength)
        for module in modules:
            self._lora_holder(module).set_lora_strength(name, strength * self._lora_scale)
        self._loaded = {**self._loaded, name: (strength, modules)}

    def unload_lora(self, name: str | None = None) -> None:
        """Removes one LoRA, or all."""
        for each in list(self._loaded) if name is None else [name]:
            for module in self._modules_with(each):
                self._lora_holder(module).unload_lora(each)
            self._loaded = {other: entry for other, entry in self._loaded.items() if other != each}

    @property
    def loras(self) -> dict[str, float]:
        """The strength of each LoRA."""
        return {name: strength for name, (strength, _) in self._loaded.items()}

    @property
    def nbytes(self) -> int:
        """The memory that the weights take on the model's device."""
        packed = sum(module.nbytes for module in self.modules() if isinstance(module, Linear))
        packed += sum(module.layer.nbytes for module in self.modules() if isinstance(module, SvdqLinear))
        return int(packed + sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers())))

    def dequantize(self) -> dict[str, torch.Tensor]:
        """The float32 state dict of the stock model that this is with "float" activations, LoRAs included."""
        state = {
            source: self.get_parameter(name).detach().to("cpu", torch.float32, copy=True)
            for name, source in norm_names(self.config).items()
        }
        for layer in self._layers():
            weights, biases = (part.chunk(len(layer.sources)) for part in self._dense(layer))
            for source, weight, bias in zip(layer.sources, weights, biases, strict=True):
                if layer.first_input:
                    weight, bias = (
                        torch.cat((state[f"{source}.weight"], weight), 1),
                        state[f"{source}.bias"] + bias,
                    )
                state[f"{source}.weight"], state[f"{source}.bias"] = weight, bias
        return state

    def load_lora_adapter(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("PEFT cannot adapt quantized layers: call the transformer's load_lora")

    def save_pretrained(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UnsupportedError("a diffusers folder cannot hold this model: keep the file that it came from")

    # A handle that compiled code made would lie in a CUDA graph's own memory.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _rescale(self, scale: object) -> None:
        self._lora_scale = _strength("scale", scale)
        for name, strength in self.loras.items():
            self.set_lora_strength(name, strength)

    def _layers(self) -> Iterator[Layer]:
        """Every linear layer, the dense ones too."""
        yield from quantized_layers(self.config)
        for name, module in self.named_modules():
            if isinstance(module, torch.nn.Linear) and not name.startswith(_BLOCK_PREFIXES):
                yield Layer(name, (name,), module.out_features, module.in_features)

    def _dense(self, layer: Layer) -> Matrices:
        module = self.get_submodule(layer.name)
        if isinstance(module, SvdqLinear):
            return torch.from_numpy(module.layer.dequantize()), torch.from_numpy(module.layer.dense_bias())
        state = {name: tensor.to("cpu", copy=True) for name, tensor in module.state_dict().items()}
        bias = state.get("bias", torch.zeros(layer.out_features)).float()
        if not layer.chunks:
            return with_side_loras(module, state["weight"].float()), bias
        weight = with_side_loras(module, module.dequantize())
        return chunked(weight, layer.chunks), chunked(bias - bias_offset(layer), layer.chunks)

    def _lora_holder(self, name: str) -> SvdqLinear | SideLoras:
        module = self.get_submodule(name)
        return module if isinstance(module, SvdqLinear) else SideLoras.of(module)

    def _modules_with(self, name: object) -> tuple[str, ...]:
        if not isinstance(name, str) or name not in self._loaded:
            raise ArgumentError(f"name: expected a loaded LoRA, of {list(self._loaded)}, found {name!r}")
        return self._loaded[name][1]


def _strength(name: str, value: object) -> float:
    if not math.isfinite(strength := real_number(name, value)) or abs(strength) > torch.finfo().max:
        raise ArgumentError(f"{name}: expected a finite number, found {value!r}")
    return strength


def _source_shapes(layers: list[Layer]) -> dict[str, tuple[int, int]]:
    """Of two layers that share a source, the later has its last inputs."""
    return {
        source: (layer.out_features // len(layer.sources), layer.inputs.stop)
        for layer in layers
        for source in layer.sources
    }


def _fused(layer: Layer, matrices: Mapping[str, Matrices]) -> Matrices:
    """One LoRA from those of the layer's sources. Sources with the same down matrix share its ranks."""
    height = layer.out_features // len(layer.sources)
    downs: list[torch.Tensor] = []
    ups: list[torch.Tensor] = []
    for position, source in enumerate(layer.sources):
        if source not in matrices:
            continue
        down, up = matrices[source]
        if not downs or not torch.equal(down, downs[-1]):
            downs.append(down)
            ups.append(up.new_zeros(layer.out_features, len(down)))
        ups[-1][position * height : (position + 1) * height] = up
    up = torch.cat(ups, dim=1)
    return torch.cat(downs)[:, layer.inputs].contiguous(), interleaved(
        up, layer.chunks
    ) if layer.chunks else up
