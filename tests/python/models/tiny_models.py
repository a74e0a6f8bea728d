"""Small checkpoints and tokenizers for tests to write, and a NumPy decoder to hold them against."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

# The relative L2 error of the logits that each type of activations may have.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}

on_every_device_and_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", "float32"), ("cpu", "float16"), ("cpu", "bfloat16"), ("cuda", "float16"), ("cuda", "bfloat16")],
    indirect=["device"],
)

BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def tiny_config(**changes):
    return {
        "model_type": "llama",
        "vocab_size": 272,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        **changes,
    }


def random_tensors(config):
    rng = np.random.default_rng(0)
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    tensors = {}

    def linear(name, rows, columns, bias=False):
        tensors[f"{name}.weight"] = rng.normal(0, columns**-0.5, (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.5, rows)

    def norm(name, width):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)

    tensors["model.embed_tokens.weight"] = rng.normal(0, 1, (config["vocab_size"], hidden))
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        norm(f"{block}.input_layernorm", hidden)
        norm(f"{block}.post_attention_layernorm", hidden)
        bias = config.get("attention_bias")
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            linear(f"{block}.self_attn.{name}_proj", rows, hidden, bias or config["model_type"] == "qwen2")
        linear(f"{block}.self_attn.o_proj", hidden, queries, bias)
        if config["model_type"] == "qwen3":
            norm(f"{block}.self_attn.q_norm", size)
            norm(f"{block}.self_attn.k_norm", size)
        for name, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            linear(f"{block}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    return {name: values.astype(np.float16) for name, values in tensors.items()}


def write_model(folder, config, tensors=None):
    """Returns the tensors."""
    tensors = random_tensors(config) if tensors is None else tensors
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def write_tokenizer(folder, **settings):
    """Each byte is the token of its value. BOS and EOS follow, and BOS is put in front of every text."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    text = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "added_tokens": [
            {"id": token, "content": content, "special": True, **flags}
            for token, content in ((BOS, "<s>"), (EOS, "</s>"))
        ],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": text,
            "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_reciting_model(folder, text, **changes):
    """A model that says `text`, whose bytes all differ, and then EOS. It looks only at the last token, and
    starts from the beginning after any token that is not in the text."""
    script = [*text.encode(), EOS]
    assert len(set(script)) == len(script)
    config = tiny_config(hidden_size=320, num_hidden_layers=1, **changes)
    tensors = random_tensors(config)
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.0.{name}.weight"][:] = 0
    following = np.full(config["vocab_size"], script[0])
    following[script[:-1]] = script[1:]
    tensors["model.embed_tokens.weight"] = np.eye(config["vocab_size"], 320, dtype=np.float16)
    tensors["lm_head.weight"][:] = 0
    tensors["lm_head.weight"][following, np.arange(config["vocab_size"])] = 1
    write_model(folder, config, tensors)
    write_tokenizer(folder)
    return folder


def _rope_frequencies(config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10000))
    plain = 1 / theta ** (np.arange(0, config["head_dim"], 2) / config["head_dim"])
    scaled = plain / rope.get("factor", 1)
    if rope.get("rope_type") != "llama3":
        return scaled
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    blend = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return blend * plain + (1 - blend) * scaled


def expected_logits(config, tensors, ids):
    """In float64, without a cache."""
    weights = {name: values.astype(np.float64) for name, values in tensors.items()}
    size, count = config["head_dim"], len(ids)
    turn = np.exp(1j * np.outer(np.arange(count), _rope_frequencies(config)))

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return (
            x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def heads(prefix, name, x):
        values = linear(f"{prefix}.{name}_proj", x).reshape(count, -1, size).swapaxes(0, 1)
        if f"{prefix}.{name}_norm.weight" in weights:
            values = norm(f"{prefix}.{name}_norm", values)
        if name != "v":
            turned = (values[..., : size // 2] + 1j * values[..., size // 2 :]) * turn
            values = np.concatenate([turned.real, turned.imag], -1)
        return values.repeat(config["num_attention_heads"] // len(values), 0)

    hidden = weights["model.embed_tokens.weight"][ids]
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}"
        x = norm(f"{block}.input_layernorm", hidden)
        q, k, v = (heads(f"{block}.self_attn", name, x) for name in "qkv")
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(size)))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        hidden = hidden + linear(f"{block}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(count, -1))
        x = norm(f"{block}.post_attention_layernorm", hidden)
        gate = linear(f"{block}.mlp.gate_proj", x)
        inner = gate / (1 + np.exp(-gate)) * linear(f"{block}.mlp.up_proj", x)
        hidden = hidden + linear(f"{block}.mlp.down_proj", inner)
    return linear(
        "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head", norm("model.norm", hidden)
    )


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()
