"""Checks of plain arguments, so that a wrong one is an ArgumentError that names it."""

import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from halfbyte import _core
from halfbyte._errors import ArgumentError

_Value = TypeVar("_Value")

INT32_MAX = 2**31 - 1
FLOAT_TYPES = dict(_core.DType.__members__)
HALF_TYPES = {name: FLOAT_TYPES[name] for name in ("float16", "bfloat16")}
BITS = {None: 0, "int8": 8, "int4": 4}


def whole_number(name: str, value: object, lowest: int, highest: int = INT32_MAX) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not lowest <= int(value) <= highest
    ):
        raise ArgumentError(f"{name}: expected a whole number from {lowest} to {highest}, found {value!r}")
    return int(value)


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name}: expected a number, found {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name}: expected a number that a float can hold, found a larger one") from None


def positive_float32(name: str, value: object) -> float:
    """A number that float32 turns into neither zero nor infinity."""
    if not 2.0**-126 <= (number := real_number(name, value)) <= 2.0**127:
        raise ArgumentError(f"{name}: expected a positive number that float32 can hold, found {number}")
    return number


def choice(name: str, value: object, choices: Mapping[Any, _Value]) -> _Value:
    """What a name stands for. None may be among the names."""
    if not isinstance(value, str | None) or value not in choices:
        raise ArgumentError(f"{name}: expected {' or '.join(map(str, choices))}, found {value!r}")
    return choices[value]


def optional_string(name: str, value: object) -> str | None:
    if not isinstance(value, str | None):
        raise ArgumentError(f"{name}: expected a string or None, found {type(value).__name__}")
    return value


def dtype_name(dtype: object) -> str:
    """From a name, or from a type of NumPy or PyTorch."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def float_type(
    dtype: object, choices: Mapping[str, _core.DType] = FLOAT_TYPES, name: str = "dtype"
) -> _core.DType:
    return choice(name, dtype_name(dtype), choices)


def check_mapping(name: str, value: object) -> None:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name}: expected a mapping, found {type(value).__name__}")


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(os.fspath(value)):
        raise ArgumentError(f"{name}: expected a path, found {value!r}")
    return Path(os.path.expanduser(value))  # noqa: PTH111, as Path.expanduser raises for an unknown user


def as_list(name: str, values: object, expected: str) -> list[object]:
    """The items of a sequence, or of an array of any framework as Python values."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name}: expected {expected}, found {type(values).__name__}")
    return list(values)


def real_numbers(name: str, values: object) -> list[float]:
    return [real_number(name, value) for value in as_list(name, values, "a list of numbers")]


def token_ids(name: str, values: object, vocabulary_size: int) -> list[int]:
    label = f"{name}: token id"
    return [
        value
        if type(value) is int and 0 <= value < vocabulary_size
        else whole_number(label, value, 0, vocabulary_size - 1)
        for value in as_list(name, values, "a list of token ids")
    ]
