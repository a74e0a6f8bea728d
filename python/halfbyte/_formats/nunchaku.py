"""The layers of Nunchaku's SVDQuant checkpoints, read and written."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._arguments import check_mapping
from halfbyte._arrays import to_numpy
from halfbyte._errors import ArgumentError, CheckpointError
from halfbyte._formats.keys import refuse_tensors
from halfbyte._formats.method import Arrays, Method, Parsed, Scheme
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import StoredTensor

# Each tensor of an INT4, NVFP4 or W8A8 layer, with the name that newer files give it.
_NAMES = {
    "qweight": None,
    "wscales": None,
    "bias": None,
    "smooth": "smooth_factor",
    "lora_down": "proj_down",
    "lora_up": "proj_up",
    "wtscale": None,
    "wcscales": None,
}
_UNUSED_NAMES = ("smooth_orig", "smooth_factor_orig")
LAYER_NAMES = frozenset((*_NAMES, *filter(None, _NAMES.values()), *_UNUSED_NAMES))
MODULATION_NAMES = ("qweight", "wscales", "wzeros", "bias")

_STORED_TYPES = ("int8", "uint8", "float16", "bfloat16", "float32")


class ModulationScheme(Scheme):
    packed_name = "qweight"
    side_names = ("wscales", "wzeros")
    bits = 4

    @property
    def layout(self) -> str:
        return "nunchaku W4A16"

    def parse(self, arrays: Arrays) -> Parsed:
        if arrays["qweight"].dtype == np.int8 and "wzeros" not in arrays:
            raise ArgumentError("tensors: expected a W4A16 layer, found one for SvdqLinear.from_checkpoint")
        return _core.parse_nunchaku_w4a16({**arrays})


class Svdquant(Method):
    """The config describes the W4A4 layers. The weight-only ones are the same in every file."""

    def __init__(self, settings: Settings) -> None:
        pass

    def scheme(self, module: str | None) -> Scheme:
        return ModulationScheme()

    def quantizes(self, module: str) -> bool | None:
        return None


class SvdqTensors(dict[str, NDArray[Any]]):
    """The tensors of a layer that is at hand, with the one thing about it that no file records."""

    shifted: bool


def known_shift(tensors: object, shifted: bool | None) -> bool | None:
    return tensors.shifted if shifted is None and isinstance(tensors, SvdqTensors) else shifted


def weight_type(scales: StoredTensor) -> str:
    """That of the layer with these `wscales`: "int4", "nvfp4" or, for W8A8, "int8"."""
    if len(scales.shape) == 1:
        return "int8"
    return "int4" if scales.dtype in ("float16", "bfloat16", "float32") else "nvfp4"


def read_svdq(
    tensors: Mapping[str, Any], out_features: int, in_features: int, shifted: bool
) -> _core.SvdqWeights:
    """An INT4, NVFP4 or W8A8 layer, under its old or its new names. None counts as absent."""
    check_mapping("tensors", tensors)
    if tensors.get("wzeros") is not None:
        raise ArgumentError("tensors: found wzeros, so this is a W4A16 layer, for Linear.from_checkpoint")
    refuse_tensors(tensors)
    arrays: dict[str, object] = {}
    for old, new in _NAMES.items():
        found = {name: value for name in (old, new) if name and (value := tensors.get(name)) is not None}
        if len(found) > 1:
            raise CheckpointError(f"expected {old} or {new}, found both")
        for name, value in found.items():
            arrays[old] = _stored_array(name, value)
    return _core.unpack_nunchaku(arrays, out_features, in_features, shifted)


def write_svdq(weights: _core.SvdqWeights) -> Arrays:
    """An INT4 layer's tensors, under the old names."""
    outputs, inputs = (-(-size // 128) * 128 for size in (weights.out_features, weights.in_features))
    shapes = {"wscales": (inputs // 64, outputs), "bias": (outputs,), "smooth": (inputs,)}
    if rank := -(-weights.rank // 16) * 16:
        shapes |= {"lora_down": (inputs, rank), "lora_up": (outputs, rank)}
    tensors: Arrays = {name: np.empty(shape, weights.dtype.name) for name, shape in shapes.items()}
    tensors["qweight"] = np.empty((outputs, inputs // 2), np.int8)
    _core.pack_nunchaku(weights, {**tensors})
    return {**tensors, "smooth_orig": tensors["smooth"].copy()}


def write_modulation(matrix: _core.QuantizedMatrix, dtype: str) -> Arrays:
    """A W4A16 layer's tensors, without its bias."""
    outputs, inputs = matrix.format.out_features, matrix.format.in_features
    tensors: Arrays = {name: np.empty((inputs // 64, outputs), dtype) for name in ("wscales", "wzeros")}
    tensors["qweight"] = np.empty((outputs // 4, inputs // 2), np.int32)
    _core.pack_nunchaku_w4a16(matrix, {**tensors})
    return tensors


def _stored_array(name: str, value: Any) -> NDArray[Any]:
    if name == "wtscale" and isinstance(value, float):  # As Nunchaku's own modules hold it.
        return np.array([value], np.float32)
    array = np.atleast_1d(to_numpy(name, value))
    if array.dtype == ml_dtypes.float8_e4m3fn:
        array = array.view(np.uint8)
    if array.dtype.name not in _STORED_TYPES or array.ndim > 2:
        raise CheckpointError(f"{name}: no layer has a tensor of {array.dtype} {list(array.shape)}")
    return array
