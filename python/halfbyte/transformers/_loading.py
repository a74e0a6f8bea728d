"""Loading a quantized checkpoint as a Transformers model."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers.utils import find_adapter_config_file

from halfbyte._devices import resolve_activations
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats import Checkpoint
from halfbyte._formats.config import find_sources
from halfbyte._formats.files import first_of, naming
from halfbyte._models.hub import find_folder
from halfbyte.torch import Linear
from halfbyte.torch._module import META, PackedModule, torch_device
from halfbyte.torch._parallel import rank_count
from halfbyte.transformers._parallel import shard_model
from halfbyte.transformers._quantizer import Request

_APART = "keep the adapter in a folder of its own, and pass that to the model's load_adapter"

# Arguments of `from_pretrained` that would make it load other tensors than halfbyte does, or none.
_REFUSED = {
    "cache_dir": "set HF_HUB_CACHE",
    "token": "set HF_TOKEN",
    "local_files_only": "set HF_HUB_OFFLINE",
    "subfolder": "name the folder itself",
    "tp_plan": "use tensor_parallel",
    "distributed_config": "use tensor_parallel",
    "adapter_kwargs": _APART,
    "quantization_config": "the checkpoint's is used",
    "ignore_mismatched_sizes": "it would leave layers with random weights",
    **dict.fromkeys(("gguf_file", "key_mapping", "output_loading_info", "variant"), "leave it out"),
}


def load(
    path_or_hub_id: str | os.PathLike[str],
    model_class: Any = None,
    *,
    device: object = None,
    activations: str = "auto",
    tensor_parallel: Any = False,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Loads an AWQ, GPTQ, AutoRound, compressed-tensors, FP8 or FP4 checkpoint, as `from_pretrained` would.

    Args:
        model_class: By default the one that the config names in `architectures`.
        device: "cpu", "cuda", "cuda:N" or "auto". By default `device_map` decides, or else it is the CPU.
        activations: As for `halfbyte.Linear`.
        tensor_parallel: A process group, or True for the default one. Every rank makes the same calls.
        options: For `from_pretrained`, such as `dtype`, `device_map` and `trust_remote_code`.
    """
    _check_options(options, device, tensor_parallel)
    resolve_activations(activations)
    target = None if device is None else torch_device(device)
    folder = find_folder(path_or_hub_id, revision, check=lambda config: None)
    checkpoint = Checkpoint(folder, scales_activations=True)
    request = Request(checkpoint, activations)
    if not request.modules and not request.stacks:
        raise ArgumentError(
            f"model: {checkpoint.folder} is not quantized; load it with from_pretrained, then call quantize"
        )

    # By its id, so that Transformers fetches what else it needs of a model on the Hub.
    on_hub = not Path(path_or_hub_id).exists() and not os.fspath(path_or_hub_id).startswith("~")
    source = path_or_hub_id if on_hub else checkpoint.folder
    if on_hub:
        revision = checkpoint.folder.name  # The snapshot's commit, which the branch may have left.
    if find_adapter_config_file(os.fspath(source), revision=revision):  # On the Hub it is not in the folder.
        raise UnsupportedError(f"{source}: adapter_config.json: an adapter is not applied; {_APART}")
    config = copy.deepcopy(options.pop("config", None)) or transformers.AutoConfig.from_pretrained(
        source, revision=revision, trust_remote_code=options.get("trust_remote_code")
    )
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
        vars(getattr(config, "text_config", None) or config).pop(name, None)
    config.transformers_weights = _weights_file(checkpoint)
    # Unasked, Transformers would fetch kernels from the Hub for a model on a GPU, and fail without a network.
    options.setdefault("use_kernels", options.get("kernel_config") is not None)
    model, report = (model_class or _named_class(config, checkpoint.folder)).from_pretrained(
        source,
        config=config,
        revision=revision,
        quantization_config=request,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{checkpoint.folder}: no weights for {first_of(missing)}")
    vars(model.config).pop("transformers_weights", None)
    model.config.quantization_config = _stored_config(checkpoint)

    if tensor_parallel is not False:
        shard_model(model, None if tensor_parallel is True else tensor_parallel)
        model.hf_quantizer.sharded = True
    _place(model, target, checkpoint.folder)
    return model


def _check_options(options: Mapping[str, Any], device: object, tensor_parallel: Any) -> None:
    for name, remedy in _REFUSED.items():
        if options.get(name):
            raise ArgumentError(f"{name}: this argument of from_pretrained is not supported; {remedy}")
    if options.get("device_map") is not None and (device is not None or tensor_parallel is not False):
        raise ArgumentError("device_map: expected none beside device or tensor_parallel, found one")
    if tensor_parallel is not False:
        rank_count(None if tensor_parallel is True else tensor_parallel)


def _named_class(config: Any, folder: Path) -> Any:
    """The class that saved the model. For another, Transformers drops the weights that have no place."""
    name = str((config.architectures or ["AutoModelForCausalLM"])[0])
    own_code = getattr(config, "auto_map", None) or {}
    loaders = [loader for loader, path in own_code.items() if str(path).endswith(f".{name}")]
    # Causal models are often published under the name of a relative, or with code of their own.
    if "AutoModelForCausalLM" in loaders or name.endswith("ForCausalLM"):
        return transformers.AutoModelForCausalLM
    if loaders and hasattr(transformers, loaders[0]):
        return getattr(transformers, loaders[0])
    if getattr(named := getattr(transformers, name, None), "config_class", None) is type(config):
        return named
    if "AutoModelForCausalLM" in own_code:
        return transformers.AutoModelForCausalLM
    raise UnsupportedError(
        f"{folder}: architectures: Transformers has no {name!r} for {config.model_type}; pass model_class"
    )


def _weights_file(checkpoint: Checkpoint) -> str:
    """The file that halfbyte has read. Early GPTQ checkpoints have names that Transformers does not try."""
    files = {tensor.file for tensor in checkpoint.tensors.values() if tensor.file}
    if len(files) > 1:
        indices = sorted(checkpoint.folder.glob("*.safetensors.index.json"))
        return min(indices, key=lambda index: not index.name.startswith("model.")).name
    return str(files.pop().relative_to(checkpoint.folder))


def _stored_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """With the keys of side files, since `save_pretrained` writes only config.json."""
    merged: dict[str, Any] = {}
    for values in find_sources(checkpoint.folder, checkpoint.config).values():
        given = cast(Mapping[str, Any], values).items()
        merged |= {key: value for key, value in given if merged.get(key) is None}
    merged.pop("model_file_base_name", None)
    return merged


def _place(model: Any, device: torch.device | None, folder: Path) -> None:
    """Packs each layer on `device`, or where the loader has put its marker."""
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise UnsupportedError("device_map: quantized layers cannot be offloaded to the CPU or the disk")
    for layer in model.modules():
        if isinstance(layer, PackedModule) and layer.device == META:
            marker = layer.weight if isinstance(layer, Linear) else layer.handle
            with naming(folder):
                layer._place(device or torch_device(marker.device))
            layer.to(layer.device)
    if device is not None:
        model.to(device)
