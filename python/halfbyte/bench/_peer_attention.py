"""PyTorch's attention over an fp16 cache. It neither rotates nor appends."""

from functools import cache, partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfbyte import _core
from halfbyte.bench._attention import Step
from halfbyte.bench._peer_layers import check_result, seconds_per_call

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


@cache  # The cases of one size share it.
def checked_seconds(name: str, device: str, rotation_bytes: int, step: Step) -> float:
    def random(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(step.sequences, heads, tokens, step.head_size, dtype=torch.float16, device=device)

    queries = random(step.query_heads, step.context if step.prompt else 1)
    caches = [
        (random(step.kv_heads, step.context), random(step.kv_heads, step.context))
        for _ in range(_core.copies_to_pass(step.fp16_bytes, rotation_bytes))
    ]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=step.prompt, enable_gqa=True)
    calls = [partial(attend, queries, keys, values) for keys, values in caches]

    with sdpa_kernel(_BACKENDS[name]):
        found = calls[0]()[-1]
        for later in {0, queries.shape[2] // 2}:  # The tokens after the one that is checked.
            keys, values = (tensor[-1, :, : step.context - later].float() for tensor in caches[0])
            groups = queries[-1, :, -1 - later].float().view(step.kv_heads, -1, step.head_size)
            expected = torch.softmax(groups @ keys.mT * step.head_size**-0.5, dim=-1) @ values
            check_result(found[:, -1 - later].reshape(expected.shape), expected)
        return seconds_per_call(device, calls)
