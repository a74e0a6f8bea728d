"""Quantizing a dense model that is already loaded."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from halfbyte import _core
from halfbyte._arguments import as_list
from halfbyte._devices import resolve_activations
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._formats.files import first_of
from halfbyte._formats.loose import read_method
from halfbyte.torch._library import DTYPES
from halfbyte.torch._module import torch_device
from halfbyte.transformers._expert_rounding import EXPERT_LAYERS, ExpertRounding, can_round
from halfbyte.transformers._layers import Linear, dense_weight, is_linear, replace_linear
from halfbyte.transformers._reads import used_directly
from halfbyte.transformers._rounder import Rounder
from halfbyte.transformers._saving import Saver
from halfbyte.transformers._stacks import LLAMA4, Stack, find_routers, find_stacks


def quantize(
    model: Any, weights: str = "int4", *, activations: str = "auto", skip: Iterable[str] = ()
) -> Any:
    """Rounds the model's linear layers and experts in place, and returns it.

    The head, routers, tied layers, LoRAs and layers whose weights the model uses itself stay dense.
    `save_pretrained` then writes a compressed-tensors checkpoint.

    Args:
        weights: "int4" or "int8".
        activations: As for `halfbyte.Linear`.
        skip: The names of further layers or experts to leave dense, in which `*` stands for anything.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a Transformers model, found {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise ArgumentError("model: expected a dense model, found a quantized one")
    if weights not in ("int4", "int8"):
        raise ArgumentError(f"weights: expected int4 or int8, found {weights!r}")
    resolve_activations(activations)

    patterns = [str(name) for name in as_list("skip", skip, "a list of names")]
    linears = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if is_linear(module) or isinstance(module, torch.nn.Linear)
    }
    bits, stacks = int(weights[3:]), find_stacks(model)
    _check_skip(patterns, [*linears, *stacks])
    routers = find_routers(model, stacks)
    saved = _saved_names(model, linears.keys() | routers)
    needed = used_directly(model) | _adapters(model) | _in_towers(model) | (linears.keys() - saved.keys())
    chosen = _choose_stacks(model, stacks, bits, patterns)
    # The experts' scheme would claim these.
    needed |= {name for name in linears if chosen and re.match(EXPERT_LAYERS, name)}
    formats = _plan(model, linears, bits, patterns, needed | routers)
    rounded = [name for name, stored in formats.items() if not stored.dense]
    if not rounded and not chosen:
        raise ArgumentError("model: expected linear layers to quantize, found none")
    for name in sorted(routers - linears.keys()):  # Other readers take a router for a linear layer.
        outputs, inputs = model.get_submodule(name).weight.shape
        formats[name] = _core.WeightFormat(outputs, inputs, _core.Element.float16)
    # Transformers looks a layer up by its name in the model, and other readers by that in the file.
    formats |= {alias: formats[name] for name in saved for alias in (_unwrapped(name), saved[name])}

    # All are rounded before any is replaced, so that a bad weight leaves the model as it was.
    layers = {}
    config: dict[str, Any] = {"config_groups": {}, "ignore": list(formats)}
    if rounded:
        # Transformers 5.17 does not give the model's type to scales that it renames while loading.
        renamed = any(_unwrapped(name) != saved[name] for name in saved.keys() - routers)
        rounder = Rounder(formats, DTYPES.get(model.dtype if renamed else None, _core.DType.float16))
        config, method = rounder.config, read_method(rounder.config)
        for name in rounded:
            tensors = rounder.round(name, dense_weight(linears[name]), linears[name].bias)
            layers[name] = Linear(tensors, method, name, activations)
    blocks = {}
    if chosen:
        rounding = ExpertRounding(model, chosen, bits)
        blocks = {name: rounding.round(name, activations) for name in chosen}
        config = rounding.config(config["config_groups"], config["ignore"])
        if rounding.saved_dense:
            model.hf_quantizer = Saver(None)
            model.hf_quantizer.dense_experts = tuple(rounding.saved_dense)

    if kind := _misread_kind(model, {*layers, *blocks}):
        model.save_pretrained = partial(_refuse_saving, kind)
    linears.clear()  # So that each dense layer is freed as it is replaced.
    for name, layer in layers.items():
        layer._place(torch_device(model.get_submodule(name).weight.device))
        replace_linear(model, name, layer)
    for name, experts in blocks.items():
        experts.to(torch_device(chosen[name].module.down_proj.device)).install(model, name)
    model.config.quantization_config = config
    return model


def _misread_kind(model: Any, rounded: Collection[str]) -> str | None:
    """With compressed-tensors, Transformers expects a Conv1D dense and Llama 4's experts packed."""
    for name, module in model.named_modules():
        if isinstance(module, Conv1D) if name in rounded else type(module).__name__ == LLAMA4:
            return type(module).__name__
    return None


def _refuse_saving(kind: str, *arguments: Any, **options: Any) -> NoReturn:
    raise UnsupportedError(
        f"save_pretrained: Transformers would load this model with random weights in each {kind}; "
        "save the dense model, and quantize it after loading"
    )


def _unwrapped(name: str) -> str:
    """As it is once the adapters are unloaded."""
    return name.replace(".base_layer", "")


def _saved_names(model: Any, linears: Collection[str]) -> dict[str, str]:
    """Their names in a file. Missing are those whose weights `save_pretrained` splits, joins or permutes."""
    state = {_unwrapped(key): tensor.to("meta") for key, tensor in model.state_dict().items()}
    keys = {id(tensor): key for key, tensor in revert_weight_conversion(model, state).items()}
    found = {name: keys.get(id(state.get(f"{_unwrapped(name)}.weight"))) for name in sorted(linears)}
    return {name: key.removesuffix(".weight") for name, key in found.items() if key}


def _in_towers(model: Any) -> set[str]:
    """The layers of an encoder beside a language model, such as SigLIP, that Transformers cannot load packed.

    It runs `_init_weights` even on a model that it has loaded, and a packed layer has no `weight` for that.
    """
    text = model.config.get_text_config()
    return {
        f"{owner}.{name}"
        for owner, part in model.named_modules()
        if isinstance(part, transformers.PreTrainedModel) and text is not model.config
        if not isinstance(part.config, type(text) | type(model.config))
        for name in used_directly(part, "_init_weights")
    }


def _adapters(model: Any) -> set[str]:
    """The modules that PEFT has added. A plain LoRA only calls the layer that it wraps."""
    found: set[str] = set()
    for name, module in model.named_modules():
        if parts := getattr(module, "adapter_layer_names", ()):
            if hasattr(module, "base_layer") and (
                "lora_A" not in parts or getattr(module, "lora_variant", None)
            ):
                raise UnsupportedError(
                    f"{name}: only a plain LoRA runs on a quantized layer; merge this adapter"
                )
            found.update(
                f"{name}.{own}" for own, _ in module.named_modules() if own.partition(".")[0] in parts
            )
    return found


def _plan(
    model: Any, linears: Mapping[str, Any], bits: int, skip: list[str], needed: set[str]
) -> dict[str, _core.WeightFormat]:
    """Every linear layer's format, the dense ones too. `needed` names those that must stay dense."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings()
    heads = set(head.modules()) if isinstance(head, torch.nn.Module) else set()

    formats = {}
    for name, module in linears.items():
        if module.weight.is_meta:
            raise ArgumentError(f"model: expected weights in memory, found {name} on the meta device")
        outputs, inputs = dense_weight(module).shape
        rounded = _core.rounded_format(outputs, inputs, bits)
        stays_dense = (
            module in heads
            or not is_linear(module)
            or not needed.isdisjoint((name, _unwrapped(name)))
            or uses[id(module.weight)] > 1
            or module.weight.dtype != model.dtype
            or inputs % rounded.group_size
            or any(_matches(name, pattern) for pattern in skip)
        )
        formats[name] = _core.WeightFormat(outputs, inputs, _core.Element.float16) if stays_dense else rounded
    return formats


def _check_skip(skip: list[str], names: list[str]) -> None:
    for pattern in skip:
        if not any(_matches(name, pattern) for name in names):
            raise ArgumentError(f"skip: expected names of linear layers or experts, found {pattern!r}")


def _choose_stacks(model: Any, stacks: Mapping[str, Stack], bits: int, skip: list[str]) -> dict[str, Stack]:
    """The experts to round. Any that stay dense unasked earn a warning."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    chosen, left = {}, []
    for name, module in model.named_modules():
        weights = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        is_experts = name in stacks or re.search("Expert(s|GLU)$", type(module).__name__)
        if not weights or not is_experts or any(_matches(name, pattern) for pattern in skip):
            continue
        if any(weight.is_meta for weight in weights):
            raise ArgumentError(f"model: expected weights in memory, found {name} on the meta device")
        plain = name == _unwrapped(name) and all(uses[id(w)] == 1 and w.dtype == model.dtype for w in weights)
        if name in stacks and plain and can_round(stacks[name], bits):
            chosen[name] = stacks[name]
        else:
            left.append(name)
    if left:
        warnings.warn(f"the experts {first_of(left)} stay dense", RuntimeWarning, stacklevel=3)
    return chosen


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(_unwrapped(name), pattern)
