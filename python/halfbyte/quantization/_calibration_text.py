"""The tokens that a model is calibrated on: those of the caller's text, or its own."""

import math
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

# A model with more weights writes its text from 4-bit weights and an 8-bit cache.
_LARGE_WEIGHTS = 10**9

# The most sequences that are written at once. They are fewer if their cache would exceed both of the limits.
_CPU_BATCH = 48
_GPU_BATCH = 128
_CACHE_BYTES = 500_000_000
_CACHE_BYTES_PER_WEIGHT = 1 / 8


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


def _writing_model(source: Source, weights: int, device: _core.Device, length: int) -> tuple[Model, int]:
    """And the sequences that it is to write at once, which have no bearing on the text."""
    large = weights > _LARGE_WEIGHTS
    cache = "int8" if large and isinstance(source, DecoderSource) else None
    options = model_options(str(device), None, "int4" if large else "int8", cache, "auto", "int8")
    options.batch_invariant = True  # So that the text does not depend on timing.
    options.reuse_prefixes = False
    rounded = open_source(source.path, None, options, None)
    batch = _GPU_BATCH if device.is_cuda else _CPU_BATCH
    if isinstance(rounded, DecoderSource):
        rounded.is_multimodal = False  # The other parts are not lost, so loading is not to warn of that.
        limit = max(_CACHE_BYTES, int(weights * _CACHE_BYTES_PER_WEIGHT))
        batch = max(1, min(batch, limit // _core.cache_bytes(rounded.config, options, length)))
    return Model(rounded, None), batch


def own_windows(
    source: Source, weights: int, recipe: Recipe, device: _core.Device, progress: Progress
) -> Windows:
    """Samples at a temperature of 1, so the tokens are as varied as the model believes text to be.

    `weights` is the number of those in the model's blocks.
    """
    count, length = own_shape(recipe)
    tokenizer = source.tokenizer()
    prefix = tokenizer.encode("")[: min(1, length - 2)] if tokenizer else []
    # A random first token spreads the topics. The last ids are often special, or were never trained.
    draws = random.Random(_SEED)
    limit = max(source.config.vocabulary_size // 2, 1)
    windows = [[*prefix, int(draws.random() * limit)] for _ in range(count)]
    try:
        model, most = _writing_model(source, weights, device, length)
        batch = math.ceil(count / math.ceil(count / most))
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
            f"{error}; writing its own calibration text takes the whole quantized model, "
            "and --calibration FILE only one block"
        ) from None
    return windows
