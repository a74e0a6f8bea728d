"""What differs between array libraries.

None is imported here: whoever passes a PyTorch or CuPy array has imported its library already.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from halfbyte.errors import ArgumentError

_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_LEGACY_STREAM = 1


class Library(ABC):
    """A library whose allocator and streams halfbyte uses."""

    @abstractmethod
    def dtype_name(self, x: Any) -> str: ...

    @abstractmethod
    def on_gpu(self, x: Any) -> bool: ...

    @abstractmethod
    def rows(self, x: Any, count: int) -> Any:
        """`x` as a matrix whose rows are contiguous and do not overlap. A view, if `x` allows that."""

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], raw: bool = False) -> Any:
        """A new array on the device of `like`: of its type, or of bytes if `raw`."""

    @abstractmethod
    def empty_of(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """A new array of the named type, on the device of `like`."""

    @abstractmethod
    def export(self, x: Any) -> object:
        """What the compiled library can view, without any work being queued on a stream."""

    @abstractmethod
    def to_numpy(self, x: Any) -> NDArray[Any]: ...

    def current_stream(self, x: Any) -> int:
        return 0

    def using_stream(self, x: Any, handle: int) -> AbstractContextManager[object]:
        """Makes a stream current, so that the allocator knows where its memory is in use."""
        return nullcontext()


class _NumPy(Library):
    def dtype_name(self, x: Any) -> str:
        return str(x.dtype.type.__name__)

    def on_gpu(self, x: Any) -> bool:
        return False

    def rows(self, x: Any, count: int) -> Any:
        rows = np.asarray(x).reshape(count, x.shape[-1])
        if _has_plain_rows(rows.shape, rows.strides, x.itemsize) and rows.flags.aligned and x.dtype.isnative:
            return rows
        return np.array(rows, dtype=x.dtype.type, order="C")

    def empty(self, like: Any, shape: tuple[int, ...], raw: bool = False) -> Any:
        return np.empty(shape, np.uint8 if raw else like.dtype.type)

    def empty_of(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def export(self, x: Any) -> object:
        return x

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x)


class _Torch(Library):
    def dtype_name(self, x: Any) -> str:
        return str(x.dtype).removeprefix("torch.")

    def on_gpu(self, x: Any) -> bool:
        if not (x.is_cuda or x.is_cpu):
            raise ArgumentError(f"x: expected a tensor on the CPU or a CUDA device, found one on {x.device}")
        return bool(x.is_cuda)

    def rows(self, x: Any, count: int) -> Any:
        rows = x if x.ndim == 2 else x.reshape(count, x.shape[-1])
        return rows if _has_plain_rows(rows.shape, rows.stride(), 1) else rows.contiguous()

    def empty(self, like: Any, shape: tuple[int, ...], raw: bool = False) -> Any:
        return like.new_empty(shape, dtype=sys.modules["torch"].uint8 if raw else like.dtype)

    def empty_of(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def export(self, x: Any) -> object:
        # Unlike `__dlpack__`, this takes tensors that need gradients or are not on the current device.
        return sys.modules["torch"].utils.dlpack.to_dlpack(x)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        host = x.detach().cpu()
        if self.dtype_name(x) == "bfloat16":
            host = np.asarray(host.view(sys.modules["torch"].int16)).view(ml_dtypes.bfloat16)
        elif self.dtype_name(x) == "float8_e4m3fn":
            host = np.asarray(host.view(sys.modules["torch"].uint8)).view(ml_dtypes.float8_e4m3fn)
        return np.asarray(host)

    def current_stream(self, x: Any) -> int:
        return int(sys.modules["torch"].cuda.current_stream(x.device).cuda_stream)

    def using_stream(self, x: Any, handle: int) -> AbstractContextManager[object]:
        cuda = sys.modules["torch"].cuda
        # Given 0, ExternalStream would take a stream from PyTorch's pool.
        stream = cuda.ExternalStream(handle, x.device) if handle else cuda.default_stream(x.device)
        context: AbstractContextManager[object] = cuda.stream(stream)
        return context


class _CuPy(_NumPy):
    def on_gpu(self, x: Any) -> bool:
        return True

    def rows(self, x: Any, count: int) -> Any:
        with x.device:
            rows = x.reshape(count, x.shape[-1])
            return rows if _has_plain_rows(rows.shape, rows.strides, x.itemsize) else rows.copy(order="C")

    def empty(self, like: Any, shape: tuple[int, ...], raw: bool = False) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, np.uint8 if raw else like.dtype)

    def empty_of(self, like: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)

    def export(self, x: Any) -> object:
        return x.__dlpack__(stream=-1)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x.get())

    def current_stream(self, x: Any) -> int:
        with x.device:
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    @contextmanager
    def using_stream(self, x: Any, handle: int) -> Iterator[None]:
        with x.device, sys.modules["cupy"].cuda.ExternalStream(handle, x.device.id):
            yield


_LIBRARIES = (("numpy", "ndarray", _NumPy()), ("torch", "Tensor", _Torch()), ("cupy", "ndarray", _CuPy()))


def library_of(x: object) -> Library | None:
    for module, class_name, library in _LIBRARIES:
        if isinstance(x, getattr(sys.modules.get(module), class_name, ())):
            return library
    return None


def known_library(name: str, array: Any) -> Library:
    """The library of an array that lies on the CPU or a CUDA device."""
    library = library_of(array)
    if library is None:
        raise ArgumentError(f"{name}: expected a NumPy, PyTorch or CuPy array, found {type(array).__name__}")
    try:
        library.on_gpu(array)
    except ArgumentError:
        raise ArgumentError(
            f"{name}: expected an array on the CPU or a CUDA device, found one on {array.device}"
        ) from None
    return library


def to_numpy(name: str, x: Any) -> NDArray[Any]:
    """Any array as a contiguous one on the host. It shares the memory of `x` if it can."""
    try:
        if library := library_of(x):
            array = library.to_numpy(x)
        elif hasattr(x, "__array__") or isinstance(x, list | tuple):
            array = np.asarray(x)
        elif hasattr(x, "__dlpack__"):
            array = np.from_dlpack(x)
        else:
            raise TypeError("neither NumPy nor DLPack")
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ArgumentError(f"{name}: expected an array, found {type(x).__name__} ({reason})") from None
    return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED"])


def export_foreign(name: str, x: Any, stream: int) -> object:
    """The DLPack capsule of an array from any other library, ready for use on `stream`."""
    if not hasattr(x, "__dlpack__"):
        raise ArgumentError(f"{name}: expected a NumPy or DLPack array, found {type(x).__name__}")
    try:
        if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES:
            return x.__dlpack__(stream=stream or _DLPACK_LEGACY_STREAM)
        return x.__dlpack__()
    except BufferError as error:
        raise ArgumentError(f"{name}: cannot be exported through DLPack: {error}") from None


def import_foreign(result: object, like: Any) -> Any:
    """A DLPack array as an array of the library of `like`, if that can be found."""
    if hasattr(like, "__array_namespace__"):
        namespace = like.__array_namespace__()
    else:
        namespace = sys.modules.get(type(like).__module__.partition(".")[0])
    convert = getattr(namespace, "from_dlpack", None)
    return convert(result) if convert else result


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a PyTorch or CuPy stream, of an object with `__cuda_stream__`, or given as is."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) and hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(f"stream: expected a CUDA stream or its handle, found {stream!r}")
    return handle


def _has_plain_rows(shape: tuple[int, ...], strides: tuple[int, ...], unit: int) -> bool:
    """`unit` is the stride of adjacent elements."""
    return strides[1] == unit and (shape[0] <= 1 or strides[0] >= shape[1] * unit)
