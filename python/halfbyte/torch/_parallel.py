"""Linear layers that are divided among the ranks of a `torch.distributed` group."""

from typing import Any, Literal

import torch
from torch import distributed

from halfbyte._errors import ArgumentError
from halfbyte.torch._linear import Linear, Shard


class _ParallelLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, axis: Literal["outputs", "inputs"], group: Any) -> None:
        super().__init__()
        if not isinstance(layer, Linear | torch.nn.Linear):
            raise ArgumentError(
                f"layer: expected a Linear of halfbyte.torch or torch.nn, found {type(layer).__name__}"
            )
        self._group = group
        self._ranks = rank_count(group)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        size = layer.out_features if axis == "outputs" else layer.in_features
        if size % self._ranks:
            raise ArgumentError(f"layer: expected a multiple of {self._ranks} {axis}, found {size}")
        self._count = size // self._ranks
        self._first = distributed.get_rank(group) * self._count
        shard = Shard(axis, self._first, self._count)
        if isinstance(layer, Linear):
            self.shard = layer._sharded(shard).to(layer.device)
        else:
            self.shard = _dense_shard(layer, shard)


class ColumnParallelLinear(_ParallelLinear):
    """Each rank computes an equal run of the outputs, from all inputs.

    With `gather_output` it returns all outputs, and otherwise its own.
    """

    def __init__(self, layer: torch.nn.Module, group: Any = None, *, gather_output: bool = False) -> None:
        super().__init__(layer, "outputs", group)
        self._gather_output = gather_output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.shard(x)
        if not self._gather_output:
            return y
        parts = [torch.empty_like(y) for _ in range(self._ranks)]
        distributed.all_gather(parts, y, group=self._group)
        return torch.cat(parts, dim=-1)


class RowParallelLinear(_ParallelLinear):
    """Each rank multiplies an equal run of the inputs, and all return the sum.

    With `split_input` it is given all inputs, and otherwise its own.
    """

    def __init__(self, layer: torch.nn.Module, group: Any = None, *, split_input: bool = False) -> None:
        super().__init__(layer, "inputs", group)
        self._split_input = split_input

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._split_input:
            if x.shape[-1:] != (self.in_features,):
                raise ArgumentError(f"x: expected shape [..., {self.in_features}], found {list(x.shape)}")
            x = x.narrow(-1, self._first, self._count)
        y = self.shard(x)
        distributed.all_reduce(y, group=self._group)
        return y


def rank_count(group: Any) -> int:
    if not distributed.is_available() or not distributed.is_initialized():
        raise ArgumentError(
            "group: expected a process group; call torch.distributed.init_process_group first"
        )
    if distributed.get_rank(group) < 0:
        raise ArgumentError("group: expected one that this process belongs to, found another")
    return int(distributed.get_world_size(group))


def _dense_shard(layer: torch.nn.Linear, shard: Shard) -> torch.nn.Linear:
    weight, bias = layer.weight, layer.bias
    if shard.axis == "outputs":
        weight = weight.narrow(0, shard.first, shard.count)
        bias = None if bias is None else bias.narrow(0, shard.first, shard.count)
    else:
        weight = weight.narrow(1, shard.first, shard.count)
        bias = None if shard.first else bias
    part = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    for name, values in (("weight", weight), ("bias", bias)):
        if values is not None:
            copy = values.detach().clone(memory_format=torch.contiguous_format)
            setattr(part, name, torch.nn.Parameter(copy, requires_grad=False))
    return part
