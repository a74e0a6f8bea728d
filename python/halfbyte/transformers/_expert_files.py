"""Finds each block's quantized experts among a checkpoint's tensors, however its writer has named them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache

import torch

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.files import naming
from halfbyte._formats.floats import Fp8Scheme
from halfbyte._models.stacks import PARTS
from halfbyte.torch._linear import tensor_names
from halfbyte.transformers._experts import Projection, StoredExperts
from halfbyte.transformers._names import LoadedNames, only_orients
from halfbyte.transformers._stacks import Stack

SPELLINGS = (PARTS, ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))
"""Of the gate, the up projection and the down projection."""

_ROLES = {name: role for names in SPELLINGS for name, role in zip(names, PARTS, strict=True)}
_ROLES |= dict.fromkeys(("gate_up", "gate_up_proj", "gate_up_projs"), "gate_up_proj")
_ROLES |= dict.fromkeys(("down", "down_projs"), "down_proj")

# `experts.3.up_proj`, or `experts.gate_up_projs.3` as in quantized gpt-oss models.
_EXPERT_LAYER = re.compile(r"(.+)\.(?:([0-9]{1,9})\.(\w+)|(\w+)\.([0-9]{1,9}))")

# What follows a stack's name, and the name of the same tensor in a single layer.
_STACK_MEMBERS = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
    "_blocks": "blocks",
    "_scales": "scales",
    "_bias": "bias",
}


class ExpertFiles:
    """`blocks` has what was found, by the names of the model's stacks.

    `file_names` gives the name in the file of each of their tensors, by its name in the model's state.
    `modules` has the quantized layers that they have taken.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        stacks: Mapping[str, Stack],
        names: LoadedNames,
        tensor: Callable[[str], torch.Tensor],
    ) -> None:
        self._checkpoint, self._stacks, self._names, self._tensor = checkpoint, stacks, names, tensor
        self.blocks: dict[str, StoredExperts] = {}
        self.file_names: dict[str, str] = {}
        self.modules: set[str] = set()

    def take_layers(self, quantized: Iterable[str]) -> None:
        """Experts that are stored one by one. A block with any quantized layer may have dense ones too."""
        wanted, owners = set(quantized), cache(self._owners)
        found: dict[str, dict[str, tuple[int, str, str]]] = defaultdict(dict)
        for module in dict.fromkeys(name.rpartition(".")[0] for name in self._checkpoint.tensors):
            if (match := _EXPERT_LAYER.fullmatch(module)) and (part := match[3] or match[4]) in _ROLES:
                number = int(match[2] or match[5])
                for owner in (candidates := owners(match[1], part)):
                    if number < self._stacks[owner].count or owner == candidates[-1]:
                        found[owner][module] = number, _ROLES[part], module[len(match[1]) + 1 :]
                        break
                    number -= self._stacks[owner].count
        for owner, layers in found.items():
            if not wanted.isdisjoint(layers):
                self._take_block(owner, layers, wanted)

    def take_stacks(self, quantized: Iterable[str]) -> None:
        """Experts whose codes are one FP8 or MXFP4 tensor for each projection."""
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for name in quantized:
            key, converter = self._names.find(base := name.removesuffix("_blocks"))
            owner, _, parameter = (key or "").rpartition(".")
            if (
                owner not in self._stacks
                or owner in self.blocks
                or (converter and not only_orients(converter))
            ):
                raise UnsupportedError(
                    f"{self._checkpoint.tensors[name].file}: {name}: FP8 and FP4 tensors are supported only "
                    "in linear layers, and in stacked experts that the model takes as they are"
                )
            found[owner][parameter] = base
        for owner, bases in found.items():
            with naming(f"{self._checkpoint.folder}: {owner}"):
                self._take_stacked_block(owner, bases)

    def _owners(self, prefix: str, part: str) -> list[str]:
        """The stacks for the experts below `prefix`. ERNIE has one for text, then one for images."""
        beside = re.sub(r"\.moe\.experts$", ".experts", prefix)  # Gemma 4's quantizers add a level.
        for name in (f"{prefix}.0.{part}.weight", f"{prefix}.down_proj", f"{beside}.down_proj"):
            key, converter = self._names.find(name)
            if key and key.rpartition(".")[0] in self._stacks:
                targets = converter.target_patterns if converter else [""]
                return [key.replace(targets[0], target).rpartition(".")[0] for target in targets]
        return []

    def _take_block(
        self, owner: str, layers: Mapping[str, tuple[int, str, str]], quantized: set[str]
    ) -> None:
        checkpoint, stack = self._checkpoint, self._stacks[owner]
        modules = {(number, role): module for module, (number, role, _) in layers.items()}
        fused = any(role == "gate_up_proj" for _, role in modules)
        roles = stack.parameters if fused else stack.roles
        expected = {(number, role) for number in range(stack.count) for role in roles}
        if modules.keys() != expected or len(layers) != len(expected):
            raise CheckpointError(
                f"{checkpoint.folder}: {owner}: expected {', '.join(roles)} for each of {stack.count} "
                f"experts, found {len(layers)} in all"
            )
        block = self._new_block(owner)
        for number in range(stack.count):
            block.experts.append({})
            for role in roles:
                module = modules[number, role]
                if module in quantized:
                    known = tensor_names(block.method, module)
                else:
                    checkpoint.describe(module)  # It refuses a tensor that has no place in a dense layer.
                    known = ["weight", "bias"]
                members = {
                    member: self._keep(owner, f"{layers[module][2]}.{member}", f"{module}.{member}")
                    for member in known
                    if f"{module}.{member}" in checkpoint.tensors
                }
                block.experts[-1][role] = Projection(module, members)
        self.modules.update(layers)

    def _take_stacked_block(self, owner: str, bases: Mapping[str, str]) -> None:
        stack = self._stacks[owner]
        if bases.keys() != set(stack.parameters):
            raise UnsupportedError(f"of the stacked projections, only {', '.join(bases)} is quantized")
        block = self._new_block(owner)
        members = {role: self._stack_members(owner, role, bases[role]) for role in stack.parameters}
        shapes = [block.tensors[role].shape[1:] for role in stack.parameters if role in block.tensors]
        plain = [stack.shape(role) for role in stack.parameters]
        transposed = shapes == [shape[::-1] for shape in plain] and (stack.transposed or shapes != plain)
        scheme = block.method.scheme(bases["down_proj"])
        if transposed and isinstance(scheme, Fp8Scheme) and len(set(scheme.block or ())) > 1:
            raise UnsupportedError("transposed experts need square blocks of scales")

        for number in range(stack.count):
            block.experts.append({})
            for role, own in members.items():
                # An MXFP4 row has its own scales, so its tensors can be taken apart as they are.
                apart = role == "gate_up_proj" and stack.interleaved and "blocks" in own
                rows = (
                    {PARTS[0]: slice(0, None, 2), PARTS[1]: slice(1, None, 2)}
                    if apart
                    else {role: slice(None)}
                )
                for name, part in rows.items():
                    block.experts[-1][name] = Projection(bases[role], own, (number, part), transposed)

    def _stack_members(self, owner: str, role: str, base: str) -> dict[str, str]:
        members, count = {}, self._stacks[owner].count
        for name, tensor in self._checkpoint.tensors.items():
            if name.startswith(base):
                if (member := _STACK_MEMBERS.get(suffix := name.removeprefix(base))) is None:
                    raise UnsupportedError(f"{name}: this tensor is not supported in stacked experts")
                key = self._keep(owner, role + suffix, name)
                if member == "activation_scale":  # As in any FP8 layer, it is no part of the weights.
                    continue
                if len(tensor.shape) < 2 or tensor.shape[0] != count:
                    raise CheckpointError(
                        f"{name}: expected shape [{count}, rows, ...], as in config.json, "
                        f"found {list(tensor.shape)}"
                    )
                members[member] = key
        return members

    def _new_block(self, owner: str) -> StoredExperts:
        layer = self._checkpoint.layer(owner)
        if layer.method is None:
            raise CheckpointError("stored quantized, but there is no quantization_config")
        self.blocks[owner] = StoredExperts(layer.method, [], warned=layer.warned)
        return self.blocks[owner]

    def _keep(self, owner: str, key: str, name: str) -> str:
        self.blocks[owner].tensors[key] = self._tensor(name)
        self.file_names[f"{owner}.{key}"] = name
        return key
