"""How well a model predicts a text, and how far it is from another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from halfbyte import _arguments, _core
from halfbyte._errors import ArgumentError, Error
from halfbyte._model import Model
from halfbyte.quantization._samples import Sample, consecutive_windows, read_sample, tokenize

CONTEXT = 2048


@dataclass(frozen=True)
class Perplexity:
    """Means over the predicted tokens. The last three are None unless there was a model to compare with."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl_divergence: float | None = None
    """KL(reference || model), in nats."""
    top1_agreement: float | None = None
    """The share of tokens at which both models have the same likeliest one."""


def perplexity(
    model: Model,
    text: Sample,
    against: Model | None = None,
    *,
    context: int | None = None,
    max_tokens: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Perplexity:
    """Scores a text in consecutive windows, each from a fresh state.

    Args:
        model: From `halfbyte.load`.
        text: The text itself, the `pathlib.Path` of a text file, or token ids.
        against: A model with the same tokenizer to compare with, usually the dense one.
        context: The tokens in a window. By default 2048, or the models' limit if that is lower.
        max_tokens: Reads only this many tokens of the text.
        progress: Is called with the number of tokens scored so far, and their total.
    """
    return score_models([model], text, against, context, max_tokens, progress)[0]


def score_models(
    models: Sequence[Model],
    text: Sample,
    against: Model | None,
    context: int | None,
    max_tokens: int | None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Perplexity]:
    """`perplexity` for several models, running `against` only once."""
    windows = _windows([*models, *([] if against is None else [against])], text, context, max_tokens)
    total = sum(len(window) - 1 for window in windows)
    scores: list[list[_core.Scores]] = [[] for _ in models]
    done = 0
    for window in map(list, windows):
        if progress:
            progress(done, total)
        reference = None if against is None else against.logits(window[:-1])
        for model, own in zip(models, scores, strict=True):
            own.append(_core.score_logits(model.logits(window[:-1]), reference, window[1:]))
            if not math.isfinite(own[-1].loss + own[-1].reference_loss):
                culprit = against if math.isfinite(own[-1].loss) else model
                raise Error(f"{culprit!r} gave logits that are not finite; try a dtype with a wider range")
        done += len(window) - 1
    if progress:
        progress(total, total)
    return [_means(own, total, compared=against is not None) for own in scores]


def _windows(
    models: list[Model], text: Sample, context: int | None, max_tokens: int | None
) -> list[Sequence[int]]:
    for model in models:
        if not isinstance(model, Model):
            raise ArgumentError(f"model: expected what halfbyte.load returns, found {type(model).__name__}")
    limit = min(model.max_context for model in models)
    context = _arguments.whole_number(
        "context", min(CONTEXT, limit) if context is None else context, 2, limit
    )
    if max_tokens is not None:
        max_tokens = _arguments.whole_number("max_tokens", max_tokens, 2)
    sample = read_sample("text", text)
    first, *others = models
    tokens = tokenize("text", sample, first.encode, first.vocabulary_size, max_tokens)
    for other in others:
        if other.vocabulary_size != first.vocabulary_size:
            raise ArgumentError(
                f"against: expected a vocabulary of {first.vocabulary_size}, found {other.vocabulary_size}"
            )
        if tokenize("text", sample, other.encode, other.vocabulary_size, max_tokens) != tokens:
            raise ArgumentError("against: the two models' tokenizers give different tokens for this text")
    windows = consecutive_windows(tokens, context, max_tokens)
    if not windows:
        raise ArgumentError(f"text: expected at least 2 tokens, found {len(tokens.ids)}")
    return windows


def _means(scores: list[_core.Scores], tokens: int, compared: bool) -> Perplexity:
    def exponential(loss: float) -> float:
        return math.exp(loss / tokens) if loss / tokens < 700 else math.inf

    own = exponential(sum(part.loss for part in scores))
    if not compared:
        return Perplexity(tokens, own)
    return Perplexity(
        tokens,
        own,
        exponential(sum(part.reference_loss for part in scores)),
        sum(part.divergence for part in scores) / tokens,
        sum(part.agreements for part in scores) / tokens,
    )
