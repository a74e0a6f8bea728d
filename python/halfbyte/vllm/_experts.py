"""vLLM's routed experts. The router and any shared expert stay layers of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._experts import Activation, ExpertsOptions
from halfbyte._formats import Weights
from halfbyte._models.stacks import PARTS
from halfbyte.torch._library import DTYPES
from halfbyte.torch._linear import Shard
from halfbyte.torch._module import Tensors, torch_device
from halfbyte.vllm._receiving import Receiver
from halfbyte.vllm._shards import ExpertsShard
from halfbyte.vllm._stored import StoredModel

_SHARD_IDS = ("w1", "w3", "w2")  # vLLM's names for PARTS.

# gpt-oss's clamp is not in vLLM's description of the layer.
_GPT_OSS = Activation("clamped_swiglu", 7.0)
_ACTIVATIONS = {"silu": Activation("swiglu"), "gelu_tanh": Activation("geglu_tanh"), "swigluoai": _GPT_OSS}

# What vLLM calls the tensors that hold all experts.
_STACK_MEMBERS = ("weight", "weight_scale", "weight_scale_inv", "bias")


class HalfbyteMoEMethod(FusedMoEMethodBase):
    def __init__(self, stored: StoredModel, name: str, layer: Any, activations: str) -> None:
        super().__init__(layer.moe_config)
        self._stored, self._name, self._activations = stored, name, activations
        self._receiver = Receiver(name)
        self._activation = _activation(name, layer)

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **sizes: Any) -> None:
        def loader_of(prefix: str, member: str) -> Callable[..., bool]:
            def load(
                param: Any,
                loaded_weight: torch.Tensor,
                weight_name: str,
                shard_id: str | None,
                expert_id: int | None,
                return_success: bool = False,
            ) -> bool:
                if expert_id is not None and layer.expert_map_manager.map_global_to_local(expert_id) < 0:
                    return False
                self._receiver.put((expert_id, shard_id or prefix), member, loaded_weight)
                return True

            load.supports_moe_loading = True  # type: ignore[attr-defined]
            return load

        singles = [module for module in self._stored.within(self._name) if ".experts." in module.name]
        types = dict.fromkeys(_STACK_MEMBERS, params_dtype)
        types |= self._stored.member_types(singles or [self._stored.module(f"{self._name}.0")], params_dtype)
        for prefix in ("w13", "w2"):
            self._receiver.add_parameters(layer, types, partial(loader_of, prefix), f"{prefix}_")
            # So vLLM turns the scales of a stack with the inputs first, as it does the weights.
            getattr(layer, f"{prefix}_weight_scale_inv").quant_method = "block"

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels need one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        received, total = self._receiver.take(), layer.global_num_experts
        places = {layer.expert_map_manager.map_global_to_local(number): number for number in range(total)}
        numbers = [places[place] for place in range(layer.local_num_experts)]

        def read(number: int) -> dict[str, Weights]:
            if self._activation == _GPT_OSS:
                return self._from_gpt_oss(received, numbers.index(number))
            return self._from_layers(layer, received, number)

        options = ExpertsOptions(
            layer.top_k,
            self._activations,
            dtype=DTYPES[layer.params_dtype],
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            activation=self._activation,
        )
        layer.halfbyte = ExpertsShard(numbers, total, read, options, torch_device(layer.w2_weight.device))

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return layer.halfbyte(x, topk_ids, topk_weights)

    def _from_layers(self, layer: Any, received: dict[Any, Tensors], number: int) -> dict[str, Weights]:
        """Any division of an expert's width adds up to the whole, so it may cut through groups."""
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        count, ranks, expert = self.moe.intermediate_size_per_partition, self.moe.tp_size, {}
        for role, shard_id, name in zip(PARTS, _SHARD_IDS, names, strict=True):
            module, down = self._stored.module(f"{self._name}.{number}.{name}").name, role == "down_proj"
            weights = self._stored.read(module, received.pop((number, shard_id), {}))
            shape = (count * ranks, layer.hidden_size)[:: -1 if down else 1]
            if weights.shape != shape:
                raise CheckpointError(f"{module}: expected shape {list(shape)}, found {list(weights.shape)}")
            shard = Shard("inputs" if down else "outputs", self.moe.tp_rank * count, count)
            expert[role] = shard.cut(weights) if ranks > 1 else weights
        return expert

    def _from_gpt_oss(self, received: dict[Any, Tensors], place: int) -> dict[str, Weights]:
        """vLLM has cut these stacks for the rank. The first has the gate's and the up rows in turns."""
        expert = {}
        cuts = ("w13", slice(0, None, 2)), ("w13", slice(1, None, 2)), ("w2", slice(None))
        for role, (prefix, rows) in zip(PARTS, cuts, strict=True):
            stack = received.get((None, prefix), {})
            if stack.keys() != {"weight", "weight_scale", "bias"}:
                raise UnsupportedError(f"{self._name}: expected gpt-oss's MXFP4 blocks, scales and biases")
            own = {member: tensor[place, rows] for member, tensor in stack.items()}
            blocks = own["weight"].unflatten(-1, (-1, 16))
            tensors = {"blocks": blocks, "scales": own["weight_scale"], "bias": own["bias"]}
            expert[role] = self._stored.read(f"{self._name}.{role}", tensors)
        return expert


def _activation(name: str, layer: Any) -> Activation:
    activation = _ACTIVATIONS.get(layer.activation.value)
    if activation is None:
        raise UnsupportedError(f"{name}: experts with {layer.activation.value} are not supported")
    for key in ("swiglu_limit", "swiglu_alpha", "swiglu_beta"):
        if getattr(layer, key) is not None:
            raise UnsupportedError(f"{name}: experts with a {key} are not supported")
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        raise UnsupportedError(f"{name}: weighting the input of more than one expert is not supported")
    return activation
