"""What takes the place of a block's stacked experts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

import halfbyte.torch
from halfbyte import _core, _linear
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._experts import SWIGLU, ExpertsOptions
from halfbyte._formats import Weights
from halfbyte._formats.files import naming
from halfbyte._formats.loose import loose_layer
from halfbyte._formats.method import Method
from halfbyte._models.stacks import PARTS
from halfbyte.torch._experts import PackedExperts, expert_reader
from halfbyte.torch._linear import Shard
from halfbyte.torch._module import Tensors, host_copy
from halfbyte.transformers._layers import check_bias, check_shape
from halfbyte.transformers._looped_experts import LOOPED, LoopedExperts
from halfbyte.transformers._stacks import Stack


@dataclass(frozen=True)
class Projection:
    """Where one expert's layer lies among its block's tensors."""

    module: str
    """The name that the config knows it by."""

    members: Mapping[str, str]
    """The name in the block of its `qweight`, its `bias` and so on."""

    index: tuple[int | slice, ...] = ()
    """Its part of each, if they hold all experts."""

    transposed: bool = False

    def tensors(self, block: Tensors) -> Tensors:
        parts = {member: block[name][self.index] for member, name in self.members.items()}
        return {member: part.t() for member, part in parts.items()} if self.transposed else parts


@dataclass
class StoredExperts:
    """A block's tensors by their names in the module, and each expert's projections in the order they run."""

    method: Method
    experts: list[dict[str, Projection]]
    tensors: Tensors = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)


class Experts(halfbyte.torch.Experts):
    """Takes the routing from the model. Experts that the grouped kernel cannot run take turns in a loop."""

    _is_hf_initialized = True

    def __init__(self, stack: Stack, stored: StoredExperts, activations: str) -> None:
        top_k, activation = max(min(stack.top_k, stack.count, _core.MAX_TOP_K), 1), stack.known_activation()
        options = ExpertsOptions(top_k, activations, activation=activation or SWIGLU)
        super().__init__(stored.tensors, stored.method, None, stack.count, options)
        self._stack, self._projections, self._warned = stack, stored.experts, stored.warned
        self._part = 0, 1
        self.num_experts = stack.count
        # Packed rows can be cut into runs, but not into the even and the odd ones.
        mixed = stack.interleaved and any("gate_up_proj" in expert for expert in stored.experts)
        self.grouped = activation is not None and stack.count <= _core.MAX_EXPERTS and not mixed
        for name, child in stack.module.named_children():
            self.add_module(name, child)
        # PEFT would skip an adapter's part for the experts if it did not find these.
        for name in stack.parameters:
            marker = torch.empty(0, dtype=stack.dtype, device="cpu")
            self.register_parameter(name, torch.nn.Parameter(marker, requires_grad=False))

    def install(self, model: torch.nn.Module, name: str) -> None:
        """Frees the dense weights. What is left of their module still computes the activation."""
        self._stack.module._parameters.clear()
        model.set_submodule(name, self.train(self._stack.module.training))

    def keep_part(self, rank: int, ranks: int) -> None:
        """Of each expert's width, from the next packing on. The ranks' outputs add up to the whole."""
        if self._stack.normed:
            raise UnsupportedError("tensor_parallel: experts with a norm on their output cannot be divided")
        if self._stack.inner % ranks:
            raise ArgumentError(
                f"tensor_parallel: expected a divisor of the experts' width {self._stack.inner}, "
                f"found {ranks} ranks"
            )
        self._part = rank, ranks

    def forward(
        self, x: torch.Tensor, experts: torch.Tensor | None = None, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._stack.prerouted:
            # Llama 4 passes every token once for each expert, as zeros where it does not take that expert.
            numbers = torch.arange(self.experts, device=x.device).repeat_interleave(len(x) // self.experts)
            experts, weights = torch.where(x.any(-1), numbers, -1)[:, None], x.new_ones(len(x), 1)
        if experts is None or weights is None:
            raise ArgumentError("experts and weights: expected the model's routing, found none")
        if x.is_cpu:  # Some routers say "no expert" with a number past the last, as a GPU takes it anyway.
            experts = torch.where(experts < self.experts, experts, -1)
        if experts.shape[-1] == self.top_k or not self.grouped:
            return super().forward(x, experts, weights)

        # The kernel's routing has a fixed width, and the router's may have been changed.
        padding = 0, -experts.shape[-1] % self.top_k
        experts = torch.nn.functional.pad(experts, padding, value=-1)
        weights = torch.nn.functional.pad(weights, padding)
        total = torch.zeros_like(x, dtype=torch.float32)
        for routing in zip(experts.split(self.top_k, -1), weights.split(self.top_k, -1), strict=True):
            total = total + super().forward(x, *routing)
        return total.to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {'grouped' if self.grouped else 'looped'}"

    def dense_state(self) -> Tensors:
        """The parameters of the module that this one replaced, with the quantized values, on the CPU."""
        stack, dtype, state = self._stack, self.down_proj.dtype, {}
        for number in range(self.experts):
            *first, down = self._read(self._tensors, number).values()
            for name, parts in zip(stack.parameters, (first, [down]), strict=True):
                values = {name: [_dequantized(part).T for part in parts]}
                if stack.biased:
                    values[f"{name}_bias"] = [_bias(part) for part in parts]
                for key, halves in values.items():
                    value = stack.join(*halves) if len(halves) == 2 else halves[0]
                    value = value if stack.transposed else value.t()
                    if not number:
                        state[key] = torch.empty(self.experts, *value.shape, dtype=dtype)
                    state[key][number] = value
        return state

    def _operator(self) -> Any:
        return super()._operator() if self.grouped else LOOPED

    def _pack(self, tensors: Tensors, device: torch.device) -> PackedExperts | LoopedExperts:
        expert = partial(self._read, tensors)
        if not self.grouped:
            weights = (list(expert(number).values()) for number in range(self.experts))
            return LoopedExperts(self._stack, weights, self._options.linear(device), device)
        dtype = _core.DType.float16 if self.down_proj.dtype == torch.float16 else _core.DType.bfloat16
        config = replace(self._options, dtype=dtype).config(self.experts)
        return PackedExperts(
            _core.Experts(config, expert_reader(expert), False, self._options.linear(device))
        )

    def _read(self, tensors: Tensors, number: int) -> dict[str, Weights]:
        """This rank's part of an expert's layers, with the down projection last."""
        stack, layers = self._stack, {}
        for role, projection in self._projections[number].items():
            stored = loose_layer(projection.tensors(tensors), self._method, projection.module)
            weights = replace(stored, warned=self._warned).weights()
            with naming(projection.module):
                check_shape(weights.shape, stack.shape(role))
                check_bias("bias" in projection.members, stack.biased)
            if role == "gate_up_proj" and not stack.interleaved:
                for half, name in enumerate(PARTS[:2]):
                    layers[name] = Shard("outputs", half * stack.inner, stack.inner).cut(weights)
            else:
                layers[role] = weights
        rank, ranks = self._part
        for role, weights in layers.items() if ranks > 1 else ():
            count = stack.inner // ranks * (2 if role == "gate_up_proj" else 1)
            layers[role] = Shard("inputs" if role == "down_proj" else "outputs", rank * count, count).cut(
                weights
            )
        return layers

    def _save_to_state_dict(self, destination: Tensors, prefix: str, keep_vars: bool) -> None:
        """The markers are no part of the state."""
        destination.update({prefix + name: tensor for name, tensor in self._tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, [], unexpected_keys, error_msgs
        )
        missing_keys.extend(prefix + name for name in self._tensors if prefix + name not in state_dict)


def _dequantized(weights: Weights) -> torch.Tensor:
    if not isinstance(weights.matrix, _core.QuantizedMatrix):
        return host_copy("weight", weights.matrix).float()
    options = _core.LinearOptions(_core.Device("cpu"), _core.Activations.floating)
    return torch.from_numpy(_linear.Linear(_core.Linear(weights.matrix, None, options)).dequantize())


def _bias(weights: Weights) -> torch.Tensor:
    return torch.zeros(weights.shape[0]) if weights.bias is None else host_copy("bias", weights.bias)


def _refuse_adapter(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name == "base_layer" and isinstance(child, Experts):
        raise UnsupportedError(
            "an adapter on quantized experts is not supported; merge it into the dense model, or leave the "
            "experts dense"
        )


# PEFT tells a module nothing when it wraps it, and would go on to make an adapter of the markers' shape.
torch.nn.modules.module.register_module_module_registration_hook(_refuse_adapter)
