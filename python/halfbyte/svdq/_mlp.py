"""Two layers with a GELU between them."""

from typing import TypeVar, cast

from halfbyte import _core
from halfbyte._calls import Call
from halfbyte._errors import ArgumentError
from halfbyte.svdq._linear import SvdqLinear
from halfbyte.svdq._stages import AdaptiveNorm, GatedResidual, norm_fields

_Array = TypeVar("_Array")


class SvdqMlp:
    """`fc2(gelu(fc1(x)))`. With "int4" activations the first layer's kernel writes the second one's codes."""

    def __init__(self, fc1: SvdqLinear, fc2: SvdqLinear) -> None:
        for name, layer in (("fc1", fc1), ("fc2", fc2)):
            if not isinstance(layer, SvdqLinear):
                raise ArgumentError(f"{name}: expected an SvdqLinear, found {type(layer).__name__}")
        self._packed = _core.SvdqMlp(fc1._packed, fc2._packed)

    def __call__(
        self,
        x: _Array,
        *,
        norm: AdaptiveNorm | None = None,
        stage: GatedResidual | None = None,
        stream: object = None,
    ) -> _Array:
        """`norm` goes before the first layer, and `stage` after the second."""
        if not isinstance(stage, GatedResidual | None):
            raise ArgumentError(f"stage: expected a GatedResidual, found {type(stage).__name__}")
        with Call(x, stream) as call:
            return cast(_Array, self._packed.run(call, x, norm_fields(norm), stage)[0])
