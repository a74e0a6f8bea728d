"""Experts that are stored as one tensor for each projection, seen as if they were stored one by one."""

from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import NDArray

from halfbyte._arguments import FLOAT_TYPES
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.tensors import StoredTensor

PARTS = ("gate_proj", "up_proj", "down_proj")

# As Transformers 5 holds them, and as Granite's files do. [E, 2I, H] has the gate's rows first.
GATE_UP_STACKS = ("experts.gate_up_proj", "input_linear.weight")
_DOWN_STACKS = ("experts.down_proj", "output_linear.weight")


def unstack(
    tensors: MutableMapping[str, StoredTensor], prefix: str, experts: int, parts: Sequence[str] = PARTS
) -> bool:
    """Replaces the stacks below `prefix` by "experts.N.<part>.weight". Returns whether there were any."""
    found = False
    for names, held in ((GATE_UP_STACKS, parts[:2]), (_DOWN_STACKS, parts[2:])):
        for name in (prefix + name for name in names if prefix + name in tensors):
            stack, found = tensors.pop(name), True
            _check(name, stack, experts, len(held))
            rows = stack.shape[1] // len(held)
            for number in range(experts):
                for index, part in enumerate(held):
                    single = f"{prefix}experts.{number}.{part}.weight"
                    if single in tensors:
                        raise CheckpointError(f"{name} and {single} both hold the same weights")
                    read = partial(_read_rows, stack, number, slice(index * rows, (index + 1) * rows))
                    tensors[single] = StoredTensor(stack.dtype, (rows, stack.shape[2]), read, stack.file)
    return found


def _check(name: str, stack: StoredTensor, experts: int, parts: int) -> None:
    if stack.dtype not in FLOAT_TYPES:
        raise UnsupportedError(f"{name}: stacked experts of type {stack.dtype} are not supported")
    if len(stack.shape) != 3 or stack.shape[0] != experts or stack.shape[1] % parts:
        rows = "2 * rows" if parts == 2 else "rows"
        raise CheckpointError(
            f"{name}: expected shape [{experts}, {rows}, columns], found {list(stack.shape)}"
        )


def _read_rows(stack: StoredTensor, number: int, rows: slice) -> NDArray[Any]:
    return stack.row(number).read()[rows]
