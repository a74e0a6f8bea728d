"""A mixture of experts, as an operator and as a module."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from halfbyte import _core
from halfbyte._arguments import optional_string
from halfbyte._calls import Call
from halfbyte._errors import ArgumentError
from halfbyte._experts import ExpertsOptions
from halfbyte._formats import Weights
from halfbyte._formats.loose import read_method
from halfbyte._formats.method import Method
from halfbyte._models.expert_tensors import ExpertTensors
from halfbyte.torch._library import define, needs_dispatcher
from halfbyte.torch._module import (
    PackedModule,
    Tensors,
    check_device,
    check_tensor,
    host_copy,
    packed_of,
    torch_device,
)


class PackedExperts:
    """The experts in the stacks of the grouped kernel."""

    def __init__(self, layer: _core.Experts) -> None:
        self._layer = layer
        self._device = torch.device(str(layer.device))
        self.hidden_size, self.nbytes = layer.hidden_size, layer.bytes

    def run(
        self, x: torch.Tensor, experts: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        # The call itself would stage a host tensor for a GPU, and wait.
        for name, tensor in (("x", x), ("experts", experts), ("weights", weights)):
            if tensor is not None and tensor.device != self._device:
                raise ArgumentError(
                    f"{name}: expected a tensor on {self._device}, found one on {tensor.device}"
                )
        with Call(x, None) as call:
            return self._layer.run(call, x, experts, weights)[0]


def expert_reader(expert: Callable[[int], Mapping[str, Weights]]) -> Callable[[str], object]:
    """What `_core.Experts` reads a block without a router through. `expert` gives one's three layers."""
    latest = lru_cache(maxsize=1)(expert)

    def read(name: str) -> object:
        if not name.startswith("experts."):
            return None
        _, number, role, kind = name.split(".")
        weights = latest(int(number))[role]
        return weights.bias if kind == "bias" else weights.matrix

    return read


def define_experts(name: str, kind: type[Any], replayable: bool = True) -> Any:
    """An operator for the modules whose `_pack` returns this kind of object."""

    def run(x: torch.Tensor, handle: torch.Tensor, experts: Any, weights: Any) -> torch.Tensor:
        if not isinstance(packed := packed_of(handle), kind):
            raise ArgumentError("handle: expected that of an Experts layer, found another")
        return packed.run(x, experts, weights)

    def fake(x: torch.Tensor, handle: torch.Tensor, experts: Any, weights: Any) -> torch.Tensor:
        check_device(x, handle)
        return x.new_empty(x.shape)

    schema = f"{name}(Tensor x, Tensor handle, Tensor? experts, Tensor? weights) -> Tensor"
    return define(schema, run, fake, replayable)


EXPERTS = define_experts("experts", PackedExperts)


class Experts(PackedModule):
    """`halfbyte.Experts` as a module. Make one with `from_checkpoint`.

    Its state is the block's tensors, under their on-disk names.
    """

    def __init__(
        self, tensors: Tensors, method: Method | None, name: str | None, count: int, options: ExpertsOptions
    ) -> None:
        """A layer of `count` experts on the meta device, which keeps `tensors` themselves."""
        if not isinstance(options, ExpertsOptions):
            raise ArgumentError("an Experts layer is made by Experts.from_checkpoint")
        super().__init__(tensors)
        self._method, self._name, self._options = method, name, options
        self.experts, self.top_k = count, options.top_k

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Any],
        quantization_config: Mapping[str, Any] | None = None,
        device: object = "cpu",
        activations: str = "auto",
        *,
        top_k: int,
        normalize: bool = True,
        dtype: object = "bfloat16",
        name: str | None = None,
        batch_invariant: bool = False,
        activation: str = "swiglu",
        limit: float | None = None,
    ) -> "Experts":
        """As `halfbyte.Experts.from_checkpoint`, but that the layer keeps a copy of its tensors on the host.

        On the device "meta" nothing is packed until the layer is moved.
        """
        name, target = optional_string("name", name), torch_device(device)
        options = ExpertsOptions.parse(
            top_k, activations, normalize, dtype, batch_invariant, activation, limit
        )
        method = None if quantization_config is None else read_method(quantization_config)
        count = ExpertTensors(tensors, method, name, activation).experts
        kept = {key: host_copy(key, value) for key, value in tensors.items() if value is not None}
        layer = Experts(kept, method, name, count, options)
        layer._place(target)
        return layer

    def forward(
        self, x: torch.Tensor, experts: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`experts` and `weights`, both [..., top_k], take the place of the router."""
        if (experts is None) != (weights is None):
            raise ArgumentError("experts and weights: expected both or neither, found one")
        check_tensor(x)
        if weights is not None:
            check_tensor(experts, "experts")
            check_tensor(weights, "weights")
        if needs_dispatcher(x) or (weights is not None and needs_dispatcher(weights)) or self._packed is None:
            return self._operator()(x, self.handle, experts, weights)
        return self._packed.run(x, experts, weights)

    @property
    def hidden_size(self) -> int:
        return int(self._placed().hidden_size)

    @property
    def nbytes(self) -> int:
        """The memory that the packed layer takes on its device."""
        return 0 if self._packed is None else int(self._packed.nbytes)

    def extra_repr(self) -> str:
        return f"experts={self.experts}, top_k={self.top_k}"

    def _operator(self) -> Any:
        return EXPERTS

    def _pack(self, tensors: Tensors, device: torch.device) -> Any:
        block = ExpertTensors(tensors, self._method, self._name, self._options.activation.name)
        config, options = self._options.config(block.experts), self._options.linear(device)
        return PackedExperts(_core.Experts(config, block.read, block.has_shared, options))
