"""What takes the place of a model's dense modules."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte.torch import Linear


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass with a `forward` of its own may do anything with its weight."""
    # Falcon's only spells the same product differently.
    plain = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return plain or isinstance(module, Conv1D)


def dense_weight(module: torch.nn.Module) -> torch.Tensor:
    """[out_features, in_features]"""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def replace_linear(model: torch.nn.Module, name: str, layer: Linear) -> None:
    dense = model.get_submodule(name)
    if not is_linear(dense):
        raise UnsupportedError(f"only linear layers can be quantized, and this is a {type(dense).__name__}")
    _check_fit(layer, dense_weight(dense).shape, dense.bias is not None)
    _add_markers(layer, dense.weight, dense.bias is not None)
    model.set_submodule(name, layer.train(dense.training))


def _check_fit(layer: Linear, shape: tuple[int, ...], biased: bool) -> None:
    if (found := [layer.out_features, layer.in_features]) != list(shape):
        raise CheckpointError(f"expected a layer of shape {list(shape)}, as in config.json, found {found}")
    if biased and "bias" not in layer.state_dict():
        raise CheckpointError("no bias, though the model in config.json has one")


def _add_markers(layer: Linear, like: torch.Tensor, biased: bool) -> None:
    """Models ask a layer's `weight` for its type and device. Being empty, it fails in any product."""
    # With two axes, since a model's `_init_weights` may ask for its number of inputs.
    layer.register_buffer("weight", like.detach().new_empty(0, 1), persistent=False)
    layer.register_buffer("bias", like.detach().new_empty(0) if biased else None, persistent=False)


class Experts(torch.nn.ModuleList):
    """A layer's experts, each with its own projections as in the checkpoint.

    Transformers stacks them into two dense parameters, of which `projections` names the parts: the gate, if
    there is one, then up, then down.
    """

    def __init__(
        self, stacked: torch.nn.Module, projections: list[str], layers: Mapping[tuple[int, str], Linear]
    ) -> None:
        parameters = dict(stacked.named_parameters())
        gated = "gate_up_proj" in parameters
        if (
            parameters.keys() != {"gate_up_proj" if gated else "up_proj", "down_proj"}
            or len(projections) != 2 + gated
            or not getattr(stacked, "is_concatenated", False)
            or getattr(stacked, "is_transposed", True)
            or getattr(stacked, "has_post_expert_norm", False)
        ):
            raise UnsupportedError(f"quantized experts are not supported in a {type(stacked).__name__}")
        count, outer, inner = stacked.down_proj.shape
        if set(layers) != {(index, name) for index in range(count) for name in projections}:
            raise CheckpointError(
                f"expected {len(projections)} quantized layers for each of {count} experts, "
                f"found {len(layers)} in all"
            )
        for (_, name), layer in layers.items():
            _check_fit(layer, (outer, inner) if name == projections[-1] else (inner, outer), biased=False)
            _add_markers(layer, stacked.down_proj, biased=False)
        super().__init__(
            torch.nn.ModuleDict({name: layers[index, name] for name in projections}) for index in range(count)
        )
        for name in parameters:
            delattr(stacked, name)
        self.projections = projections
        self._activation: Any = stacked._apply_gate if gated else stacked.act_fn.forward

    def forward(
        self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(x)
        order = top_k_index.flatten().argsort()
        sizes = top_k_index.flatten().bincount(minlength=len(self)).tolist()
        tokens, shares = order // top_k_index.shape[-1], top_k_weights.flatten()[order, None]
        for expert, rows, share in zip(self, tokens.split(sizes), shares.split(sizes), strict=False):
            if len(rows):
                *first, down = expert.values()
                routed = x[rows]
                hidden = self._activation(torch.cat([layer(routed) for layer in first], dim=-1))
                total.index_add_(0, rows, (down(hidden) * share).to(total.dtype))
        return total
