"""Layers made from dense weights."""

from typing import Any

from halfbyte import _core
from halfbyte._arrays import to_numpy
from halfbyte.svdq._linear import SvdqLinear
from halfbyte.svdq._options import LAYER_TYPES, choice, float_type, layer_options

_WEIGHT_TYPES = {name: _core.CodeType[name] for name in ("int4", "e2m1", "int8")}


def quantize_weights(
    weight: Any,
    type: str = "int4",
    *,
    dtype: object = "bfloat16",
    device: object = "cpu",
    activations: str = "auto",
) -> SvdqLinear:
    """Rounds `weight` [out_features, in_features] to a layer without bias, smoothing or low rank.

    `type` is "int4" in groups of 64, "e2m1" (NVFP4) in groups of 16, or "int8" in whole rows (W8A8). The
    other arguments are those of `SvdqLinear.from_checkpoint`.
    """
    options = layer_options(device, activations)
    weights = _core.quantize_weights(
        to_numpy("weight", weight), choice("type", type, _WEIGHT_TYPES), float_type(dtype, LAYER_TYPES)
    )
    return SvdqLinear(_core.SvdqLinear(weights, options))
