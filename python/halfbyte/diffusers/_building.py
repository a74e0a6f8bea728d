"""Puts a checkpoint's tensors into a model that has no weights yet, one layer at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights

from halfbyte._arguments import FLOAT_TYPES
from halfbyte._errors import ArgumentError, CheckpointError
from halfbyte._formats.files import first_of, naming
from halfbyte._formats.nunchaku import LAYER_NAMES, MODULATION_NAMES, weight_type
from halfbyte._formats.tensors import StoredTensor
from halfbyte.diffusers._layers import Layer
from halfbyte.diffusers._transformer import SvdqTransformer
from halfbyte.torch import Linear, SvdqLinear
from halfbyte.torch._module import host_copy

Stored = Mapping[str, StoredTensor]


def without_weights(model_class: type[SvdqTransformer], config: Mapping[str, Any]) -> SvdqTransformer:
    """Its parameters are on the meta device, but not the tables that it computes for itself."""
    try:
        with init_empty_weights(include_buffers=False):
            model: SvdqTransformer = model_class.from_config(dict(config))
    except Exception as error:  # diffusers' constructors check little, and fail in any way.
        raise CheckpointError(f"config: diffusers cannot build this model: {error}") from None
    return model


def check_dtype(device: torch.device, dtype: str) -> None:
    if dtype == "float32" and device.type == "cuda":
        raise ArgumentError("dtype: expected float16 or bfloat16 on a GPU, found float32")


def make_room(model: torch.nn.Module, layers: Iterable[Layer], tensors: Stored) -> None:
    """Leaves the model only its dense tensors, and checks that the checkpoint has a tensor for each place."""
    needed, known = [], set()
    for layer in layers:
        if layer.kind != "dense":
            _put(model, layer.name, torch.nn.Identity())
            needed += [f"{layer.name}.{name}" for name in _needed_names(layer, tensors)]
            names = LAYER_NAMES if layer.kind == "svdq" else MODULATION_NAMES
            known |= {f"{layer.name}.{name}" for name in names}
    dense = model.state_dict().keys()
    if missing := [name for name in (*dense, *needed) if name not in tensors]:
        raise CheckpointError(f"no tensor {first_of(missing)}")
    obsolete = model._keys_to_ignore_on_load_unexpected or ()
    unused = sorted(tensors.keys() - known - dense)
    if unused := [name for name in unused if not any(re.search(pattern, name) for pattern in obsolete)]:
        raise CheckpointError(f"the model in its config has no place for {first_of(unused)}")


def load_dense(model: torch.nn.Module, tensors: Stored, device: torch.device, dtype: str) -> None:
    state = {}
    for name, empty in model.state_dict().items():
        with naming(name):
            wanted = getattr(torch, dtype) if empty.is_floating_point() else empty.dtype
            state[name] = _dense_tensor(name, tensors[name], empty).to(device, wanted)
    model.load_state_dict(state, assign=True)
    model.to(device)


def load_quantized(
    model: SvdqTransformer,
    layers: Iterable[Layer],
    tensors: Stored,
    device: torch.device,
    activations: str,
    dtype: str,
) -> None:
    """The last step, after which the model runs."""
    layers = tuple(layers)
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        module, _, name = key.rpartition(".")
        by_module[module][name] = tensor
    for layer in layers:
        if layer.kind != "dense":
            with naming(layer.name):
                arrays = {name: tensor.read() for name, tensor in by_module[layer.name].items()}
                _put(model, layer.name, _quantized_module(layer, arrays, device, activations, dtype))
    model._finish(layers)


def _put(model: torch.nn.Module, path: str, module: torch.nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    model.get_submodule(parent).add_module(name, module)


def _needed_names(layer: Layer, tensors: Stored) -> list[str]:
    names = ["qweight", "wscales", *(["bias"] if layer.needs_bias else [])]
    scales = tensors.get(f"{layer.name}.wscales")
    is_w4a4 = layer.kind == "svdq" and scales is not None and weight_type(scales) != "int8"
    # The codes are those of smoothed weights, so ones cannot stand in for these divisors.
    if is_w4a4 and f"{layer.name}.smooth_factor" not in tensors:
        names.append("smooth")
    return names


def _dense_tensor(name: str, stored: StoredTensor, empty: torch.Tensor) -> torch.Tensor:
    floats = empty.is_floating_point()
    if (stored.dtype in FLOAT_TYPES) != floats or stored.shape != tuple(empty.shape):
        expected = f"{'floats' if floats else 'integers'} {list(empty.shape)}"
        raise CheckpointError(f"expected {expected}, found {stored.dtype} {list(stored.shape)}")
    if not (tensor := host_copy(name, stored.read())).isfinite().all():
        raise CheckpointError("expected finite values, found NaN or infinity")
    return tensor


def _quantized_module(
    layer: Layer, arrays: Mapping[str, Any], device: torch.device, activations: str, dtype: str
) -> torch.nn.Module:
    if layer.kind == "svdq":
        sizes = layer.in_features, layer.out_features
        layer_type = None if dtype == "float32" else dtype
        return SvdqLinear.from_checkpoint(
            arrays, *sizes, layer.shifted, device, activations, dtype=layer_type
        )
    # The checkpoint prescribes 16-bit inputs.
    module = Linear.from_checkpoint(arrays, {"method": "svdquant"}, device, "float")
    expected, found = ([each.out_features, each.in_features] for each in (layer, module))
    if found != expected:
        raise CheckpointError(f"expected a layer of shape {expected}, found {found}")
    return module
