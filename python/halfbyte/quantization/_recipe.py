"""The options of `quantize`, checked and with their defaults filled in."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from decimal import Decimal

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, CheckpointError, blame
from halfbyte.quantization._samples import Sample

METHODS = ("fitted", "gptq", "awq", "rtn")
CALIBRATION_CONTEXT = 512
FEWEST_CALIBRATION_TOKENS = 64

# The default amount of text, for each input of the widest layer and at most.
TOKENS_PER_INPUT = 16
MOST_CALIBRATION_TOKENS = 65536

GROUP_SIZES = (128, 64, 32)

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{1,15})?)\s*([kmgt]i?)?b\s*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Choices:
    """As the caller gave them. None is the default."""

    method: str | None = None
    bits: int | None = None
    group_size: int | None = None
    symmetric: bool | None = None
    act_order: bool | None = None
    calibration: Sample | None = None
    calibration_tokens: int | None = None
    context: int | None = None
    head: str | None = None
    max_size: int | str | None = None

    def given(self, *among: str) -> list[str]:
        names = among or [field.name for field in fields(self)]
        return [name for name in names if getattr(self, name) is not None]

    def beyond_plain_rounding(self) -> list[str]:
        return [name for name in self.given() if (name, self.method) != ("method", "rtn")]


@dataclass(frozen=True)
class Scheme:
    """What one matrix is rounded to."""

    bits: int
    group_size: int
    symmetric: bool
    act_order: bool = False
    nonzero_zeros: bool = False
    fp8: bool = False

    def __str__(self) -> str:
        if self.fp8:
            return "FP8, one scale a row"
        groups = "one group a row" if self.group_size == -1 else f"groups of {self.group_size}"
        zeros = "symmetric" if self.symmetric else "with zero points"
        return f"{self.bits} bits, {groups}, {zeros}{', act-order' if self.act_order else ''}"

    def rule(self, dtype: _core.DType) -> _core.GridRule:
        """`dtype` is the model's."""
        bfloat16 = dtype == _core.DType.bfloat16
        return _core.GridRule(self.bits, self.group_size, self.symmetric, self.nonzero_zeros, bfloat16)

    def rounded(self, place: str, weight: object, dtype: _core.DType) -> _core.QuantizedMatrix:
        """`place` names the weight's file and module in an error."""
        with blame(CheckpointError, f"{place}."):
            if self.fp8:
                return _core.round_to_fp8(weight, dtype == _core.DType.bfloat16)
            return _core.round_to_nearest(weight, self.rule(dtype))

    def applied_to(self, dense: _core.WeightFormat) -> _core.WeightFormat:
        inputs = dense.in_features
        group_size = inputs if self.group_size == -1 else self.group_size
        zeros = _core.ZeroKind.symmetric if self.symmetric else _core.ZeroKind.integer
        ordered = inputs if self.act_order and group_size < inputs else 0
        element = _core.Element.e4m3 if self.fp8 else _core.Element[f"int{self.bits}"]
        return _core.WeightFormat(
            dense.out_features, inputs, element, group_size, zeros, ordered, fp8_inputs=self.fp8
        )


class Recipe:
    """How a dense model, whose blocks' layers have `widths` inputs, is to be quantized for `format`."""

    def __init__(self, choices: Choices, format: str, widths: Collection[int], max_context: int) -> None:
        self.scheme = _fp8_scheme(choices) if format == "fp8" else _integer_scheme(choices, format, widths)
        self.method = _method(choices, self.scheme)
        self.max_size = None if choices.max_size is None else _max_size(choices, format, self.method)
        self.head_bits = _arguments.choice("head", choices.head, _arguments.BITS)
        if self.max_size and not self.head_bits:
            self.head_bits = 8

        usual_tokens = min(TOKENS_PER_INPUT * max(widths), MOST_CALIBRATION_TOKENS)
        tokens = usual_tokens if choices.calibration_tokens is None else choices.calibration_tokens
        self.calibration_tokens = _arguments.whole_number(
            "calibration_tokens", tokens, FEWEST_CALIBRATION_TOKENS
        )
        context = min(CALIBRATION_CONTEXT, max_context) if choices.context is None else choices.context
        self.context = _arguments.whole_number("context", context, 2, max_context)

    def __str__(self) -> str:
        if self.max_size:
            return f"{self.method}, 4 and 8 bits within {self.max_size / 1e6:g} MB"
        return (
            f"{self.method}, {self.scheme}{f', the head in {self.head_bits} bits' if self.head_bits else ''}"
        )

    def scheme_of(self, bits: int, dense: _core.WeightFormat) -> Scheme:
        """For a head or an embedding, with the groups that `load` would give it."""
        group_size = _core.rounded_format(dense.out_features, dense.in_features, bits).group_size
        symmetric = (
            self.scheme.symmetric if bits == self.scheme.bits else bits == 8 or self.scheme.nonzero_zeros
        )
        return replace(self.scheme, bits=bits, group_size=group_size, symmetric=symmetric, act_order=False)


def _fp8_scheme(choices: Choices) -> Scheme:
    for name in choices.beyond_plain_rounding():
        raise ArgumentError(f"{name}: the format fp8 is plain rounding of the blocks, and has no options")
    return Scheme(8, -1, symmetric=True, fp8=True)


def _integer_scheme(choices: Choices, format: str, widths: Collection[int]) -> Scheme:
    bits = _arguments.whole_number("bits", 4 if choices.bits is None else choices.bits, 1)
    if bits not in (4, 8):
        raise ArgumentError(f"bits: expected 4 or 8, found {bits}")
    # The fast GPTQ kernels of other engines take only symmetric files.
    symmetric = bits == 8 or format == "gptq" if choices.symmetric is None else bool(choices.symmetric)
    group_size = _group_size(choices.group_size, widths)
    return Scheme(bits, group_size, symmetric, bool(choices.act_order), nonzero_zeros=format == "gptq")


def _method(choices: Choices, scheme: Scheme) -> str:
    method, about_text = choices.method, choices.given("calibration", "calibration_tokens", "context")
    if method is None:
        # At 8 bits there is too little to gain for the minutes that calibration takes.
        method = "rtn" if scheme.bits == 8 and not about_text and not scheme.act_order else "fitted"
    if method not in METHODS:
        raise ArgumentError(f"method: expected fitted, gptq, awq or rtn, found {method!r}")
    if method == "rtn" and about_text:
        raise ArgumentError(f"{about_text[0]}: is for the calibrated methods; rtn reads no text")
    if scheme.act_order and method not in ("fitted", "gptq"):
        raise ArgumentError(f"act_order: is for the methods fitted and gptq, not for {method}")
    return method


def _max_size(choices: Choices, format: str, method: str) -> int:
    for name in choices.given("bits", "group_size", "act_order"):
        raise ArgumentError(f"{name}: max_size chooses each layer's bits and groups; leave one of them out")
    if format != "compressed-tensors":
        raise ArgumentError(
            f"max_size: needs the format compressed-tensors, which can mix widths, not {format}"
        )
    if method == "rtn":
        raise ArgumentError("max_size: needs a calibrated method to tell which layers matter, not rtn")
    size = choices.max_size
    if isinstance(size, str):
        if not (found := _SIZE.fullmatch(size)):
            raise ArgumentError(f"max_size: expected a size such as 103MB, 4.5GB or 8GiB, found {size!r:.40}")
        prefix = (found[2] or "").lower()
        unit = (1024 if prefix.endswith("i") else 1000) ** ("kmgt".index(prefix[0]) + 1 if prefix else 0)
        size = int(Decimal(found[1]) * unit)
    return _arguments.whole_number("max_size", size, 1)


def _group_size(size: int | None, widths: Collection[int]) -> int:
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if size is not None:
        size = _arguments.whole_number("group_size", size, -1)
        if size == -1 or (size >= 8 and not any(width % size for width in widths)):
            return size
    elif fitting:
        return fitting[0]
    inputs = " and ".join(map(str, sorted(widths)))
    example = f", such as {fitting[0]}" if fitting else ""
    found = "none of 128, 64 and 32 is" if size is None else f"found {size}"
    raise ArgumentError(
        f"group_size: expected -1, or a divisor from 8 up of {inputs} inputs{example}; {found}"
    )
