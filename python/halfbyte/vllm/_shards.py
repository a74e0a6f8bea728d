"""One rank's part of a model's layers, packed in PyTorch's memory. Nothing here needs vLLM."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import ArgumentError, UnsupportedError
from halfbyte._experts import ExpertsOptions
from halfbyte._formats import Weights
from halfbyte.torch._experts import EXPERTS, PackedExperts, expert_reader
from halfbyte.torch._library import define
from halfbyte.torch._linear import PackedLinear
from halfbyte.torch._module import PackedModule, Tensors, fake_output, host_copy, packed_of

Matrix = _core.QuantizedMatrix | NDArray[Any]

_ALIGNMENT = 256


class _Memory:
    """Allocates packed weights as tensors, which the packed layer keeps alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[weakref.ref[torch.Tensor]] = []

    def __call__(self, size: int) -> tuple[torch.Tensor, int]:
        with torch.inference_mode(False):
            block = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=self._device)
        if block.is_cuda:  # Its last user may still be running, and halfbyte uploads on another stream.
            torch.cuda.current_stream(self._device).synchronize()
        self._blocks.append(weakref.ref(block))
        return block, block.data_ptr() + -block.data_ptr() % _ALIGNMENT

    def in_use(self) -> list[torch.Tensor]:
        return [block for reference in self._blocks if (block := reference()) is not None]


class _Shard(PackedModule):
    """Its buffers are the only copy of the weights, so it cannot be packed again for another device."""

    def __init__(self, packed: object, weights: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__({})
        for number, block in enumerate(weights):
            self.register_buffer(f"packed_{number}", block, persistent=False)
        self._hold(packed, device)

    def _pack(self, tensors: Tensors, device: torch.device) -> Any:
        raise UnsupportedError("a layer that vLLM has loaded cannot be moved or copied")


class _JoinedLayers:
    """Layers that read one input and write their outputs side by side, followed by `padding` zeros."""

    def __init__(self, layers: list[PackedLinear | torch.Tensor], padding: int) -> None:
        self.layers, self._padding = layers, padding

    def run(self, x: torch.Tensor) -> torch.Tensor:
        parts = [layer.run(x) if isinstance(layer, PackedLinear) else x @ layer.T for layer in self.layers]
        if self._padding:
            parts.append(x.new_zeros(*x.shape[:-1], self._padding))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _run_joined(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    if not isinstance(packed := packed_of(handle), _JoinedLayers):
        raise ArgumentError("handle: expected that of a linear layer under vLLM, found another")
    return packed.run(x)


# vLLM keeps compiled graphs on disk without their guards, so a graph must not depend on what could be joined.
_JOINED = define(
    "_joined_linear(Tensor x, Tensor handle, int out_features) -> Tensor", _run_joined, fake_output
)


class LinearShard(_Shard):
    """The rows of `matrices` in turn, then rows of zeros up to `out_features`.

    Neighbours of one format and input order, as q, k and v usually are, become one GEMM. Dense matrices are
    converted to `dtype`.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        out_features: int,
        dtype: torch.dtype,
        device: torch.device,
        options: _core.LinearOptions,
    ) -> None:
        memory = _Memory(device)
        options = _core.with_allocator(options, memory)
        layers = [
            PackedLinear(_core.Linear(matrix, None, options))
            if isinstance(matrix, _core.QuantizedMatrix)
            else host_copy("weight", matrix).to(device, dtype)
            for matrix in _joined(matrices)
        ]
        dense = [layer for layer in layers if isinstance(layer, torch.Tensor)]
        padding = out_features - sum(Weights(matrix, None).shape[0] for matrix in matrices)
        super().__init__(_JoinedLayers(layers, padding), memory.in_use() + dense, device)
        self.out_features = out_features

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _JOINED(x, self.handle, self.out_features)

    def kernels(self, rows: int = 1) -> list[str]:
        """What a call with this many rows runs, in turn."""
        layers = self._packed.layers
        return [layer.layer.kernel(rows) if isinstance(layer, PackedLinear) else "dense" for layer in layers]


def _joined(matrices: Sequence[Matrix]) -> list[Matrix]:
    runs: list[list[Any]] = []
    for matrix in matrices:
        last = runs[-1][-1] if runs else None
        if (
            isinstance(last, _core.QuantizedMatrix)
            and isinstance(matrix, _core.QuantizedMatrix)
            and _core.can_join(last, matrix)
        ):
            runs[-1].append(matrix)
        else:
            runs.append([matrix])
    return [run[0] if len(run) == 1 else _core.stack_rows(run) for run in runs]


class ExpertsShard(_Shard):
    """Those of a block's `total` experts that have these `numbers`. Tokens for the others add nothing.

    `read` gives this rank's part of an expert's `gate_proj`, `up_proj` and `down_proj`.
    """

    def __init__(
        self,
        numbers: Sequence[int],
        total: int,
        read: Callable[[int], Mapping[str, Weights]],
        options: ExpertsOptions,
        device: torch.device,
    ) -> None:
        options = replace(options, top_k=min(options.top_k, len(numbers)))
        memory = _Memory(device)
        reader = expert_reader(lambda place: read(numbers[place]))
        linear = _core.with_allocator(options.linear(device), memory)
        packed = PackedExperts(_core.Experts(options.config(len(numbers)), reader, False, linear))
        super().__init__(packed, memory.in_use(), device)
        self._top_k = options.top_k

        places = None
        if list(numbers) != list(range(total)):
            places = torch.full((total + 1,), -1, dtype=torch.int32, device=device)  # The last is for -1.
            places[list(numbers)] = torch.arange(len(numbers), dtype=torch.int32, device=device)
        self.register_buffer("places", places, persistent=False)

    def forward(self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`experts` and `weights` are [tokens, top_k]. A token's experts differ, and -1 stands for none."""
        if self.places is not None:
            experts = self.places[experts]
        if experts.shape[-1] > self._top_k:  # This rank has fewer experts than a token takes.
            experts, slots = experts.topk(self._top_k)
            weights = weights.gather(-1, slots)
        return EXPERTS(x, self.handle, experts, weights)
