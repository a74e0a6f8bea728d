"""The tensors of a file written by `torch.save`, read without PyTorch and without running anything in it.

The file is a ZIP archive of one pickle and the raw bytes of each storage. A pickle can name any function.
Here the few names that a dictionary of tensors needs stand for plain records, and all others are refused.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from halfbyte._errors import CheckpointError, Error, UnsupportedError
from halfbyte._formats.files import naming, read_bytes
from halfbyte._formats.tensors import StoredTensor, open_file

_STORAGE_TYPES = {"BFloat16Storage": "bfloat16", "HalfStorage": "float16", "FloatStorage": "float32"}
_ZIP_SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The signature, and the lengths of the name and the extra field.


class _Storage(NamedTuple):
    dtype: str
    key: str


class _Tensor(NamedTuple):
    """The offset and the strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class _StateDict(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """Drops `_metadata`."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what it is given, so it gets new functions and never a shared one.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: _StateDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise UnsupportedError(
            f"its pickle names {f'{module}.{name}'!r:.80}, and only float32, float16 and bfloat16 tensors "
            "are read; nothing in it was run"
        )

    def persistent_load(self, pid: Any) -> _Storage:
        match pid:
            case "storage", str(dtype), str(key), _, _ if dtype in _STORAGE_TYPES.values():
                return _Storage(dtype, key)
        raise CheckpointError("its pickle refers to something that is not a storage")


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> _Tensor:
    if not isinstance(storage, _Storage) or len(shape) != len(strides) or len(shape) > 32:
        raise CheckpointError("its pickle holds a tensor without a storage, or with the wrong strides")
    if not all(type(number) is int and 0 <= number < 2**48 for number in (offset, *shape, *strides)):
        raise CheckpointError("its pickle holds a tensor whose offset, shape or strides are out of range")
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


def open_tensor_file(path: Path) -> dict[str, StoredTensor]:
    """A PyTorch or a safetensors file."""
    return open_pth(path) if is_pth(path) else open_file(path)


def is_pth(path: Path) -> bool:
    """Rather than a safetensors file. The content decides where it can, as people rename files."""
    start = read_bytes(path, limit=64)
    return start.startswith(_ZIP_SIGNATURE) or (start[8:9] != b"{" and path.suffix != ".safetensors")


def open_pth(path: Path) -> dict[str, StoredTensor]:
    """Checks that every tensor lies inside its storage. Values are read on request."""
    start = read_bytes(path, limit=64)
    with naming(path):
        if start.startswith(b"\x80"):
            raise UnsupportedError(
                "a bare pickle, as PyTorch wrote before 1.6; save it again with a later one"
            )
        if not start.startswith(_ZIP_SIGNATURE):
            raise CheckpointError("neither a PyTorch nor a safetensors file")
        try:
            with path.open("rb") as file, zipfile.ZipFile(file) as archive:
                return _read_index(path, file, archive)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error) as error:
            raise CheckpointError(f"truncated or damaged ({error})") from None


def _read_index(path: Path, file: BinaryIO, archive: zipfile.ZipFile) -> dict[str, StoredTensor]:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def locate(name: str) -> tuple[int, int]:
        """Where an entry's bytes start, and how many there are."""
        if name not in entries:
            raise CheckpointError(f"the archive has no entry {name!r:.80}")
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError("the archive is compressed, which PyTorch's own files never are")
        file.seek(entry.header_offset)
        signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + name_bytes + extra_bytes
        if signature != _ZIP_SIGNATURE or start + entry.file_size > path.stat().st_size:
            raise zipfile.BadZipFile(f"entry {name!r:.80} is not where the directory says")
        return start, entry.file_size

    def content(name: str) -> bytes:
        start, size = locate(name)
        file.seek(start)
        return file.read(size)

    if "byteorder" in entries and content("byteorder").strip() != b"little":
        raise UnsupportedError("big-endian tensors are not supported")
    tensors = {}
    for name, tensor in _unpickle(content("data.pkl")).items():
        start, size = locate(f"data/{tensor.storage.key}")
        item_bytes = np.dtype(tensor.storage.dtype).itemsize
        needed = max(tensor.offset + tensor.span if tensor.span else 0, math.prod(tensor.shape))
        if needed * item_bytes > size:
            raise CheckpointError(f"{name!r:.80} needs {needed * item_bytes} bytes of a storage of {size}")
        read = partial(_read, path, start + tensor.offset * item_bytes, tensor)
        tensors[name] = StoredTensor(tensor.storage.dtype, tensor.shape, read, path)
    return tensors


def _unpickle(data: bytes) -> dict[str, _Tensor]:
    try:
        # The unpickler allocates its memo up to the largest index that it meets.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a memo index is out of range")
        content = _Unpickler(io.BytesIO(data)).load()
    except Error:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(f"its pickle is damaged ({error!r:.80})") from None
    if not isinstance(content, dict):
        raise UnsupportedError("expected a dictionary of tensors, found something else")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, _Tensor):
            raise UnsupportedError(f"expected a dictionary of tensors, but {name!r:.80} is not a tensor")
    return content


def _read(path: Path, start: int, tensor: _Tensor) -> NDArray[Any]:
    raw = np.empty(tensor.span * np.dtype(tensor.storage.dtype).itemsize, np.uint8)
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(raw.data) != raw.size:
                raise CheckpointError("the file has shrunk since it was opened")
    except OSError as error:
        raise CheckpointError(f"cannot be read: {error.strerror}") from None
    values = raw.view(tensor.storage.dtype)
    strides = [stride * values.itemsize for stride in tensor.strides]
    return np.asarray(np.ndarray(tensor.shape, values.dtype, raw, 0, strides), order="C")
