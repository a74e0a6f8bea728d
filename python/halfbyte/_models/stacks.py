"""Experts that are stored as one tensor for each projection, seen as if they were stored one by one."""

import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte._arguments import FLOAT_TYPES
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.floats import Fp8Scheme
from halfbyte._formats.method import Method
from halfbyte._formats.tensors import E4M3, StoredTensor

PARTS = ("gate_proj", "up_proj", "down_proj")

# As Transformers 5 holds them, and as Granite's files do. [E, 2I, H] has the gate's rows first.
GATE_UP_STACKS = ("experts.gate_up_proj", "input_linear.weight")
_DOWN_STACKS = ("experts.down_proj", "output_linear.weight")

# By the ending of a stack's name: what a single layer calls it, and the axes of the stack.
_GPT_OSS_MEMBERS = {
    "": ("weight", 3),
    "_blocks": ("blocks", 4),
    "_scales": ("scales", 3),
    "_bias": ("bias", 2),
}


def unstack(
    tensors: MutableMapping[str, StoredTensor],
    prefix: str,
    experts: int,
    method: Method | None,
    parts: Sequence[str] = PARTS,
) -> bool:
    """Replaces the stacks below `prefix` by "experts.N.<part>.weight", with the scales of FP8 ones.

    Returns whether there were any.
    """
    found = False
    for names, held in ((GATE_UP_STACKS, parts[:2]), (_DOWN_STACKS, parts[2:])):
        for name in (prefix + name for name in names if prefix + name in tensors):
            found = True
            for member, stack in _take_members(tensors, name, experts, len(held), method).items():
                rows = max(stack.shape[1] // len(held), 1)
                step = rows if stack.shape[1] > 1 else 0  # One row of scales may serve both parts.
                cuts = {part: slice(index * step, index * step + rows) for index, part in enumerate(held)}
                _Stack(name, stack, cuts).add_to(tensors, prefix, member)
    return found


def unstack_gpt_oss(tensors: MutableMapping[str, StoredTensor], prefix: str, experts: int) -> bool:
    """`unstack` for gpt-oss, whose stacks have the rows of the gate and the up projection in turns.

    They are MXFP4 blocks and scales, or else dense with the inputs first, and have biases.
    """
    found = False
    for stem, parts in (("gate_up_proj", PARTS[:2]), ("down_proj", PARTS[2:])):
        cuts = {part: slice(index, None, len(parts)) for index, part in enumerate(parts)}
        if (name := f"{prefix}experts.{stem}") in tensors and f"{name}_blocks" in tensors:
            raise CheckpointError(f"{name} and {name}_blocks both hold the same weights")
        for suffix, (member, axes) in _GPT_OSS_MEMBERS.items():
            name = f"{prefix}experts.{stem}{suffix}"
            if (stack := tensors.pop(name, None)) is None:
                continue
            found, dense = True, member == "weight"
            if len(stack.shape) != axes or stack.shape[0] != experts or stack.shape[1 + dense] % len(parts):
                raise CheckpointError(
                    f"{name}: expected {axes} axes, for {experts} experts' {' and '.join(parts)}, "
                    f"found shape {list(stack.shape)}"
                )
            _Stack(name, stack, cuts, transposed=dense).add_to(tensors, prefix, member)
    return found


@dataclass
class _Stack:
    """Reads an expert once for all of its parts, and holds it only until the last has been taken."""

    name: str
    tensor: StoredTensor
    cuts: Mapping[str, slice]  # The rows of each part.
    transposed: bool = False
    _held: dict[tuple[int, str], NDArray[Any]] = field(default_factory=dict)

    def add_to(self, tensors: MutableMapping[str, StoredTensor], prefix: str, member: str) -> None:
        experts, *shape = self.tensor.shape
        if 0 in shape:  # It could claim any number of experts.
            raise CheckpointError(f"{self.name}: expected weights, found shape {list(self.tensor.shape)}")
        rows, *others = reversed(shape) if self.transposed else shape
        for number, (part, cut) in itertools.product(range(experts), self.cuts.items()):
            single = f"{prefix}experts.{number}.{part}.{member}"
            if single in tensors:
                raise CheckpointError(f"{self.name} and {single} both hold the same weights")
            own_shape = (len(range(rows)[cut]), *others)
            read = partial(self._read, number, part)
            tensors[single] = StoredTensor(self.tensor.dtype, own_shape, read, self.tensor.file)

    def _read(self, number: int, part: str) -> NDArray[Any]:
        if (number, part) not in self._held:
            expert = self.tensor.row(number).read()
            expert = expert.T if self.transposed else expert
            self._held = {(number, each): expert[cut] for each, cut in self.cuts.items()}
        return np.ascontiguousarray(self._held.pop((number, part)))


def _take_members(
    tensors: MutableMapping[str, StoredTensor], name: str, experts: int, parts: int, method: Method | None
) -> dict[str, StoredTensor]:
    """Removes a stack and its scales, and names them as a single layer would."""
    stack = tensors.pop(name)
    _check(name, stack, experts, parts)
    if stack.dtype != E4M3:
        return {"weight": stack}
    tensors.pop(f"{name}_activation_scale", None)  # As in any FP8 layer, it is no part of the weights.
    if (scales := tensors.pop(f"{name}_scale_inv", None)) is None:
        raise CheckpointError(f"{name}_scale_inv: this tensor is missing")
    scheme = method.scheme(name) if method else None
    if not isinstance(scheme, Fp8Scheme):
        raise CheckpointError(f"{name}: stored in FP8, but the config does not say so")
    rows, block_rows = stack.shape[1], scheme.block[0] if scheme.block else 128
    blocks = 1 if block_rows < 0 else -(-rows // block_rows)
    if len(scales.shape) != 3 or scales.shape[:2] != (experts, blocks):
        raise CheckpointError(
            f"{name}_scale_inv: expected shape [{experts}, {blocks}, columns], found {list(scales.shape)}"
        )
    if parts > 1 and blocks > 1 and rows // parts % block_rows:
        raise UnsupportedError(
            f"{name}: a block of scales covers rows of both the gate and the up projection"
        )
    return {"weight": stack, "weight_scale_inv": scales}


def _check(name: str, stack: StoredTensor, experts: int, parts: int) -> None:
    if stack.dtype not in (*FLOAT_TYPES, E4M3):
        raise UnsupportedError(f"{name}: stacked experts of type {stack.dtype} are not supported")
    if len(stack.shape) != 3 or stack.shape[0] != experts or stack.shape[1] % parts:
        rows = "2 * rows" if parts == 2 else "rows"
        raise CheckpointError(
            f"{name}: expected shape [{experts}, {rows}, columns], found {list(stack.shape)}"
        )
