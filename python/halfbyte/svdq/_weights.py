"""Layers made from dense weights."""

from typing import Any

from halfbyte import _core
from halfbyte._arguments import HALF_TYPES, choice, float_type, real_number, whole_number
from halfbyte._arrays import to_numpy
from halfbyte._devices import svdq_layer_options
from halfbyte.svdq._linear import SvdqLinear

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
    options = svdq_layer_options(device, activations)
    weights = _core.quantize_weights(
        to_numpy("weight", weight), choice("type", type, _WEIGHT_TYPES), float_type(dtype, HALF_TYPES)
    )
    return SvdqLinear(_core.SvdqLinear(weights, options))


def quantize_layer(
    weight: Any,
    bias: Any = None,
    samples: Any = None,
    *,
    type: str = "int4",
    rank: int = 32,
    shifted: bool = False,
    smoothing: float | None = None,
    dtype: object = "bfloat16",
    device: object = "cpu",
    activations: str = "auto",
) -> SvdqLinear:
    """SVDQuant of `x @ weight.T + bias`: smoothing, a low-rank branch from an SVD, and a 4-bit residual.

    Args:
        samples: [..., in_features], inputs that the layer is given in use. Without them nothing is smoothed.
        type: "int4", or "e2m1" for NVFP4.
        shifted: For an INT4 layer that follows a GELU.
        smoothing: From 0 to 1, how much of the inputs' range moves into the weights. By default the best of a
            few values on the samples.
    """
    options = svdq_layer_options(device, activations)
    weights = svdquant(weight, bias, samples, svdq_options(type, rank, shifted, smoothing, dtype))
    return SvdqLinear(_core.SvdqLinear(weights, options))


def svdq_options(
    type: str, rank: int, shifted: bool, smoothing: float | None, dtype: object
) -> _core.SvdqOptions:
    return _core.SvdqOptions(
        choice("type", type, {name: _WEIGHT_TYPES[name] for name in ("int4", "e2m1")}),
        whole_number("rank", rank, 0, _core.MAX_RANK),
        bool(shifted),
        float_type(dtype, HALF_TYPES),
        None if smoothing is None else real_number("smoothing", smoothing),
    )


def svdquant(weight: Any, bias: Any, samples: Any, options: _core.SvdqOptions) -> _core.SvdqWeights:
    if samples is not None and (samples := to_numpy("samples", samples)).ndim > 2 and samples.size:
        samples = samples.reshape(-1, samples.shape[-1])
    bias = None if bias is None else to_numpy("bias", bias)
    return _core.quantize_svdq(to_numpy("weight", weight), bias, samples, options)
