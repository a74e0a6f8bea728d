"""One layer's tensors, read as a matrix and a bias."""

import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._arguments import FLOAT_TYPES
from halfbyte._errors import CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats.files import first_of, naming
from halfbyte._formats.method import Method, Scheme
from halfbyte._formats.tensors import E4M3, E8M0, KNOWN_DTYPES, StoredTensor

_FOREIGN_TYPES = ("float64", "uint16", "uint32", "uint64")
_PACKED_NAMES = ("qweight", "weight_packed")

# Beside a plain `weight`, these mean that its values are not the ones to multiply by.
_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scales", "SCB")

# What no reader computes with: a dense copy beside the codes, a shape, tables of shifts, and training state.
_INERT_NAMES = ("weight", "weight_shape", "wf", "wf_unsqueeze_zero", "wf_unsqueeze_neg_one", "_extra_state")


@dataclass(frozen=True)
class Weights:
    """A dense `matrix` is a contiguous [N, K] array. It and `bias` [N] are float32, float16 or bfloat16."""

    matrix: _core.QuantizedMatrix | NDArray[Any]
    bias: NDArray[Any] | None
    """None also for a bias of zeros, which old GPTQ files give every layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self.matrix, _core.QuantizedMatrix):
            return self.matrix.format.out_features, self.matrix.format.in_features
        return self.matrix.shape


@dataclass(frozen=True)
class Description:
    """`layout` is "dense" or the name of a packing, such as "awq gemm"."""

    layout: str
    format: _core.WeightFormat
    inputs_key: Hashable = None
    """Equal for layers that order and round their inputs alike."""


@dataclass(frozen=True)
class StoredLayer:
    """The tensors whose names start with `prefix`. Errors and warnings name their file and `module`."""

    tensors: Mapping[str, StoredTensor]
    prefix: str
    module: str | None
    method: Method | None
    folder: Path | None = None
    warned: set[str] = field(default_factory=set)
    """Shared by the layers of a checkpoint, so that each cause is reported for its first layer only."""

    members: Sequence[str] = ()
    """The names of the tensors inside the module, without `prefix`. Each must have a known meaning."""

    usually_dense: bool = False
    """Whether writers leave it dense without saying so, as they do a router."""

    def exists(self) -> bool:
        return self._main_name() is not None

    def weights(self) -> Weights:
        with naming(self._place()):
            scheme = self._scheme()
            if scheme is None:
                dense = self._dense().read()
                return Weights(dense, self._bias(len(dense)))
            matrix = self._unpack(scheme, codes=True)
            return Weights(matrix, self._bias(matrix.format.out_features))

    def describe(self) -> Description:
        with naming(self._place()):
            if scheme := self._scheme():
                matrix = self._unpack(scheme, codes=False)
                return Description(scheme.layout, matrix.format, matrix.inputs_key)
            weight = self._dense()
            rows, columns = weight.shape
            return Description("dense", _core.WeightFormat(rows, columns, _core.Element[weight.dtype]))

    def _scheme(self) -> Scheme | None:
        """None if the layer is dense. The tensors decide that; a config that disagrees earns a warning."""
        name = self._main_name()
        if name is None:
            raise CheckpointError("no tensor named weight, qweight or weight_packed")
        expected = self.method.quantizes(self.module) if self.method and self.module else None
        if name == "weight" and not self._holds_codes():
            # Configs speak of the numbered blocks. They leave embeddings and heads dense without saying so.
            if expected and not self.usually_dense and re.search(r"\.\d+\.", self.prefix):
                self._warn("stored dense, though the config does not exclude it from quantization")
            return None
        if self.method is None:
            raise CheckpointError(f"has {name}, but there is no quantization_config")
        scheme = self.method.scheme(self.module)
        if name != scheme.packed_name:
            raise CheckpointError(
                f"has {name}, but the config says {scheme.layout}, which has {scheme.packed_name}"
            )
        if expected is False:
            self._warn("stored quantized, though the config excludes it from quantization")
        return scheme

    def _unpack(self, scheme: Scheme, codes: bool) -> _core.QuantizedMatrix:
        with naming(f"read as {scheme.bits}-bit {scheme.layout}"):
            self._refuse_others(scheme.packed_name, *scheme.side_names)
            arrays = {
                name: self._array(name, codes or name != scheme.packed_name, scheme.takes_bytes)
                for name in (scheme.packed_name, *scheme.side_names)
                if self._has(name)
            }
            matrix, messages = scheme.unpack(arrays, codes)
        for message in messages:
            self._warn(message)
        return matrix

    def _array(self, name: str, values: bool = True, takes_bytes: bool = False) -> NDArray[Any]:
        """Without `values`, an array of the tensor's shape and type that takes no memory."""
        tensor = self.tensors[self.prefix + name]
        with naming(name):
            # Packed words are plain bits, whichever sign they are declared with.
            words = name in (*_PACKED_NAMES, "qzeros") and tensor.dtype.startswith("uint") and not takes_bytes
            known = tensor.dtype in KNOWN_DTYPES or (takes_bytes and tensor.dtype in (E4M3, E8M0))
            if not known or (tensor.dtype in _FOREIGN_TYPES and not words):
                raise CheckpointError(f"no layout has a tensor of type {tensor.dtype}")
            if len(tensor.shape) > (axes := 3 if name == "blocks" else 2):
                raise CheckpointError(f"expected at most {axes} axes, found shape {list(tensor.shape)}")
            array = tensor.read() if values else np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape)
        return np.atleast_1d(array.view(f"i{array.itemsize}") if words else array)

    def _dense(self) -> StoredTensor:
        weight = self.tensors[f"{self.prefix}weight"]
        scales = "".join(f" with {name}" for name in _SCALE_NAMES if self._has(name))
        if weight.dtype not in FLOAT_TYPES or scales:
            raise UnsupportedError(f"a weight of type {weight.dtype}{scales} is not supported")
        if len(weight.shape) != 2 or 0 in weight.shape:
            raise CheckpointError(f"weight: expected a matrix, found shape {list(weight.shape)}")
        self._refuse_others()
        return weight

    def _refuse_others(self, *read: str) -> None:
        if others := [name for name in self.members if name not in (*read, "bias", *_INERT_NAMES)]:
            raise UnsupportedError(
                f"has the unknown tensor {first_of(others)}, which may change what the layer computes"
            )

    def _bias(self, outputs: int) -> NDArray[Any] | None:
        if not self._has("bias"):
            return None
        bias = self._array("bias")
        if bias.dtype.name not in FLOAT_TYPES or bias.shape != (outputs,):
            raise CheckpointError(
                f"bias: expected floats of shape [{outputs}], found {bias.dtype} {list(bias.shape)}"
            )
        if not np.isfinite(bias).all():
            raise CheckpointError("bias: expected finite values, found NaN or infinity")
        return bias if bias.any() else None

    def _holds_codes(self) -> bool:
        """Whether a plain `weight` holds codes."""
        weight = self.tensors[f"{self.prefix}weight"]
        return self.method is not None and weight.dtype in self.method.code_types

    def _has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def _main_name(self) -> str | None:
        return next((name for name in (*_PACKED_NAMES, "weight", "blocks") if self._has(name)), None)

    def _place(self) -> str:
        main = self._main_name()
        file = self.tensors[self.prefix + main].file if main else self.folder
        return ": ".join(str(part) for part in (file, self.module) if part) or "tensors"

    def _warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"{self._place()}: {message}", CheckpointWarning, stacklevel=5)
