"""The 13 functions of Qwen-1's extension `cache_autogptq_cuda_256`, as layouts of `quantized_matmul`.

    from halfbyte.compat import qwen as cache_autogptq_cuda_256

Each adds its product into `mul` and returns nothing. They are right at every shape, on the CPU and on a GPU.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from halfbyte._arguments import dtype_name
from halfbyte._arrays import library_of
from halfbyte._errors import ArgumentError
from halfbyte._vecquant import quantized_matmul

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_NAMES = {"x": "vec", "codes": "mat", "out": "mul"}


@dataclass(frozen=True)
class _Layout:
    scales_per: Literal["column", "row", "group"]
    bits: int
    mat_dtype: Literal["uint8", "int32"]  # With int32 the zeros are int32 too; with uint8 they are floats.
    packed_along: Literal["n", "k"]
    packed_zero_offset: int | None = None  # What is added to packed zeros, if there can be any.

    def add(self, vec: Any, mat: Any, mul: Any, scales: Any, zeros: Any, g_idx: Any = None) -> None:
        grouped = self.scales_per == "group"
        rank = 2 if grouped else 4
        vec, total = _operand("vec", vec, _FLOATS, rank), _operand("mul", mul, _FLOATS, rank)
        mat = _operand("mat", mat, (self.mat_dtype,), rank)
        rank = 2 if grouped else 3
        scales = _operand("scales", scales, _FLOATS, rank)
        zeros = _operand("zeros", zeros, ("int32",) if self.mat_dtype == "int32" else _FLOATS, rank)
        offset = self.packed_zero_offset if grouped or zeros.shape[-1] != mul.shape[-1] else None
        try:
            quantized_matmul(
                vec,
                mat,
                scales,
                zeros,
                out=total,
                scales_per=self.scales_per,
                bits=self.bits,
                packed_along=self.packed_along,
                g_idx=g_idx,
                packed_zeros=offset is not None,
                zero_offset=offset or 0,
                accumulate=True,
            )
        except ArgumentError as error:
            message = re.sub(r"\b(x|codes|out)\b", lambda name: _NAMES[name[0]], str(error))
            raise ArgumentError(message) from None
        if total is not mul:
            _detached(mul)[...] = total


def _operand(name: str, array: Any, dtypes: tuple[str, ...], rank: int) -> Any:
    """`array` itself, unless it is float64 or is a table of three axes with a fourth of size 1."""
    if library_of(array) is None:
        raise ArgumentError(f"{name}: expected a NumPy, PyTorch or CuPy array, found {type(array).__name__}")
    if (dtype := dtype_name(getattr(array.dtype, "type", array.dtype))) not in dtypes:
        raise ArgumentError(f"{name}: expected {' or '.join(dtypes)}, found {dtype}")
    if rank == 3 and array.shape[3:] == (1,):
        array = array[..., 0]
    if array.ndim != rank:
        raise ArgumentError(f"{name}: expected {rank} axes, found shape {list(array.shape)}")
    if dtype != "float64":
        return array
    return array.astype("float32") if hasattr(array, "astype") else array.detach().float()


def _detached(array: Any) -> Any:
    return array.detach() if hasattr(array, "detach") else array


def _batched(name: str, layout: _Layout) -> Callable[[Any, Any, Any, Any, Any], None]:
    def function(vec: Any, mat: Any, mul: Any, scales: Any, zeros: Any) -> None:
        layout.add(vec, mat, mul, scales, zeros)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"Adds `vec` [B, H, M, K] times the {layout.bits}-bit codes in `mat` into `mul` [B, H, M, N], with a "
        f"scale and a zero for each {layout.scales_per} of codes."
    )
    return function


def vecquant8matmul(vec: Any, mat: Any, mul: Any, scales: Any, zeros: Any, g_idx: Any) -> None:
    """Adds `vec` [M, K] times an 8-bit GPTQ matrix of the first format into `mul` [M, N]."""
    _Layout("group", 8, "int32", "k", packed_zero_offset=1).add(vec, mat, mul, scales, zeros, g_idx)


# Query times keys.
vecquant8matmul_batched = _batched(
    "vecquant8matmul_batched", _Layout("column", 8, "int32", "k", packed_zero_offset=1)
)
vecquant4matmul_batched = _batched(
    "vecquant4matmul_batched", _Layout("column", 4, "int32", "k", packed_zero_offset=0)
)
vecquant8matmul_batched_old = _batched("vecquant8matmul_batched_old", _Layout("column", 8, "uint8", "k"))
vecquant4matmul_batched_old = _batched("vecquant4matmul_batched_old", _Layout("column", 4, "uint8", "k"))
vecquant8matmul_batched_faster = _batched(
    "vecquant8matmul_batched_faster", _Layout("column", 8, "uint8", "k")
)
vecquant8matmul_batched_faster_old = _batched(
    "vecquant8matmul_batched_faster_old", _Layout("column", 8, "uint8", "k")
)

# Probabilities times values. Despite "column" in the names, the scales belong to the summed rows.
vecquant8matmul_batched_column_compression = _batched(
    "vecquant8matmul_batched_column_compression", _Layout("row", 8, "int32", "n")
)
vecquant4matmul_batched_column_compression = _batched(
    "vecquant4matmul_batched_column_compression", _Layout("row", 4, "int32", "n")
)
vecquant8matmul_batched_column_compression_old = _batched(
    "vecquant8matmul_batched_column_compression_old", _Layout("row", 8, "uint8", "k")
)
vecquant4matmul_batched_column_compression_old = _batched(
    "vecquant4matmul_batched_column_compression_old", _Layout("row", 4, "uint8", "k")
)
vecquant8matmul_batched_column_compression_faster = _batched(
    "vecquant8matmul_batched_column_compression_faster", _Layout("row", 8, "uint8", "k")
)
vecquant8matmul_batched_column_compression_faster_old = _batched(
    "vecquant8matmul_batched_column_compression_faster_old", _Layout("row", 8, "uint8", "k")
)

__all__ = [
    "vecquant4matmul_batched",
    "vecquant4matmul_batched_column_compression",
    "vecquant4matmul_batched_column_compression_old",
    "vecquant4matmul_batched_old",
    "vecquant8matmul",
    "vecquant8matmul_batched",
    "vecquant8matmul_batched_column_compression",
    "vecquant8matmul_batched_column_compression_faster",
    "vecquant8matmul_batched_column_compression_faster_old",
    "vecquant8matmul_batched_column_compression_old",
    "vecquant8matmul_batched_faster",
    "vecquant8matmul_batched_faster_old",
    "vecquant8matmul_batched_old",
]
