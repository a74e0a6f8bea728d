"""Experts that the grouped kernel cannot run, such as those without a gate."""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from halfbyte import _core
from halfbyte._formats import Weights
from halfbyte.torch._experts import define_experts
from halfbyte.torch._linear import PackedLinear
from halfbyte.torch._module import host_copy
from halfbyte.transformers._stacks import Stack

Layer = Callable[[torch.Tensor], torch.Tensor]


class LoopedExperts:
    """Runs one expert after another, and waits for the device to learn which are needed."""

    def __init__(
        self,
        stack: Stack,
        experts: Iterable[list[Weights]],
        options: _core.LinearOptions,
        device: torch.device,
    ) -> None:
        self._stack, self.hidden_size, self.nbytes = stack, stack.hidden, 0
        self._experts = [[self._pack(weights, options, device) for weights in expert] for expert in experts]

    def run(self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        stack, tokens = self._stack, x.reshape(-1, x.shape[-1])
        numbers, shares = experts.flatten(), weights.flatten().float()
        numbers = torch.where((numbers >= 0) & (numbers < stack.count), numbers, stack.count)
        sizes = numbers.bincount(minlength=stack.count + 1).tolist()
        total = tokens.new_zeros(tokens.shape, dtype=torch.float32)
        for (*first, down), pairs in zip(self._experts, numbers.argsort().split(sizes), strict=False):
            if len(pairs):
                rows = pairs // experts.shape[-1]
                routed = tokens[rows]
                halves = [layer(routed) for layer in first]
                y = down(stack.activate(stack.join(*halves) if len(halves) == 2 else halves[0]).to(x.dtype))
                if stack.normed:
                    y = stack.module._apply_post_expert_norm(y, numbers[pairs])
                total.index_add_(0, rows, y * shares[pairs, None])
        return total.to(x.dtype).view(x.shape).detach()  # The norm's weight may want a gradient.

    def _pack(self, weights: Weights, options: _core.LinearOptions, device: torch.device) -> Layer:
        if isinstance(weights.matrix, _core.QuantizedMatrix):
            packed = PackedLinear(_core.Linear(weights.matrix, weights.bias, options))
            self.nbytes += packed.layer.bytes
            return packed.run
        dense = [host_copy("weight", x).to(device) for x in (weights.matrix, weights.bias) if x is not None]
        self.nbytes += sum(tensor.nbytes for tensor in dense)
        return partial(_dense_linear, dense)


def _dense_linear(tensors: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, *(tensor.to(x.dtype) for tensor in tensors))


LOOPED = define_experts("looped_experts", LoopedExperts, replayable=False)
