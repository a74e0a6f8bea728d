"""The float32 weights on the CPU that a model's layers stand for."""

from collections.abc import Iterable

import torch

from halfbyte.diffusers._layers import Layer, bias_offset
from halfbyte.diffusers._side_loras import running_side_loras
from halfbyte.torch import Linear, SvdqLinear


def dense_layer(module: torch.nn.Module, loras: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and the bias, in the layer's own order."""
    if isinstance(module, SvdqLinear):
        packed = module.layer
        for name in () if loras else packed.loras:
            packed = packed.with_lora_strength(name, 0)
        weight, bias = torch.from_numpy(packed.dequantize()), torch.from_numpy(packed.dense_bias())
    else:
        state = module.state_dict()
        weight = module.dequantize() if isinstance(module, Linear) else float_copy(state["weight"])
        bias = float_copy(state.get("bias", torch.zeros(len(weight))))
    for lora in running_side_loras(module) if loras else ():
        weight, bias = lora.merged(weight, bias)
    return weight, bias


def dense_sources(model: torch.nn.Module, layers: Iterable[Layer], loras: bool) -> dict[str, torch.Tensor]:
    """The state of the diffusers modules. A bias of zeros that the layer does not need is left out."""
    state: dict[str, torch.Tensor] = {}
    for layer in layers:
        weights, biases = dense_layer(model.get_submodule(layer.name), loras)
        if layer.chunks:
            biases = biases - bias_offset(layer)
        for source, rows in zip(layer.sources, layer.rows, strict=True):
            weight, bias = weights[rows], biases[rows]
            if layer.first_input:
                weight = torch.cat((state[f"{source}.weight"], weight), dim=1)
                bias += state[f"{source}.bias"]
            state[f"{source}.weight"] = weight
            if layer.needs_bias or bias.any():
                state[f"{source}.bias"] = bias
    return state


def float_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)
