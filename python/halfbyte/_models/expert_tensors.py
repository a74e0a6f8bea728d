"""One block of experts, from arrays that the caller holds."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from halfbyte._arguments import check_mapping
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.files import naming
from halfbyte._formats.layers import StoredLayer
from halfbyte._formats.method import Method
from halfbyte._formats.tensors import StoredTensor
from halfbyte._models.stacks import GATE_UP_STACKS, unstack, unstack_gpt_oss

# Other families' names for the modules, and the names that Qwen2-MoE gives them.
_RENAMED = (
    (r"^router(\.layer)?$", "gate"),
    (r"^shared_experts\.", "shared_expert."),
    (r"\.w1$", ".gate_proj"),
    (r"\.w3$", ".up_proj"),
    (r"\.w2$", ".down_proj"),
)
_KNOWN = re.compile(
    r"gate|shared_expert_gate|(shared_expert|experts\.(0|[1-9][0-9]{0,5}))\.(gate|up|down)_proj"
)


class ExpertTensors:
    """Finds the router, the experts and a shared expert. Every tensor must belong to one of them."""

    def __init__(
        self, arrays: Mapping[str, Any], method: Method | None, block: str | None, activation: str
    ) -> None:
        check_mapping("tensors", arrays)
        tensors = {
            str(name): StoredTensor.of(name, value) for name, value in arrays.items() if value is not None
        }
        _unstack(tensors, method, activation)
        members: dict[str, list[str]] = defaultdict(list)
        for name in tensors:
            module, _, member = name.rpartition(".")
            members[module].append(member)

        self.experts = 0
        self._layers: dict[str, StoredLayer] = {}
        self._biases: dict[str, NDArray[Any] | None] = {}
        warned: set[str] = set()
        for module, names in members.items():
            usual = module
            for pattern, replacement in _RENAMED:
                usual = re.sub(pattern, replacement, usual)
            if not (known := _KNOWN.fullmatch(usual)) or usual in self._layers:
                name = f"{module}.{names[0]}".lstrip(".")
                raise UnsupportedError(f"tensors: {name} has no place in a mixture of experts")
            if known[2]:
                self.experts = max(self.experts, int(known[2]) + 1)
            full_name = f"{block}.{module}" if block else None
            self._layers[usual] = StoredLayer(tensors, f"{module}.", full_name, method, None, warned, names)
        if not self.experts:
            raise CheckpointError("tensors: expected experts.0.gate_proj or stacked experts, found neither")
        self.has_shared = any(module.startswith("shared_expert.") for module in self._layers)

    def read(self, name: str) -> object:
        """A module's ".weight", and after that its ".bias". None if there is none."""
        module, _, kind = name.rpartition(".")
        if kind == "bias":
            return self._biases.pop(module)
        if (layer := self._layers.get(module)) is None:
            return None
        with naming(layer.prefix.rstrip(".")):
            weights = layer.weights()
        self._biases[module] = weights.bias
        return weights.matrix


def _unstack(tensors: dict[str, StoredTensor], method: Method | None, activation: str) -> None:
    """Only gpt-oss has MXFP4 stacks, or stacks with biases."""
    stem = GATE_UP_STACKS[0]
    name = next((name for name in (f"{stem}_blocks", *GATE_UP_STACKS) if name in tensors), None)
    if name is None or not tensors[name].shape:
        return
    if name in GATE_UP_STACKS and f"{name}_bias" not in tensors:
        unstack(tensors, "", tensors[name].shape[0], method)
    elif activation != "clamped_swiglu":
        raise ArgumentError(f"activation: expected clamped_swiglu with gpt-oss's tensors, found {activation}")
    else:
        unstack_gpt_oss(tensors, "", tensors[name].shape[0])
