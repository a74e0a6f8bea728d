"""Lets vLLM's CUDA wheel run on a CPU, with plain PyTorch for the compiled operators that it lacks there."""

import torch

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_CI_ENV": "1",  # It then runs a traced model without compiling C++ for it.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    # By default it reports its use, and listens on all interfaces.
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def store(key, value, key_cache, value_cache, slot_mapping, *others, **options):
    """A cache is [blocks, heads, tokens of a block, head size]."""
    tokens = (slot_mapping >= 0).nonzero().flatten()
    slots, size = slot_mapping[tokens], key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[tokens]
    value_cache[slots // size, :, slots % size] = value[tokens]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"]
    assert options["alibi_slopes"] is None
    assert not options["softcap"]
    starts, window, sinks = query_start_loc.tolist(), options["sliding_window"], options["s_aux"]
    for begin, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        keys, values = (each.repeat_interleave(query.shape[1] // len(each), 0) for each in (keys, values))
        scores = query[begin:end].transpose(0, 1).float() @ keys.mT * options["scale"]
        ages = torch.arange(length - (end - begin), length)[:, None] - torch.arange(length)
        scores.masked_fill_((ages < 0) | (ages >= (window if window > 0 else length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, end - begin, 1)), -1)
        output[begin:end] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def route(
    topk_weights, topk_indices, token_expert_indices, gating_output, renormalize=False, *others, **more
):
    weights, experts = gating_output.float().softmax(-1).topk(topk_weights.shape[1])
    topk_weights.copy_(weights / weights.sum(-1, keepdim=True) if renormalize else weights)
    topk_indices.copy_(experts)


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def multiply_int4(input, q_weight, scales, zeros, bias, **options):
    """The codes are in blocks [inputs, 16 outputs]."""
    inputs = input.shape[-1]
    codes = nibbles(q_weight).view(-1, inputs, 16).transpose(0, 1).reshape(len(scales), -1, scales.shape[1])
    weight = (codes - (8 if zeros is None else nibbles(zeros)[:, None])) * scales[:, None].float()
    return (input.float() @ weight.flatten(0, 1) + (0 if bias is None else bias)).to(input.dtype)


def mix_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **options):
    """vLLM's emulation has made the weights dense."""
    gate, up = torch.einsum("th,tkih->tki", hidden_states.float(), w1[topk_ids].float()).chunk(2, -1)
    functions = torch.nn.functional
    gate = functions.silu(gate) if activation.value == "silu" else functions.gelu(gate, approximate="tanh")
    output.copy_(torch.einsum("tki,tkhi,tk->th", gate * up, w2[topk_ids].float(), topk_weights))


def register():
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import Int4EmulationTritonExperts
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    current_platform.simple_compile_backend = "eager"
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *arguments, **options: None
    _cpu_ops.cpu_attn_reshape_and_cache = store
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_gemm_wna16 = multiply_int4
    _custom_ops.topk_softmax = route
    Int4EmulationTritonExperts._supports_current_device = staticmethod(lambda: True)
    Int4EmulationTritonExperts.apply = mix_experts
    # It would import itself again in another process for each architecture, so as not to start CUDA.
    registry._run_in_subprocess = lambda inspect: inspect()
