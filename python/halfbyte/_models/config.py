"""A Transformers `config.json`, version 4 or 5, as a decoder's configuration."""

from collections.abc import Collection, Mapping
from typing import Any

from halfbyte import _core
from halfbyte._errors import CheckpointError, UnsupportedError, blame
from halfbyte._models.architecture import Architecture, Block
from halfbyte._models.architectures import ARCHITECTURES
from halfbyte._models.config_keys import Keys
from halfbyte._models.text_model import decoder_prefix, text_config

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

_ELSEWHERE = "halfbyte.transformers runs quantized models of other architectures"


def decoder_config(config: Mapping[str, Any], tensors: Collection[str] = ()) -> _core.DecoderConfig:
    """Refuses by name whatever the decoder would compute differently from Transformers.

    Where writers name the same module in several ways, it takes the names in `tensors`.
    """
    architecture = _architecture(Keys(config))
    keys = Keys(text_config(config) if is_multimodal(config) else config)
    keys = keys.with_defaults(*_DEFAULTED, *architecture.defaulted)
    _refuse_other_arithmetic(keys, architecture)

    decoder = _core.DecoderConfig()
    decoder.vocabulary_size = keys.size("vocab_size")
    decoder.hidden_size = keys.size("hidden_size")
    decoder.intermediate_size = keys.size("intermediate_size", keys.values.get("moe_intermediate_size"))
    decoder.layers = keys.size("num_hidden_layers")
    decoder.query_heads = keys.size("num_attention_heads")
    decoder.kv_heads = keys.size("num_key_value_heads", decoder.query_heads)
    decoder.head_size = keys.size("head_dim", decoder.hidden_size // decoder.query_heads)
    decoder.norm_epsilon = keys.with_defaults("rms_norm_eps").number("rms_norm_eps")
    decoder.rope = architecture.rope(keys)
    decoder.max_context = _context(keys, decoder.rope)
    decoder.tied_head = keys.flag("tie_word_embeddings")
    if architecture.adjust:
        architecture.adjust(keys, decoder)

    prefix = decoder_prefix(tensors) if architecture.multimodal else "model."
    modules = {name.rpartition(".")[0] for name in tensors}
    decoder.embedding, decoder.final_norm = f"{prefix}embed_tokens", f"{prefix}norm"
    if architecture.multimodal and "language_model.lm_head" in modules:
        decoder.head = "language_model.lm_head"
    with blame(CheckpointError):
        decoder.validate()  # Before a spec is made for each of its layers.
        _check_blocks(decoder.layers, f"{prefix}layers.", modules)
        decoder.layer_specs = [
            architecture.layer_spec(keys, Block(decoder, index, f"{prefix}layers.{index}", kind, modules))
            for index, kind in enumerate(_layer_types(keys, architecture, decoder.layers))
        ]
        decoder.validate()
    return decoder


def _check_blocks(layers: int, prefix: str, modules: Collection[str]) -> None:
    """Listing the experts of blocks that only the config has could take gigabytes."""
    stored = {module.removeprefix(prefix).partition(".")[0] for module in modules}
    if modules and (missing := [index for index in range(layers) if str(index) not in stored]):
        raise CheckpointError(f"no weights for '{prefix}{missing[0]}', but num_hidden_layers is {layers}")


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Whether the decoder is only a part of the model."""
    return f"{str(config.get('model_type')).lower()}_text" in ARCHITECTURES


def with_text_config(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """It, and any config of a decoder within it."""
    return [config, text_config(config)] if is_multimodal(config) else [config]


def gpu_dtype(config: Mapping[str, Any]) -> _core.DType:
    """float16, unless the model was saved in a type with a wider range, or needs one."""
    given = (each.get(key) for each in with_text_config(config) for key in ("dtype", "torch_dtype"))
    saved = str(next(filter(None, given), None)).lower()
    wide = saved in ("bfloat16", "float32") or _architecture(Keys(config)).overflows_float16
    return _core.DType.bfloat16 if wide else _core.DType.float16


def end_token_ids(config: Mapping[str, Any]) -> list[int]:
    """`eos_token_id`, which is one id or a list, of a `config.json` or a `generation_config.json`."""
    given = config.get("eos_token_id")
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if not all(type(token) is int or (type(token) is float and token.is_integer()) for token in ids):
        raise CheckpointError(f"eos_token_id: expected a token id or a list of them, found {given!r:.80}")
    return [int(token) for token in ids]


def _architecture(keys: Keys) -> Architecture:
    model_type = keys.word("model_type")
    architecture = ARCHITECTURES.get(f"{model_type}_text") or ARCHITECTURES.get(model_type)
    if architecture is None:
        known = ", ".join(name.removesuffix("_text") for name in ARCHITECTURES)
        raise UnsupportedError(
            f"model type {model_type!r} is not supported, only {known}, rwkv7; {_ELSEWHERE}"
        )
    tasks = ("CausalLM", "ConditionalGeneration") if architecture.multimodal else ("CausalLM",)
    expected = [f"{architecture.class_stem}For{task}" for task in tasks]
    for name in keys.names("architectures"):
        if name.lower() not in map(str.lower, expected):
            raise UnsupportedError(
                f"architecture {name!r} is not supported, only {' and '.join(expected)}; {_ELSEWHERE}"
            )
    return architecture


def _refuse_other_arithmetic(keys: Keys, architecture: Architecture) -> None:
    allowed = {**_NEUTRAL_VALUES, **architecture.fixed_values}
    for key, value in keys.values.items():
        if (
            key in allowed
            and key not in architecture.own_keys
            and (value.lower() if isinstance(value, str) else value) not in allowed[key]
        ):
            raise UnsupportedError(f"{key} = {value!r:.200} is not supported; {_ELSEWHERE}")


def _layer_types(keys: Keys, architecture: Architecture, layers: int) -> list[str | None]:
    given = [name.lower() for name in keys.names("layer_types")]
    for other in sorted(set(given) - set(architecture.layer_types)):
        raise UnsupportedError(f"layer type {other!r} is not supported; {_ELSEWHERE}")
    if len(set(given)) <= 1:
        return [given[0] if given else None] * layers
    if len(given) < layers:
        raise CheckpointError(f"layer_types: expected one for each of {layers} layers, found {len(given)}")
    return [*given[:layers]]


def _context(keys: Keys, rope: _core.RopeConfig) -> int:
    """Those who add YaRN to a config, as Qwen's model cards advise, leave its other keys as they are."""
    stretched = rope.original_context * rope.factor if rope.scaling == _core.RopeScaling.yarn else 0
    return int(min(max(keys.size("max_position_embeddings"), stretched), 2**24))
