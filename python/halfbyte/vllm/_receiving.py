"""Takes a layer's tensors from vLLM's loaders as they are in the file.

vLLM would cut each tensor to a rank's shard by itself, which fails where a word, a group or an input order
spans ranks. So a layer has only empty parameters. Their loaders collect whole tensors, which usually stay
mapped from their files until halfbyte has parsed, cut and packed them.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from halfbyte._errors import UnsupportedError
from halfbyte.torch._module import Tensors


class Receiver:
    """The tensors of one layer, by the part of it that they belong to."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._parts: dict[Any, Tensors] | None = {}

    def add_parameters(
        self,
        layer: torch.nn.Module,
        types: Mapping[str, torch.dtype],
        loader_of: Callable[[str], Callable[..., object]],
        prefix: str = "",
    ) -> None:
        """They stay after loading, since vLLM asks a layer's `weight` for its device."""
        for member, dtype in types.items():
            parameter = torch.nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
            parameter.weight_loader = loader_of(member)
            layer.register_parameter(prefix + member, parameter)

    def put(self, part: Hashable, member: str, tensor: torch.Tensor) -> None:
        self._open().setdefault(part, {})[member] = tensor.cpu()

    def take(self) -> dict[Any, Tensors]:
        parts, self._parts = self._open(), None
        return parts

    def _open(self) -> dict[Any, Tensors]:
        if self._parts is None:
            raise UnsupportedError(f"{self._name}: halfbyte's weights cannot be loaded a second time")
        return self._parts
