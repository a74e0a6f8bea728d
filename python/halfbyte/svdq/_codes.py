"""Quantized activations."""

from dataclasses import dataclass
from typing import Any

from halfbyte import _core
from halfbyte._arguments import choice, real_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_device
from halfbyte.errors import ArgumentError
from halfbyte.svdq._options import check_input, float_type

CodeFields = tuple[_core.CodeType, object, object, object]


@dataclass(frozen=True, eq=False)
class ActivationCodes:
    """Rows of activations, each value being its code times its group's scale.

    Attributes:
        type: "int4" or "uint4" in groups of 64, "e2m1" in groups of 16, or "int8" or "e4m3" in whole rows.
        codes: uint8 [..., bytes], in whole groups. Of two nibbles, the low one comes first.
        scales: float32 [..., groups].
        low_rank: float32 [..., rank], the down projection of the rows; None at rank 0.
    """

    type: str
    codes: Any
    scales: Any
    low_rank: Any = None


def quantize_activations(
    x: Any,
    type: str = "int4",
    *,
    smooth: Any = None,
    shift: float = 0.0,
    down: Any = None,
    dtype: object = None,
    by_reciprocal: bool = False,
    glu: bool = False,
    device: object = None,
    stream: object = None,
) -> ActivationCodes:
    """Quantizes `(x + shift) / smooth`, and computes `x @ down.T` in the same pass.

    Args:
        x: [..., K].
        type: As in `ActivationCodes`.
        smooth: float32 [K].
        down: [rank, K]; on a GPU, of the type of `x`.
        dtype: What the steps and the scales are rounded to; by default the type of `x`.
        by_reciprocal: For "int4" and "int8": multiplies by the rounded reciprocal of the scale.
        glu: For "int8": quantizes `x[..., 0::2] * gelu(x[..., 1::2])`.
        device: Where it runs; by default where `x` lies. A GPU copies host arrays there and back.
    """
    code_type = choice("type", type, _core.CodeType.__members__)
    with Call("x", x, stream) as call:
        check_input(call)
        if (width := call.shape[-1] // (2 if glu else 1)) == 0:
            raise ArgumentError(
                f"x: expected rows with something to quantize, found shape {list(call.shape)}"
            )
        rank = 0 if down is None else Call("down", down, None).shape[0]
        out = new_codes(call, code_type, width, rank)
        _core.quantize_activations(
            call.rows("x", x),
            export_codes(call, out),
            float_type(call.dtype if dtype is None else dtype),
            real_number("shift", shift),
            call.export("smooth", smooth),
            call.export("down", down),
            bool(by_reciprocal),
            bool(glu),
            call.device if device is None else resolve_device(device),
            call.stream,
            call.allocate,
        )
        return finished_codes(call, out)


def new_codes(call: Call, code_type: _core.CodeType, width: int, rank: int) -> ActivationCodes:
    size, groups = _core.code_sizes(code_type, width)
    low_rank = call.new_rows(rank, "float32") if rank else None
    return ActivationCodes(
        code_type.name, call.new_rows(size, "uint8"), call.new_rows(groups, "float32"), low_rank
    )


def export_codes(call: Call, codes: ActivationCodes) -> CodeFields:
    return (
        choice("type", codes.type, _core.CodeType.__members__),
        call.rows("codes", codes.codes),
        call.rows("scales", codes.scales),
        call.rows("low_rank", codes.low_rank),
    )


def finished_codes(call: Call, codes: ActivationCodes) -> ActivationCodes:
    return ActivationCodes(codes.type, *map(call.result, (codes.codes, codes.scales, codes.low_rank)))
