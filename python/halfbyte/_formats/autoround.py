"""The config of AutoRound's own format, whose tensors are packed as GPTQ or AWQ."""

import re

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.awq import AwqScheme
from halfbyte._formats.gptq import GptqScheme
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.method import Arrays, Method, Parsed, Scheme, checked_bits
from halfbyte._formats.patterns import Patterns
from halfbyte._formats.settings import Settings, first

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


class _GptqScheme(GptqScheme):
    """Names AutoRound's own key as the remedy for a wrong version."""

    def parse(self, arrays: Arrays) -> Parsed:
        try:
            return super().parse(arrays)
        except CheckpointError as error:
            other = "auto_round" if self.version == _core.GptqVersion.v1 else "auto_round:auto_gptq"
            remedy = f"set packing_format to {other}"
            raise CheckpointError(re.sub(r"set checkpoint_format to \w+", remedy, str(error))) from None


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
        self._by_pattern: dict[str, Scheme | None] = {}
        for key, values in settings.table("extra_config").items():
            own = Settings({f"extra_config[{key!r}]": values})
            dense = first(own.integer("bits"), default=0) >= 16
            refuse_features(own, dense)
            scheme = None if dense else self._scheme(own)
            if re.fullmatch(r"[\w.]*", key):
                self._by_name[key] = scheme
            else:
                self._by_pattern[key] = scheme
        self._patterns = Patterns("extra_config", self._by_pattern, "search")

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
        return [self._by_pattern[pattern] for pattern in self._patterns.matching(module)]

    def _scheme(self, own: Settings) -> Scheme:
        """The scheme of `own`, which takes what it lacks from the top level."""
        base = self._settings
        bits = checked_bits(first(own.integer("bits"), default=base.integer("bits")))
        group_size = first(own.integer("group_size"), base.integer("group_size"), default=128)
        if isinstance(self._packing, _core.AwqPacking):
            return AwqScheme(bits, group_size, self._packing)
        symmetric = first(own.flag("sym"), default=base.flag("sym"))
        act_order = bool(base.flag("desc_act") and not base.flag("static_groups"))
        return _GptqScheme(bits, group_size, self._packing, symmetric, act_order)
