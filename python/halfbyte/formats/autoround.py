"""The config of AutoRound's own format, whose tensors are packed as GPTQ or AWQ."""

import re

from halfbyte import _core
from halfbyte.errors import UnsupportedError
from halfbyte.formats.awq import AwqScheme
from halfbyte.formats.gptq import GptqScheme
from halfbyte.formats.method import Method, Scheme, checked_bits
from halfbyte.formats.settings import Settings, compile_pattern, first

_PACKINGS: dict[str, _core.GptqVersion | _core.AwqPacking] = {
    "auto": _core.GptqVersion.v1,
    "auto_round:auto_gptq": _core.GptqVersion.v1,
    "auto_round:gptq": _core.GptqVersion.v1,
    "auto_round": _core.GptqVersion.v2,
    "auto_round:gptqmodel": _core.GptqVersion.v2,
    "auto_round:exllamav2": _core.GptqVersion.v2,
    "auto_round:tritonv2": _core.GptqVersion.v2,
    "auto_round:auto_awq": _core.AwqPacking.gemm,
    "auto_round:awq": _core.AwqPacking.gemm,
}


class AutoRound(Method):
    def __init__(self, settings: Settings) -> None:
        # Early releases kept the packing under `backend`, which later became a hint for loaders.
        backend = settings.word("backend") or ""
        packing = settings.word("packing_format") or (backend if backend in _PACKINGS else "auto")
        if packing not in _PACKINGS:
            raise UnsupportedError(f"AutoRound's packing_format {packing} is not supported")
        self._packing = _PACKINGS[packing]
        self._settings = settings
        self._base = self._scheme(settings)
        self._blocks = [
            name.strip() for names in settings.names("block_name_to_quantize") for name in names.split(",")
        ]

        # A scheme of None is a dense module.
        self._by_name: dict[str, Scheme | None] = {}
        self._by_pattern: list[tuple[re.Pattern[str], Scheme | None]] = []
        for key, values in settings.table("extra_config").items():
            own = Settings({f"extra_config[{key!r}]": values})
            scheme = None if first(own.integer("bits"), default=0) >= 16 else self._scheme(own)
            if re.fullmatch(r"[\w.]*", key):
                self._by_name[key] = scheme
            else:
                self._by_pattern.append((compile_pattern("extra_config", key), scheme))

    def scheme(self, module: str | None) -> Scheme:
        entries = self._entries(module) if module else []
        return (entries[0] if entries else None) or self._base

    def quantizes(self, module: str) -> bool | None:
        if entries := self._entries(module):
            return entries[0] is not None
        return not self._blocks or module.startswith(tuple(self._blocks))

    def _entries(self, module: str) -> list[Scheme | None]:
        if module in self._by_name:
            return [self._by_name[module]]
        return [scheme for pattern, scheme in self._by_pattern if pattern.search(module)]

    def _scheme(self, own: Settings) -> Scheme:
        """The scheme of `own`, which takes what it lacks from the top level."""
        base = self._settings
        data_type = own.word("data_type") or base.word("data_type") or "int"
        if data_type not in ("int", "int_sym", "int_asym"):
            raise UnsupportedError(f"AutoRound's data_type {data_type} is not supported, only int")
        if (act_bits := first(own.integer("act_bits"), base.integer("act_bits"), default=16)) < 16:
            raise UnsupportedError(f"quantized activations (act_bits {act_bits}) are not supported")
        bits = checked_bits(first(own.integer("bits"), default=base.integer("bits")))
        group_size = first(own.integer("group_size"), base.integer("group_size"), default=128)
        if isinstance(self._packing, _core.AwqPacking):
            return AwqScheme(bits, group_size, self._packing)
        return GptqScheme(
            bits, group_size, self._packing, first(own.flag("sym"), base.flag("sym"), default=False)
        )
