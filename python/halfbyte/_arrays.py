"""What differs between array libraries.

None is imported here: whoever passes a PyTorch or CuPy array has imported its library already.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from halfbyte._errors import ArgumentError

_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_LEGACY_STREAM = 1


class Library(ABC):
    """A library whose allocator and streams halfbyte uses. A `gpu` is the index of a CUDA device."""

    @abstractmethod
    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        """A new array of the named type, on the device of `like`."""

    @abstractmethod
    def contiguous(self, x: Any) -> Any: ...

    @abstractmethod
    def export(self, name: str, x: Any) -> object:
        """What the compiled library can view, without any work being queued on a stream."""

    @abstractmethod
    def to_numpy(self, x: Any) -> NDArray[Any]: ...

    def gpu(self, x: Any) -> int | None:
        return None

    def current_stream(self, gpu: int) -> int:
        return 0

    def using_stream(self, gpu: int, handle: int) -> AbstractContextManager[object]:
        """Makes a stream current, so that the allocator knows where its memory is in use."""
        return nullcontext()


class _NumPy(Library):
    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return np.empty(shape, dtype)

    def contiguous(self, x: Any) -> Any:
        return np.ascontiguousarray(x)

    def export(self, name: str, x: Any) -> object:
        if x.flags.aligned and x.dtype.isnative:
            return x
        copy = np.array(x, x.dtype.newbyteorder("="), order="C")
        copy.flags.writeable = False  # So that it is refused as an output.
        return copy

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x)


class _Torch(Library):
    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))

    def contiguous(self, x: Any) -> Any:
        return x.contiguous()

    def export(self, name: str, x: Any) -> object:
        if not (x.is_cuda or x.is_cpu):
            raise ArgumentError(
                f"{name}: expected a tensor on the CPU or a CUDA device, found one on {x.device}"
            )
        # Unlike `__dlpack__`, this takes tensors that need gradients or are not on the current device.
        return sys.modules["torch"].utils.dlpack.to_dlpack(x)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        torch, host = sys.modules["torch"], x.detach().cpu()
        if x.dtype == torch.bfloat16:
            host = np.asarray(host.view(torch.int16)).view(ml_dtypes.bfloat16)
        elif str(x.dtype) in ("torch.float8_e4m3fn", "torch.float8_e8m0fnu"):
            host = np.asarray(host.view(torch.uint8)).view(str(x.dtype).removeprefix("torch."))
        return np.asarray(host)

    def gpu(self, x: Any) -> int | None:
        return x.get_device() if x.is_cuda else None

    def current_stream(self, gpu: int) -> int:
        # The first is what PyTorch's own generated code calls. The public way builds a Python object.
        torch = sys.modules["torch"]
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return int(raw(gpu) if raw else torch.cuda.current_stream(gpu).cuda_stream)

    def using_stream(self, gpu: int, handle: int) -> AbstractContextManager[object]:
        cuda = sys.modules["torch"].cuda
        # Given 0, ExternalStream would take a stream from PyTorch's pool.
        stream = cuda.ExternalStream(handle, gpu) if handle else cuda.default_stream(gpu)
        context: AbstractContextManager[object] = cuda.stream(stream)
        return context


class _CuPy(Library):
    def empty(self, like: Any, shape: Sequence[int], dtype: str) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(tuple(shape), dtype)

    def contiguous(self, x: Any) -> Any:
        with x.device:
            return x.copy(order="C")

    def export(self, name: str, x: Any) -> object:
        return x.__dlpack__(stream=-1)

    def to_numpy(self, x: Any) -> NDArray[Any]:
        return np.asarray(x.get())

    def gpu(self, x: Any) -> int | None:
        return int(x.device.id)

    def current_stream(self, gpu: int) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(gpu):
            return int(cuda.get_current_stream().ptr)

    @contextmanager
    def using_stream(self, gpu: int, handle: int) -> Iterator[None]:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(gpu), cuda.ExternalStream(handle, gpu):
            yield


TORCH = _Torch()
_LIBRARIES = (("numpy", "ndarray", _NumPy()), ("torch", "Tensor", TORCH), ("cupy", "ndarray", _CuPy()))
_by_type: dict[type, Library] = {}


def library_of(x: object) -> Library | None:
    if known := _by_type.get(type(x)):
        return known
    for module, class_name, library in _LIBRARIES:
        if isinstance(x, getattr(sys.modules.get(module), class_name, ())):
            return _by_type.setdefault(type(x), library)
    return None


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
    if hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES:
        return x.__dlpack__(stream=stream or _DLPACK_LEGACY_STREAM)
    return x.__dlpack__()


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
