"""A call of an operator with several arrays, in the library and on the stream of its input."""

import math
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from halfbyte import _arrays, _core
from halfbyte.errors import ArgumentError

_Call = TypeVar("_Call", bound="Call")


class Call:
    """Makes and exports arrays while it is entered.

    On a GPU, a call on a PyTorch or CuPy array is queued. Any other has finished when it returns.
    """

    def __init__(self, name: str, like: Any, stream: object) -> None:
        handle = None if stream is None else _arrays.stream_handle(stream)
        self.stream = handle or 0
        self._like = like
        self._library = _arrays.library_of(like)
        self._context: AbstractContextManager[object] | None = None
        self._queued = False
        if self._library is None:
            exported = _arrays.export_foreign(name, like, self.stream)
            shape, self.dtype, self._device = _core.describe_array(name, exported)
            self.shape = tuple(shape)
            return
        self.shape, self.dtype = tuple(like.shape), self._library.dtype_name(like)
        if not self.shape:
            raise ArgumentError(f"{name}: expected at least one axis, found none")
        if self._library.on_gpu(like):
            self._queued = True
            current = self._library.current_stream(like)
            self.stream = current if handle is None else handle
            if self.stream != current:
                self._context = self._library.using_stream(like, self.stream)

    def __enter__(self: _Call) -> _Call:
        if self._context:
            self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._context:
            self._context.__exit__(*error)

    @property
    def device(self) -> _core.Device:
        """Where the input lies."""
        if self._library is None:
            return self._device
        if not self._queued:
            return _core.Device("cpu")
        place = self._like.device
        return _core.Device(f"cuda:{place.id if hasattr(place, 'id') else place.index}")

    @property
    def allocate(self) -> object:
        """For the compiled library, which allocates and waits by itself if this is None."""
        return self._workspace if self._queued else None

    def export(self, name: str, array: Any) -> object:
        if array is None:
            return None
        if library := _arrays.library_of(array):
            library.on_gpu(array)  # Refuses other devices.
            return library.export(array)
        return _arrays.export_foreign(name, array, self.stream)

    def rows(self, name: str, array: Any) -> object:
        """Exports [..., K] as a matrix with contiguous rows, by way of a copy if it must."""
        if (library := _arrays.library_of(array)) and array.ndim:
            array = library.rows(array, math.prod(array.shape[:-1]))
        return self.export(name, array)

    def new_rows(self, width: int, dtype: str) -> Any:
        """An array with the input's leading axes. Pass it through `result` once it is filled."""
        shape = (*self.shape[:-1], width)
        if self._library is None:
            return _core.new_array(shape, dtype, self._device)
        return self._library.empty_of(self._like, shape, dtype)

    def result(self, array: Any) -> Any:
        return array if self._library or array is None else _arrays.import_foreign(array, self._like)

    def _workspace(self, size: int) -> object:
        assert self._library is not None
        return self._library.export(self._library.empty(self._like, (size,), raw=True))
