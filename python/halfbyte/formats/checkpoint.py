"""A model folder in the Hugging Face layout."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from halfbyte.errors import CheckpointError
from halfbyte.formats.files import naming, read_json
from halfbyte.formats.layers import Description, StoredLayer, Weights
from halfbyte.formats.tensors import StoredTensor, open_weights


class Checkpoint:
    """Opening reads the configs and the tensor headers. Values are read on request and never kept.

    A `module` is a tensor name without its last part, such as "model.layers.0.mlp.up_proj".
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            raise CheckpointError(f"{self.folder}: {'not a' if self.folder.exists() else 'no such'} folder")
        self.config: dict[str, Any] = read_json(self.folder / "config.json")
        self.tensors: dict[str, StoredTensor] = open_weights(self.folder, ["model"])

    def tensor(self, name: str) -> NDArray[Any]:
        """The values of a tensor, in its stored type."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.folder}: no tensor {name}")
        with naming(f"{self.tensors[name].file}: {name}"):
            return self.tensors[name].read()

    def has_module(self, module: str) -> bool:
        return self._layer(module).exists()

    def weights(self, module: str) -> Weights:
        """The matrix and bias of a linear layer or an embedding."""
        return self._layer(module).weights()

    def describe(self, module: str) -> Description:
        """What `weights` would return, without reading the matrix."""
        return self._layer(module).describe()

    def _layer(self, module: str) -> StoredLayer:
        return StoredLayer(self.tensors, module, self.folder)
