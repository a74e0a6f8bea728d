"""Puts a checkpoint's quantized layers into a model while `from_pretrained` builds it.

Transformers loads only the dense tensors. The quantized layers wait on the meta device with their tensors
mapped from the files, and are packed once it is known where each belongs.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from safetensors import safe_open
from transformers.quantizers import register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halfbyte._errors import UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.files import naming
from halfbyte._formats.tensors import E4M3
from halfbyte.torch._linear import tensor_names
from halfbyte.torch._module import PackedModule
from halfbyte.transformers._expert_files import ExpertFiles
from halfbyte.transformers._experts import Experts
from halfbyte.transformers._layers import Linear, check_layer, replace_linear, scale_activation
from halfbyte.transformers._names import LoadedNames
from halfbyte.transformers._reads import used_directly
from halfbyte.transformers._saving import Saver, dequantized
from halfbyte.transformers._stacks import find_routers, find_stacks

Reader = Callable[[str], torch.Tensor]


class Request(QuantizationConfigMixin):
    """What `load` hands to the quantizer. Once the model is built, its config is the checkpoint's again.

    `modules` names the file's quantized layers, and `stacks` its other tensors of FP8 or FP4 codes.
    """

    quant_method = "halfbyte"

    def __init__(self, checkpoint: Checkpoint, activations: str) -> None:
        self.checkpoint, self.activations = checkpoint, activations
        tensors = checkpoint.tensors
        suspects = dict.fromkeys(
            name.rpartition(".")[0]
            for name, tensor in tensors.items()
            if name.endswith((".qweight", ".weight_packed", ".weight_scale"))
            or (name.endswith(".weight_scale_inv") and len(tensor.shape) < 3)
        )
        self.modules = [module for module in suspects if not checkpoint.describe(module).format.dense]
        self.stacks = [
            name
            for name, tensor in tensors.items()
            if tensor.dtype == E4M3 or (tensor.dtype == "uint8" and name.endswith(("_blocks", ".weight")))
            if name.rpartition(".")[0] not in suspects
        ]

    def __deepcopy__(self, memo: object) -> "Request":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


class Quantizer(Saver):
    def __init__(self, quantization_config: Request, **options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        self._hooks: list[Any] = []

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """For `device_map="auto"`, a layer's handle stands for all its weights."""
        owner, _, name = param_name.rpartition(".")
        if name == "handle" and isinstance(layer := model.get_submodule(owner), PackedModule):
            return sum(int(tensor.nbytes) for tensor in layer._tensors.values())
        return float(super().param_element_size(model, param_name, param))

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        request = self.quantization_config
        checkpoint = request.checkpoint
        mapped: Any = cache(lambda file: safe_open(file, framework="pt"))

        def read(name: str) -> torch.Tensor:
            with torch.device("cpu"):  # The model is being built on the meta device.
                return mapped(checkpoint.tensors[name].file).get_tensor(name)

        names, stacks = LoadedNames(model, model.state_dict()), find_stacks(model)
        files = ExpertFiles(checkpoint, stacks, names, read)
        files.take_layers(request.modules)
        files.take_stacks(request.stacks)
        self.file_names = files.file_names
        modules = [module for module in request.modules if module not in files.modules]
        replaced = self._install_layers(model, modules, names, find_routers(model, stacks), read)
        for owner, stored in files.blocks.items():
            Experts(stacks[owner], stored, request.activations).install(model, owner)
            replaced.add(owner)
        _install_activation_scales(model, checkpoint, read)
        packed = [layer for layer in model.modules() if isinstance(layer, PackedModule)]
        self._hooks = [layer.register_state_dict_post_hook(_hide_state) for layer in packed]

        # The loader sees the quantized tensors too, under their names in the model or in the file.
        taken = {*replaced, *self.routers, *(name.rpartition(".")[0] for name in files.file_names.values())}
        taken |= {module for module, _ in self.routers.values()}
        base = f"{model.base_model_prefix}."
        patterns = {re.sub(r"\d+", r"\\d+", re.escape(name.removeprefix(base))) for name in taken}
        _ignore(model, "unexpected", {f"^({re.escape(base)})?{pattern}\\." for pattern in patterns})
        _ignore(model, "missing", {f"^{re.escape(owner)}\\.weight$" for owner in self.routers})

        # A quantized head cannot be the embedding, whatever the config says.
        for target, source in list(model.all_tied_weights_keys.items()):
            if {target.rpartition(".")[0], source.rpartition(".")[0]} & replaced:
                del model.all_tied_weights_keys[target]
                model.config.tie_word_embeddings = False

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        request = self.quantization_config
        for owner, (_, layer) in self.routers.items():
            with naming(request.checkpoint.folder):
                model.get_submodule(owner).weight.data.copy_(dequantized(layer))
        del request.checkpoint  # Its open files could not be pickled with the model.

    def _install_layers(
        self, model: Any, modules: list[str], names: LoadedNames, routers: set[str], read: Reader
    ) -> set[str]:
        """Finds each layer's place as Transformers would find its dense weight's. Returns those places."""
        checkpoint, needed = self.quantization_config.checkpoint, used_directly(model)
        replaced, dense = set(), {}
        for module in modules:
            key, converter = names.find(f"{module}.weight")
            if key is None:
                continue  # Such as a head that this class of model has no use for. Transformers reports it.
            owner, stored = key.rpartition(".")[0], checkpoint.layer(module)
            members = [name for name in tensor_names(stored.method, module) if name in stored.members]
            tensors = {name: read(f"{module}.{name}") for name in members}
            activations = self.quantization_config.activations
            layer = Linear(tensors, stored.method, module, activations, warned=stored.warned)
            with naming(f"{checkpoint.folder}: {module}"):
                if converter is not None:
                    raise UnsupportedError(
                        f"Transformers rearranges it into {key}, which needs dense weights"
                    )
                if owner in routers:
                    _check_router(layer, model.get_submodule(owner))
                    dense[owner] = module, layer
                    continue
                replace_linear(model, owner, layer)
                if owner in needed:
                    raise UnsupportedError(
                        "the model uses this layer's weights itself, so they must be dense"
                    )
            replaced.add(owner)
        self.routers = dense
        return replaced


register_quantizer(Request.quant_method)(Quantizer)


def _check_router(layer: Linear, router: torch.nn.Module) -> None:
    """Routers multiply by their weight themselves, often in float32, so they get its dense values."""
    check_layer(layer, router)
    if getattr(router, "bias", None) is None and "bias" in layer._tensors and layer._tensors["bias"].any():
        raise UnsupportedError("it has a bias, and the router in config.json has none")


def _install_activation_scales(model: Any, checkpoint: Checkpoint, read: Reader) -> None:
    if not checkpoint.activation_scales:
        return
    names = LoadedNames(model, {f"{name}.scales": module for name, module in model.named_modules()})
    for name in checkpoint.activation_scales:
        with naming(f"{checkpoint.tensors[name].file}: {name}"):
            if (key := names.find(name)[0]) is None:
                raise UnsupportedError("the model has no activation of this name to scale")
            scale_activation(model, key.removesuffix(".scales"), read(name))


def _ignore(model: Any, kind: str, patterns: set[str]) -> None:
    attribute = f"_keys_to_ignore_on_load_{kind}"
    setattr(model, attribute, {*(getattr(model, attribute) or ()), *patterns})


def _hide_state(layer: PackedModule, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The loader would copy whatever is in the state to the device, beside the packed weights."""
    for name in layer._tensors:
        del state[prefix + name]
