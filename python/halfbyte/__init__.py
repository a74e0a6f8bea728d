"""Fast CPU and GPU kernels for low-bit checkpoints."""

from halfbyte import _core
from halfbyte._errors import (
    ArgumentError,
    CheckpointError,
    CheckpointWarning,
    DeviceError,
    Error,
    OutOfMemoryError,
    UnsupportedError,
)
from halfbyte._experts import Experts
from halfbyte._generation.continuations import TokenLogprobs
from halfbyte._generation.stream import Stream
from halfbyte._kv_cache import KvCache
from halfbyte._linear import Linear
from halfbyte._model import Model, load
from halfbyte._models.rwkv_state import RwkvState
from halfbyte._text.world import WorldTokenizer
from halfbyte._vecquant import quantized_matmul
from halfbyte.svdq import SvdqLinear

__version__: str = _core.VERSION

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "CheckpointWarning",
    "DeviceError",
    "Error",
    "Experts",
    "KvCache",
    "Linear",
    "Model",
    "OutOfMemoryError",
    "RwkvState",
    "Stream",
    "SvdqLinear",
    "TokenLogprobs",
    "UnsupportedError",
    "WorldTokenizer",
    "load",
    "quantized_matmul",
]
