"""Builds the transformer from a checkpoint, one layer at a time."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from halfbyte._arguments import FLOAT_TYPES, choice, float_type
from halfbyte._devices import COMPUTE_TYPES
from halfbyte._errors import ArgumentError, CheckpointError
from halfbyte._formats.files import first_of, naming
from halfbyte._formats.nunchaku import LAYER_NAMES, MODULATION_NAMES
from halfbyte._formats.tensors import StoredTensor
from halfbyte.diffusers._blocks import DoubleBlock, RotaryTable, SingleBlock
from halfbyte.diffusers._layers import Layer, quantized_layers
from halfbyte.diffusers._side_loras import SideLoras
from halfbyte.diffusers._source import Source, open_source
from halfbyte.diffusers._transformer import SvdqFluxTransformer
from halfbyte.torch import Linear, SvdqLinear
from halfbyte.torch._module import host_copy, torch_device


def load_transformer(
    source: str | os.PathLike[str],
    device: object = "auto",
    activations: str = "auto",
    *,
    dtype: object = None,
    revision: str | None = None,
) -> SvdqFluxTransformer:
    """Loads a Nunchaku FLUX.1 checkpoint, INT4 or NVFP4, to pass to a pipeline as `transformer=`.

    Args:
        source: A safetensors file, "owner/repository/file.safetensors" on the Hub, or a folder of the older
            form, with transformer_blocks.safetensors.
        device: "cpu", "cuda", "cuda:N" or "auto".
        activations: As for `halfbyte.SvdqLinear`.
        dtype: bfloat16 or float16, and on the CPU also float32. By default the file's.
        revision: The branch, tag or commit of a file on the Hub.
    """
    target = torch_device(device)
    choice("activations", activations, COMPUTE_TYPES)
    type_name = None if dtype is None else float_type(dtype).name
    if type_name == "float32" and target.type == "cuda":
        raise ArgumentError("dtype: expected float16 or bfloat16 on a GPU, found float32")
    checkpoint = open_source(source, revision)
    with naming(checkpoint.path):
        return _build(checkpoint, target, activations, type_name)


def _build(source: Source, device: torch.device, activations: str, dtype: str | None) -> SvdqFluxTransformer:
    model = _skeleton(source.config)
    layers = list(quantized_layers(source.config))
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in source.tensors.items():
        module, _, name = key.rpartition(".")
        by_module[module][name] = tensor
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    _check_names(source.tensors, shapes, layers)

    state = {name: _dense_tensor(name, source.tensors[name], shape) for name, shape in shapes.items()}
    dtype = dtype or source.tensors["x_embedder.weight"].dtype
    model.load_state_dict(
        {name: t.to(device, getattr(torch, dtype)) for name, t in state.items()}, assign=True
    )
    for layer in layers:
        with naming(layer.name):
            tensors = {name: tensor.read() for name, tensor in by_module[layer.name].items()}
            module = _quantized_module(layer, tensors, device, activations, dtype)
        parent, _, name = layer.name.rpartition(".")
        model.get_submodule(parent).add_module(name, module)
    for module in list(model.modules()):
        if isinstance(module, Linear | torch.nn.Linear):
            SideLoras.attach(module)
    model.requires_grad_(False).eval()
    return model


def _skeleton(config: Mapping[str, Any]) -> SvdqFluxTransformer:
    """The model on the meta device, without its quantized layers."""
    with torch.device("meta"):
        model: SvdqFluxTransformer = SvdqFluxTransformer.from_config(
            {**config, "num_layers": 0, "num_single_layers": 0}
        )
        model.transformer_blocks.extend(DoubleBlock() for _ in range(config["num_layers"]))
        model.single_transformer_blocks.extend(SingleBlock() for _ in range(config["num_single_layers"]))
    model.register_to_config(num_layers=config["num_layers"], num_single_layers=config["num_single_layers"])
    model.pos_embed = RotaryTable(model.pos_embed)
    return model


def _check_names(
    tensors: Mapping[str, StoredTensor], dense: Mapping[str, object], layers: list[Layer]
) -> None:
    """A modulation's bias holds the 1 of its scales, and a shifted layer's pays for the shift."""
    needed = [
        *dense,
        *(f"{layer.name}.{name}" for layer in layers for name in ("qweight", "wscales", "bias")),
    ]
    # The codes are those of smoothed weights, so ones cannot stand in for these divisors.
    needed += [
        f"{layer.name}.smooth"
        for layer in layers
        if not layer.chunks and f"{layer.name}.smooth_factor" not in tensors
    ]
    if missing := [name for name in needed if name not in tensors]:
        raise CheckpointError(f"no tensor {first_of(missing)}")
    known = {
        f"{layer.name}.{name}"
        for layer in layers
        for name in (MODULATION_NAMES if layer.chunks else LAYER_NAMES)
    }
    if unused := sorted(tensors.keys() - known - dense.keys()):
        raise CheckpointError(f"the model in its config has no place for {first_of(unused)}")


def _dense_tensor(name: str, stored: StoredTensor, shape: tuple[int, ...]) -> torch.Tensor:
    with naming(name):
        if stored.dtype not in FLOAT_TYPES or stored.shape != shape:
            raise CheckpointError(f"expected floats {list(shape)}, found {stored.dtype} {list(stored.shape)}")
        if not (tensor := host_copy(name, stored.read())).isfinite().all():
            raise CheckpointError("expected finite values, found NaN or infinity")
    return tensor


def _quantized_module(
    layer: Layer, tensors: Mapping[str, Any], device: torch.device, activations: str, dtype: str
) -> torch.nn.Module:
    if not layer.chunks:
        sizes = layer.in_features, layer.out_features
        layer_type = None if dtype == "float32" else dtype
        return SvdqLinear.from_checkpoint(
            tensors, *sizes, layer.shifted, device, activations, dtype=layer_type
        )
    # With a row for each image, quantizing the input would save nothing.
    module = Linear.from_checkpoint(tensors, {"method": "svdquant"}, device, "float")
    expected, found = ([each.out_features, each.in_features] for each in (layer, module))
    if found != expected:
        raise CheckpointError(f"expected a layer of shape {expected}, found {found}")
    return module
