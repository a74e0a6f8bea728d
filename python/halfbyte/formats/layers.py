"""One layer's tensors, read as a matrix and a bias."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from halfbyte import _core
from halfbyte.errors import CheckpointError
from halfbyte.formats.tensors import StoredTensor


@dataclass(frozen=True)
class Weights:
    """A dense `matrix` is a contiguous [N, K] array. It and `bias` [N] are float32, float16 or bfloat16."""

    matrix: _core.QuantizedMatrix | NDArray[Any]
    bias: NDArray[Any] | None


@dataclass(frozen=True)
class Description:
    """`layout` is "dense" or the name of a packing, such as "awq gemm"."""

    layout: str
    format: _core.WeightFormat


@dataclass(frozen=True)
class StoredLayer:
    tensors: Mapping[str, StoredTensor]
    module: str
    folder: Path

    def exists(self) -> bool:
        return f"{self.module}.weight" in self.tensors

    def weights(self) -> Weights:
        bias = self.tensors.get(f"{self.module}.bias")
        return Weights(self._dense().read(), bias.read() if bias else None)

    def describe(self) -> Description:
        weight = self._dense()
        bits = 32 if weight.dtype == "float32" else 16
        rows, columns = weight.shape
        return Description(
            "dense", _core.WeightFormat(rows, columns, bits, dense_dtype=_core.DType[weight.dtype])
        )

    def _dense(self) -> StoredTensor:
        weight = self.tensors.get(f"{self.module}.weight")
        if weight is None or weight.dtype not in _core.DType.__members__ or len(weight.shape) != 2:
            raise CheckpointError(f"{self.folder}: no float matrix {self.module}.weight")
        return weight
