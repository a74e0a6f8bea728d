"""The decoder architectures, one module each, by the `model_type` of their `config.json`."""

from typing import Protocol

from halfbyte import _core
from halfbyte._models.architectures import (
    granite,
    granite_moe,
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)
from halfbyte._models.config_keys import Keys


class Architecture(Protocol):
    CLASS_NAME: str  # In Transformers.
    ALWAYS_SLIDING: bool  # `sliding_window` applies without a flag that turns it on.
    OWN_KEYS: tuple[str, ...]  # Those that it applies, of the keys that other architectures refuse.

    def layer_spec(self, keys: Keys, decoder: _core.DecoderConfig, layer: int) -> _core.LayerSpec:
        """Starts from `decoder.layer_spec(layer)`: a Llama block without biases, in Transformers' names."""


ARCHITECTURES: dict[str, Architecture] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "mixtral": mixtral,
    "granite": granite,
    "granitemoe": granite_moe,
}
