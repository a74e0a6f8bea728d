"""Where each kind of RWKV-7 checkpoint keeps the tensors that BlinkDL's files name."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._formats.files import first_of

HEAD_SIZE = 64
END_TOKEN = 0
MIXES = "rwkvag"
LINEARS = ("att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value")
LOW_RANK = tuple(f"att.{branch}{side}" for branch in "wavg" for side in "12")
TUNED_STATE = "att.time_state"

_VALUE_BRANCH = ("att.v0", "att.v1", "att.v2")
_BLOCK_NUMBER = re.compile(r"(?:blocks|layers)\.([0-9]{1,4})\.")


def _norm(ours: str, theirs: str) -> dict[str, str]:
    return {f"{ours}.{part}": f"{theirs}.{part}" for part in ("weight", "bias")}


# BlinkDL's names, and those of flash-linear-attention (fla).
_OUTSIDE_BLOCKS = {
    "emb.weight": "model.embeddings.weight",
    **_norm("blocks.0.ln0", "model.layers.0.pre_norm"),
    **_norm("ln_out", "model.norm"),
    "head.weight": "lm_head.weight",
}
_IN_BLOCKS = {
    **_norm("ln1", "attn_norm"),
    **_norm("ln2", "ffn_norm"),
    **_norm("att.ln_x", "attn.g_norm"),
    **{f"att.x_{mix}": f"attn.x_{mix}" for mix in MIXES},
    **{f"att.{branch}0": f"attn.{branch}_lora.lora.2.bias" for branch in "wav"},
    **{f"att.{branch}1": f"attn.{branch}_lora.lora.0.weight" for branch in "wavg"},
    **{f"att.{branch}2": f"attn.{branch}_lora.lora.2.weight" for branch in "wavg"},
    **{f"att.{name}": f"attn.{name}" for name in ("k_k", "k_a", "r_k")},
    **{
        f"att.{name}.weight": f"attn.{name[0]}_proj.weight"
        for name in ("receptance", "key", "value", "output")
    },
    **{f"ffn.{name}": f"ffn.{name}" for name in ("x_k", "key.weight", "value.weight")},
}

# A tensor that tells another model of the family, newest first.
_RELATIVES = {
    r"\.qkv\.": "RWKV-7b",
    r"ffn\.(s_emb|s0|s1|s2)\b": "RWKV-7a (DeepEmbed)",
    r"\.time_maa_": "RWKV-6",
    r"\.time_faaaa$|\.gate\.weight$": "RWKV-5",
    r"\.time_first$": "RWKV-4",
}

# Keys of fla's config that change the arithmetic, and the value, beside null, that does not.
_NEUTRAL_VALUES = {
    "attn": None,
    "hidden_act": "sqrelu",
    "norm_bias": True,
    "norm_eps": 1e-5,
    "norm_first": True,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class Place:
    name: str
    transposed: bool = False  # The last two axes.
    row: int | None = None  # Of a tensor that holds several.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


def is_matrix(name: str) -> bool:
    """Whether a BlinkDL name is that of a linear layer, which may be stored quantized."""
    return name.removesuffix(".weight").endswith((*LINEARS, "head"))


def count_layers(stored: Collection[str]) -> int:
    return 1 + max((int(found[1]) for name in stored if (found := _BLOCK_NUMBER.search(name))), default=0)


def find_places(stored: Collection[str]) -> dict[str, Place]:
    """The place of each tensor that the model reads. Refuses a checkpoint with more or fewer."""
    _check_version(stored)
    fla = any(name.startswith("model.layers.") for name in stored)
    prefix = "rwkv7." if any(name.startswith("rwkv7.") for name in stored) else ""

    def place(name: str) -> Place:
        if not fla:
            return Place(name if name == "head.weight" else prefix + name)
        found = fla_place(name)
        if found.name[:-1].endswith("attn.x_") and (joined := f"{found.name[:-1]}x") in stored:
            return Place(joined, row=MIXES.index(name[-1]))
        return found

    in_blocks = [*_IN_BLOCKS, *([TUNED_STATE] if any(name.endswith(TUNED_STATE) for name in stored) else [])]
    names = [f"blocks.{layer}.{name}" for layer in range(count_layers(stored)) for name in in_blocks]
    places = {name: place(name) for name in (*_OUTSIDE_BLOCKS, *names)}
    known = {found.name for found in places.values()}
    for name in _VALUE_BRANCH:  # The first layer's is never used, and only some files have it.
        del places[f"blocks.0.{name}"]

    modules = {found.module for name, found in places.items() if is_matrix(name)}
    packed = {name.rpartition(".")[0] for name in stored if name.endswith((".qweight", ".weight_packed"))}
    packed &= modules
    if unknown := sorted(n for n in stored if n not in known and n.rpartition(".")[0] not in packed):
        raise CheckpointError(f"RWKV-7 has no place for {first_of(unknown)}")
    if missing := [p.name for p in places.values() if p.name not in stored and p.module not in packed]:
        raise CheckpointError(f"no weights for {first_of(missing)}")
    return places


def fla_place(name: str) -> Place:
    """A tuned state, which that layout has no name for, keeps its own."""
    if name in _OUTSIDE_BLOCKS or name.endswith(TUNED_STATE):
        return Place(_OUTSIDE_BLOCKS.get(name, name))
    _, layer, rest = name.split(".", 2)
    return Place(f"model.layers.{layer}.{_IN_BLOCKS[rest]}", transposed=rest in LOW_RANK)


def as_in_fla(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """A tensor in the shape that its `fla_place` has."""
    if ".att.x_" in name:
        return values.reshape(1, 1, -1)
    if values.shape[:-1] == (1, 1):
        return values.ravel()
    return np.ascontiguousarray(values.T) if fla_place(name).transposed else values


def fla_config(config: _core.RwkvConfig, dtype: _core.DType) -> dict[str, Any]:
    return {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "dtype": dtype.name,
        "vocab_size": config.vocabulary_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "head_dim": HEAD_SIZE,
        "decay_low_rank_dim": config.decay_rank,
        "a_low_rank_dim": config.rate_rank,
        "v_low_rank_dim": config.value_rank,
        "gate_low_rank_dim": config.gate_rank,
        "bos_token_id": END_TOKEN,
        "eos_token_id": END_TOKEN,
        **_NEUTRAL_VALUES,
    }


def check_config(config: Mapping[str, Any]) -> None:
    """Refuses by name what a `config.json` asks for beyond RWKV-7 as published."""
    for key, neutral in _NEUTRAL_VALUES.items():
        value = config.get(key)
        if (value.lower() if isinstance(value, str) else value) not in (None, neutral):
            raise UnsupportedError(f"{key} = {config[key]!r:.80} is not supported")
    widths = config.get("value_dim")
    for width in widths if isinstance(widths, list) else [widths]:
        if width not in (None, config.get("hidden_size")):
            raise UnsupportedError(f"value_dim = {width!r:.80}, other than hidden_size, is not supported")


def _check_version(stored: Collection[str]) -> None:
    if stored and all(name.endswith(TUNED_STATE) for name in stored):
        raise CheckpointError("a tuned state, not a model: give it to --state or Model.load_state")
    if not any(name.endswith(("att.receptance.weight", ".k_k", ".r_proj.weight")) for name in stored):
        raise UnsupportedError("not an RWKV-7 checkpoint; a model of another family is named by its folder")
    for pattern, version in _RELATIVES.items():
        for name in stored:
            if re.search(pattern, name):
                raise UnsupportedError(f"{name!r:.80} belongs to {version}, and only RWKV-7 is supported")
