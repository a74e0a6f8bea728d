"""A model folder in the Hugging Face layout."""

import os
import warnings
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from halfbyte.errors import CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte.formats.config import find_sources, parse_method
from halfbyte.formats.files import naming, read_json
from halfbyte.formats.layers import Description, StoredLayer, Weights
from halfbyte.formats.method import Method
from halfbyte.formats.settings import Settings, first
from halfbyte.formats.tensors import StoredTensor, open_weights


class Checkpoint:
    """Opening reads the configs and the tensor headers. Values are read on request and never kept.

    A `module` is a tensor name without its last part, such as "model.layers.0.mlp.up_proj".
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        _check_folder(self.folder)
        self.config: dict[str, Any] = read_json(self.folder / "config.json")
        self._method: Method | None = None
        self._warned: set[str] = set()

        stems = ["model"]
        if sources := find_sources(self.folder, self.config):
            with naming(self.folder / " and ".join(sources)):
                settings = Settings(sources)
                self._method = parse_method(settings)
                stems = _weight_file_stems(settings)
            for message in self._method.warnings:
                warnings.warn(f"{self.folder}: {message}", CheckpointWarning, stacklevel=2)
        self.tensors: dict[str, StoredTensor] = open_weights(self.folder, stems)
        if self._method:
            self._refuse_activation_scales()

    def tensor(self, name: str) -> NDArray[Any]:
        """The values of a tensor, in its stored type."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.folder}: no tensor {name}")
        with naming(f"{self.tensors[name].file}: {name}"):
            return self.tensors[name].read()

    def has_module(self, module: str) -> bool:
        return self.layer(module).exists()

    def weights(self, module: str) -> Weights:
        """The matrix and bias of a linear layer or an embedding."""
        return self.layer(module).weights()

    def describe(self, module: str) -> Description:
        """What `weights` would return, without reading the matrix."""
        return self.layer(module).describe()

    def layer(self, module: str) -> StoredLayer:
        return StoredLayer(self.tensors, f"{module}.", module, self._method, self.folder, self._warned)

    def _refuse_activation_scales(self) -> None:
        """AWQ stores these for models that have no weight to fold them into. Ignoring them gives nonsense."""
        for name, tensor in self.tensors.items():
            module, _, last = name.rpartition(".")
            if last == "scales" and len(tensor.shape) == 1 and not self.has_module(module):
                raise UnsupportedError(f"{tensor.file}: {name}: AWQ activation scales are not supported")


def _check_folder(folder: Path) -> None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        causes: dict[type, str] = {FileNotFoundError: "no such folder", NotADirectoryError: "not a folder"}
        raise CheckpointError(f"{folder}: {causes.get(type(error), str(error.strerror).lower())}") from None


def _weight_file_stems(settings: Settings) -> list[str]:
    """The name that the config gives, the usual one, and AutoGPTQ's default."""
    bits = settings.integer("bits", "w_bit", "wbits")
    group_size = first(settings.integer("group_size", "q_group_size"), default=-1)
    named = [name.removesuffix(".safetensors") for name in settings.names("model_file_base_name") if name]
    return [*named, "model", f"gptq_model-{bits}bit-{group_size}g"]
