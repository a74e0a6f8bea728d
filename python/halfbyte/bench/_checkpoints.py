"""Checkpoints of random weights on the disk, for the cases that run halfbyte as its users do."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors.numpy import save_file

from halfbyte._text.world import VOCABULARY_FILE
from halfbyte.bench import _rwkv_model
from halfbyte.bench._cases import Decoder

_GROUP = 128
_CODE_DEVIATION = 4.32  # Of the codes -7 to 7.


def write_decoder(folder: Path, model: Decoder, context: int) -> Path:
    """A Llama in symmetric 4-bit GPTQ, with a 16-bit head. All layers have the same weights."""
    rng = np.random.default_rng(0)
    width, inner = model.hidden_size, model.intermediate_size
    queries, keys = model.query_heads * model.head_size, model.kv_heads * model.head_size
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    ones = np.ones(width, np.float16)
    layer = {"input_layernorm.weight": ones, "post_attention_layernorm.weight": ones}
    for name, shape in shapes.items():
        layer |= {f"{name}.{part}": array for part, array in _gptq_layer(rng, *shape).items()}
    tensors = {
        f"model.layers.{i}.{name}": array for i in range(model.layers) for name, array in layer.items()
    }
    normal = rng.normal(0, width**-0.5, 1_000_003).astype(np.float16)
    rows = np.resize(normal, (model.vocabulary_size + 1, width))
    tensors |= {"model.embed_tokens.weight": rows[:-1], "lm_head.weight": rows[1:], "model.norm.weight": ones}
    save_file(tensors, folder / "model.safetensors")

    config = {
        "model_type": "llama",
        "vocab_size": model.vocabulary_size,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.query_heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
        "dtype": "float16",
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True},
    }
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"Ġw{token}": token for token in range(model.vocabulary_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "Ġw0"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def _gptq_layer(rng: np.random.Generator, outputs: int, inputs: int) -> dict[str, NDArray[Any]]:
    """Its codes are centred on the zero point, since a common mean would grow from layer to layer."""
    low, high = rng.integers(1, 16, (2, inputs // 8, outputs * 4), np.uint8)
    return {
        "qweight": (low | high << 4).view(np.int32),
        "qzeros": np.full((inputs // _GROUP, outputs // 8), 0x77777777, np.int32),
        "scales": np.full((inputs // _GROUP, outputs), inputs**-0.5 / _CODE_DEVIATION, np.float16),
    }


def write_rwkv(folder: Path, sizes: _rwkv_model.Sizes) -> Path:
    """The weights of the other RWKV-7 cases in one file, beside a vocabulary."""
    norms = [f"{norm}.{part}" for norm in ("ln1", "ln2", "att.ln_x") for part in ("weight", "bias")]
    block = [
        *norms,
        *(f"att.x_{mix}" for mix in "rwkvag"),
        *(f"att.{branch}{part}" for branch in "wav" for part in "012"),
        *(f"att.{name}.weight" for name in ("receptance", "key", "value", "output")),
        *(
            "att.g1",
            "att.g2",
            "att.k_k",
            "att.k_a",
            "att.r_k",
            "ffn.x_k",
            "ffn.key.weight",
            "ffn.value.weight",
        ),
    ]
    names = [f"blocks.{layer}.{name}" for layer in range(sizes.layers) for name in block]
    names += [f"{norm}.{part}" for norm in ("blocks.0.ln0", "ln_out") for part in ("weight", "bias")]
    read = _rwkv_model.random_weights(sizes)
    weights = {name: read(name) for name in ("emb.weight", "head.weight", *names)}
    save_file(
        {name: array for name, array in weights.items() if array is not None}, folder / "model.safetensors"
    )

    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [b" w%d" % token for token in range(sizes.vocabulary_size - 257)]
    lines = (f"{index} {token!r} {len(token)}\n" for index, token in enumerate(tokens, 1))
    (folder / VOCABULARY_FILE).write_text("".join(lines))
    return folder / "model.safetensors"
