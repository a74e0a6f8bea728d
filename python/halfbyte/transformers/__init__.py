"""Transformers models on halfbyte's kernels."""

from halfbyte.transformers._cache import Cache
from halfbyte.transformers._loading import load
from halfbyte.transformers._rounding import quantize

__all__ = ["Cache", "load", "quantize"]
