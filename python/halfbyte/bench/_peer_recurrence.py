"""fla-core's chunked delta rules. They get prepared inputs, and neither normalize nor gate their output."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import normalize

from halfbyte.bench._peer_layers import check_result, seconds_per_call
from halfbyte.bench._recurrence import DeltaCase

_RWKV_FASTEST_DECAY = -math.exp(-0.5)  # Told this bound, fla-core takes its longest chunks.

# A call, and the arguments with which `step_by_step` gives the same.
_Problem = tuple[Callable[[], tuple[torch.Tensor, torch.Tensor]], list[torch.Tensor]]


def step_by_step(*inputs: torch.Tensor) -> torch.Tensor:
    """`S = exp(w) S + b (a S) + k v` and `y = q S` in float32. Each input is [1, tokens, heads, size]."""
    columns = [x[0].float().unsqueeze(-1) for x in inputs]
    state, out = torch.zeros_like(columns[0][0]), []
    for q, w, k, v, a, b in zip(*columns, strict=True):
        state = w.exp() * state + b * (a * state).sum(dim=1, keepdim=True) + k * v.mT
        out.append((q * state).sum(dim=1))
    return torch.stack(out)[None]


def _rwkv(case: DeltaCase, device: str) -> _Problem:
    from fla.ops.rwkv7 import chunk_rwkv7

    r, w, k, v, removed, rate = torch.randn(6, 1, case.tokens, case.heads, 64, device=device)
    w, removed = _RWKV_FASTEST_DECAY * (w - 3).sigmoid(), normalize(removed, dim=-1)
    inputs = [x.half() for x in (r, w, k, v, -removed, removed * rate.sigmoid())]
    return partial(chunk_rwkv7, *inputs, output_final_state=True, lower_bound=_RWKV_FASTEST_DECAY), inputs


def _delta_net(case: DeltaCase, device: str) -> _Problem:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k = normalize(torch.randn(2, 1, case.tokens, case.key_heads, 128, device=device), dim=-1).bfloat16()
    v = torch.randn(1, case.tokens, case.heads, 128, dtype=torch.bfloat16, device=device)
    decay = -0.1 * torch.rand(v.shape[:3], device=device)
    rate = torch.rand_like(decay).bfloat16()
    call = partial(chunk_gated_delta_rule, q, k, v, decay, rate, scale=1.0, output_final_state=True)

    queries, keys = (x.float().repeat_interleave(case.heads // case.key_heads, dim=2) for x in (q, k))
    w, written = decay[..., None], rate[..., None] * keys
    return call, [queries, w, written, v, -w.exp() * keys, written]


def checked_seconds(device: str, case: DeltaCase) -> float:
    call, inputs = (_delta_net if case.key_heads else _rwkv)(case, device)
    check_result(call()[0], step_by_step(*inputs))
    return seconds_per_call(device, [call])
