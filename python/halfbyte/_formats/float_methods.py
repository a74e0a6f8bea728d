"""The configs of the methods that have only float weights: `fp8`, `mxfp4` and ModelOpt."""

from fnmatch import fnmatchcase

from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.floats import (
    PER_CHANNEL,
    PER_TENSOR,
    Fp8Scheme,
    GptOssScheme,
    ModelOptNvfp4Scheme,
    parse_block,
)
from halfbyte._formats.method import Method, Scheme
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import E4M3

_MODELOPT_SCHEMES: dict[str, Scheme] = {
    "nvfp4": ModelOptNvfp4Scheme(),
    "w4a16_nvfp4": ModelOptNvfp4Scheme(),
    "fp8": Fp8Scheme("ModelOpt", PER_TENSOR),
    "fp8_per_channel_per_token": Fp8Scheme("ModelOpt", PER_CHANNEL),
}


class _FloatMethod(Method):
    def __init__(self, settings: Settings, *skip_keys: str) -> None:
        self._dense = {entry for key in skip_keys for entry in settings.names(key)}
        self._wildcards = [entry for entry in self._dense if "*" in entry]

    def quantizes(self, module: str) -> bool | None:
        """Skip lists leave out heads and routers, so they can only tell that a module is dense."""
        listed = module in self._dense or any(fnmatchcase(module, entry) for entry in self._wildcards)
        return False if listed else None


class Fp8(_FloatMethod):
    code_types = (E4M3,)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, "modules_to_not_convert", "ignored_layers")
        for key, known in (
            ("fmt", ("e4m3", "float8_e4m3fn")),
            ("scale_fmt", ("float", "ue8m0")),
            ("expert_dtype", ("fp8",)),
            ("activation_scheme", ("dynamic", "static")),
        ):
            if (value := settings.word(key)) not in (None, *known):
                raise UnsupportedError(f"the {key} {value} is not supported, only {' and '.join(known)}")
        block = settings.raw("weight_block_size")
        self._scheme = Fp8Scheme("", None if block is None else parse_block("weight_block_size", block))

    def scheme(self, module: str | None) -> Scheme:
        return self._scheme


class Mxfp4(_FloatMethod):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, "modules_to_not_convert")

    def scheme(self, module: str | None) -> Scheme:
        return GptOssScheme()


class ModelOpt(_FloatMethod):
    """`config_groups` is not read: it repeats `quant_algo` in the words of compressed-tensors."""

    code_types = (E4M3, "uint8")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, "exclude_modules", "ignore")
        self._mixed = settings.word("quant_algo") == "mixed_precision"
        self._scheme = None if self._mixed else _modelopt_scheme(settings)
        self._layers = {
            name: _modelopt_scheme(Settings({f"quantized_layers[{name!r}]": layer}))
            for name, layer in (settings.table("quantized_layers") if self._mixed else {}).items()
        }

    def scheme(self, module: str | None) -> Scheme:
        if self._mixed and not module:
            raise ArgumentError("name: expected the module's name, since quant_algo is MIXED_PRECISION")
        scheme = self._scheme
        while module and not scheme:  # An entry may name all of a block's experts.
            scheme, module = self._layers.get(module), module.rpartition(".")[0]
        if not scheme:
            raise CheckpointError("stored quantized, but the config has no quant_algo for it")
        return scheme


def _modelopt_scheme(settings: Settings) -> Scheme | None:
    """None if only the cache is quantized."""
    if (algorithm := settings.word("quant_algo")) is None:
        return None
    if algorithm not in _MODELOPT_SCHEMES:
        known = ", ".join(_MODELOPT_SCHEMES).upper()
        raise UnsupportedError(f"the quant_algo {algorithm.upper()} is not supported, only {known}")
    for key in ("pre_quant_scale", "has_zero_point"):
        if settings.flag(key):
            raise UnsupportedError(f"{key} is not supported")
    scheme = _MODELOPT_SCHEMES[algorithm]
    if scheme.bits == 4 and (size := settings.integer("group_size")) not in (None, 16):
        raise UnsupportedError(f"NVFP4 with a group_size of {size} is not supported, only 16")
    return scheme
