"""Divides a model among the ranks of a process group, by the model's own `tp_plan`."""

import re
from functools import partial
from typing import Any

import torch
from torch import distributed

from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte.torch import ColumnParallelLinear, Linear, RowParallelLinear
from halfbyte.torch._parallel import rank_count
from halfbyte.transformers._experts import Experts
from halfbyte.transformers._layers import ScaledActivation

_GATHERED = partial(ColumnParallelLinear, gather_output=True)
_SPLIT = partial(RowParallelLinear, split_input=True)
_DIVIDED: dict[str, Any] = {
    "colwise": ColumnParallelLinear,
    "colwise_gather_output": _GATHERED,
    "colwise_rep": _GATHERED,
    "rowwise": RowParallelLinear,
    "rowwise_split_input": _SPLIT,
    "rowwise_rep": _SPLIT,
}
_WHOLE = ("embedding_colwise", "embedding_rowwise", "replicate", "replicated_with_grad_allreduce")


def shard_model(model: Any, group: Any) -> None:
    ranks = rank_count(group)
    plan = model.tp_plan or {}
    if not any(style in ("rowwise", "rowwise_split_input", "rowwise_rep") for style in plan.values()):
        raise UnsupportedError(f"tensor_parallel: Transformers has no plan for a {type(model).__name__}")
    config = model.config.get_text_config(decoder=True)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks and any(style == "colwise" and "attn" in name for name, style in plan.items()):
        raise ArgumentError(
            f"tensor_parallel: expected a divisor of the {heads} KV heads, found {ranks} ranks"
        )

    tied = {name.rpartition(".")[0] for name in model.all_tied_weights_keys}
    for name in [name for name, _ in model.named_modules()]:
        style = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name), "replicate")
        module = model.get_submodule(name)
        if isinstance(module, Experts):
            _shard_experts(module, group)
        elif style in _WHOLE:
            continue
        elif style not in _DIVIDED or not isinstance(module, Linear | torch.nn.Linear):
            raise UnsupportedError(f"tensor_parallel: {name}: a {type(module).__name__} cannot be {style}")
        elif _DIVIDED[style] is not _GATHERED or (name not in tied and module.out_features % ranks == 0):
            model.set_submodule(name, _divide(module, _DIVIDED[style], group).eval())
    for parent in model.modules():
        _shard_activation_scales(parent, group)


def _divide(layer: torch.nn.Module, parallel: Any, group: Any) -> Any:
    divided = parallel(layer, group)
    if isinstance(layer, Linear):
        divided.shard.register_buffer("weight", layer.weight, persistent=False)
    return divided


def _shard_experts(experts: Experts, group: Any) -> None:
    """Every rank runs a part of every expert, and one sum serves them all."""
    experts.keep_part(distributed.get_rank(group), rank_count(group))
    experts.register_forward_hook(lambda module, inputs, total: _summed(total, group))


def _shard_activation_scales(parent: torch.nn.Module, group: Any) -> None:
    """Before a layer that takes only its rank's inputs."""
    if any(isinstance(layer, RowParallelLinear) and not layer._split_input for layer in parent.children()):
        for act in parent.children():
            if isinstance(act, ScaledActivation):
                act.scales = act.scales.chunk(rank_count(group))[distributed.get_rank(group)]


def _summed(part: torch.Tensor, group: Any) -> torch.Tensor:
    distributed.all_reduce(part, group=group)
    return part
