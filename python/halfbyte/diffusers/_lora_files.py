"""Reads a LoRA from a file or a state dict, or from what a pipeline has made of one."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from diffusers.loaders import FluxLoraLoaderMixin
from diffusers.utils import convert_unet_state_dict_to_peft, get_peft_kwargs

from halfbyte import _arguments
from halfbyte._errors import CheckpointError, CheckpointWarning, UnsupportedError
from halfbyte._formats.files import first_of, naming, optional_json, parse_json
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import open_file, read_metadata
from halfbyte.diffusers._lora_changes import Lora, floats, read_changes
from halfbyte.diffusers._lora_keys import Targets, group_keys

_TEXT_ENCODER_KEY = re.compile(r"lora_te\d?_|text_encoder")


def read_lora(source: object, targets: Targets) -> Lora:
    """Applies every key that is for the transformer, or refuses it."""
    if isinstance(source, Mapping):
        with naming("the LoRA"):
            return _read({str(key): value for key, value in source.items()}, Settings({}), targets)
    path = _arguments.path("source", source)
    stored = open_file(path)
    with naming(path):
        config = _peft_config(path, list(stored))
        return _read({key: tensor.read() for key, tensor in stored.items()}, config, targets)


def read_converted(
    tensors: Mapping[str, Any],
    prefix: str | None,
    alphas: Mapping[str, Any] | None,
    metadata: Mapping[str, Any] | None,
    targets: Targets,
) -> Lora:
    """Applies the keys that diffusers would, and names the others in a warning."""
    start = f"{prefix}." if prefix else ""

    def own(values: Mapping[str, Any] | None) -> dict[str, Any]:
        return {
            key.removeprefix(start): each for key, each in (values or {}).items() if key.startswith(start)
        }

    # An alpha that the pipeline has left among the matrices does nothing in diffusers.
    matrices = {key: tensor for key, tensor in own(tensors).items() if not key.endswith(".alpha")}
    left_out = [key for key in tensors if not key.startswith(start) or key.endswith(".alpha")]
    config, alphas = own(metadata), own(alphas)
    if alphas:
        config["lora_alpha"] = float(get_peft_kwargs({"": 1}, alphas, {})["lora_alpha"])
    matrices = convert_unet_state_dict_to_peft(matrices) | alphas
    with naming("the LoRA"):
        groups, unknown = group_keys(matrices, targets)
        if unknown and not groups:
            raise UnsupportedError(f"this model has no place for {first_of(unknown, 8)}")
        if left_out := unknown + [key for key in left_out if not _TEXT_ENCODER_KEY.match(key)]:
            message = f"these keys of the LoRA are not applied: {first_of(left_out, 8)}"
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        return read_changes(matrices, groups, Settings({"the metadata": config}), targets)


def _peft_config(path: Path, keys: list[str]) -> Settings:
    """diffusers puts it into the header, where a pipeline adds a prefix. PEFT puts it beside the file."""
    if (header := read_metadata(path).get("lora_adapter_metadata")) is not None:
        config = parse_json("lora_adapter_metadata", header)
        values = {key.removeprefix("transformer."): value for key, value in config.items()}
        return Settings({"lora_adapter_metadata": values})
    # In a folder of many LoRAs, the config is not that of another trainer's file.
    if path.stem == "adapter_model" or any(key.startswith("base_model.model.") for key in keys):
        return Settings({"adapter_config.json": optional_json(path.with_name("adapter_config.json"))})
    return Settings({})


def _read(tensors: dict[str, Any], config: Settings, targets: Targets) -> Lora:
    for_encoders = [key for key in tensors if _TEXT_ENCODER_KEY.match(key)]
    # ComfyUI's extraction writes a difference for every norm and bias, changed or not.
    idle = [
        key for key in tensors if key.endswith((".diff", ".diff_b")) and not floats(key, tensors[key]).any()
    ]
    skipped = {*for_encoders, *idle}
    tensors = {key: value for key, value in tensors.items() if key not in skipped}
    if targets.is_flux and any(key.endswith("query_norm.scale") for key in tensors):
        tensors = _from_control_lora(tensors)
    groups, unknown = group_keys(tensors, targets)
    if unknown:
        raise UnsupportedError(f"this model has no place for {first_of(unknown, 8)}")
    if for_encoders:
        message = f"the LoRA's keys for the text encoders are not applied: {first_of(for_encoders, 8)}"
        warnings.warn(message, CheckpointWarning, stacklevel=4)
    if not groups:
        raise CheckpointError("no key is for the transformer")
    return read_changes(tensors, groups, config, targets)


def _from_control_lora(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """diffusers converts one of Black Forest Labs' only as a whole."""
    # These would send it to another converter, or be dropped.
    if others := [key for key in tensors if re.search(r"dora_scale|\.lora_down\.|processor", key)]:
        raise UnsupportedError(f"a Control LoRA has no place for {first_of(others, 8)}")
    checked = {key: floats(key, value) for key, value in tensors.items()}
    try:
        return dict(FluxLoraLoaderMixin.lora_state_dict(checked))
    except (ValueError, LookupError, RuntimeError) as error:
        raise CheckpointError(f"diffusers cannot convert this Control LoRA: {error!r:.400}") from None
