"""The configs of AutoAWQ and llm-awq."""

import re
from dataclasses import dataclass

from halfbyte import _core
from halfbyte.errors import UnsupportedError
from halfbyte.formats.method import Arrays, Method, Scheme, Unpacked
from halfbyte.formats.settings import Settings, first


@dataclass(frozen=True)
class AwqScheme(Scheme):
    packed_name = "qweight"
    side_names = ("qzeros", "scaled_zeros", "scales")

    bits: int
    group_size: int
    packing: _core.AwqPacking

    def __post_init__(self) -> None:
        if self.bits != 4:
            raise UnsupportedError(f"{self.bits}-bit AWQ is not supported, only 4 bits")

    @property
    def layout(self) -> str:
        return f"awq {self.packing.name}"

    def unpack(self, arrays: Arrays, codes: bool) -> Unpacked:
        return _core.unpack_awq({**arrays}, codes, self.group_size, self.packing)


class Awq(Method):
    """`zero_point` is not read: files that set it to false still hold their `qzeros`."""

    def __init__(self, settings: Settings) -> None:
        self._scheme = AwqScheme(
            first(settings.integer("bits", "w_bit"), default=4),
            first(settings.integer("group_size", "q_group_size"), default=128),
            _packing(settings),
        )
        self._dense = settings.names("modules_to_not_convert")

    def scheme(self, module: str | None) -> Scheme:
        return self._scheme

    def quantizes(self, module: str) -> bool | None:
        # AutoAWQ looks for each entry anywhere in the name. Transformers tries it as a regex and as a suffix.
        by_autoawq = any(entry in module for entry in self._dense)
        by_transformers = any(module.endswith(entry) or _matches(entry, module) for entry in self._dense)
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


def _matches(entry: str, module: str) -> bool:
    try:
        return re.match(entry, module) is not None
    except re.error:
        return False
