"""GEMMs with matrices of 8- or 4-bit codes that are read where they lie."""

from typing import Any, Literal, TypeVar

from halfbyte import _core
from halfbyte._arguments import INT32_MAX, choice, whole_number
from halfbyte._calls import Call

_Array = TypeVar("_Array")


def quantized_matmul(
    x: Any,
    codes: Any,
    scales: Any,
    zeros: Any,
    *,
    out: _Array,
    scales_per: Literal["column", "row", "group"],
    bits: int = 8,
    packed_along: Literal["n", "k"] = "n",
    g_idx: Any = None,
    packed_zeros: bool = False,
    zero_offset: int = 0,
    accumulate: bool = False,
    stream: object = None,
) -> _Array:
    """Writes `x @ (scale * (code - (zero + zero_offset)))` to `out`, and returns `out`.

    The arrays are NumPy, PyTorch or CuPy, contiguous and on one device. They have the same leading axes, of
    which there are at most two. Nothing is copied, and sums are float32.

    Args:
        x: [..., M, K], of float32, float16 or bfloat16.
        codes: uint8 or int32 [..., K, N], with one of these axes divided by the fields of an element and
            rounded up. Fields are unsigned, lowest first.
        scales: Floats: [..., N] per column, [..., K] per row, [..., G, N] per group.
        zeros: Floats or int32, shaped as `scales`.
        out: Floats [..., M, N].
        scales_per: Which codes share a scale and a zero.
        bits: 8 or 4.
        packed_along: The axis whose neighbours share an element of `codes`.
        g_idx: int32 [K], the group of each row. A value out of range is an error on the CPU, and makes `out`
            NaN on a GPU.
        packed_zeros: `zeros` is int32, with fields of `bits` bits along its last axis.
        zero_offset: Added to every zero: 1 for GPTQ's first format.
        accumulate: Adds the product to what `out` holds.
        stream: Where a GPU queues the work; by default the current stream of the library of `out`.
    """
    with Call(out, stream) as call:
        _core.quantized_matmul(
            call,
            *(x, codes, scales, zeros, g_idx, out),
            scales_per=choice("scales_per", scales_per, _core.ScalesPer.__members__),
            bits=whole_number("bits", bits, 0),
            packed_along=choice("packed_along", packed_along, _core.PackedAlong.__members__),
            packed_zeros=bool(packed_zeros),
            zero_offset=whole_number("zero_offset", zero_offset, -INT32_MAX),
            accumulate=bool(accumulate),
        )
    return out
