"""Rounding one dense layer to the tensors of a compressed-tensors checkpoint."""

import torch

from halfbyte import _core
from halfbyte._arrays import to_numpy
from halfbyte._errors import ArgumentError, blame
from halfbyte._formats.writers import CompressedWriter, Formats
from halfbyte.torch._module import Tensors, host_copy


class Rounder:
    """For the layers in `formats`. `config` is their `quantization_config`."""

    def __init__(self, formats: Formats, scale_type: _core.DType) -> None:
        self._formats, self._coarse = formats, scale_type == _core.DType.bfloat16
        self._writer = CompressedWriter(formats, scale_type)
        self.config = self._writer.config()

    def round(self, name: str, weight: torch.Tensor, bias: torch.Tensor | None) -> Tensors:
        stored = self._formats[name]
        symmetric = stored.zero_kind == _core.ZeroKind.symmetric
        rule = _core.GridRule(stored.bits, stored.group_size, symmetric, bfloat16_scales=self._coarse)
        with blame(ArgumentError, f"{name}: "):
            matrix = _core.round_to_nearest(to_numpy("weight", weight), rule)
        tensors = self._writer.tensors(name, matrix) | ({} if bias is None else {"bias": bias})
        return {key: host_copy(key, array) for key, array in tensors.items()}
