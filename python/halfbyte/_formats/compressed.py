"""The config of compressed-tensors, which llm-compressor writes."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar

from halfbyte import _core
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.floats import PER_CHANNEL, PER_TENSOR, Fp8Scheme, Mxfp4Scheme, Nvfp4Scheme, parse_block
from halfbyte._formats.method import Arrays, Method, Parsed, Scheme, checked_bits, default_group_size
from halfbyte._formats.patterns import Patterns
from halfbyte._formats.settings import Settings, first
from halfbyte._formats.tensors import E4M3

_W8A8 = {
    "weights": {"num_bits": 8, "strategy": "channel"},
    "input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True},
}
_FP8_INPUTS = {"input_activations": {"type": "float"}}
_NVFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}
_MXFP4 = {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}
_PRESETS: dict[str, dict[str, Any]] = {
    "W4A16": {"weights": {"num_bits": 4, "symmetric": True}},
    "W4A16_ASYM": {"weights": {"num_bits": 4, "symmetric": False}},
    "W8A16": {"weights": {"num_bits": 8, "symmetric": True}},
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "FP8": {"weights": {"type": "float", "strategy": "tensor"}, **_FP8_INPUTS},
    "FP8_DYNAMIC": {"weights": {"type": "float", "strategy": "channel"}, **_FP8_INPUTS},
    "FP8_BLOCK": {
        "weights": {"type": "float", "strategy": "block", "block_structure": [128, 128]},
        **_FP8_INPUTS,
    },
    "NVFP4": _NVFP4,
    "NVFP4A16": _NVFP4,
    "MXFP4": _MXFP4,
    "MXFP4A16": _MXFP4,
    "UNQUANTIZED": {},
}
_INT8_FORMATS = ("int-quantized", "naive-quantized")


@dataclass(frozen=True)
class CompressedScheme(Scheme):
    packed_name = "weight_packed"
    side_names: ClassVar[tuple[str, ...]] = (
        "weight_scale",
        "weight_shape",
        "weight_zero_point",
        "weight_g_idx",
    )

    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    release: tuple[int, int]
    """Of the writer. Early ones did not record it, which gives (0, 0)."""

    @property
    def layout(self) -> str:
        return "compressed-tensors"

    def parse(self, arrays: Arrays) -> Parsed:
        group_size = first(
            self.group_size, default=default_group_size(arrays.get("weight_scale"), group_axis=1)
        )
        layer, warnings = self._parse(arrays, group_size)
        if self.act_order and "weight_g_idx" not in arrays and group_size != -1:
            raise CheckpointError("weight_g_idx: this tensor is missing, though actorder is group")
        # Releases before 0.10 left out zero points that were all 0.
        if not self.symmetric and "weight_zero_point" not in arrays and self.release >= (0, 10):
            raise CheckpointError("weight_zero_point: this tensor is missing, though symmetric is false")
        if self.symmetric and layer.format.zero_kind != _core.ZeroKind.symmetric:
            raise CheckpointError("weight_zero_point: expected only zeros, since symmetric is true")
        return layer, warnings

    def _parse(self, arrays: Arrays, group_size: int) -> Parsed:
        return _core.parse_compressed({**arrays}, self.bits, group_size, self.release < (0, 18))


@dataclass(frozen=True)
class Int8Scheme(CompressedScheme):
    """Plain int8 weights, under the name of dense ones."""

    packed_name = "weight"
    side_names = ("weight_scale", "weight_zero_point", "weight_g_idx", "input_scale", "input_zero_point")

    inputs: _core.CompressedInputs
    symmetric_inputs: bool

    @property
    def layout(self) -> str:
        kinds = {"unquantized": "int8", "dynamic": "W8A8", "fixed": "static W8A8"}
        return f"compressed-tensors {kinds[self.inputs.name]}"

    def _parse(self, arrays: Arrays, group_size: int) -> Parsed:
        if not self.symmetric_inputs and "input_zero_point" not in arrays and self.release >= (0, 10):
            raise CheckpointError("input_zero_point: this tensor is missing, though symmetric is false")
        return _core.parse_compressed_int8({**arrays}, group_size, self.inputs)


class CompressedTensors(Method):
    code_types = ("int8", E4M3)

    def __init__(self, settings: Settings) -> None:
        sparsity = settings.section("sparsity_config").word("format")
        if settings.raw("sparsity_config") and sparsity != "dense":
            raise UnsupportedError(f"sparse weights (sparsity_config, format {sparsity}) are not supported")

        # A scheme of None is a dense module.
        self._targets: dict[str, Scheme | None] = {}
        for name, group in settings.table("config_groups").items():
            own = Settings(
                {f"config_groups[{name!r}]": _preset(name, group) if isinstance(group, list) else group}
            )
            self._targets.update(dict.fromkeys(own.names("targets"), _scheme(own, settings)))
        self._ignore = set(settings.names("ignore"))
        patterns = (entry[3:] for entry in (*self._targets, *self._ignore) if entry.startswith("re:"))
        self._patterns = Patterns("targets or ignore", sorted(patterns))

    def scheme(self, module: str | None) -> Scheme:
        if module and (scheme := self._targeted(module)):
            return scheme
        schemes = {scheme for scheme in self._targets.values() if scheme}
        if len(schemes) == 1:
            return schemes.pop()
        if schemes and not module:
            raise ArgumentError("name: expected the module's name, since config_groups has several schemes")
        raise CheckpointError("stored quantized, but no entry of config_groups targets it")

    def quantizes(self, module: str) -> bool | None:
        return self._best_match(self._ignore, module) is None and self._targeted(module) is not None

    def _targeted(self, module: str) -> Scheme | None:
        target = self._best_match(self._targets, module)
        return None if target is None else self._targets[target]

    def _best_match(self, entries: Container[str], module: str) -> str | None:
        """A full name beats a regex, which beats a class. Among regexes the alphabetically first wins."""
        patterns = [f"re:{pattern}" for pattern in self._patterns.matching(module)]
        class_name = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
        return next((name for name in (module, *patterns, class_name) if name in entries), None)


def _preset(name: str, targets: list[Any]) -> dict[str, Any]:
    if name.upper() not in _PRESETS:
        raise UnsupportedError(
            f"the compressed-tensors preset {name!r} is not supported, only {', '.join(_PRESETS)}"
        )
    return {"targets": targets, **_PRESETS[name.upper()]}


def _scheme(group: Settings, config: Settings) -> Scheme | None:
    quantizes_inputs = bool(group.raw("input_activations"))
    layout = (group.word("format") or config.word("format") or "mixed-precision").replace("_", "-")
    if group.raw("output_activations"):
        raise UnsupportedError("quantized outputs (output_activations) are not supported")
    if group.section("weights").word("type") == "float":
        return _float_scheme(group.section("weights"), group.section("input_activations"), layout)
    if layout == "mixed-precision":
        layout = "int-quantized" if quantizes_inputs else "pack-quantized"
    if "weights" in group and layout not in ("pack-quantized", *_INT8_FORMATS):
        raise UnsupportedError(
            f"the compressed-tensors format {layout} is not supported for integer weights, "
            "only pack-quantized and int-quantized"
        )
    if quantizes_inputs and (layout not in _INT8_FORMATS or "weights" not in group):
        raise UnsupportedError("input_activations are supported only with int-quantized or float weights")
    if "weights" not in group:
        return None

    weights = group.section("weights")
    if (number_type := weights.word("type") or "int") != "int":
        raise UnsupportedError(f"weights of type {number_type} are not supported, only int and float")
    strategy = weights.word("strategy") or "group"
    if strategy not in ("group", "channel", "tensor"):
        raise UnsupportedError(f"the strategy {strategy} is not supported, only group, channel and tensor")
    bits = checked_bits(first(weights.integer("num_bits"), default=8))
    release = re.match(r"(\d{1,4})\.(\d{1,4})", str(config.raw("version")))
    fields = (
        bits,
        weights.integer("group_size") if strategy == "group" else -1,
        first(weights.flag("symmetric"), default=True),
        str(weights.raw("actorder")).lower() in ("group", "dynamic", "true"),
        (int(release[1]), int(release[2])) if release else (0, 0),
    )
    if layout == "pack-quantized":
        return CompressedScheme(*fields)
    if bits != 8:
        raise UnsupportedError(f"{bits}-bit {layout} weights are not supported, only 8 bits")
    if not quantizes_inputs:
        return Int8Scheme(*fields, _core.CompressedInputs.unquantized, symmetric_inputs=True)
    return Int8Scheme(*fields, *_inputs(group.section("input_activations")))


def _float_scheme(weights: Settings, inputs: Settings, layout: str) -> Scheme:
    fp8_inputs = inputs.word("type") == "float" and inputs.integer("num_bits") in (None, 8)
    if weights.flag("symmetric") is False:
        raise UnsupportedError("weights of type float with zero points (symmetric false) are not supported")
    if str(weights.raw("actorder")).lower() in ("group", "dynamic", "true"):
        raise UnsupportedError("weights of type float with actorder group are not supported")
    bits, size = first(weights.integer("num_bits"), default=8), weights.integer("group_size")
    strategy = weights.word("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    scheme: Scheme | None = None
    if bits == 8 and layout in ("float-quantized", "naive-quantized", "mixed-precision"):
        if strategy == "block":
            scheme = Fp8Scheme(
                "compressed-tensors",
                parse_block("block_structure", weights.raw("block_structure")),
                fp8_inputs,
            )
        elif block := {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "group": size and (1, size)}.get(
            strategy
        ):
            scheme = Fp8Scheme("compressed-tensors", block, fp8_inputs)
    elif bits == 4 and strategy in ("group", "tensor_group"):
        if size == 16 and layout in ("nvfp4-pack-quantized", "mixed-precision"):
            scheme = Nvfp4Scheme()
        elif size == 32 and layout in ("mxfp4-pack-quantized", "mixed-precision"):
            scheme = Mxfp4Scheme()
    if scheme is None:
        raise UnsupportedError(
            f"{bits}-bit weights of type float, with the strategy {strategy} and group_size {size}, are not "
            f"supported in the format {layout}; only FP8, NVFP4 and MXFP4 are"
        )
    return scheme


def _inputs(inputs: Settings) -> tuple[_core.CompressedInputs, bool]:
    """How they are quantized, and whether that is symmetric."""
    number_type = f"{inputs.word('type') or 'int'}{first(inputs.integer('num_bits'), default=8)}"
    if number_type != "int8":
        raise UnsupportedError(f"input_activations of type {number_type} are not supported, only int8")
    dynamic = first(inputs.flag("dynamic"), default=False)
    symmetric = first(inputs.flag("symmetric"), default=True)
    strategy = inputs.word("strategy") or ("token" if dynamic else "tensor")
    if strategy != ("token" if dynamic else "tensor") or (dynamic and not symmetric):
        kind = f"{'dynamic' if dynamic else 'static'} {'symmetric' if symmetric else 'asymmetric'}"
        raise UnsupportedError(
            f"{kind} input_activations per {strategy} are not supported, "
            "only dynamic symmetric ones per token and static ones per tensor"
        )
    return _core.CompressedInputs.dynamic if dynamic else _core.CompressedInputs.fixed, symmetric
