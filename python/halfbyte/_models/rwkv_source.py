"""An RWKV-7 checkpoint together with the options that it is to be loaded with."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError, blame
from halfbyte._formats import Checkpoint, Description
from halfbyte._formats.files import naming
from halfbyte._formats.layers import StoredLayer
from halfbyte._formats.pth import open_tensor_file
from halfbyte._models import rwkv_converted, rwkv_layouts
from halfbyte._models.options import Progress
from halfbyte._models.rwkv_state import Owner, States
from halfbyte._text.tokenizer import Tokenizer
from halfbyte._text.world import VOCABULARY_FILE, WorldTokenizer, packaged_vocabulary
from halfbyte._text.world_chat import WorldText

# In the config of a quantized copy, so that it takes the states of the model that it was made from.
FINGERPRINT_KEY = "halfbyte_fingerprint"

_WORLD_SIZE = 65536  # Of the models that use the World vocabulary. Those trained on the Pile have 50304.

# What the tensors say counts. These keys of a config must agree with it; others are known to be unreliable.
_CONFIG_SIZES = {"vocab_size": "vocabulary_size", "hidden_size": "hidden_size", "num_hidden_layers": "layers"}


class RwkvSource:
    """Opening it checks that the names of the tensors are those of RWKV-7. `path` is a file or a folder."""

    missing_tokenizer = f"no {VOCABULARY_FILE} beside it (`pip install rwkv` brings one, or use --vocabulary)"

    def __init__(
        self,
        path: Path,
        name: str,
        options: _core.ModelOptions,
        max_context: int | None,
        vocabulary: str | os.PathLike[str] | None,
    ) -> None:
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self._name = name
        self._vocabulary = None if vocabulary is None else _arguments.path("vocabulary", vocabulary)
        self._checkpoint = Checkpoint(path) if path.is_dir() else None
        self._tensors = self._checkpoint.tensors if self._checkpoint else open_tensor_file(path)
        with naming(path):
            places = rwkv_layouts.find_places(self._tensors)
        self.places = rwkv_converted.oriented(places, self._tensors, path)
        self.is_tuned = f"blocks.0.{rwkv_layouts.TUNED_STATE}" in self.places
        self.config = self._read_sizes()
        if max_context is not None:
            limit = self.config.max_context
            self.config.max_context = _arguments.whole_number("max_context", max_context, 1, limit)

        self.options = options
        # The residual stream is float32, so the range of bfloat16 is not needed.
        self.dtype = options.dtype or (_core.DType.float16 if options.device.is_cuda else _core.DType.float32)
        options.dtype = self.dtype
        _core.validate_rwkv(self.config, options)
        quantized = [
            n for n in self.places if rwkv_layouts.is_matrix(n) and not self.describe(n).format.dense
        ]
        if options.weight_bits and quantized:
            raise ArgumentError(f"weights: {path} is already quantized; leave this option out")
        if options.head_bits and "head.weight" in quantized:
            raise ArgumentError(f"head: that of {path} is already quantized; leave this option out")

        self._samples: dict[str, bytes] = {}

    def tokenizer_file(self) -> Path | None:
        """The one that lies with the weights."""
        found = sorted(self.folder.glob("rwkv_vocab*.txt"))
        # Beside a single file of a World model, a tokenizer.json is likely to be another model's.
        if not found and (self._checkpoint or self.config.vocabulary_size != _WORLD_SIZE):
            found = list(self.folder.glob("tokenizer.json"))
        return found[-1] if found else None

    def tokenizer(self) -> Tokenizer | WorldText | None:
        path = self._vocabulary or self.tokenizer_file()
        if path is not None and path.name == "tokenizer.json":
            return Tokenizer(path.parent)
        if path is None and self.config.vocabulary_size == _WORLD_SIZE:
            path = packaged_vocabulary()
        if path is None:
            return None
        world = WorldTokenizer(path)
        if world.vocabulary_size > self.config.vocabulary_size:
            raise CheckpointError(
                f"{path}: has ids up to {world.vocabulary_size - 1}, but {self.path} only "
                f"{self.config.vocabulary_size} tokens"
            )
        return WorldText(world)

    def end_tokens(self, tokenizer: object) -> set[int]:
        """Converted configs often name another."""
        return {rwkv_layouts.END_TOKEN}

    def load(self, progress: Progress | None) -> _core.Engine:
        sizes = {name: math.prod(self.shape(name)) for name in self.places}
        total = sum(sizes.values())
        done = 0

        def read(name: str) -> object:
            nonlocal done
            if name not in self.places:
                return None
            if progress:
                progress(done, total)
            done += sizes[name]
            return self.read(name)

        try:
            engine = _core.load_rwkv(self.config, read, self.options)
        except CheckpointError as error:
            name, _, rest = str(error).partition(": ")
            if name not in self.places:
                raise
            place = self.places[name]
            stored = f"{place.name}, transposed" if place.transposed else place.name
            raise CheckpointError(f"{self.path}: {stored}: {rest}") from None
        if progress:
            progress(total, total)
        return engine

    def fingerprint(self) -> str:
        """Once every weight has been read. Saved states hold it, so how it is made must never change."""
        given = self._checkpoint.config.get(FINGERPRINT_KEY) if self._checkpoint else None
        if isinstance(given, str):
            return given
        return hashlib.sha256(b"".join(self._samples[name] for name in sorted(self._samples))).hexdigest()

    def states(self) -> States:
        return States(Owner(self._name, self.fingerprint()), self.config)

    def plan(self) -> list[_core.PlannedLayer]:
        """The matrices that `load` makes, by their BlinkDL names."""
        rows = _core.prefill_chunk(self.options)
        matrices = [name for name in self.places if rwkv_layouts.is_matrix(name)]
        return [
            _core.plan_rwkv_matrix(
                name.removesuffix(".weight"), self.describe(name).format, self.options, rows
            )
            for name in matrices
        ]

    def other_weights(self) -> dict[str, tuple[int, int]]:
        """The number and the bytes of the weights that `plan` leaves out, by their kind."""
        kinds = dict.fromkeys(("embedding", "low-rank branches", "vectors"), (0, 0))
        for name in self.places:
            if rwkv_layouts.is_matrix(name):
                continue
            kind, item_bytes = "vectors", 4
            stored_bytes = self.item_bytes(name)
            if name == "emb.weight":
                kind, item_bytes = "embedding", stored_bytes
            elif name.endswith(rwkv_layouts.LOW_RANK):
                kind, item_bytes = "low-rank branches", 2 if self.options.device.is_cuda else stored_bytes
            count = math.prod(self.shape(name))
            kinds[kind] = (kinds[kind][0] + count, kinds[kind][1] + count * item_bytes)
        return kinds

    def read(self, name: str) -> _core.QuantizedMatrix | NDArray[Any]:
        """A weight by its BlinkDL name, as those files have it."""
        weight = self._read(name)
        if isinstance(weight, np.ndarray) and not name.endswith(rwkv_layouts.TUNED_STATE):
            self._samples[name] = weight.reshape(-1)[: self.config.hidden_size].astype("<f4").tobytes()
        return weight

    def _read(self, name: str) -> _core.QuantizedMatrix | NDArray[Any]:
        place = self.places[name]
        if rwkv_layouts.is_matrix(name):
            weights = self._layer(name).weights()
            if weights.bias is not None:
                raise CheckpointError(f"{self.path}: RWKV-7 has no place for '{place.module}.bias'")
            return weights.matrix
        with naming(f"{self.path}: {place.name}"):
            values = self._tensors[place.name].read()
            if values.dtype.name not in _arguments.FLOAT_TYPES or not 1 <= values.ndim <= 3:
                raise CheckpointError(
                    f"expected floats with 1 to 3 axes, found {values.dtype}{list(values.shape)}"
                )
            if place.row is None:
                return np.ascontiguousarray(
                    values.swapaxes(-2, -1) if place.transposed and values.ndim > 1 else values
                )
            if len(values) != len(rwkv_layouts.MIXES):
                raise CheckpointError(f"expected {len(rwkv_layouts.MIXES)} rows, found {len(values)}")
            return values[place.row : place.row + 1].ravel()

    def describe(self, name: str) -> Description:
        return self._layer(name).describe()

    def shape(self, name: str) -> tuple[int, ...]:
        place = self.places[name]
        if rwkv_layouts.is_matrix(name):
            matrix = self.describe(name).format
            return matrix.out_features, matrix.in_features
        shape = self._tensors[place.name].shape
        if place.transposed:
            return shape[:-2] + shape[-2:][::-1]
        return shape if place.row is None else shape[1:]

    def item_bytes(self, name: str) -> int:
        """Of a dense weight, as it is stored."""
        return 4 if self._tensors[self.places[name].name].dtype == "float32" else 2

    def _layer(self, name: str) -> StoredLayer:
        module = self.places[name].module
        if self._checkpoint:
            return self._checkpoint.layer(module)
        return StoredLayer(self._tensors, f"{module}.", module, None, self.path)

    def _read_sizes(self) -> _core.RwkvConfig:
        def size(name: str, axis: int) -> int:
            shape = self.shape(name)
            if len(shape) != 2 or not 0 < shape[axis] < 2**31:
                stored = self.places[name].name
                raise CheckpointError(f"{self.path}: {stored}: expected a matrix, found shape {list(shape)}")
            return shape[axis]

        if (head_size := size("blocks.0.att.r_k", 1)) != rwkv_layouts.HEAD_SIZE:
            raise UnsupportedError(f"{self.path}: heads of {head_size} are not supported, only of 64")
        config = _core.RwkvConfig()
        config.vocabulary_size, config.hidden_size = size("emb.weight", 0), size("emb.weight", 1)
        config.intermediate_size = size("blocks.0.ffn.key.weight", 0)
        config.layers = rwkv_layouts.count_layers(self._tensors)
        config.decay_rank = size("blocks.0.att.w1", 1)
        config.rate_rank = size("blocks.0.att.a1", 1)
        config.gate_rank = size("blocks.0.att.g1", 1)
        config.value_rank = size("blocks.1.att.v1", 1) if config.layers > 1 else 0
        with blame(CheckpointError, f"{self.path}: "):
            config.validate()
        for key, field in _CONFIG_SIZES.items():
            given, found = self._checkpoint and self._checkpoint.config.get(key), getattr(config, field)
            if given not in (None, found):
                raise CheckpointError(f"{self.path}: {key} is {given!r:.40}, but the tensors have {found}")
        return config
