"""What an RWKV-7 model remembers, and the files that hold it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from halfbyte import _arguments, _core, _output
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.files import first_of, naming
from halfbyte._formats.pth import open_tensor_file
from halfbyte._formats.tensors import StoredTensor, read_metadata
from halfbyte._models.hub import find_file
from halfbyte._models.rwkv_converted import is_state_transposed
from halfbyte._models.rwkv_layouts import HEAD_SIZE, TUNED_STATE

_FORMAT = "halfbyte.rwkv7.state"
_VERSION = "1"
_TENSORS = ("wkv", "att_shift", "ffn_shift")

SAVED_STATE = _output.FileKind("saved state", lambda path: read_metadata(path).get("format") == _FORMAT)


@dataclass(frozen=True)
class Owner:
    """The model that a state belongs to."""

    name: str
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.name!r:.100} ({self.fingerprint[:8]!a})"


class RwkvState:
    """An RWKV-7 model's memory of a text, made by `Model.prefill` or `Model.load_state`.

    It never changes, so any number of requests can start from one state, on any device.
    """

    def __init__(self, values: _core.RwkvState, owner: Owner) -> None:
        self._values = values
        self._owner = owner

    def __repr__(self) -> str:
        return f"<halfbyte.RwkvState of {self._owner.name!r}>"

    def __copy__(self) -> "RwkvState":
        return self

    def __deepcopy__(self, memo: object) -> "RwkvState":
        return self

    def __getstate__(self) -> tuple[list[NDArray[np.float32]], Owner]:
        return list(_arrays(self).values()), self._owner

    def __setstate__(self, state: tuple[list[NDArray[np.float32]], Owner]) -> None:
        arrays, self._owner = state
        self._values = _core.RwkvState(*arrays)

    @property
    def wkv(self) -> NDArray[np.float32]:
        """[layers, heads, 64, 64], read-only: a row is a value channel, and a column a key channel."""
        return self._values.wkv()

    @property
    def att_shift(self) -> NDArray[np.float32]:
        """[layers, width], read-only: the last token's input to each time mix."""
        return self._values.att_shift()

    @property
    def ffn_shift(self) -> NDArray[np.float32]:
        """[layers, width], read-only: the last token's input to each channel mix."""
        return self._values.ffn_shift()

    def save(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Writes a safetensors file, whole or not at all. `force` replaces only a saved state."""
        with _output.new_file(path, SAVED_STATE, force) as staged:
            staged.write_bytes(file_content(self))


def file_content(state: RwkvState) -> bytes:
    metadata = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": state._owner.name.encode(errors="replace").decode(),
        "fingerprint": state._owner.fingerprint,
    }
    return safetensors.numpy.save(_arrays(state), metadata)


def find_state(source: object) -> Path:
    return find_file(source, None) or _arguments.path("path", source)


def _arrays(state: RwkvState) -> dict[str, NDArray[np.float32]]:
    return {name: getattr(state, name) for name in _TENSORS}


class States:
    """Lets one model take its own states, and no others."""

    def __init__(self, owner: Owner, config: _core.RwkvConfig) -> None:
        self.owner = owner
        self._layers = config.layers
        self._shift = (config.layers, config.hidden_size)
        self._heads = (config.hidden_size // HEAD_SIZE, HEAD_SIZE, HEAD_SIZE)

    def values(self, state: object) -> _core.RwkvState:
        if not isinstance(state, RwkvState):
            raise ArgumentError(
                f"state: expected one from prefill or load_state, found {type(state).__name__}"
            )
        if state._owner.fingerprint != self.owner.fingerprint:
            raise ArgumentError(f"state: belongs to another model, {state._owner}, not to {self.owner}")
        return state._values

    def read(self, source: object) -> RwkvState:
        path = find_state(source)
        tensors = open_tensor_file(path)
        with naming(path):
            if any(name.endswith(TUNED_STATE) for name in tensors):  # Such a file does not name its model.
                shapes = {f"blocks.{layer}.{TUNED_STATE}": self._heads for layer in range(self._layers)}
                heads = np.stack(_read(tensors, shapes))
                if is_state_transposed(path, tensors):
                    heads = np.ascontiguousarray(heads.swapaxes(-2, -1))
                return RwkvState(_core.RwkvState(heads, None, None), self.owner)
            self._check_metadata(read_metadata(path))
            wkv = (self._layers, *self._heads)
            arrays = _read(tensors, dict(zip(_TENSORS, [wkv, self._shift, self._shift], strict=True)))
            return RwkvState(_core.RwkvState(*arrays), self.owner)

    def _check_metadata(self, metadata: dict[str, str]) -> None:
        if metadata.get("format") != _FORMAT:
            raise CheckpointError("neither a saved nor a tuned RWKV-7 state")
        if metadata.get("version") != _VERSION:
            raise UnsupportedError(
                f"a state of version {metadata.get('version')!r:.20} needs a later halfbyte"
            )
        saved = Owner(metadata.get("model", ""), metadata.get("fingerprint", ""))
        if saved.fingerprint != self.owner.fingerprint:
            raise CheckpointError(f"belongs to another model, {saved}, not to {self.owner}")


def _read(
    tensors: dict[str, StoredTensor], shapes: Mapping[str, tuple[int, ...]]
) -> list[NDArray[np.float32]]:
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise CheckpointError(f"not a state of this model, which has no place for {first_of(unknown)}")
    arrays = []
    for name, shape in shapes.items():
        if name not in tensors or tensors[name].shape != shape:
            found = list(tensors[name].shape) if name in tensors else "none"
            raise CheckpointError(f"not a state of this model: expected {name} {list(shape)}, found {found}")
        arrays.append(tensors[name].read().astype(np.float32, copy=False))
        if not np.isfinite(arrays[-1]).all():
            raise CheckpointError(f"{name}: expected finite values, found an infinity or a NaN")
    return arrays
