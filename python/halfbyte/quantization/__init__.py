"""Quantizing a model, and measuring what that cost."""

from halfbyte.quantization._perplexity import Perplexity, perplexity
from halfbyte.quantization._quantize import quantize

__all__ = ["Perplexity", "perplexity", "quantize"]
