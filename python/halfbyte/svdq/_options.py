"""Turns named choices into what the compiled library takes."""

from collections.abc import Mapping
from typing import TypeVar

from halfbyte import _core
from halfbyte._calls import Call
from halfbyte._devices import resolve_device
from halfbyte.errors import ArgumentError

_Value = TypeVar("_Value")

ROUTES = {
    "auto": _core.Activations.automatic,
    "float": _core.Activations.floating,
    "int8": _core.Activations.int8,
    "fp8": _core.Activations.fp8,
    "int4": _core.Activations.int4,
}
FLOAT_TYPES = dict(_core.DType.__members__)
LAYER_TYPES = {name: FLOAT_TYPES[name] for name in ("float16", "bfloat16")}


def choice(name: str, value: object, choices: Mapping[str, _Value]) -> _Value:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name}: expected {' or '.join(choices)}, found {value!r}")
    return choices[value]


def float_type(dtype: object, choices: Mapping[str, _core.DType] = FLOAT_TYPES) -> _core.DType:
    """From its name, or from a type of NumPy or PyTorch."""
    return choice("dtype", str(getattr(dtype, "__name__", dtype)).removeprefix("torch."), choices)


def layer_options(device: object, activations: str, kernel: str | None = None) -> _core.LinearOptions:
    if not isinstance(kernel, str | None):
        raise ArgumentError(f"kernel: expected a string or None, found {type(kernel).__name__}")
    route = choice("activations", activations, ROUTES)
    return _core.LinearOptions(resolve_device(device), route, kernel=kernel or "")


def check_input(call: Call, width: int | None = None) -> None:
    if width is not None and call.shape[-1] != width:
        raise ArgumentError(f"x: expected shape [..., {width}], found {list(call.shape)}")
    if call.dtype not in FLOAT_TYPES:
        raise ArgumentError(f"x: expected {' or '.join(FLOAT_TYPES)}, found {call.dtype}")
