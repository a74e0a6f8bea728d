"""The options of `load` that every model family takes."""

from collections.abc import Callable

from halfbyte import _core
from halfbyte._arguments import dtype_name
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte.errors import ArgumentError

_BITS = {None: 0, "int4": 4, "int8": 8}

Progress = Callable[[int, int], None]


def _bits(name: str, width: object) -> int:
    if not isinstance(width, str | None) or width not in _BITS:
        raise ArgumentError(f"{name}: expected None, int8 or int4, found {width!r}")
    return _BITS[width]


def _dtype(name: str, dtype: object, expected: str) -> _core.DType | None:
    if dtype is None:
        return None
    text = dtype_name(dtype)
    if text not in _core.DType.__members__:
        raise ArgumentError(f"{name}: expected {expected}, found {dtype!r}")
    return _core.DType[text]


def model_options(
    device: object,
    dtype: object,
    weights: str | None,
    kv_cache: str | None,
    activations: str,
    head: str | None = None,
    state_dtype: object = None,
) -> _core.ModelOptions:
    options = _core.ModelOptions()
    options.weight_bits = _bits("weights", weights)
    options.head_bits = _bits("head", head)
    options.kv_cache_bits = _bits("kv_cache", kv_cache)
    options.device = resolve_device(device)
    options.activations = resolve_activations(activations)
    options.dtype = _dtype("dtype", dtype, "float32, float16 or bfloat16")
    options.state_dtype = _dtype("state_dtype", state_dtype, "float32 or float16")
    return options
