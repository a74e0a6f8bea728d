"""Makes `save_pretrained` write experts and routers in the form that a file needs."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer

from halfbyte.transformers._layers import Linear
from halfbyte.transformers._names import SavedNames, only_orients, saving_transforms


class Saver(HfQuantizer):
    """Transformers asks a model's quantizer for the state to save."""

    is_trainable = False
    is_compileable = True

    sharded = False

    file_names: Mapping[str, str] = {}
    """By their names in the state, the tensors that must keep the name that they came with."""

    routers: Mapping[str, tuple[str, Linear]] = {}
    """The routers that run dense, with their names in the file and their quantized layers."""

    dense_experts: tuple[str, ...] = ()
    """The experts that Transformers cannot load quantized."""

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return not self.sharded

    def get_state_dict_and_metadata(
        self, model: Any
    ) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if model._hf_peft_config_loaded or not (self.file_names or self.routers or self.dense_experts):
            return None, {}
        state, file_names = model.state_dict(), dict(self.file_names)
        for owner, (module, layer) in self.routers.items():
            weight = state.get(f"{owner}.weight")
            if weight is not None and torch.equal(weight.cpu(), dequantized(layer).to(weight.dtype)):
                del state[f"{owner}.weight"]
                for member, tensor in layer._tensors.items():
                    state.setdefault(f"{owner}.{member}", tensor)
                    file_names[f"{owner}.{member}"] = f"{module}.{member}"
        for owner in self.dense_experts:
            experts = model.get_submodule(owner)
            for key in experts._tensors:
                del state[f"{owner}.{key}"]
            state |= {f"{owner}.{key}": tensor for key, tensor in experts.dense_state().items()}
        if self.dense_experts:
            warnings.warn(
                "the rounded experts are saved dense, since Transformers cannot load this architecture's "
                "experts quantized",
                RuntimeWarning,
                stacklevel=3,
            )

        # A converter that orients a stack would compare it with the marker that has taken its place.
        transforms = [
            each
            for each in saving_transforms(model)
            if not isinstance(each, _Renaming)
            and not (only_orients(each) and "experts" in each.target_patterns[0])
        ]
        usual = SavedNames(transforms)
        changes = {saved: name for key, name in file_names.items() if (saved := usual.find(key)) != name}
        model._weight_conversions = [_Renaming(changes), *transforms]  # The first is reverted last.
        return state, {}


def dequantized(layer: Linear) -> torch.Tensor:
    """Of a layer on the meta device, which stays there."""
    try:
        return layer.cpu().dequantize()
    finally:
        layer.to("meta")


class _Renaming(WeightRenaming):
    """By a table, and only for saving."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__("halfbyte", "halfbyte")
        self.names = names

    def reverse_transform(self) -> "_Renaming":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None
