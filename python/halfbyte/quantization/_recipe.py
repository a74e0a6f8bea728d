"""The options of `quantize`, checked and with their defaults filled in."""

from collections.abc import Collection
from dataclasses import dataclass, fields

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, CheckpointError
from halfbyte.quantization._samples import Sample

METHODS = ("rtn", "gptq", "awq")
CALIBRATION_TOKENS = 65536
CALIBRATION_CONTEXT = 512
FEWEST_CALIBRATION_TOKENS = 64

_GROUP_SIZES = (128, 64, 32)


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

    def given(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]


class Recipe:
    """How a dense model, whose layers have `widths` inputs, is to be quantized for `format`."""

    def __init__(self, choices: Choices, format: str, widths: Collection[int], max_context: int) -> None:
        self.method = _method(choices, format)
        self.bits = _arguments.whole_number("bits", 4 if choices.bits is None else choices.bits, 1)
        if self.bits not in (4, 8):
            raise ArgumentError(f"bits: expected 4 or 8, found {self.bits}")
        self.group_size = _group_size(choices.group_size, widths)
        # The fast GPTQ kernels of other engines take only symmetric files.
        usually_symmetric = self.bits == 8 or format == "gptq"
        self.symmetric = usually_symmetric if choices.symmetric is None else bool(choices.symmetric)
        self.act_order = bool(choices.act_order)
        self._nonzero_zeros = format == "gptq"

        tokens = CALIBRATION_TOKENS if choices.calibration_tokens is None else choices.calibration_tokens
        self.calibration_tokens = _arguments.whole_number(
            "calibration_tokens", tokens, FEWEST_CALIBRATION_TOKENS
        )
        context = min(CALIBRATION_CONTEXT, max_context) if choices.context is None else choices.context
        self.context = _arguments.whole_number("context", context, 2, max_context)

    def __str__(self) -> str:
        groups = "one group a row" if self.group_size == -1 else f"groups of {self.group_size}"
        zeros = "symmetric" if self.symmetric else "with zero points"
        return f"{self.method}, {self.bits} bits, {groups}, {zeros}{', act-order' if self.act_order else ''}"

    def rule(self, dtype: _core.DType) -> _core.GridRule:
        """`dtype` is the model's."""
        bfloat16 = dtype == _core.DType.bfloat16
        return _core.GridRule(self.bits, self.group_size, self.symmetric, self._nonzero_zeros, bfloat16)

    def rounded(self, place: str, weight: object, dtype: _core.DType) -> _core.QuantizedMatrix:
        """`place` names the weight's file and module in an error."""
        try:
            return _core.round_to_nearest(weight, self.rule(dtype))
        except ArgumentError as error:
            raise CheckpointError(f"{place}.{error}") from None

    def applied_to(self, dense: _core.WeightFormat) -> _core.WeightFormat:
        inputs = dense.in_features
        group_size = inputs if self.group_size == -1 else self.group_size
        zeros = _core.ZeroKind.symmetric if self.symmetric else _core.ZeroKind.integer
        ordered = inputs if self.act_order and group_size < inputs else 0
        element = _core.Element[f"int{self.bits}"]
        return _core.WeightFormat(dense.out_features, inputs, element, group_size, zeros, ordered)


def _method(choices: Choices, format: str) -> str:
    method = choices.method
    if method is None:
        method = "rtn" if choices.calibration is None else "awq" if format == "awq" else "gptq"
    if method not in METHODS:
        raise ArgumentError(f"method: expected rtn, gptq or awq, found {method!r}")
    if method != "rtn" and choices.calibration is None:
        raise ArgumentError(f"calibration: the method {method} needs a sample of text (--calibration FILE)")
    if method == "rtn":
        for name in sorted({"calibration", "calibration_tokens", "context"}.intersection(choices.given())):
            raise ArgumentError(f"{name}: is for the methods gptq and awq; rtn reads no text")
    if choices.act_order and method != "gptq":
        raise ArgumentError(f"act_order: is for the method gptq, not for {method}")
    return method


def _group_size(size: int | None, widths: Collection[int]) -> int:
    fitting = [size for size in _GROUP_SIZES if not any(width % size for width in widths)]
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
