"""What the RWKV-7 operators do with their arrays."""

from typing import Any

from halfbyte import _core
from halfbyte._arguments import FLOAT_NAMES
from halfbyte._calls import Call
from halfbyte.errors import ArgumentError


class RwkvCall(Call):
    """A call whose input is a float array."""

    def __init__(self, name: str, like: Any, stream: object) -> None:
        super().__init__(name, like, stream)
        if self.dtype not in FLOAT_NAMES:
            raise ArgumentError(f"{name}: expected {' or '.join(FLOAT_NAMES)}, found {self.dtype}")

    def compiled(self, device: _core.Device | None = None) -> _core.RwkvCall:
        return _core.RwkvCall(self.device if device is None else device, self.stream, self.allocate)

    def tensors(self, **arrays: Any) -> dict[str, object]:
        return {name: self.export(name, array) for name, array in arrays.items()}

    def matrices(self, width: int, **arrays: Any) -> dict[str, object]:
        """Exports inputs that have the leading axes of the first, and this width."""
        shape = [*self.shape[:-1], width]
        for name, array in arrays.items():
            if (found := list(getattr(array, "shape", shape))) != shape:
                raise ArgumentError(f"{name}: expected shape {shape}, found {found}")
        return {name: self.rows(name, array) for name, array in arrays.items()}

    def new(self, width: int | None = None, dtype: str | None = None) -> Any:
        """An output, by default of the input's shape and type."""
        if dtype is not None and dtype not in FLOAT_NAMES:
            raise ArgumentError(f"dtype: expected {' or '.join(FLOAT_NAMES)}, found {dtype!r}")
        return self.new_rows(self.shape[-1] if width is None else width, dtype or self.dtype)
