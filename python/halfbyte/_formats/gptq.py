"""The configs of AutoGPTQ, GPTQModel and Transformers."""

import re
from dataclasses import dataclass, replace

import numpy as np

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.method import Arrays, Method, Parsed, Scheme, checked_bits, default_group_size
from halfbyte._formats.patterns import Patterns
from halfbyte._formats.settings import Settings, first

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
    symmetric: bool | None = None
    act_order: bool = False
    pack_dtype: str | None = None

    @property
    def layout(self) -> str:
        return f"gptq {self.version.name.replace('_', ' ')}"

    def parse(self, arrays: Arrays) -> Parsed:
        group_size = first(self.group_size, default=default_group_size(arrays.get("scales"), group_axis=0))
        # Every writer's default is symmetric, so a config without `sym` has its version checked too.
        layer, warnings = _core.parse_gptq(
            {**arrays}, self.bits, group_size, self.version, self.symmetric is not False
        )
        if self.symmetric is None:
            warnings = [message for message in warnings if not message.startswith("sym is true")]
        elif self.symmetric and layer.format.zero_kind != _core.ZeroKind.symmetric and _is_filler(arrays):
            raise CheckpointError(
                f"qzeros: sym is true, but it repeats a pattern that does not read as {2 ** (self.bits - 1)}"
                + ("; meta.quantizer must name the release of GPTQModel that wrote it" * (self.bits == 3))
            )
        if self.act_order and "g_idx" not in arrays and len(arrays["scales"]) > 1:
            raise CheckpointError("g_idx: this tensor is missing, though desc_act is true")
        if self.pack_dtype not in (None, arrays["qweight"].dtype.name):
            warnings.append(f"pack_dtype is {self.pack_dtype}, but qweight holds {arrays['qweight'].dtype}")
        return layer, warnings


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

        self._dense: set[str] = set()
        self._overrides: dict[str, GptqScheme] = {}
        for pattern, overrides in settings.table("dynamic").items():
            if pattern.startswith("-:"):
                self._dense.add(pattern[2:])
            else:
                own = Settings({f"dynamic[{pattern!r}]": overrides or {}})
                refuse_features(own)
                self._overrides.setdefault(pattern.removeprefix("+:"), self._overridden(self._base, own))
        self._patterns = Patterns("dynamic", [*self._overrides, *sorted(self._dense)])

    def scheme(self, module: str | None) -> Scheme:
        matching = self._patterns.matching(module) if module else []
        scheme = next((self._overrides[each] for each in matching if each in self._overrides), self._base)
        if self._old_gptqmodel and scheme.bits == 3 and scheme.version == _core.GptqVersion.v1:
            return replace(scheme, version=_core.GptqVersion.v1_legacy_3bit)
        return scheme

    def quantizes(self, module: str) -> bool | None:
        if self._dense.intersection(self._patterns.matching(module)):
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


def _is_filler(arrays: Arrays) -> bool:
    """Whether the zero points owe nothing to the weights. Equal fields repeat every 3 words at any width."""
    words = arrays["qzeros"].ravel()
    return len(words) > 3 and np.array_equal(words[3:], words[:-3])


def _version(settings: Settings) -> _core.GptqVersion:
    keys = ["checkpoint_format", "format"]
    # GPTQModel takes `version` for a third name of the layout. Other tools put their release there.
    if str(settings.raw("version")).lower().startswith(("gptq", "marlin", "bitblas")):
        keys.append("version")
    name = "marlin" if settings.flag("is_marlin_format") else settings.word(*keys) or "gptq"
    if name not in _VERSIONS:
        raise UnsupportedError(f"the GPTQ layout {name} is not supported, only gptq and gptq_v2")
    return _VERSIONS[name]
