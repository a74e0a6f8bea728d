"""The tokens that a model is calibrated on: those of the caller's text, or its own."""

import random
from contextlib import ExitStack
from typing import Any

from halfbyte import _core
from halfbyte._errors import ArgumentError, OutOfMemoryError
from halfbyte._model import Model
from halfbyte._models.families import Source, open_source
from halfbyte._models.options import Progress, model_options
from halfbyte._models.source import DecoderSource
from halfbyte._text.pieces import Encode
from halfbyte.quantization._blockwise import Windows
from halfbyte.quantization._recipe import FEWEST_CALIBRATION_TOKENS, Recipe
from halfbyte.quantization._samples import Text, spread_windows, tokenize

_SEED = 0

# The sequences that are written at once. Their cache is the most memory that is needed beside the weights.
_CPU_BATCH = 48
_GPU_BATCH = 128


def given_windows(source: Source, sample: Text | list[Any], recipe: Recipe) -> Windows:
    encode: Encode = lambda text: []  # noqa: E731
    if not isinstance(sample, list):
        if (tokenizer := source.tokenizer()) is None:
            raise ArgumentError(
                f"calibration: {source.path} has {source.missing_tokenizer}, so it takes token ids, not text"
            )
        encode = tokenizer.encode
    wanted = recipe.calibration_tokens
    places = max(1, wanted // recipe.context)
    tokens = tokenize("calibration", sample, encode, source.config.vocabulary_size, wanted, places)
    if len(tokens.ids) < FEWEST_CALIBRATION_TOKENS:
        raise ArgumentError(
            f"calibration: expected at least {FEWEST_CALIBRATION_TOKENS} tokens, found {len(tokens.ids)}"
        )
    return spread_windows(tokens, recipe.context, wanted)


def own_shape(recipe: Recipe) -> tuple[int, int]:
    """The number and the length of the sequences that `own_windows` gives."""
    length = min(recipe.context, recipe.calibration_tokens)
    return recipe.calibration_tokens // length, length


def _writing_model(source: Source, device: _core.Device) -> Model:
    options = model_options(str(device), None, "int8", None, "auto", "int8")
    options.batch_invariant = True  # So that the text does not depend on timing.
    options.reuse_prefixes = False
    rounded = open_source(source.path, None, options, None)
    if isinstance(rounded, DecoderSource):
        rounded.is_multimodal = False  # The other parts are not lost, so loading is not to warn of that.
    return Model(rounded, None)


def own_windows(source: Source, recipe: Recipe, device: _core.Device, progress: Progress) -> Windows:
    """Samples at a temperature of 1, so the tokens are as varied as the model believes text to be."""
    count, length = own_shape(recipe)
    tokenizer = source.tokenizer()
    prefix = tokenizer.encode("")[: min(1, length - 2)] if tokenizer else []
    # A random first token spreads the topics. The last ids are often special, or were never trained.
    draws = random.Random(_SEED)
    limit = max(source.config.vocabulary_size // 2, 1)
    windows = [[*prefix, int(draws.random() * limit)] for _ in range(count)]
    batch = _GPU_BATCH if device.is_cuda else _CPU_BATCH
    try:
        model = _writing_model(source, device)
        for first in range(0, count, batch):
            written = windows[first : first + batch]
            with ExitStack() as stack:
                streams = [
                    stack.enter_context(
                        model.stream(window, length - len(window), 1.0, seed=_SEED + number, ignore_eos=True)
                    )
                    for number, window in enumerate(written, first)
                ]
                for tokens in zip(*streams, strict=True):
                    for window, token in zip(written, tokens, strict=True):
                        window.append(token)
                    progress(first * length + len(written) * len(written[0]), count * length)
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"{error}; writing its own calibration text takes the whole model in 8 bits, "
            "and --calibration FILE only one block"
        ) from None
    return windows
