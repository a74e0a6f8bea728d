"""Quantizing a model, and measuring what that cost."""

from halfbyte.quantization._perplexity import Perplexity, perplexity
from halfbyte.quantization._quantize import quantize
from halfbyte.quantization._report import Report

__all__ = ["Perplexity", "Report", "perplexity", "quantize"]
