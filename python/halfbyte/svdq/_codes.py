"""Quantized activations."""

from dataclasses import dataclass
from typing import Any

from halfbyte import _core
from halfbyte._arguments import choice, float_type, real_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_device

CODE_TYPES = dict(_core.CodeType.__members__)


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
    with Call(x, stream) as call:
        arrays = _core.quantize_activations(
            call,
            x,
            choice("type", type, CODE_TYPES),
            None if dtype is None else float_type(dtype),
            real_number("shift", shift),
            smooth,
            down,
            bool(by_reciprocal),
            bool(glu),
            None if device is None else resolve_device(device),
        )
    return ActivationCodes(type, *arrays)
