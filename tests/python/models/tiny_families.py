"""A small random model of each family, as Transformers computes it and as its publisher stores it."""

import copy
import json
import re
import warnings
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from tiny_models import write_model

import halfbyte

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WINDOW, EXPERTS, ORIGINAL = 40, 4, 96
SIZES = {
    "vocab_size": 272,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.25,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    },
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
}


def _phi(head_size, pairs, **more):
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }
    return {
        "model_type": "phi3",
        "hidden_size": 2 * head_size,
        "head_dim": ...,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "original_max_position_embeddings": ORIGINAL,
        "rope_scaling": {"type": "longrope", **factors},
        **more,
    }


# A model type that ends with "_text" is stored inside a multimodal model. `...` leaves a key out.
FAMILIES = {
    "qwen3_5": {"model_type": "qwen3_5_text", **QWEN3_5, "head_dim": 256, "full_attention_interval": 2},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        **QWEN3_5,
        "head_dim": 128,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "intermediate_size": ...,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        "intermediate_size": 128,  # As published, the shape of the down projection does not tell its order.
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "experts_per_token": 2,
        "sliding_window": WINDOW,
        "swiglu_limit": 1.0,
        "rope_theta": 1500,
        "rope_scaling": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 100,
        "rope_local_base_freq": 500,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": {
        "model_type": "gemma4_text",
        **GEMMA4,
        "head_dim": 256,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gemma4_moe": {
        "model_type": "gemma4_text",
        **GEMMA4,
        "per_layer_config": {"1": {"head_dim": 128, "num_key_value_heads": 4}},
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500},
            "full_attention": {"rope_type": "proportional", "rope_theta": 2e3, "partial_rotary_factor": 0.5},
        },
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "phi3": _phi(96, 48, sliding_window=WINDOW),
    "phi4": _phi(128, 48, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "smollm3": {
        "model_type": "smollm3",
        "no_rope_layers": [1, 0],
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "rope_scaling": YARN,
    },
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 1,
        "rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
}


def text_config(family):
    return copy.deepcopy(
        {key: value for key, value in (SIZES | FAMILIES[family]).items() if value is not ...}
    )


@cache
def reference(family):
    """Its weights are exact in bfloat16."""
    config = transformers.AutoConfig.for_model(**text_config(family))
    with torch.random.fork_rng([]):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    random = np.random.default_rng(0)
    for name, tensor in reversed(model.state_dict().items()):  # A tied head is set as the embedding.
        values = _random_tensor(family, name, tuple(tensor.shape), random)
        if "moe" in family or family == "gpt_oss":
            _make_routing_clear(family, name, values, random)
        tensor.copy_(torch.from_numpy(values).bfloat16())
    return model


def _random_tensor(family, name, shape, random):
    if name == "model.norm.weight" and family in ("phi4", "smollm3"):  # Their heads are the embeddings.
        return random.uniform(0.5, 1.5, shape) / 32
    if "norm" in name or name.endswith(("scale", "scalar")):
        offset = family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name
        unscaled = family.startswith("gemma4") and "q_norm" in name
        return random.uniform(0.5, 1.5, shape) * (shape[0] ** -0.5 if unscaled else 1) - offset
    if name.endswith("A_log"):
        return random.uniform(-5, 0, shape)
    if name.endswith("sinks"):
        return random.uniform(1, 5, shape)
    if name.endswith(("bias", "conv1d.weight")):
        return random.normal(0, 0.5, shape)
    if "embed_tokens" in name and not family.startswith("gemma"):
        return random.normal(0, 1, shape)
    return random.normal(0, shape[-1] ** -0.5, shape)


def _make_routing_clear(family, name, values, random):
    """So that no rounding changes a choice of experts: a router reads only the first channels, which no block
    writes, and in which each token has two large values and two far below them."""
    if "embed_tokens" in name:
        signs = random.permuted(np.tile([1, 1, -1, -1], (len(values), 1)), axis=1)
        values[:, :EXPERTS] = signs * random.uniform(2, 4, signs.shape) * values.std()
    elif re.search(r"(mlp\.gate|router|router\.proj)\.weight", name):
        values[:] = random.permutation(np.eye(*values.shape)) * (8 if family == "gemma4_moe" else 1)
    elif name.endswith("router.bias"):
        values[:] = random.uniform(0, 0.4, EXPERTS)
    elif re.search(r"(o|out|down)_proj", name):
        first_axis = name.endswith((".weight", ".bias"))
        np.moveaxis(values, 0 if first_axis else -1 if family == "gpt_oss" else 1, 0)[:EXPERTS] = 0


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def published(family, wrapped=True):
    """Its config and its tensors."""
    config, model = text_config(family), reference(family)
    tensors = {
        name: tensor.numpy().astype(np.float32 if name.endswith("A_log") else ml_dtypes.bfloat16)
        for name, tensor in model.state_dict().items()
        if not (name == "lm_head.weight" and model.config.tie_word_embeddings)
    }
    name = type(model).__name__
    if not (wrapped and config["model_type"].endswith("_text")):
        return {**config, "architectures": [name]}, tensors
    prefix, others = {
        "gemma3_text": ("language_model.model.", ["vision_tower", "multi_modal_projector"]),
        "gemma4_text": ("model.language_model.", ["model.vision_tower", "model.embed_vision"]),
    }.get(config["model_type"], ("model.language_model.", ["model.visual", "mtp"]))
    outer = {
        "model_type": config["model_type"].removesuffix("_text"),
        "architectures": [name.replace("CausalLM", "ConditionalGeneration")],
        "text_config": config,
        "vision_config": {"hidden_act": "gelu"},
    }
    tensors = {re.sub(r"^model\.", prefix, name): values for name, values in tensors.items()}
    return outer, tensors | {f"{part}.layers.0.fc.weight": np.ones((2, 2), np.float32) for part in others}


def write_family(folder, family, wrapped=True):
    write_model(folder, *published(family, wrapped))
    return folder


def change_config(folder, **changes):
    """Of the text model."""
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, device="cpu", dtype=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*only the text model")
        return halfbyte.load(folder, device, dtype, **options)
