"""Turns named choices into what the compiled library takes."""

from collections.abc import Mapping

from halfbyte import _core
from halfbyte._arguments import choice as choice
from halfbyte._arguments import dtype_name, optional_string
from halfbyte._calls import Call
from halfbyte._devices import resolve_device
from halfbyte.errors import ArgumentError

ROUTES = {
    "auto": _core.Activations.automatic,
    "float": _core.Activations.floating,
    "int8": _core.Activations.int8,
    "fp8": _core.Activations.fp8,
    "int4": _core.Activations.int4,
}
FLOAT_TYPES = dict(_core.DType.__members__)
LAYER_TYPES = {name: FLOAT_TYPES[name] for name in ("float16", "bfloat16")}


def float_type(dtype: object, choices: Mapping[str, _core.DType] = FLOAT_TYPES) -> _core.DType:
    """From its name, or from a type of NumPy or PyTorch."""
    return choice("dtype", dtype_name(dtype), choices)


def layer_options(device: object, activations: str, kernel: str | None = None) -> _core.LinearOptions:
    kernel = optional_string("kernel", kernel)
    route = choice("activations", activations, ROUTES)
    return _core.LinearOptions(resolve_device(device), route, kernel=kernel or "")


def check_input(call: Call, width: int | None = None) -> None:
    if width is not None and call.shape[-1] != width:
        raise ArgumentError(f"x: expected shape [..., {width}], found {list(call.shape)}")
    if call.dtype not in FLOAT_TYPES:
        raise ArgumentError(f"x: expected {' or '.join(FLOAT_TYPES)}, found {call.dtype}")
