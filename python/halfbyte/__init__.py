"""Fast CPU and GPU kernels for low-bit checkpoints."""

from halfbyte import _core
from halfbyte.errors import (
    ArgumentError,
    CheckpointError,
    CheckpointWarning,
    DeviceError,
    Error,
    OutOfMemoryError,
    UnsupportedError,
)

__version__: str = _core.VERSION

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "CheckpointWarning",
    "DeviceError",
    "Error",
    "OutOfMemoryError",
    "UnsupportedError",
]
