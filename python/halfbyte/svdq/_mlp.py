"""Two layers with a GELU between them."""

from typing import TypeVar, cast

from halfbyte import _core
from halfbyte._calls import Call
from halfbyte.errors import ArgumentError
from halfbyte.svdq._linear import SvdqLinear
from halfbyte.svdq._options import check_input

_Array = TypeVar("_Array")


class SvdqMlp:
    """`fc2(gelu(fc1(x)))`. On the "int4" route the first layer's kernel writes the second one's codes."""

    def __init__(self, fc1: SvdqLinear, fc2: SvdqLinear) -> None:
        for name, layer in (("fc1", fc1), ("fc2", fc2)):
            if not isinstance(layer, SvdqLinear):
                raise ArgumentError(f"{name}: expected an SvdqLinear, found {type(layer).__name__}")
        self._packed = _core.SvdqMlp(fc1._packed, fc2._packed)
        self._inputs, self._outputs = fc1.in_features, fc2.out_features

    def __call__(self, x: _Array, *, stream: object = None) -> _Array:
        with Call("x", x, stream) as call:
            check_input(call, self._inputs)
            y = call.new_rows(self._outputs, call.dtype)
            self._packed.run(call.rows("x", x), call.rows("y", y), call.stream, call.allocate)
            return cast(_Array, call.result(y))
