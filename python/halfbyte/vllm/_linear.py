"""vLLM's linear layers and output heads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from halfbyte import _core
from halfbyte._devices import resolve_activations, resolve_device
from halfbyte._errors import CheckpointError
from halfbyte._formats import Weights
from halfbyte._formats.files import naming
from halfbyte.torch._linear import Shard
from halfbyte.torch._module import torch_device
from halfbyte.vllm._receiving import Receiver
from halfbyte.vllm._shards import LinearShard, Matrix
from halfbyte.vllm._stored import Module, StoredModel


class HalfbyteLinearMethod(LinearMethodBase):
    """`modules` are those that the layer fuses, in its order. The bias stays vLLM's."""

    def __init__(self, stored: StoredModel, name: str, modules: list[Module], activations: str) -> None:
        self._stored, self._name, self._modules = stored, name, modules
        self._activations = resolve_activations(activations)
        self._receiver = Receiver(name)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._inputs, self._outputs = input_size_per_partition, sum(output_partition_sizes)

        def loader_of(member: str) -> Callable[..., None]:
            def load(param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
                self._receiver.put(loaded_shard_id, member, loaded_weight)

            return load

        types = self._stored.member_types(self._modules, params_dtype)
        types.pop("bias", None)
        self._receiver.add_parameters(layer, types, loader_of)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantized head in the file wins over the embedding, as a dense one does in vLLM."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        received, device = self._receiver.take(), torch_device(layer.weight.device)
        order = list(getattr(layer, "shard_ids", ()))
        shard_ids = sorted(received, key=lambda key: _position(key, order))
        modules = (
            self._modules if len(self._modules) == len(shard_ids) else self._modules[:1] * len(shard_ids)
        )
        parts = {
            key: self._stored.read(module.name, received.pop(key))
            for key, module in zip(shard_ids, modules, strict=True)
        }
        options = _core.LinearOptions(resolve_device(device), self._activations, envs.VLLM_BATCH_INVARIANT)
        with naming(self._name):
            matrices = list(self._own_matrices(layer, parts))
            layer.halfbyte = LinearShard(matrices, self._outputs, layer.params_dtype, device, options)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = layer.halfbyte(x)
        return y if bias is None else y + bias

    def _own_matrices(self, layer: Any, parts: dict[Any, Weights]) -> Iterator[Matrix]:
        for weights, first, count in _own_rows(layer, parts, self._outputs):
            rows, columns = weights.shape
            if columns != layer.input_size:
                raise CheckpointError(f"expected {layer.input_size} inputs, found {columns}")
            if count < rows:
                weights = Shard("outputs", first, count).cut(weights)
            if isinstance(layer, RowParallelLinear) and layer.tp_size > 1:
                weights = Shard("inputs", layer.tp_rank * self._inputs, self._inputs).cut(weights)
            yield weights.matrix


def _position(shard_id: Any, order: list[Any]) -> int:
    """A part is all of a layer (None), one of its shards, or a tuple of them."""
    first = shard_id[0] if isinstance(shard_id, tuple) else shard_id
    return order.index(first) if first in order else 0


def _own_rows(layer: Any, parts: dict[Any, Weights], outputs: int) -> Iterator[tuple[Weights, int, int]]:
    """The runs of rows that make up this rank's outputs: each one's part, first row and length.

    Layers divide their rows in many ways, with replicated heads and padding. So the layer's own loader is
    given each row's number as if it were a bias, and shows where the rows go.
    """
    numbers = torch.nn.Parameter(torch.zeros(outputs, dtype=torch.int64, device="cpu"), requires_grad=False)
    numbers.output_dim = 0
    for index, (shard_id, weights) in enumerate(parts.items(), 1):
        own = torch.arange(weights.shape[0], device="cpu") + (index << 32)
        try:
            layer.weight_loader(numbers, own, *([] if shard_id is None else [shard_id]))
        except (AssertionError, RuntimeError):
            raise CheckpointError(f"{len(own)} outputs do not fit the model's config") from None

    head = isinstance(layer, ParallelLMHead)
    used = layer.num_org_embeddings_per_partition if head else outputs - getattr(layer, "padding_size", 0)
    if not (rows := numbers.data[:used]).all():
        raise CheckpointError("some of its weights are missing")
    starts = ((rows.diff() != 1).nonzero().flatten() + 1).tolist()
    for run in rows.tensor_split(starts) if used else ():
        index, first = divmod(int(run[0]), 1 << 32)
        yield list(parts.values())[index - 1], first, len(run)
