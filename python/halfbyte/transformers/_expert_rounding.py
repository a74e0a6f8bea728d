"""Quantizing a loaded model's stacked experts, in the form that Transformers can load again.

With compressed-tensors it unpacks experts that are stored one by one, if they share one scheme that has no
zero points, and if the architecture has a rule for stacking them.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._formats.loose import read_method
from halfbyte._models.stacks import PARTS
from halfbyte.torch._library import DTYPES
from halfbyte.transformers._expert_files import SPELLINGS
from halfbyte.transformers._experts import Experts, Projection, StoredExperts
from halfbyte.transformers._names import LoadedNames, SavedNames, saving_transforms
from halfbyte.transformers._rounder import Rounder
from halfbyte.transformers._stacks import Stack

EXPERT_LAYERS = r".*\.experts\.\d+\.\w+$"

# Groups of half the usual size make up for the missing zero points.
_INT4_GROUP = 64


def can_round(stack: Stack, bits: int) -> bool:
    return all(size % _group_size(size, bits) == 0 for size in (stack.hidden, stack.inner))


class ExpertRounding:
    """`saved_dense` has the stacks that Transformers could not load quantized, with their names in a file."""

    def __init__(self, model: Any, stacks: Mapping[str, Stack], bits: int) -> None:
        sizes = {size for stack in stacks.values() for size in (stack.hidden, stack.inner)}
        group_size = math.gcd(*(_group_size(size, bits) for size in sizes))
        element = _core.rounded_format(1, group_size, bits).element
        formats = {
            f"{name}.{number}.{role}": _core.WeightFormat(*stack.shape(role), element, group_size)
            for name, stack in stacks.items()
            for number in range(stack.count)
            for role in stack.roles
        }
        # Transformers gives the unpacked weights the type of their scales.
        self._rounder = Rounder(formats, DTYPES.get(model.dtype, _core.DType.float16))
        self._method = read_method(self._rounder.config)

        self._stacks = stacks
        self._spellings: dict[str, tuple[str, ...]] = {}
        self.saved_dense: dict[str, str] = {}
        loaded, saved = LoadedNames(model, model.state_dict()), SavedNames(saving_transforms(model))
        for name, stack in stacks.items():
            prefix = saved.find(f"{name}.0.x.weight").removesuffix(".0.x.weight")
            spelling = _spelling(name, prefix, stack, loaded)
            self._spellings[name] = spelling or PARTS
            if spelling is None:
                self.saved_dense[name] = prefix

    def config(self, groups: Mapping[str, Any], ignore: list[str]) -> dict[str, Any]:
        """The model's `quantization_config`, from the parts that concern its other layers."""
        own = self._rounder.config
        group = own["config_groups"]["group_0"] | {"targets": [f"re:{EXPERT_LAYERS}"]}
        dense = [f"re:{re.escape(prefix)}\\..*" for prefix in self.saved_dense.values()]
        return own | {"config_groups": {**groups, f"group_{len(groups)}": group}, "ignore": ignore + dense}

    def round(self, name: str, activations: str) -> Experts:
        """On the meta device. The model does not change."""
        stack, spelling = self._stacks[name], dict(zip(PARTS, self._spellings[name], strict=True))
        stored = StoredExperts(self._method, [])
        for number in range(stack.count):
            stored.experts.append({})
            for role, (weight, bias) in stack.expert(number).items():
                module = f"{name}.{number}.{role}"
                tensors = self._rounder.round(module, weight, bias)
                members = {member: f"{number}.{spelling[role]}.{member}" for member in tensors}
                stored.tensors |= {members[member]: tensor for member, tensor in tensors.items()}
                stored.experts[-1][role] = Projection(module, members)
        return Experts(stack, stored, activations)


def _group_size(inputs: int, bits: int) -> int:
    usual = _core.rounded_format(1, inputs, bits).group_size
    return min(usual, _INT4_GROUP) if bits == 4 else usual


def _spelling(name: str, prefix: str, stack: Stack, loaded: LoadedNames) -> tuple[str, ...] | None:
    """The names of an expert's layers under which Transformers would put them into this stack, if any."""
    if stack.biased or not prefix.endswith(".experts"):
        return None
    if stack.prerouted:  # It gives each of Llama 4's experts linear layers of its own.
        return PARTS
    first, down = (f"{name}.{parameter}" for parameter in stack.parameters)
    for spelling in SPELLINGS:
        found = [loaded.find(f"{prefix}.0.{part}.weight")[0] for part in spelling]
        if found[1:] == [first, down] and not stack.transposed:
            return spelling
    return None
