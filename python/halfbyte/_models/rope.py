"""A config's rotary embedding, in the keys of Transformers 4 or 5."""

import math
from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._errors import UnsupportedError
from halfbyte._models.config_keys import Keys

ORIGINAL = "original_max_position_embeddings"
FRACTION = "partial_rotary_factor"

_COMMON_KEYS = (
    "rope_type",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    ORIGINAL,
    FRACTION,
)

# Each type, and the keys that it alone has.
_TYPES: dict[str, tuple[str, ...]] = {
    "default": (),
    "linear": (),
    "llama3": (),
    "yarn": (
        "attention_factor",
        "attn_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
    "longrope": ("attention_factor", "long_factor", "short_factor"),
    "proportional": (),
}


def read_rope(config: Keys) -> _core.RopeConfig:
    return rope_config(config, rope_parameters(config))


def rope_parameters(config: Keys) -> dict[str, Any]:
    """For a model with one rope: all that the config says of it, as Transformers 5 would hold it."""
    merged = {key: config.values[key] for key in ("rope_theta", FRACTION, ORIGINAL) if key in config.values}
    merged |= with_rope_type(config.table("rope_parameters")) | with_rope_type(config.table("rope_scaling"))
    if ORIGINAL in config.values:
        merged[ORIGINAL] = config.values[ORIGINAL]
    return merged


def with_rope_type(table: Keys) -> dict[str, Any]:
    """Older configs call that key `type`."""
    values = dict(table.values)
    if "type" in values:
        values.setdefault("rope_type", values.pop("type"))
    return values


def rope_config(config: Keys, parameters: Mapping[str, Any], partial: bool = False) -> _core.RopeConfig:
    """`partial` is whether the architecture can turn only a head's first channels."""
    keys = Keys(parameters)
    rope_type = keys.word("rope_type", None if "factor" in keys.values else "default")
    if rope_type not in _TYPES:
        raise UnsupportedError(f"rope type {rope_type!r} is not supported, only {', '.join(_TYPES)}")
    for key in sorted(keys.values.keys() - {*_COMMON_KEYS, *_TYPES[rope_type]}):
        raise UnsupportedError(f"the rope parameter {key!r} is not supported")

    rope = _core.RopeConfig()
    rope.scaling = _core.RopeScaling["none" if rope_type == "default" else rope_type]
    rope.theta = keys.number(
        "rope_theta", None if "rope_theta" in keys.values else config.default("default_theta")
    )
    rope.fraction = keys.number(FRACTION, 1)
    if rope.fraction != 1 and not partial and rope_type != "proportional":
        raise UnsupportedError(f"{FRACTION} = {rope.fraction} is not supported")

    context = config.size("max_position_embeddings")
    if rope_type in ("llama3", "yarn", "longrope"):
        rope.original_context = keys.size(ORIGINAL, context)
    if rope_type != "default":
        stretch = context / rope.original_context
        rope.factor = keys.number(
            "factor", {"yarn": stretch, "longrope": stretch, "proportional": 1}.get(rope_type)
        )
    if rope_type == "llama3":
        rope.low_frequency_factor = keys.number("low_freq_factor")
        rope.high_frequency_factor = keys.number("high_freq_factor")
    elif rope_type == "yarn":
        _read_yarn(keys, rope)
    elif rope_type == "longrope":
        rope.short_factors, rope.long_factors = keys.numbers("short_factor"), keys.numbers("long_factor")
        growth = math.log(max(rope.factor, 1), max(rope.original_context, 2))
        rope.attention_factor = keys.number("attention_factor", math.sqrt(1 + growth))
    return rope


def _read_yarn(keys: Keys, rope: _core.RopeConfig) -> None:
    set_keys = Keys({key: value or None for key, value in keys.values.items()})  # 0 counts as absent.
    rope.beta_fast, rope.beta_slow = set_keys.number("beta_fast", 32), set_keys.number("beta_slow", 1)
    rope.truncate = "truncate" not in keys.values or keys.flag("truncate")
    growth = 0.1 * math.log(max(rope.factor, 1))
    usual = 1 + growth
    if {"mscale", "mscale_all_dim"} <= set_keys.values.keys():
        usual = (1 + growth * keys.number("mscale")) / (1 + growth * keys.number("mscale_all_dim"))
    # `attn_factor` is from YaRN's own code. DeepSeek's files use it to cancel the usual factor.
    rope.attention_factor = keys.number("attention_factor", usual) * keys.number("attn_factor", 1)
