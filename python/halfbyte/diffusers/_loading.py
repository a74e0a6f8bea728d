"""Finds out which form a checkpoint has, and builds its model."""

import os
from collections.abc import Mapping
from pathlib import Path

from halfbyte import _arguments
from halfbyte._arguments import HALF_TYPES, choice, dtype_name, float_type
from halfbyte._devices import COMPUTE_TYPES
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._formats.files import naming, optional_json
from halfbyte._formats.tensors import open_weights
from halfbyte._models.hub import find_file
from halfbyte.diffusers._building import (
    Stored,
    check_dtype,
    load_dense,
    load_quantized,
    make_room,
    without_weights,
)
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._lite import METHOD, LiteConfig, lite_layers, quantized_class, stock_class
from halfbyte.diffusers._source import FOLDER_FILES, open_source
from halfbyte.diffusers._transformer import SvdqTransformer
from halfbyte.torch._module import torch_device

# The model without weights, its layers, their tensors, and the type that the checkpoint is meant to run in.
Plan = tuple[SvdqTransformer, list[Layer], Stored, str]


def load_transformer(
    source: str | os.PathLike[str],
    device: object = "auto",
    activations: str = "auto",
    *,
    dtype: object = None,
    revision: str | None = None,
) -> SvdqTransformer:
    """Loads a Nunchaku checkpoint, to pass to a pipeline as `transformer=`.

    Args:
        source: The folder of a `nunchaku_lite` model of any architecture, or of its pipeline. For FLUX.1,
            Qwen-Image and SANA also one of Nunchaku's own files: a path, "owner/repository/file.safetensors"
            on the Hub, or a folder of the older form, with transformer_blocks.safetensors.
        device: "cpu", "cuda", "cuda:N" or "auto".
        activations: As for `halfbyte.SvdqLinear`.
        dtype: bfloat16 or float16, and on the CPU also float32. By default the checkpoint's.
        revision: The branch, tag or commit of a file on the Hub.
    """
    target = torch_device(device)
    choice("activations", activations, COMPUTE_TYPES)
    wanted = None if dtype is None else float_type(dtype).name
    path = _local_path(source, revision)
    is_lite = path.is_dir() and not (path / FOLDER_FILES[0]).exists()
    model, layers, tensors, stored = _plan_lite(path) if is_lite else _plan_file(path)
    check_dtype(target, wanted or stored)
    with naming(path):
        make_room(model, layers, tensors)
        load_dense(model, tensors, target, wanted or stored)
        load_quantized(model, layers, tensors, target, activations, wanted or stored)
    return model


def _local_path(source: object, revision: str | None) -> Path:
    path = _arguments.path("source", source)
    if downloaded := find_file(source, revision):
        return downloaded
    if revision is not None:
        raise ArgumentError(f"revision: only a file on the Hub has one, and {str(path)!r} is a local path")
    return path / "transformer" if (path / "model_index.json").exists() else path


def _plan_file(path: Path) -> Plan:
    source = open_source(path)
    with naming(path):
        model = source.architecture.skeleton(source.config)
    # The blocks decide the type, since the rest of a file may have been left in float32.
    types = (tensor.dtype for name, tensor in source.tensors.items() if "transformer_blocks." in name)
    dtype = next((each for each in types if each in HALF_TYPES), "bfloat16")
    return model, list(source.architecture.layers(source.config)), source.tensors, dtype


def _plan_lite(folder: Path) -> Plan:
    config = optional_json(folder / "config.json")
    values = config.pop("quantization_config", None)
    if not isinstance(values, Mapping) or "quant_method" not in values:
        raise CheckpointError(
            f"{folder}: no config.json with the quant_method {METHOD}, and no {FOLDER_FILES[0]}; "
            "for a single file, name the checkpoint's file, not its folder"
        )
    with naming(folder):
        if (method := values["quant_method"]) != METHOD:
            raise UnsupportedError(f"the quant_method {method!r:.80} is not supported, only {METHOD}")
        quantization = LiteConfig(**values)
        model = without_weights(quantized_class(stock_class(config.get("_class_name"))), config)
    tensors = open_weights(folder, ["diffusion_pytorch_model"])
    with naming(folder):
        layers = lite_layers(model, quantization, tensors)
    return model, layers, tensors, dtype_name(quantization.compute_dtype)
