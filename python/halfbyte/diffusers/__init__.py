"""Nunchaku's FLUX.1 checkpoints as the `transformer=` of a diffusers pipeline."""

from halfbyte.diffusers._loading import load_transformer
from halfbyte.diffusers._quantizing import quantize_transformer
from halfbyte.diffusers._transformer import SvdqFluxTransformer

__all__ = ["SvdqFluxTransformer", "load_transformer", "quantize_transformer"]
