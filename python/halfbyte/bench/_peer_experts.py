"""Humming's experts: its two grouped GEMMs and its gating kernel, with the routing already sorted."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import torch

from halfbyte import _core
from halfbyte.bench._cases import Matrix
from halfbyte.bench._experts import ExpertsCase
from halfbyte.bench._own import Target
from halfbyte.bench._peer_layers import Weights, check_result, seconds_per_call

_INDEXED = json.dumps({"gemm_type": "indexed"})
_COPIES = 4


@lru_cache(maxsize=2)  # One layer.
def _stack(device: str, experts: int, n: int, k: int, dtype: str) -> tuple[torch.Tensor, list[Any]]:
    """The float32 weights of one projection of every expert, and Humming's copies of them."""
    from humming.layer import HummingLayer

    weights = Weights(Matrix("stack", experts * n, k), getattr(torch, dtype), device)
    layers = []
    for _ in range(_COPIES):
        layer = HummingLayer(
            shape_n=n, shape_k=k, num_experts=experts, weight_config=weights.config, torch_dtype=weights.dtype
        ).to(device)
        layer.load_from_tensors({name: t.view(experts, n, -1) for name, t in weights.tensors.items()})
        layer.transform()
        layers.append(layer)
    return weights.exact.view(experts, n, k), layers


def _compiled(device: str, rows: int, layer: Any) -> tuple[str, int]:
    """A table with Humming's own choice of kernel for this many rows, and the rows of its tile."""
    from humming.kernel.humming import HummingKernel
    from humming.tune import get_heuristics_config

    config, where = layer.humming_config, torch.device(device)
    tuning = dict(get_heuristics_config(config, shape_m=rows, gemm_type="indexed", device=where))
    table = json.dumps([[0, 2**30, tuning]])
    HummingKernel.prepare_kernels(config.to_str(), _INDEXED, table, where)
    return table, tuning["block_shape"][0]


def _tiles(chosen: torch.Tensor, tile_rows: int, device: str) -> dict[str, torch.Tensor]:
    """Each expert's places in `chosen`, filled up to whole tiles with a place that does not exist."""
    flat = chosen.flatten()
    places: list[int] = []
    owners: list[int] = []
    for expert in flat.unique().tolist():
        own = (flat == expert).nonzero().flatten().tolist()
        places += own + [len(flat)] * (-len(own) % tile_rows)
        owners += [expert] * -(-len(own) // tile_rows)
    lists = {
        "sorted_ids": places + [len(flat)] * tile_rows,
        "expert_ids": [*owners, 0],
        "num_tokens_padded": [len(places)],
    }
    return {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in lists.items()}


def _layer(gate_up: Callable[..., torch.Tensor], down: Callable[..., torch.Tensor], x: torch.Tensor) -> Any:
    from humming.ops import process_input

    gating = "a * b / (1.0f + __expf(-a))"
    return down(process_input(gate_up(x), activation_type="binary_split", activation_impl=gating)[0])


def checked_seconds(target: Target, case: ExpertsCase) -> float:
    device, hidden, inner = target.device, case.hidden_size, case.intermediate_size
    gate_up, gate_up_layers = _stack(device, case.experts, 2 * inner, hidden, case.dtype)
    down, down_layers = _stack(device, case.experts, hidden, inner, case.dtype)
    rows = case.tokens * case.top_k
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(partial(_compiled, device, rows), (gate_up_layers[0], down_layers[0])))
    x = torch.randn(case.tokens, hidden, dtype=getattr(torch, case.dtype), device=device)

    # Each call has its own routing, and together they read more than L2 can hold.
    used_bytes = min(rows, case.experts) * 3 * hidden * inner // 2
    calls = []
    for call in range(max(_COPIES, _core.copies_to_pass(used_bytes, target.rotation_bytes))):
        chosen = torch.rand(case.tokens, case.experts).topk(case.top_k).indices
        products = (
            partial(
                layers[call % _COPIES],
                **_tiles(chosen, tile_rows, device),
                top_k=top_k,
                valid_shape_m=rows,
                compute_config=_INDEXED,
                tuning_config=table,
            )
            for layers, top_k, (table, tile_rows) in zip(
                (gate_up_layers, down_layers), (case.top_k, 1), kernels, strict=True
            )
        )
        calls.append(partial(_layer, next(products), next(products), x))

    gate, up = (gate_up[chosen[-1]] @ x[-1].float()).chunk(2, dim=-1)
    expected = torch.einsum("enk,ek->en", down[chosen[-1]], torch.nn.functional.silu(gate) * up)
    check_result(calls[-1]().view(rows, hidden)[-case.top_k :], expected)
    return seconds_per_call(device, calls)
