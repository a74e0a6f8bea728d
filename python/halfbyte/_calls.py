"""The one way from Python to an operator. This half converts arrays, and bindings/call.h checks them."""

from contextlib import AbstractContextManager
from typing import Any

from halfbyte import _arrays
from halfbyte._errors import ArgumentError


class Call:
    """A call in the library and on the stream of the array `like`. Enter it, and pass it to the operator.

    On a GPU, a call on a PyTorch or CuPy array is queued. Any other has finished when the operator returns.
    The compiled library reads `stream` and `queued`, and calls the methods.
    """

    __slots__ = ("_context", "_like", "library", "queued", "stream")

    def __init__(self, like: Any, stream: object) -> None:
        self._like = like
        self._context: AbstractContextManager[object] | None = None
        self.library = library = _arrays.library_of(like)
        self.stream = 0 if stream is None else _arrays.stream_handle(stream)
        self.queued = False
        if library and (gpu := library.gpu(like)) is not None:
            self.queued = True
            current = library.current_stream(gpu)
            if stream is None:
                self.stream = current
            elif self.stream != current:
                self._context = library.using_stream(gpu, self.stream)

    def __enter__(self) -> "Call":
        if self._context:
            self._context.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._context:
            self._context.__exit__(*error)

    def export(self, name: str, array: Any, copy: bool) -> object:
        """What the compiled library can view. An array of an unknown library is never copied."""
        try:
            if library := _arrays.library_of(array):
                return library.export(name, library.contiguous(array) if copy else array)
            return _arrays.export_foreign(name, array, self.stream)
        except BufferError as error:
            raise ArgumentError(f"{name}: cannot be exported through DLPack: {error}") from None

    def empty(self, shape: list[int], dtype: str) -> tuple[Any, object] | None:
        """A new array and its export. For an unknown library, the compiled one allocates."""
        if self.library is None:
            return None
        array = self.library.empty(self._like, shape, dtype)
        return array, self.library.export("result", array)

    def adopt(self, results: list[object]) -> list[Any]:
        """What the compiled library has allocated and filled, as arrays of the unknown library."""
        return [_arrays.import_foreign(result, self._like) for result in results]
