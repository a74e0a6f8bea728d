"""The configs of AutoAWQ and llm-awq."""

import re
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.method import Arrays, Method, Parsed, Scheme
from halfbyte._formats.settings import Settings, first


@dataclass(frozen=True)
class AwqScheme(Scheme):
    packed_name = "qweight"
    side_names = ("qzeros", "scaled_zeros", "scales", "g_idx")

    bits: int
    group_size: int
    packing: _core.AwqPacking

    def __post_init__(self) -> None:
        if self.bits != 4:
            raise UnsupportedError(f"{self.bits}-bit AWQ is not supported, only 4 bits")

    @property
    def layout(self) -> str:
        return f"awq {self.packing.name}"

    def parse(self, arrays: Arrays) -> Parsed:
        layer, warnings = _core.parse_awq({**arrays}, self.group_size, self.packing)
        inputs = layer.format.in_features
        if "g_idx" in arrays and not np.array_equal(
            arrays["g_idx"], np.arange(inputs) // layer.format.group_size
        ):
            raise UnsupportedError("g_idx: groups that are out of order are not supported in this layout")
        if warnings and (size := self._fitting_group_size(arrays, inputs)):
            raise CheckpointError(f"{warnings[0]}; set group_size to {size}")
        return layer, warnings

    def _fitting_group_size(self, arrays: Arrays, inputs: int) -> int | None:
        """The one, if any, that agrees with both the shapes and the padding of the scales."""
        for size in range(32, inputs + 1, 32):
            with suppress(CheckpointError):
                if inputs % size == 0 and not _core.parse_awq({**arrays}, size, self.packing)[1]:
                    return size
        return None


class Awq(Method):
    """`zero_point` is not read: files that set it to false still hold their `qzeros`."""

    def __init__(self, settings: Settings) -> None:
        self._scheme = AwqScheme(
            first(settings.integer("bits", "w_bit"), default=4),
            first(settings.integer("group_size", "q_group_size"), default=128),
            _packing(settings),
        )
        self._dense = settings.names("modules_to_not_convert")
        self._has_patterns = not all(re.fullmatch(r"[\w.]*", entry) for entry in self._dense)

    def scheme(self, module: str | None) -> Scheme:
        return self._scheme

    def quantizes(self, module: str) -> bool | None:
        # AutoAWQ looks for each entry anywhere in the name. Transformers tries it as a regex and as a suffix.
        if self._has_patterns:
            return None
        by_autoawq = any(entry in module for entry in self._dense)
        by_transformers = any(module.startswith(entry) or module.endswith(entry) for entry in self._dense)
        return not by_autoawq if by_autoawq == by_transformers else None


def _packing(settings: Settings) -> _core.AwqPacking:
    if settings.word("backend") in ("llm-awq", "llm_awq", "llmawq"):
        return _core.AwqPacking.gemv_fast
    name = settings.word("version", "format") or "gemm"
    if name in ("llm-awq", "llm_awq"):
        return _core.AwqPacking.gemv_fast
    if name not in _core.AwqPacking.__members__:
        raise UnsupportedError(
            f"the AWQ layout {name} is not supported, only gemm, gemv, gemv_fast and llm-awq"
        )
    return _core.AwqPacking[name]
