"""A Granite MoE as the Mixtral that computes the same, since Transformers reads quantized experts for that.

The two differ only in Granite's four multipliers, which can be moved into the weights. The residual stream
is scaled as a whole so that the embedding's factor is a power of two, which keeps its values exact. Only the
norms' epsilon notices that.
"""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte._formats.tensors import StoredTensor
from halfbyte._models.architectures.granite import SCALE_KEYS
from halfbyte._models.source import DecoderSource

_RENAMED = {".router.layer.": ".gate.", ".gate_proj.": ".w1.", ".up_proj.": ".w3.", ".down_proj.": ".w2."}


def has_mixtral_form(source: DecoderSource) -> bool:
    """Of a dense model. Mixtral has no biases."""
    return (
        source.model_type == "granitemoe"
        and not any(part.has_bias for part in source.projections)
        and not any(spec.attention.window for spec in source.config.layer_specs)
    )


def as_mixtral(source: DecoderSource) -> DecoderSource:
    config = source.config
    power = 2.0 ** round(math.log2(config.embedding_scale))
    stream = power / config.embedding_scale
    branch = config.residual_scale * stream
    factors = {
        "embed_tokens.weight": power,
        "q_proj.weight": config.layer_specs[0].attention.score_scale * math.sqrt(config.head_size),
        "o_proj.weight": branch,
        "down_proj.weight": branch,
        "model.norm.weight": config.logit_scale / (power if config.tied_head else 1),
    }

    checkpoint = copy.copy(source.checkpoint)
    checkpoint.tensors = {}
    for name, tensor in source.checkpoint.tensors.items():
        if config.tied_head and name == f"{config.head}.weight":
            continue
        for ending, factor in factors.items():
            if name.endswith(ending):
                # A projection is about to be rounded, and once is enough.
                tensor = _scaled(tensor, factor, "float32" if "_proj" in ending else tensor.dtype)
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        checkpoint.tensors[name] = tensor

    kept = {key: value for key, value in source.checkpoint.config.items() if key not in SCALE_KEYS}
    if not kept.get("rope_theta") and "rope_theta" not in (kept.get("rope_parameters") or ()):
        kept["rope_theta"] = config.rope.theta
    # Where a key is left out, Mixtral's default is not Granite's.
    checkpoint.config = kept | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "max_position_embeddings": kept.get("max_position_embeddings") or config.max_context,
        "num_key_value_heads": config.kv_heads,
        "rms_norm_eps": config.norm_epsilon * stream**2,
        "sliding_window": None,
    }
    return DecoderSource(source.path, source.options, None, checkpoint)


def _scaled(tensor: StoredTensor, factor: float, dtype: str) -> StoredTensor:
    def read() -> NDArray[Any]:
        return np.asarray(np.multiply(tensor.read(), factor, dtype=np.float32), dtype)

    return replace(tensor, dtype=dtype, read=read, read_row=None)
