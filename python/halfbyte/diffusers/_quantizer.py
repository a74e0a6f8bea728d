"""The quantizer through which diffusers' own `from_pretrained` loads `nunchaku_lite` checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer, auto

from halfbyte._arguments import choice, float_type
from halfbyte._devices import COMPUTE_TYPES
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.tensors import StoredTensor, open_file
from halfbyte.diffusers._building import check_dtype, load_quantized, make_room
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._lite import METHOD, LiteConfig, lite_layers, quantized_class
from halfbyte.torch._module import torch_device


def register(activations: str = "auto") -> None:
    """From now on, diffusers' `from_pretrained` loads `nunchaku_lite` checkpoints onto halfbyte's kernels.

    Args:
        activations: As for `halfbyte.SvdqLinear`.
    """
    choice("activations", activations, COMPUTE_TYPES)
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = LiteConfig
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = partial(LiteQuantizer, activations=activations)


class LiteQuantizer(DiffusersQuantizer):
    """diffusers loads the dense tensors. The quantized ones are read from the files afterwards."""

    is_serializable = False
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: LiteConfig, activations: str, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        if not self.pre_quantized:
            raise ArgumentError(f"quantization_config: {METHOD} loads quantized checkpoints, and makes none")
        self._activations = activations
        self._device, self._dtype, self._folder = torch.device("cpu"), "bfloat16", Path()
        self._tensors: dict[str, StoredTensor] = {}
        self._layers: list[Layer] = []

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        """Is called with the caller's `device_map`, and again once a word such as "auto" is resolved."""
        if isinstance(device_map, dict):
            devices = set(device_map.values())
            if len(devices) != 1 or "disk" in devices:
                found = ", ".join(sorted(map(str, devices)))
                raise UnsupportedError(f"device_map: only one CPU or GPU is supported, found {found}")
            self._device = torch_device(devices.pop())

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = float_type(torch_dtype or self.quantization_config.compute_dtype).name
        return getattr(torch, self._dtype)

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._folder = Path(checkpoint_files[0]).parent
        for file in checkpoint_files:
            self._tensors |= open_file(Path(file))
        sections = filter(None, (self.quantization_config.svdq_w4a4, self.quantization_config.awq_w4a16))
        targets = {name for section in sections for name in section["targets"]}
        return [key for key in loaded_keys if key.rpartition(".")[0] not in targets]

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        with naming(self._folder):
            self._layers = lite_layers(model, self.quantization_config, self._tensors)
            make_room(model, self._layers, self._tensors)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        check_dtype(self._device, self._dtype)
        model.__class__ = quantized_class(model.__class__)
        tensors, self._tensors = self._tensors, {}  # The model keeps its quantizer, but no open file.
        with naming(self._folder):
            load_quantized(model, self._layers, tensors, self._device, self._activations, self._dtype)
        return model
