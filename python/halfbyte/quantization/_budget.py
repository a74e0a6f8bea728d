"""Shares a size out among a model's layers."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from halfbyte import _core
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.tensors import E4M3, E8M0, KNOWN_DTYPES
from halfbyte._models.families import Source
from halfbyte._models.options import Progress
from halfbyte.quantization._blockwise import Reader, Windows, blockwise, reader
from halfbyte.quantization._recipe import GROUP_SIZES, Scheme

Unit = tuple[str, ...]
"""Modules that other engines run as one layer, so that they must have one scheme."""

TRIAL_TOKENS = 1024

# The squared error of rounding normally distributed weights, by bits and group size, in units of 1e-3 of
# their variance.
_ERRORS = {(4, 128): 9.0, (4, 64): 7.7, (4, 32): 6.2, (8, 128): 0.04, (8, 64): 0.035, (8, 32): 0.03}

_BLOCK = re.compile(r"\.(\d+)\.")


def file_bytes(name: str, tensor_bytes: int) -> int:
    """At least what a tensor adds to a safetensors file, with its entry in the header."""
    return tensor_bytes + len(name.encode()) + 128


def copied_bytes(checkpoint: Checkpoint, names: Iterable[str]) -> int:
    """Refuses a tensor that could not be copied."""
    total = 0
    for name in names:
        tensor = checkpoint.tensors[name]
        if tensor.dtype not in (*KNOWN_DTYPES, E4M3, E8M0):
            raise UnsupportedError(f"{tensor.file}: {name}: tensors of type {tensor.dtype} are not supported")
        total += file_bytes(name, math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize)
    return total


def stored_bytes(module: str, stored: _core.WeightFormat, dtype: _core.DType) -> int:
    """Of a quantized matrix in compressed-tensors. The other formats differ little."""
    rows, groups = stored.out_features, math.ceil(stored.in_features / stored.group_size)
    sizes = [
        rows * 4 * math.ceil(stored.in_features * stored.bits / 32),
        rows * groups * (4 if dtype == _core.DType.float32 else 2),
        16,
    ]
    if stored.zero_kind == _core.ZeroKind.integer:
        sizes.append(groups * 4 * math.ceil(rows * stored.bits / 32))
    return sum(file_bytes(f"{module}.weight_zero_point", size) for size in sizes)


class Budget:
    """Making it refuses a size that the cheapest schemes exceed. `other_bytes` is all that is in no unit."""

    def __init__(
        self,
        max_size: int,
        other_bytes: int,
        units: Sequence[Unit],
        dense: Mapping[str, _core.WeightFormat],
        usual: Scheme,
        dtype: _core.DType,
    ) -> None:
        self._dtype = dtype
        self._costs: dict[Unit, dict[Scheme, int]] = {}
        for unit in units:
            sizes = [size for size in GROUP_SIZES if not any(dense[name].in_features % size for name in unit)]
            schemes = [replace(usual, group_size=size) for size in sizes] + [Scheme(8, sizes[0], True)]
            self._costs[unit] = {
                scheme: sum(stored_bytes(name, scheme.applied_to(dense[name]), dtype) for name in unit)
                for scheme in schemes
            }
        self._cheapest = {unit: next(iter(costs)) for unit, costs in self._costs.items()}
        least = other_bytes + sum(self._costs[unit][scheme] for unit, scheme in self._cheapest.items())
        if least > max_size:
            raise ArgumentError(
                f"max_size: this model needs at least {math.ceil(least / 1e5) / 10:g} MB, "
                f"found {max_size / 1e6:g} MB"
            )
        self._spare_bytes = max_size - least

    def schemes(
        self, source: Source, windows: Windows, device: _core.Device, progress: Progress
    ) -> dict[str, Scheme]:
        """Takes, while any fits, the step up that removes the most error for each of its bytes."""
        weights = self._error_weights(source, windows, device, progress)
        chosen, spare = dict(self._cheapest), self._spare_bytes
        while True:
            steps = [
                (weights[unit] * (_error(now) - _error(scheme)) / more, more, unit, scheme)
                for unit, now in chosen.items()
                for scheme, cost in self._costs[unit].items()
                if 0 < (more := cost - self._costs[unit][now]) <= spare
            ]
            if not steps:
                return {name: scheme for unit, scheme in chosen.items() for name in unit}
            _, more, unit, chosen[unit] = max(steps, key=lambda step: step[0])
            spare -= more

    def _error_weights(
        self, source: Source, windows: Windows, device: _core.Device, progress: Progress
    ) -> dict[Unit, float]:
        """How much rounding one unit alone changes its block's output, for each unit of `_ERRORS`."""
        read, weights = reader(source), {}
        hidden = blockwise(source, device, windows[:: max(1, len(windows) * len(windows[0]) // TRIAL_TOKENS)])

        def with_rounded(unit: Unit) -> Reader:
            def read_rounded(name: str) -> object:
                module = name.removesuffix(".weight")
                if module not in unit:
                    return read(name)
                return self._cheapest[unit].rounded(module, read(name), self._dtype)

            return read_rounded

        for block in range(source.config.layers):
            units = [unit for unit in self._costs if _BLOCK.findall(unit[0])[0] == str(block)]
            changes = hidden.compare_next_block(read, [with_rounded(unit) for unit in units])
            for unit, change in zip(units, changes, strict=True):
                weights[unit] = change / _error(self._cheapest[unit])
            progress(block + 1, source.config.layers)
        return weights


def _error(scheme: Scheme) -> float:
    return _ERRORS[scheme.bits, scheme.group_size]
