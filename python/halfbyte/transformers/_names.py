"""Transformers gives many tensors one name in a file and another in the model."""

from collections.abc import Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key


class LoadedNames:
    """Finds a tensor's place as `from_pretrained` would. `state` has the names that the dense model has."""

    def __init__(self, model: Any, state: Mapping[str, Any]) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self._state = model.base_model_prefix, state

    def find(self, name: str) -> tuple[str | None, Any]:
        """Its name in the model, if it has one, and any converter that would rearrange it."""
        key, source = rename_source_key(name, self._renamings, self._converters, self._prefix, self._state)
        if key not in self._state:
            key, source = rename_source_key(name, [], [], self._prefix, self._state)
        converter = next((each for each in self._converters if source in each.source_patterns), None)
        return (key, converter) if key in self._state else (None, None)


class SavedNames:
    """The names that `save_pretrained` gives to tensors that it does not rearrange."""

    def __init__(self, transforms: list[Any]) -> None:
        self._renamings = [
            each.reverse_transform() for each in reversed(transforms) if isinstance(each, WeightRenaming)
        ]

    def find(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [], reverse=True)[0])


def saving_transforms(model: Any) -> list[Any]:
    """Those that `save_pretrained` reverts: the ones that loading has used, or else the architecture's."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in usual if not isinstance(each, PrefixChange)]


def only_orients(converter: Any) -> bool:
    """Whether all it does is to transpose a tensor that does not have its parameter's shape."""
    operations = getattr(converter, "operations", ())
    return bool(operations) and all(getattr(operation, "check_dims", False) for operation in operations)
