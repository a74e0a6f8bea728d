"""A single layer, from arrays and a config that the caller holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from halfbyte._arguments import check_mapping
from halfbyte._formats.config import flattened, parse_method
from halfbyte._formats.files import naming
from halfbyte._formats.keys import refuse_tensors
from halfbyte._formats.layers import StoredLayer, Weights
from halfbyte._formats.method import Method
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import StoredTensor


def read_layer(tensors: Mapping[str, Any], config: Any, module: str | None) -> Weights:
    check_mapping("tensors", tensors)
    return loose_layer(tensors, read_method(config), module).weights()


def read_method(config: Any) -> Method:
    """`config` is a `quantization_config`: a mapping, or an object with `to_dict` as in Transformers."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    check_mapping("quantization_config", config)
    with naming("quantization_config"):
        return parse_method(Settings({"the config": flattened(config)}))


def loose_layer(tensors: Mapping[str, Any], method: Method | None, module: str | None) -> StoredLayer:
    check_mapping("tensors", tensors)
    refuse_tensors(tensors, lambda: method.scheme(module).side_names if method else ())
    return StoredLayer(_Converted(tensors), "", module, method)


class _Converted(Mapping[str, StoredTensor]):
    """Converts only the entries that are asked for, so the others may be anything. None counts as absent."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._converted: dict[str, StoredTensor] = {}

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._converted:
            if (value := self._arrays.get(name)) is None:
                raise KeyError(name)
            self._converted[name] = StoredTensor.of(name, value)
        return self._converted[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._arrays.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)
