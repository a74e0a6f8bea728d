"""What quantizing cost, measured on the written files."""

import warnings
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core
from halfbyte._errors import Error
from halfbyte._models.families import Source
from halfbyte._models.options import Progress
from halfbyte.quantization._blockwise import Windows, blockwise, open_as_stored, reader
from halfbyte.quantization._samples import spread_windows, tokenize

TOKENS = 1024
_CONTEXT = 512


@dataclass(frozen=True)
class Report:
    """The last two figures are those of `perplexity`, on a short text that comes with halfbyte.

    They are None after a conversion, which is exact, and for a model without a tokenizer.
    """

    size_bytes: int
    """Of the weights' files."""
    tokens: int = 0
    kl_divergence: float | None = None
    top1_agreement: float | None = None


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def measure(source: Source, folder: Path, device: _core.Device, progress: Progress) -> Report:
    """Holds one block at a time. A failure is a warning, since the folder may have taken hours."""
    size = weight_bytes(folder)
    try:
        if (tokenizer := source.tokenizer()) is None:
            return Report(size)
        text = resources.files(__package__).joinpath("report.txt").read_text("utf-8")
        tokens = tokenize("text", text, tokenizer.encode, source.config.vocabulary_size, None)
        windows = spread_windows(tokens, min(_CONTEXT, source.config.max_context), TOKENS)
        written = open_as_stored(folder)
        exact = _logits(source, windows, device, lambda done, total: progress(done, 2 * total))
        found = _logits(written, windows, device, lambda done, total: progress(total + done, 2 * total))
    except Error as error:
        warnings.warn(f"what quantizing cost could not be measured: {error}", RuntimeWarning, stacklevel=4)
        return Report(size)
    scores = [
        _core.score_logits(own[:-1], reference[:-1], window[1:])
        for own, reference, window in zip(found, exact, windows, strict=True)
    ]
    count = len(windows) * (len(windows[0]) - 1)
    divergence, agreements = sum(part.divergence for part in scores), sum(part.agreements for part in scores)
    return Report(size, count, divergence / count, agreements / count)


def _logits(
    source: Source, windows: Windows, device: _core.Device, progress: Progress
) -> NDArray[np.float32]:
    config, read = source.config, reader(source)
    hidden = blockwise(source, device, windows)
    for block in range(config.layers):
        hidden.run_next_block(read)
        progress(block + 1, config.layers)
    logits = np.empty((len(windows), len(windows[0]), config.vocabulary_size), np.float32)
    hidden.run_head(read, logits.reshape(-1, config.vocabulary_size))
    if not np.isfinite(logits).all():
        raise Error(f"{source.path} gave logits that are not finite")
    return logits
