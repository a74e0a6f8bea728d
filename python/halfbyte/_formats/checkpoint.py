"""A model folder in the Hugging Face layout."""

import os
import warnings
from bisect import bisect_left
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from halfbyte._errors import CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats.config import find_sources, parse_method, refuse_features_elsewhere
from halfbyte._formats.files import naming, read_json
from halfbyte._formats.keys import CACHE_KEYS, unknown_keys
from halfbyte._formats.layers import Description, StoredLayer, Weights
from halfbyte._formats.method import Method
from halfbyte._formats.settings import Settings, first
from halfbyte._formats.tensors import StoredTensor, open_weights

# Where early writers put the scales of a quantized cache: inside the projections of keys and values.
_CACHE_SCALES = ("output_scale", "output_zero_point", "k_scale", "v_scale")


class Checkpoint:
    """Opening reads the configs and the tensor headers. Values are read on request and never kept.

    A `module` is a tensor name without its last part, such as "model.layers.0.mlp.up_proj".
    `cache_key` is the key, if any, by which the config asks for a quantized cache. `unknown_settings` has the
    keys of the quantization config that halfbyte does not know. `activation_scales` names AWQ's scales of
    activations, which are refused unless the caller `scales_activations`. The caller may add modules to
    `usually_dense`, which the config then need not exclude from quantization.
    """

    def __init__(self, folder: str | os.PathLike[str], scales_activations: bool = False) -> None:
        self.folder = Path(folder)
        _check_folder(self.folder)
        _refuse_adapter(self.folder)
        self.config: dict[str, Any] = read_json(self.folder / "config.json")
        self.cache_key: str | None = None
        self.unknown_settings: dict[str, Any] = {}
        self.method: Method | None = None
        self.usually_dense: set[str] = set()
        self._warned: set[str] = set()

        stems = ["model"]
        if sources := find_sources(self.folder, self.config):
            with naming(self.folder / " and ".join(sources)):
                settings = Settings(sources)
                self.method = parse_method(settings)
                stems = _weight_file_stems(settings)
            self.unknown_settings = unknown_keys(settings)
            self.cache_key = next((key for key in CACHE_KEYS if key in self.unknown_settings), None)
        refuse_features_elsewhere(self.folder, self.config)
        if self.cache_key:
            message = f"{self.folder}: {self.cache_key} is not applied, as the cache does not need its scales"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        self.tensors: dict[str, StoredTensor] = open_weights(self.folder, stems)
        self._sorted_names = sorted(self.tensors)
        self.activation_scales = self._activation_scales() if self.method else []
        if self.activation_scales and not scales_activations:
            name = self.activation_scales[0]
            raise UnsupportedError(
                f"{self.tensors[name].file}: {name}: AWQ activation scales are not supported"
            )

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
        prefix = f"{module}."
        begin, end = (bisect_left(self._sorted_names, f"{module}{mark}") for mark in "./")  # "/" follows ".".
        names = (name.removeprefix(prefix) for name in self._sorted_names[begin:end])
        members = [name for name in names if not (self.cache_key and name in _CACHE_SCALES)]
        dense = module in self.usually_dense
        return StoredLayer(
            self.tensors, prefix, module, self.method, self.folder, self._warned, members, dense
        )

    def _activation_scales(self) -> list[str]:
        """AWQ stores these for models that have no weight to fold them into. Ignoring them gives nonsense."""
        return [
            name
            for name, tensor in self.tensors.items()
            if name.rpartition(".")[2] == "scales" and len(tensor.shape) == 1
            if not self.has_module(name.rpartition(".")[0])
        ]


def _check_folder(folder: Path) -> None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        causes: dict[type, str] = {FileNotFoundError: "no such folder", NotADirectoryError: "not a folder"}
        raise CheckpointError(f"{folder}: {causes.get(type(error), str(error.strerror).lower())}") from None


def _refuse_adapter(folder: Path) -> None:
    """Transformers applies an adapter whose config it finds there, so the weights alone are another model."""
    if os.path.lexists(path := folder / "adapter_config.json"):
        raise UnsupportedError(
            f"{path}: an adapter beside the weights is not supported; merge it into them, or move it away "
            "to run them without it"
        )


def _weight_file_stems(settings: Settings) -> list[str]:
    """The name that the config gives, the usual one, and AutoGPTQ's default."""
    bits = settings.integer("bits", "w_bit", "wbits")
    group_size = first(settings.integer("group_size", "q_group_size"), default=-1)
    named = [name.removesuffix(".safetensors") for name in settings.names("model_file_base_name") if name]
    return [*named, "model", f"gptq_model-{bits}bit-{group_size}g"]
