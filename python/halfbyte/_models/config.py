"""A Transformers `config.json`, version 4 or 5, as a decoder's configuration."""

from collections.abc import Mapping
from typing import Any

from halfbyte import _core
from halfbyte._errors import ArgumentError, CheckpointError, UnsupportedError
from halfbyte._models.architectures import ARCHITECTURES
from halfbyte._models.config_keys import Keys
from halfbyte._text.library import config_class

# Where one of these is absent, it has the value that Transformers gives the model type.
_DEFAULTED = ("head_dim", "max_position_embeddings", "num_key_value_heads", "tie_word_embeddings")

# Keys with which relatives of these families change the arithmetic, and the values, beside null, that don't.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "is_causal": (True,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "partial_rotary_factor": (1,),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
    "use_bidirectional_attention": (False,),
}

_ROPE_SCALINGS = {
    "default": _core.RopeScaling.none,
    "linear": _core.RopeScaling.linear,
    "llama3": _core.RopeScaling.llama3,
}
_ROPE_KEYS = {
    "rope_type",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
}


def decoder_config(config: Mapping[str, Any]) -> _core.DecoderConfig:
    """Refuses by name whatever the decoder would compute differently from Transformers."""
    model_type = _model_type(Keys(config))
    keys = Keys({key: _given_or_default(config, model_type, key) for key in _DEFAULTED} | dict(config))
    _refuse_other_arithmetic(keys, ARCHITECTURES[model_type].OWN_KEYS)

    decoder = _core.DecoderConfig()
    decoder.vocabulary_size = keys.size("vocab_size")
    decoder.hidden_size = keys.size("hidden_size")
    decoder.intermediate_size = keys.size("intermediate_size")
    decoder.layers = keys.size("num_hidden_layers")
    decoder.query_heads = keys.size("num_attention_heads")
    decoder.kv_heads = keys.size("num_key_value_heads", decoder.query_heads)
    decoder.head_size = keys.size("head_dim", decoder.hidden_size // decoder.query_heads)
    decoder.max_context = _context(model_type, keys, config)
    decoder.norm_epsilon = keys.number(
        "rms_norm_eps", _given_or_default(keys.values, model_type, "rms_norm_eps")
    )
    decoder.rope = _rope(keys, model_type)
    decoder.tied_head = keys.flag("tie_word_embeddings")
    decoder.embedding_scale = keys.number("embedding_multiplier", 1)
    decoder.residual_scale = keys.number("residual_multiplier", 1)
    decoder.logit_scale = 1 / keys.number("logits_scaling", 1)
    try:
        decoder.validate()  # Before a spec is made for each of its layers.
        decoder.layer_specs = [
            ARCHITECTURES[model_type].layer_spec(keys, decoder, layer) for layer in range(decoder.layers)
        ]
        decoder.validate()
    except ArgumentError as error:
        raise CheckpointError(str(error)) from None
    return decoder


def gpu_dtype(config: Mapping[str, Any]) -> _core.DType:
    """float16, unless the model was saved in a type with a wider range."""
    saved = str(config.get("dtype") or config.get("torch_dtype")).lower()
    return _core.DType.bfloat16 if saved in ("bfloat16", "float32") else _core.DType.float16


def end_token_ids(config: Mapping[str, Any]) -> list[int]:
    """`eos_token_id`, which is one id or a list, of a `config.json` or a `generation_config.json`."""
    given = config.get("eos_token_id")
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(token) is int or (type(token) is float and token.is_integer()) for token in ids):
        raise CheckpointError(f"eos_token_id: expected a token id or a list of them, found {given!r:.80}")
    return [int(token) for token in ids]


def _given_or_default(config: Mapping[str, Any], model_type: str, key: str) -> Any:
    """Transformers is asked only for what is absent, as importing it takes seconds."""
    return config[key] if key in config else getattr(config_class(model_type), key, None)


def _model_type(keys: Keys) -> str:
    model_type = keys.word("model_type")
    if model_type not in ARCHITECTURES:
        raise UnsupportedError(
            f"model type {model_type!r} is not supported, only {', '.join(ARCHITECTURES)}, rwkv7"
        )
    expected = ARCHITECTURES[model_type].CLASS_NAME
    for architecture in keys.names("architectures"):
        if architecture.lower() != expected.lower():
            raise UnsupportedError(f"architecture {architecture!r} is not supported, only {expected}")
    return model_type


def _refuse_other_arithmetic(keys: Keys, applied: tuple[str, ...] = ()) -> None:
    for key, value in keys.values.items():
        if (
            key in _NEUTRAL_VALUES
            and key not in applied
            and (value.lower() if isinstance(value, str) else value) not in _NEUTRAL_VALUES[key]
        ):
            raise UnsupportedError(f"{key} = {value!r} is not supported")


def _context(model_type: str, keys: Keys, config: Mapping[str, Any]) -> int:
    """Within its window, sliding attention is full attention."""
    layer_types = {name.lower() for name in keys.names("layer_types")}
    for other in sorted(layer_types - {"full_attention", "sliding_attention"}):
        raise UnsupportedError(f"layer type {other!r} is not supported")
    context = min(keys.size("max_position_embeddings"), 2**24)
    sliding = (
        ARCHITECTURES[model_type].ALWAYS_SLIDING
        or keys.flag("use_sliding_window")
        or "sliding_attention" in layer_types
    )
    window = _given_or_default(config, model_type, "sliding_window") if sliding else None
    return min(context, Keys({"sliding_window": window}).size("sliding_window", context))


def _rope(config: Keys, model_type: str) -> _core.RopeConfig:
    merged = {"rope_theta": config.values.get("rope_theta")}
    for key in ("rope_parameters", "rope_scaling"):
        values = config.table(key).values
        if "type" in values:
            values.setdefault("rope_type", values.pop("type"))
        merged.update(values)
    keys = Keys(merged)
    rope_type = keys.word("rope_type", None if "factor" in merged else "default")
    if rope_type not in _ROPE_SCALINGS:
        raise UnsupportedError(f"rope type {rope_type!r} is not supported, only {', '.join(_ROPE_SCALINGS)}")
    for key in sorted(keys.values.keys() - _ROPE_KEYS):
        raise UnsupportedError(f"the rope parameter {key!r} is not supported")
    _refuse_other_arithmetic(keys)

    rope = _core.RopeConfig()
    default_theta = None if "rope_theta" in keys.values else config_class(model_type).default_theta
    rope.theta = keys.number("rope_theta", default_theta)
    rope.scaling = _ROPE_SCALINGS[rope_type]
    if rope_type != "default":
        rope.factor = keys.number("factor")
    if rope_type == "llama3":
        rope.low_frequency_factor = keys.number("low_freq_factor")
        rope.high_frequency_factor = keys.number("high_freq_factor")
        original = "original_max_position_embeddings"
        rope.original_context = config.size(
            original, keys.size(original, config.size("max_position_embeddings"))
        )
    return rope
