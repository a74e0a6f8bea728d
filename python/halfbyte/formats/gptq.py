"""The configs of AutoGPTQ, GPTQModel and Transformers."""

import re
from dataclasses import dataclass, replace

from halfbyte import _core
from halfbyte.errors import CheckpointError, UnsupportedError
from halfbyte.formats.method import Arrays, Method, Scheme, Unpacked, checked_bits, default_group_size
from halfbyte.formats.settings import Settings, compile_pattern, first

_VERSIONS = {"gptq": _core.GptqVersion.v1, "gptq_v2": _core.GptqVersion.v2}
_WORD_TYPES = ("int8", "int16", "int32", "int64")


@dataclass(frozen=True)
class GptqScheme(Scheme):
    """The last three fields are what the config states outright, to be checked against the tensors."""

    packed_name = "qweight"
    side_names = ("qzeros", "scales", "g_idx")

    bits: int
    group_size: int | None
    version: _core.GptqVersion
    symmetric: bool = False
    act_order: bool = False
    pack_dtype: str | None = None

    @property
    def layout(self) -> str:
        return f"gptq {self.version.name.replace('_', ' ')}"

    def unpack(self, arrays: Arrays, codes: bool) -> Unpacked:
        group_size = first(self.group_size, default=default_group_size(arrays.get("scales"), group_axis=0))
        matrix, warnings = _core.unpack_gptq(
            {**arrays}, codes, self.bits, group_size, self.version, self.symmetric
        )
        if self.act_order and "g_idx" not in arrays and len(arrays["scales"]) > 1:
            raise CheckpointError("g_idx: this tensor is missing, though desc_act is true")
        if self.pack_dtype not in (None, arrays["qweight"].dtype.name):
            warnings.append(f"pack_dtype is {self.pack_dtype}, but qweight holds {arrays['qweight'].dtype}")
        return matrix, warnings


class Gptq(Method):
    def __init__(self, settings: Settings) -> None:
        self._static_groups = bool(settings.flag("static_groups"))
        self._old_gptqmodel = any(
            re.match(r"gptqmodel:\s*[0-6]\b", name.lower())
            for name in settings.section("meta").names("quantizer")
        )
        bits = checked_bits(settings.integer("bits", "w_bit", "wbits"))
        self._base = self._overridden(GptqScheme(bits, None, _version(settings)), settings)
        self._lm_head = settings.flag("lm_head")
        self._in_block = settings.names("modules_in_block_to_quantize")

        self._dense: list[re.Pattern[str]] = []
        self._overrides: list[tuple[re.Pattern[str], GptqScheme]] = []
        for pattern, overrides in settings.table("dynamic").items():
            if pattern.startswith("-:"):
                self._dense.append(compile_pattern("dynamic", pattern[2:]))
            else:
                scheme = self._overridden(self._base, Settings({f"dynamic[{pattern!r}]": overrides or {}}))
                self._overrides.append((compile_pattern("dynamic", pattern.removeprefix("+:")), scheme))

    def scheme(self, module: str | None) -> Scheme:
        matching = (scheme for pattern, scheme in self._overrides if module and pattern.match(module))
        scheme = next(matching, self._base)
        if self._old_gptqmodel and scheme.bits == 3 and scheme.version == _core.GptqVersion.v1:
            return replace(scheme, version=_core.GptqVersion.v1_legacy_3bit)
        return scheme

    def quantizes(self, module: str) -> bool | None:
        if any(pattern.match(module) for pattern in self._dense):
            return False
        if module == "lm_head":
            return self._lm_head
        return not self._in_block or module.endswith(tuple(self._in_block))

    def _overridden(self, scheme: GptqScheme, settings: Settings) -> GptqScheme:
        pack_dtype = settings.word("pack_dtype") or scheme.pack_dtype
        if pack_dtype not in (None, *_WORD_TYPES):
            raise UnsupportedError(f"pack_dtype {pack_dtype} is not supported, only {', '.join(_WORD_TYPES)}")
        return GptqScheme(
            checked_bits(first(settings.integer("bits", "w_bit", "wbits"), default=scheme.bits)),
            first(settings.integer("group_size", "q_group_size"), default=scheme.group_size),
            scheme.version,
            first(settings.flag("sym"), default=scheme.symmetric),
            first(settings.flag("desc_act"), default=scheme.act_order) and not self._static_groups,
            pack_dtype,
        )


def _version(settings: Settings) -> _core.GptqVersion:
    name = (
        "marlin"
        if settings.flag("is_marlin_format")
        else settings.word("checkpoint_format", "format") or "gptq"
    )
    if name not in _VERSIONS:
        raise UnsupportedError(f"the GPTQ layout {name} is not supported, only gptq and gptq_v2")
    return _VERSIONS[name]
