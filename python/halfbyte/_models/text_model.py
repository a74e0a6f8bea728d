"""Where the decoder is in a multimodal model's config and tensors."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from halfbyte._errors import CheckpointError, UnsupportedError
from halfbyte._models.config_keys import Keys

_FIRST_BLOCK = re.compile(r"((?:model\.)?language_model\.(?:model\.)?|model\.)layers\.0\.")

OTHER_PARTS = re.compile(
    r"(model\.)?(visual|vision_tower|multi_modal_projector|embed_vision|audio_tower|embed_audio|mtp)\."
)
"""The tensors for images and sound, and those that draft later tokens. No logit of a text depends on them."""


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's own config, with what the outer one says of it."""
    outer = Keys(config)
    if "text_config" not in outer.values:
        raise CheckpointError("text_config: expected an object, found nothing")
    text = outer.table("text_config")
    model_type = outer.word("model_type")
    if (found := text.word("model_type", model_type)).removesuffix("_text") != model_type:
        raise UnsupportedError(f"text_config: model type {found!r} is not supported in a {model_type} model")
    ropes = ("rope_parameters", "rope_scaling")
    for key in ropes:
        if key in outer.values and outer.values[key] not in map(text.values.get, ropes):
            raise CheckpointError(f"{key}: expected it in text_config, found it outside")
    tied = {"tie_word_embeddings": True} if outer.flag("tie_word_embeddings") else {}
    return {**text.given, **tied, "model_type": f"{model_type}_text"}


def decoder_prefix(tensors: Iterable[str]) -> str:
    """What precedes "layers.0." in the names of the decoder's tensors."""
    return next((found[1] for name in tensors if (found := _FIRST_BLOCK.match(name))), "model.")
