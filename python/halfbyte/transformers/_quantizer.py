"""Puts a checkpoint's quantized layers into a model while `from_pretrained` builds it.

Transformers loads only the dense tensors. The quantized layers wait on the meta device with their tensors
mapped from the files, and are packed once it is known where each belongs.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halfbyte._errors import UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.files import naming
from halfbyte._formats.tensors import E4M3
from halfbyte.torch import Linear
from halfbyte.torch._linear import tensor_names
from halfbyte.transformers._layers import Experts, replace_linear
from halfbyte.transformers._reads import used_directly


class Request(QuantizationConfigMixin):
    """What `load` hands to the quantizer. Once the model is built, its config is the checkpoint's again."""

    quant_method = "halfbyte"

    def __init__(self, checkpoint: Checkpoint, activations: str) -> None:
        self.checkpoint, self.activations = checkpoint, activations

    def __deepcopy__(self, memo: object) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: Request, **options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self.sharded = False
        self._hooks: list[Any] = []

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return not self.sharded

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`, a layer's handle stands for all its weights."""
        owner, _, name = param_name.rpartition(".")
        if name == "handle" and isinstance(layer := model.get_submodule(owner), Linear):
            return sum(int(tensor.nbytes) for tensor in layer._tensors.values())
        return float(super().param_element_size(model, param_name, param))

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        request = self.quantization_config
        layers = dict(_read_layers(request.checkpoint, request.activations))
        replaced = _install(model, layers, request.checkpoint)
        self._hooks = [layer.register_state_dict_post_hook(_hide_state) for layer in layers.values()]

        patterns = {"^" + re.sub(r"\d+", r"\\d+", re.escape(name)) + r"\." for name in replaced}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *patterns,
        }

        # A quantized head cannot be the embedding, whatever the config says.
        for target, source in list(model.all_tied_weights_keys.items()):
            if {target.rpartition(".")[0], source.rpartition(".")[0]} & replaced:
                del model.all_tied_weights_keys[target]
                model.config.tie_word_embeddings = False

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        del self.quantization_config.checkpoint  # Its open files could not be pickled with the model.


register_quantizer(Request.quant_method)(Quantizer)


def quantized_modules(checkpoint: Checkpoint) -> list[str]:
    """Their names in the files. One whose weights halfbyte cannot read is an error."""
    suspects = dict.fromkeys(
        name.rpartition(".")[0]
        for name in checkpoint.tensors
        if name.endswith((".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv"))
    )
    modules = [module for module in suspects if not checkpoint.describe(module).format.dense]
    # Transformers would convert these to the model's type without their scales, or leave them out.
    for name, tensor in checkpoint.tensors.items():
        codes = tensor.dtype == E4M3 or (tensor.dtype == "uint8" and name.endswith(("_blocks", ".weight")))
        if codes and name.rpartition(".")[0] not in suspects:
            raise UnsupportedError(
                f"{tensor.file}: {name}: FP8 and FP4 tensors are supported only in linear layers that have "
                "their own scales, not in stacked experts"
            )
    return modules


def _read_layers(checkpoint: Checkpoint, activations: str) -> Iterator[tuple[str, Linear]]:
    mapped: Any = cache(lambda file: safe_open(file, framework="pt"))
    for module in quantized_modules(checkpoint):
        stored = checkpoint.layer(module)
        assert stored.method is not None
        tensors = {
            name: mapped(checkpoint.tensors[key].file).get_tensor(key)
            for name in tensor_names(stored.method, module)
            if (key := f"{module}.{name}") in checkpoint.tensors
        }
        yield module, Linear(tensors, stored.method, module, activations, warned=stored.warned)


def _install(model: Any, layers: Mapping[str, Linear], checkpoint: Checkpoint) -> set[str]:
    """Finds each layer's place as Transformers would find its dense weight's. Returns the modules' names."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    sources = [pattern for converter in converters for pattern in converter.source_patterns]
    state, needed = model.state_dict(), used_directly(model)

    replaced = set()
    experts: dict[str, dict[tuple[int, str], Linear]] = defaultdict(dict)
    positions: dict[str, tuple[bool, int]] = {}
    for module, layer in layers.items():
        key, source = rename_source_key(
            f"{module}.weight", renamings, converters, model.base_model_prefix, state
        )
        if key not in state:
            key, source = rename_source_key(f"{module}.weight", [], [], model.base_model_prefix, state)
        if key not in state:
            continue  # Such as a head that this class of model has no use for. Transformers reports it.
        owner, _, parameter = key.rpartition(".")
        with naming(f"{checkpoint.folder}: {module}"):
            if source is None:
                replace_linear(model, owner, layer)
                if owner in needed:
                    raise UnsupportedError(
                        "the model uses this layer's weights itself, so they must be dense"
                    )
            elif state[key].ndim == 3 and (expert := re.search(r"\.(\d+)\.(\w+)$", module)):
                experts[owner][int(expert[1]), expert[2]] = layer
                positions[expert[2]] = parameter == "down_proj", sources.index(source)
            else:
                raise UnsupportedError(f"Transformers rearranges it into {key}, which needs dense weights")
        replaced.add(owner)

    for owner, parts in experts.items():
        projections = sorted({name for _, name in parts}, key=positions.__getitem__)
        with naming(f"{checkpoint.folder}: {owner}"):
            model.set_submodule(owner, Experts(model.get_submodule(owner), projections, parts))
    return replaced


def _hide_state(layer: Linear, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The loader would copy whatever is in the state to the device, beside the packed weights."""
    for name in layer._tensors:
        del state[prefix + name]
