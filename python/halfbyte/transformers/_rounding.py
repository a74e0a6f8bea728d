"""Quantizing a dense model that is already loaded."""

import warnings
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers

from halfbyte import _core
from halfbyte._arguments import as_list
from halfbyte._arrays import to_numpy
from halfbyte._devices import resolve_activations
from halfbyte.errors import ArgumentError
from halfbyte.formats.loose import read_method
from halfbyte.formats.writers import CompressedWriter
from halfbyte.torch import Linear
from halfbyte.torch._module import host_copy, torch_device
from halfbyte.transformers._layers import dense_weight, is_linear, replace_linear


def quantize(
    model: Any, weights: str = "int4", *, activations: str = "auto", skip: Iterable[str] = ()
) -> Any:
    """Rounds the model's linear layers in place, as `halfbyte.load(weights=...)` does, and returns it.

    The head and tied layers stay dense. `save_pretrained` then writes a compressed-tensors checkpoint.

    Args:
        weights: "int4" or "int8".
        activations: As for `halfbyte.Linear`.
        skip: The names of further layers to leave dense, in which `*` stands for anything.
    """
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(f"model: expected a Transformers model, found {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise ArgumentError("model: expected a dense model, found a quantized one")
    if weights not in ("int4", "int8"):
        raise ArgumentError(f"weights: expected int4 or int8, found {weights!r}")
    resolve_activations(activations)

    formats = _plan(model, int(weights[3:]), [str(name) for name in as_list("skip", skip, "a list of names")])
    writer = CompressedWriter(formats, _core.DType.float16)
    config = writer.config()
    method = read_method(config)

    # All are rounded before any is replaced, so that a bad weight leaves the model as it was.
    layers = {}
    for name, stored in formats.items():
        if not stored.dense:
            tensors = _round(name, model.get_submodule(name), stored, writer)
            layers[name] = Linear(tensors, method, name, activations)
    for name, layer in layers.items():
        layer._place(torch_device(model.get_submodule(name).weight.device))
        replace_linear(model, name, layer)
    model.config.quantization_config = config
    return model


def _plan(model: Any, bits: int, skip: list[str]) -> dict[str, _core.WeightFormat]:
    """Every linear layer's format, the dense ones too."""
    linears = {name: module for name, module in model.named_modules() if is_linear(module)}
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in linears):
            raise ArgumentError(f"skip: expected names of linear layers, found {pattern!r}")
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings()

    formats = {}
    for name, module in linears.items():
        if module.weight.is_meta:
            raise ArgumentError(f"model: expected weights in memory, found {name} on the meta device")
        outputs, inputs = dense_weight(module).shape
        rounded = _core.rounded_format(outputs, inputs, bits)
        stays_dense = (
            module is head
            or uses[id(module.weight)] > 1
            or module.weight.dtype != model.dtype
            or inputs % rounded.group_size
            or any(fnmatchcase(name, pattern) for pattern in skip)
        )
        formats[name] = _core.WeightFormat(outputs, inputs, 16) if stays_dense else rounded
    if all(stored.dense for stored in formats.values()):
        raise ArgumentError("model: expected linear layers to quantize, found none")
    if any(weight.ndim == 3 and name.endswith("down_proj") for name, weight in model.named_parameters()):
        warnings.warn(
            "the model's experts stay dense: they are no linear layers", RuntimeWarning, stacklevel=3
        )
    return formats


def _round(
    name: str, module: Any, stored: _core.WeightFormat, writer: CompressedWriter
) -> dict[str, torch.Tensor]:
    rule = _core.GridRule(stored.bits, stored.group_size, stored.zero_kind == _core.ZeroKind.symmetric)
    try:
        matrix = _core.round_to_nearest(to_numpy("weight", dense_weight(module)), rule)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    tensors = writer.tensors(name, matrix) | ({} if module.bias is None else {"bias": module.bias})
    return {key: host_copy(key, array) for key, array in tensors.items()}
