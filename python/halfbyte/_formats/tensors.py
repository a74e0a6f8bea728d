"""Named tensors, in safetensors files or in memory, read one at a time."""

import json
import math
import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from halfbyte import _core
from halfbyte._arrays import to_numpy
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.files import first_of, read_bytes, read_json

# Importing ml_dtypes is what lets NumPy know bfloat16 and the 8-bit floats by name.
_DTYPE_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": np.dtype(ml_dtypes.bfloat16).name,
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
}
KNOWN_DTYPES = frozenset(_DTYPE_NAMES.values())

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
_FLOAT8_NAMES = {"F8_E4M3": E4M3, "F8_E8M0": E8M0}

_MAX_ELEMENTS = 2**48
_MAX_HEADER_BYTES = 100_000_000  # As in safetensors.


def dtype_of_code(code: str) -> str:
    """The usual name of a type in a safetensors header, or `code` itself if halfbyte reads no such type."""
    return _DTYPE_NAMES.get(code) or _FLOAT8_NAMES.get(code) or code


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose values are fetched when asked for."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    file: Path | None = None
    read_row: Callable[[int], NDArray[Any]] | None = None
    """Reads one index of the first axis, and nothing else."""

    @staticmethod
    def of(name: str, value: object) -> "StoredTensor":
        """An array of any library that the caller holds."""
        array = to_numpy(name, value)
        return StoredTensor(array.dtype.name, array.shape, lambda: array)

    def row(self, index: int) -> "StoredTensor":
        """One index of the first axis, such as one of several stacked experts."""
        if not self.shape or not 0 <= index < self.shape[0]:
            raise CheckpointError(f"expected more than {index} rows, found shape {list(self.shape)}")
        read = partial(self.read_row, index) if self.read_row else lambda: self.read()[index]
        return StoredTensor(self.dtype, self.shape[1:], read, self.file)


def open_weights(folder: Path, stems: list[str]) -> dict[str, StoredTensor]:
    """The tensors of the first `<stem>.safetensors` or shard index in the folder, else of its only file."""
    for stem in stems:
        single = _inside(folder, f"{stem}.safetensors", "model_file_base_name")
        index = single.with_name(f"{single.name}.index.json")
        if single.exists():
            return open_file(single)
        if index.exists():
            return _open_shards(index)
    # Early quantized checkpoints are named after the model, and their configs do not say so.
    others = sorted(folder.glob("*.safetensors"))
    if len(others) == 1 and not re.search(r"^adapter_|^consolidated|-of-\d+\.", others[0].name):
        return open_file(others[0])
    for path in sorted(folder.iterdir()):
        if path.suffix in (".bin", ".pt", ".pth", ".gguf") and path.stem != "training_args":
            raise UnsupportedError(f"{path}: {path.suffix} weights are not supported, only safetensors")
    found = f", only {first_of([path.name for path in others], 3)}" if others else ""
    raise CheckpointError(f"{folder}: no {stems[0]}.safetensors or {stems[0]}.safetensors.index.json{found}")


def open_file(path: Path) -> dict[str, StoredTensor]:
    start = read_bytes(path, limit=64)
    try:
        file: Any = safe_open(path, framework="np", backend="pread")
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        values = _Values(path)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: {_damage(path, start) or error}") from None
    for name, part in slices.items():
        # The file's size bounds all but empty tensors, whose other axes can be more than NumPy takes.
        if math.prod(filter(None, part.get_shape())) >= _MAX_ELEMENTS:
            raise CheckpointError(f"{path}: {name!r:.200} has the impossible shape {part.get_shape()!r:.80}")

    def stored(name: str, code: str, shape: tuple[int, ...]) -> StoredTensor:
        if (dtype := _DTYPE_NAMES.get(code) or _FLOAT8_NAMES.get(code)) is None:
            return StoredTensor(code, shape, partial(_refuse_type, code), path)
        read = partial(values.read, name, dtype)
        return StoredTensor(dtype, shape, read, path, read)

    return {name: stored(name, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}


def read_metadata(path: Path) -> dict[str, str]:
    """The strings in the header of a safetensors file. Any other file has none."""
    try:
        file: Any = safe_open(path, framework="np")
    except SafetensorError:
        return {}
    return dict(file.metadata() or {})


class _Values:
    """The data of a file that safetensors has checked. It stays open, in case another takes its name.

    safetensors reads on one thread and lacks 8-bit floats. Mapped pages would stay resident beside the packed
    weights, and a file that shrank under them would end the process.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, name: str, dtype: str, row: int | None = None) -> NDArray[Any]:
        """The whole tensor, or one index of its first axis."""
        try:
            entries, data_start = self._header
            begin, end = entries[name]["data_offsets"]
            shape, size = entries[name]["shape"], end - begin
            if row is not None:
                shape, size = shape[1:], size // shape[0]
                begin += row * size
            return np.ndarray(shape, dtype, self._bytes(data_start + begin, size))
        except (ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"cannot be read: {error}") from None

    @cached_property
    def _header(self) -> tuple[dict[str, Any], int]:
        """The header, and the offset of the data."""
        size = min(int.from_bytes(self._bytes(0, 8).tobytes(), "little"), _MAX_HEADER_BYTES)
        return json.loads(self._bytes(8, size).tobytes()), 8 + size

    def _bytes(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        _core.read_file(self._descriptor, offset, data)
        return data


def _refuse_type(code: str) -> NoReturn:
    raise UnsupportedError(f"tensors of type {code} are not supported")


def _damage(path: Path, start: bytes) -> str | None:
    """Why safetensors refused a file, where that can be said more plainly than it does."""
    size = path.stat().st_size
    if size <= 8:
        return f"truncated: only {size} bytes"
    if start[8:9] != b"{":
        return "not a safetensors file"
    data_start = 8 + int.from_bytes(start[:8], "little")
    if data_start > size:
        return f"truncated: expected at least {data_start} bytes, found {size}"
    try:
        header = json.loads(read_bytes(path, limit=min(data_start, _MAX_HEADER_BYTES))[8:])
        end = data_start + max(
            entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry
        )
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    return f"truncated: expected {end} bytes, found {size}" if end > size else None


def _open_shards(index: Path) -> dict[str, StoredTensor]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index}: weight_map: expected an object that maps tensors to file names")
    paths = {shard: _inside(index.parent, shard, index.name) for shard in sorted(set(weight_map.values()))}
    tensors: dict[str, StoredTensor] = {}
    shards = {}
    for shard, path in paths.items():
        if not path.exists():
            raise CheckpointError(f"{path}: this shard is listed in {index.name}, but is missing")
        shards[shard] = open_file(path)
        # A bias or g_idx that the index forgot still belongs to its layer.
        tensors.update(shards[shard])
    modules = {name.rpartition(".")[0] for name in tensors}
    for name, shard in weight_map.items():
        module, _, last = name.rpartition(".")
        if name in shards[shard]:
            tensors[name] = shards[shard][name]
        # Indices outlive modules that were removed, and a model reports a weight that it misses.
        # But a layer that has lost its bias or g_idx would run without it.
        elif name not in tensors and module in modules and last != "weight":
            raise CheckpointError(f"{paths[shard]}: no tensor {name!r}, which {index.name} places here")
    return tensors


def _inside(folder: Path, name: str, source: str) -> Path:
    """Judges the name alone: in the Hub's cache every file is a link that leads out of its folder."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not name.isprintable() or len(name) > 200:
        raise CheckpointError(f"{folder}: {source} names {name!r}, which is not a file inside the folder")
    return folder / relative
