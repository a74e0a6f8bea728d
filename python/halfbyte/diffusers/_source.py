"""A Nunchaku checkpoint's tensors and config, checked before anything is built."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte import _arguments
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.files import naming, parse_json, read_json
from halfbyte._formats.keys import refuse_features
from halfbyte._formats.settings import Settings
from halfbyte._formats.tensors import StoredTensor, open_file, read_metadata
from halfbyte._models.hub import find_file
from halfbyte.diffusers._layers import HEAD_SIZE

MODEL_CLASS = "NunchakuFluxTransformer2dModel"

_FLUX_CLASSES = (MODEL_CLASS, "NunchakuFluxTransformer2DModelV2", "FluxTransformer2DModel")
_FOLDER_FILES = ("transformer_blocks.safetensors", "unquantized_layers.safetensors")

# With FLUX.1's values, which a config may leave out.
_SIZES = {
    "num_layers": 19,
    "num_single_layers": 38,
    "num_attention_heads": 24,
    "attention_head_dim": HEAD_SIZE,
    "in_channels": 64,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 768,
    "patch_size": 1,
}
_LARGEST_SIZE = 1 << 14

# The size of a group, for each of Nunchaku's names of a 4-bit type.
_GROUP_SIZES = {"int4": 64, "fp4_e2m1_all": 16}


@dataclass(frozen=True)
class Source:
    path: Path
    tensors: dict[str, StoredTensor]
    config: dict[str, Any]


def open_source(source: object, revision: str | None) -> Source:
    path = _arguments.path("source", source)
    if downloaded := find_file(source, revision):
        path = downloaded
    elif revision is not None:
        raise ArgumentError(f"revision: only a file on the Hub has one, and {str(path)!r} is a local path")

    if path.is_dir():
        if not (path / _FOLDER_FILES[0]).exists():
            raise CheckpointError(
                f"{path}: no {_FOLDER_FILES[0]}; name the checkpoint's file, not its folder"
            )
        tensors = {name: tensor for file in _FOLDER_FILES for name, tensor in open_file(path / file).items()}
        metadata = {"config": json.dumps(read_json(path / "config.json"))}
    else:
        tensors, metadata = open_file(path), read_metadata(path)
    with naming(path):
        return Source(path, tensors, _flux_config(metadata, tensors))


def check_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with its defaults, if the blocks can run it."""
    config = {**_SIZES, "axes_dims_rope": [16, 56, 56], **config}
    sizes = {key: config[key] for key in _SIZES} | {"out_channels": config.get("out_channels") or 1}
    for key, size in sizes.items():
        lowest = 0 if key.endswith("layers") else 1
        if type(size) is not int or not lowest <= size <= _LARGEST_SIZE:
            raise CheckpointError(f"config: {key}: expected {lowest} to {_LARGEST_SIZE}, found {size!r}")
    if config["attention_head_dim"] != HEAD_SIZE:
        raise UnsupportedError(
            f"heads of {config['attention_head_dim']} are not supported, only of {HEAD_SIZE}"
        )
    axes = config["axes_dims_rope"]
    even = isinstance(axes, list | tuple) and all(type(a) is int and a > 0 and a % 2 == 0 for a in axes)
    if not even or sum(axes) != HEAD_SIZE:
        raise CheckpointError(f"config: axes_dims_rope: expected even parts of {HEAD_SIZE}, found {axes!r}")
    return config


def _flux_config(metadata: Mapping[str, str], tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    _check_class(metadata.get("model_class"))
    if "config" not in metadata:
        raise CheckpointError("not a Nunchaku checkpoint: its header has no config")
    config = parse_json("config", metadata.get("config", "{}"))
    quantization = parse_json("quantization_config", metadata.get("quantization_config", "{}"))
    with naming("quantization_config"):
        _check_quantization(quantization, tensors)
    _check_class(config.get("_class_name"))
    config = check_config(config)
    for key, prefix in (
        ("num_layers", "transformer_blocks"),
        ("num_single_layers", "single_transformer_blocks"),
    ):
        found = len({name.split(".")[1] for name in tensors if name.startswith(f"{prefix}.")})
        if found != config[key]:
            raise CheckpointError(f"config: {key} is {config[key]}, but the file has {found} {prefix}")
    dropped = ("_class_name", "_use_default_values", "quantization_config")
    return {key: value for key, value in config.items() if key not in dropped}


def _check_quantization(values: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    """The layers are read as their tensors' types say, so the header must not say anything else."""
    config = Settings({"the header": values})
    if (method := config.word("method")) not in (None, "svdquant"):
        raise UnsupportedError(f"the method {method} is not supported, only svdquant")
    refuse_features(Settings({"the header": {**values, "activation": None}}))
    fp4 = any(name.endswith(".wscales") and "8" in tensor.dtype for name, tensor in tensors.items())
    stored = "fp4_e2m1_all" if fp4 else "int4"
    for key in ("weight", "activation"):
        part = config.section(key)
        refuse_features(part)
        found = part.word("dtype") or stored, part.integer("group_size") or _GROUP_SIZES[stored]
        if found != (stored, _GROUP_SIZES[stored]):
            raise UnsupportedError(
                f"{key}: {found[0]} in groups of {found[1]} is not supported "
                f"for tensors of {stored} in groups of {_GROUP_SIZES[stored]}"
            )


def _check_class(name: object) -> None:
    if name is not None and name not in _FLUX_CLASSES:
        raise UnsupportedError(f"the model class {name!r} is not supported, only FLUX.1 ({MODEL_CLASS})")
