"""The tensors and config of one of Nunchaku's own files, checked before anything is built."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.files import naming, parse_json, read_json
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.nunchaku import weight_type
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import StoredTensor, open_file, read_metadata
from halfbyte.diffusers._architecture import Architecture
from halfbyte.diffusers._flux import FLUX
from halfbyte.diffusers._qwen_image import QWEN_IMAGE
from halfbyte.diffusers._sana import SANA

FOLDER_FILES = ("transformer_blocks.safetensors", "unquantized_layers.safetensors")

_ARCHITECTURES = (FLUX, QWEN_IMAGE, SANA)

# The header's name for each type of weights, and the size of its groups, where -1 is a whole row.
_HEADER_TYPES = {"int4": ("int4", 64), "nvfp4": ("fp4_e2m1_all", 16), "int8": ("int8", -1)}


@dataclass(frozen=True)
class Source:
    architecture: Architecture
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]


def open_source(path: Path) -> Source:
    """A single file, or a folder of the older form."""
    if path.is_dir():
        tensors = {name: tensor for file in FOLDER_FILES for name, tensor in open_file(path / file).items()}
        metadata = {"config": json.dumps(read_json(path / "config.json"))}
    else:
        tensors, metadata = open_file(path), read_metadata(path)
    with naming(path):
        return _checked(metadata, tensors)


def _checked(metadata: Mapping[str, str], tensors: dict[str, StoredTensor]) -> Source:
    named = _architecture(metadata.get("model_class"))
    if "config" not in metadata:
        raise CheckpointError("not a Nunchaku checkpoint: its header has no config")
    config = parse_json("config", metadata["config"])
    quantization = parse_json("quantization_config", metadata.get("quantization_config", "{}"))
    with naming("quantization_config"):
        _check_quantization(quantization, tensors)
    architecture = _architecture(config.get("_class_name")) or named or FLUX
    config = architecture.check_config(config)
    for key, prefix in architecture.block_lists.items():
        found = len({name.split(".")[1] for name in tensors if name.startswith(f"{prefix}.")})
        if found != config[key]:
            raise CheckpointError(f"config: {key} is {config[key]}, but the file has {found} {prefix}")
    dropped = ("_class_name", "_use_default_values", "quantization_config")
    unread = [f".{name}." for name in architecture.unread]
    return Source(
        architecture,
        {name: tensor for name, tensor in tensors.items() if not any(part in name for part in unread)},
        {key: value for key, value in config.items() if key not in dropped},
    )


def _architecture(name: object) -> Architecture | None:
    found = next((each for each in _ARCHITECTURES if name in each.class_names), None)
    if found is None and name is not None:
        titles = ", ".join(each.title for each in _ARCHITECTURES)
        raise UnsupportedError(
            f"the model class {name!r} is not supported in a single file, only {titles}; "
            "other models load from a nunchaku_lite folder"
        )
    return found


def _check_quantization(values: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    """The layers are read as their tensors' types say, so the header must not say anything else."""
    config = Settings({"the header": values})
    if (method := config.word("method")) not in (None, "svdquant"):
        raise UnsupportedError(f"the method {method} is not supported, only svdquant")
    refuse_features(Settings({"the header": {**values, "activation": None}}))
    types = {weight_type(tensor) for name, tensor in tensors.items() if name.endswith(".wscales")}
    # Modulations have scales like those of INT4 in any file, and a 4-bit file may keep layers at 8 bits.
    stored, group_size = _HEADER_TYPES["nvfp4" if "nvfp4" in types else min(types, default="int4")]
    for key in ("weight", "activation"):
        part = config.section(key)
        refuse_features(part)
        found = part.word("dtype") or stored, part.integer("group_size") or group_size
        if found != (stored, group_size):
            raise UnsupportedError(
                f"{key}: {found[0]} in groups of {found[1]} is not supported "
                f"for tensors of {stored} in groups of {group_size}"
            )
