"""`halfbyte.quantized_matmul` as an operator."""

from typing import Any

from halfbyte._vecquant import quantized_matmul
from halfbyte.torch._library import define


def _run(x: Any, codes: Any, scales: Any, zeros: Any, out: Any, g_idx: Any = None, **options: Any) -> None:
    quantized_matmul(x, codes, scales, zeros, out=out, g_idx=g_idx, **options)


define(
    "quantized_matmul(Tensor x, Tensor codes, Tensor scales, Tensor zeros, Tensor(a!) out, "
    'Tensor? g_idx=None, *, str scales_per, int bits=8, str packed_along="n", bool packed_zeros=False, '
    "int zero_offset=0, bool accumulate=False) -> ()",
    _run,
    lambda *tensors, **options: None,
)
