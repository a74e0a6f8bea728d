"""What goes with `halfbyte.SvdqLinear`: its epilogue stages, the quantizers, and the fused MLP."""

from halfbyte.svdq._codes import ActivationCodes, quantize_activations
from halfbyte.svdq._linear import Requantization, SvdqLinear
from halfbyte.svdq._mlp import SvdqMlp
from halfbyte.svdq._stages import AdaptiveNorm, GatedResidual, LinearAttention, RotatedHeads
from halfbyte.svdq._weights import quantize_layer, quantize_weights

__all__ = [
    "ActivationCodes",
    "AdaptiveNorm",
    "GatedResidual",
    "LinearAttention",
    "Requantization",
    "RotatedHeads",
    "SvdqLinear",
    "SvdqMlp",
    "quantize_activations",
    "quantize_layer",
    "quantize_weights",
]
