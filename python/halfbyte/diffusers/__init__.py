"""Nunchaku's checkpoints as the `transformer=` of a diffusers pipeline."""

from halfbyte.diffusers._flux import SvdqFluxTransformer
from halfbyte.diffusers._flux_pipelines import route_loras
from halfbyte.diffusers._loading import load_transformer
from halfbyte.diffusers._quantizer import register
from halfbyte.diffusers._quantizing import quantize_transformer
from halfbyte.diffusers._transformer import SvdqTransformer

__all__ = ["SvdqFluxTransformer", "SvdqTransformer", "load_transformer", "quantize_transformer", "register"]

route_loras()
