"""Tiny Transformers models of several architectures, each written quantized and as its exact dense twin."""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

import packers

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_CLASSIC = {"num_key_value_heads": ..., "head_dim": ...}
_CHANGES = {
    "gpt2": {**_CLASSIC, "intermediate_size": ...},
    "gpt_neox": _CLASSIC,
    "opt": {**_CLASSIC, "ffn_dim": 192, "word_embed_proj_dim": 128},
    "falcon": _CLASSIC,
    "bloom": _CLASSIC,
    "cohere": {"head_dim": ...},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 3, "head_dim": ...},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "mamba": {"time_step_rank": 64, "intermediate_size": ...},
    "jamba": {
        "num_experts": 1,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_dt_rank": 32,
        "use_mamba_kernels": False,
    },
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 16},
    "rwkv": {"rescale_every": 1, "attention_hidden_size": 128},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128},
    "t5": {**_CLASSIC, "d_ff": 192, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


def dense_model(model_type="llama", model_class=transformers.AutoModelForCausalLM, **changes):
    values = {**SIZES, **_CHANGES.get(model_type, {}), **changes}
    config = transformers.AutoConfig.for_model(
        model_type, **{k: v for k, v in values.items() if v is not ...}
    )
    torch.manual_seed(0)
    model = model_class.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    return model


def write_twins(folder, model, pack=packers.gptq, pattern=r"\.\d+\.", **layer_options):
    """Quantizes the modules whose names match. Returns the quantized folder and the dense model."""
    dense, quantized = folder / "dense", folder / "quantized"
    model.save_pretrained(dense)
    tensors = load_file(dense / "model.safetensors")
    stored = dict(tensors)
    transposed = model.config.model_type == "gpt2"
    for seed, (name, weight) in enumerate(list(tensors.items())):
        if weight.ndim == 2 and min(weight.shape) > 32 and re.search(pattern, name):
            layer = packers.random_layer(
                *weight.shape[:: -1 if transposed else 1], seed=seed, **layer_options
            )
            layer.scales /= 4
            parts, config = pack(layer)
            del stored[name]
            stored |= packers.flatten({name.removesuffix(".weight"): parts})
            tensors[name] = np.ascontiguousarray(layer.weight().T if transposed else layer.weight())
    save_file(tensors, dense / "model.safetensors")
    quantized.mkdir()
    save_file(stored, quantized / "model.safetensors")
    settings = json.loads((dense / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps({**settings, "quantization_config": config}))
    return quantized, type(model).from_pretrained(dense)


def scale_activations(folder, dense, act, down):
    """Gives each MLP of the quantized folder AWQ's scales, and folds them into the dense model."""
    tensors = load_file(folder / "model.safetensors")
    for name, mlp in dense.named_modules():
        if name.endswith(".mlp"):
            weight = getattr(mlp, down).weight.data
            scales = np.random.default_rng(len(tensors)).uniform(0.5, 2, weight.shape[1]).astype(np.float16)
            tensors[f"{name}.{act}.scales"] = scales
            weight /= torch.from_numpy(scales)
    save_file(tensors, folder / "model.safetensors")


def token_ids(*shape):
    return torch.randint(1, 96, shape, generator=torch.Generator().manual_seed(1))


def logits(model, ids, **inputs):
    with torch.no_grad():
        return model(ids.to(model.device), **inputs).logits.float().cpu()


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())
