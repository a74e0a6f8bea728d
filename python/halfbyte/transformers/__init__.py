"""Transformers models on halfbyte's kernels."""

from halfbyte.transformers._cache import Cache
from halfbyte.transformers._loading import load

__all__ = ["Cache", "load"]
