"""Measures `halfbyte.load` as a program's first call, on a checkpoint that the page cache holds."""

import importlib.util
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte._errors import Error
from halfbyte._formats import Checkpoint
from halfbyte._model import load
from halfbyte.bench import _checkpoints
from halfbyte.bench._cases import Decoder, LoadCase
from halfbyte.bench._worker import Worker

_RUNS = 3
_TOKENS = [5, 77, 3]
_TOLERANCE = 2e-2

_Floats = NDArray[np.float32]


def measure(case: LoadCase, device: str, time_limit: float) -> dict[str, Any]:
    """The time includes starting CUDA, importing Transformers and reading the tokenizer.

    Transformers imports PyTorch if it finds it. `value` is without that, as in the command and in a plain
    installation, and `with_torch` is with it.
    """
    with tempfile.TemporaryDirectory(prefix="halfbyte-bench-") as name:
        folder = _checkpoints.write_decoder(Path(name), case.model, context=8192)
        expected = _reference_logits(Checkpoint(folder), case.model)

        def run(with_torch: bool) -> tuple[float, float]:
            with closing(Worker(device)) as worker:
                seconds, logits = worker.call(time_limit, _load, folder, device, with_torch)
            error = float(np.linalg.norm(logits - expected) / np.linalg.norm(expected))
            if not error <= _TOLERANCE:
                raise Error(f"wrong result: the logits' error is {error:.3g}, above {_TOLERANCE}")
            return seconds, error

        times, errors = zip(*(run(with_torch=False) for _ in range(_RUNS)), strict=True)
        record = {
            "value": statistics.median(times),
            "error": max(errors),
            "file_bytes": sum(path.stat().st_size for path in folder.iterdir()),
        }
        if importlib.util.find_spec("torch"):
            record["with_torch"] = run(with_torch=True)[0]
        return record


def _load(folder: Path, device: str, with_torch: bool) -> tuple[float, _Floats]:
    if not with_torch:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    start = time.perf_counter()
    model = load(folder, device, activations="float")
    return time.perf_counter() - start, model.logits(_TOKENS)


def _reference_logits(checkpoint: Checkpoint, model: Decoder) -> _Floats:
    """The model of `write_decoder` in NumPy. Its blocks are all alike, and its norms have weights of 1."""
    names = [f"self_attn.{name}_proj" for name in "qkvo"] + [
        f"mlp.{name}_proj" for name in ("gate", "up", "down")
    ]
    query, key, value, out, gate, up, down = (_weights(checkpoint, f"model.layers.0.{n}") for n in names)
    count, size = len(_TOKENS), model.head_size
    angles = np.outer(np.arange(count), checkpoint.config["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def normed(x: _Floats) -> Any:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + checkpoint.config["rms_norm_eps"])

    def heads(x: _Floats) -> _Floats:
        split = x.reshape(count, -1, size).swapaxes(0, 1)
        return split.repeat(model.query_heads // len(split), 0)

    def turned(x: _Floats) -> Any:
        return (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)

    x = checkpoint.tensors["model.embed_tokens.weight"].read()[_TOKENS].astype(np.float32)
    for _ in range(model.layers):
        queries, keys, values = (heads(normed(x) @ weights) for weights in (query, key, value))
        scores = np.tril(np.exp((turned(queries) @ turned(keys).conj().swapaxes(1, 2)).real / size**0.5))
        attended = (scores / scores.sum(-1, keepdims=True) @ values).astype(np.float32)
        x = x + attended.swapaxes(0, 1).reshape(count, -1) @ out
        gates = normed(x) @ gate
        x = x + (gates / (1 + np.exp(-gates)) * (normed(x) @ up)) @ down
    runs = np.array_split(checkpoint.tensor("lm_head.weight"), 64)
    return np.hstack([normed(x) @ rows.astype(np.float32).T for rows in runs])


def _weights(checkpoint: Checkpoint, module: str) -> _Floats:
    """[inputs, outputs] of a symmetric 4-bit GPTQ layer."""
    words, scales = (checkpoint.tensor(f"{module}.{name}") for name in ("qweight", "scales"))
    weights = np.empty((len(words), 8, words.shape[1]), np.float32)
    for field in range(8):
        weights[:, field] = (words >> 4 * field & 15) - 8
    groups = weights.reshape(len(scales), -1, words.shape[1])
    groups *= scales[:, None].astype(np.float32)
    return groups.reshape(-1, words.shape[1])
