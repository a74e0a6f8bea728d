"""How a model's replies are sampled, where the caller does not say."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte._errors import CheckpointError, CheckpointWarning
from halfbyte._formats.files import naming, optional_json

# Those of Albatross's chat. Without penalties an RWKV model repeats itself.
_RWKV = {"presence_penalty": 2.0, "frequency_penalty": 0.2, "penalty_decay": 0.99}

# What Transformers' `generate` takes for a key that the file leaves out.
_SAMPLED = {"temperature": 1.0, "top_k": 50}

_RANGES = {
    "temperature": (0, 1e38),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e38, 1e38),
    "frequency_penalty": (-1e38, 1e38),
}

# What the sampler does not do, and the value, beside null, that does not ask for it.
_NEUTRAL: dict[str, object] = {
    "bad_words_ids": [],
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "typical_p": 1,
}


class ChatDefaults:
    """A folder's `generation_config.json`. Its values are checked only once a conversation needs them."""

    def __init__(self, model: Path, rwkv: bool) -> None:
        self._path = model / "generation_config.json"
        self._settings = {key: value for key, value in optional_json(self._path).items() if value is not None}
        self._family = _RWKV if rwkv else {}
        self._unapplied = [key for key, value in _NEUTRAL.items() if self._settings.get(key, value) != value]

    def read(self) -> dict[str, Any]:
        """By the keywords of `Model.chat`."""
        unapplied, self._unapplied = self._unapplied, []
        if unapplied:
            message = f"{self._path}: replies are made without its {' and '.join(unapplied)}"
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        with naming(self._path):
            return {**self._family, **_sampling(self._settings)}


def _sampling(settings: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: settings[key] for key in _RANGES if key in settings}
    for key, value in found.items():
        lowest, highest = _RANGES[key]
        if type(value) not in (int, float) or not lowest <= value <= highest:
            raise CheckpointError(f"{key}: expected a number from {lowest} to {highest}, found {value!r:.60}")
    if "top_k" in found:
        found["top_k"] = max(int(found["top_k"]), 0)  # vLLM writes -1 for all.
    sampled = settings.get("do_sample", False)
    if not isinstance(sampled, bool):
        raise CheckpointError(f"do_sample: expected true or false, found {sampled!r:.60}")
    return {**_SAMPLED, **found} if sampled else {**found, "temperature": 0.0}
