"""RWKV-7 models of the published sizes, with random weights that are as sparse in use as trained ones."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte import _core

_PERIOD = 1_000_003  # A prime, so that no two rows are alike.

# Of the vectors, by the end of their names. The others are 0.5.
_VALUES = {"ln2.bias": 1.0, "bias": 0.0, "weight": 1.0, "ffn.x_k": 0.0, "w0": -2.0}

# A standard normal number exceeds this one time in ten.
_TENTH_QUANTILE = 1.28


@dataclass(frozen=True)
class Sizes:
    """Named as in `RwkvConfig`."""

    layers: int
    hidden_size: int
    intermediate_size: int
    decay_rank: int
    rate_rank: int
    value_rank: int
    gate_rank: int
    vocabulary_size: int = 65536


@dataclass(frozen=True)
class Rwkv:
    sizes: Sizes
    weight_bits: int = 0  # 0 leaves them in float16.


RWKV_7B = Sizes(32, 4096, 16384, decay_rank=128, rate_rank=128, value_rank=96, gate_rank=480)
RWKV_1B5 = Sizes(24, 2048, 8192, decay_rank=96, rate_rank=96, value_rank=64, gate_rank=256)
RWKV_0B4 = Sizes(24, 1024, 4096, decay_rank=64, rate_rank=64, value_rank=32, gate_rank=128)

_last_built: dict[tuple[str, Rwkv], _core.RwkvBench] = {}


def build(device: str, model: Rwkv) -> _core.RwkvBench:
    """Keeps it for the next case. On a GPU its state is float16, as Albatross's is."""
    if (device, model) not in _last_built:
        _last_built.clear()
        config, options = _core.RwkvConfig(), _core.ModelOptions()
        for name, size in asdict(model.sizes).items():
            setattr(config, name, size)
        options.device = _core.Device(device)
        options.weight_bits = model.weight_bits
        options.state_dtype = _core.DType.float16 if options.device.is_cuda else None
        _last_built[device, model] = _core.RwkvBench(config, random_weights(model.sizes), options)
    return _last_built[device, model]


def random_weights(sizes: Sizes) -> Callable[[str], NDArray[Any] | None]:
    """Matrices are windows on one run of numbers, a row further on for each."""
    width, inner, vocabulary = sizes.hidden_size, sizes.intermediate_size, sizes.vocabulary_size
    shapes = {"emb.weight": (vocabulary, width), "head.weight": (vocabulary, width)}
    shapes |= {f"att.{name}.weight": (width, width) for name in ("receptance", "key", "value", "output")}
    shapes |= {"ffn.key.weight": (inner, width), "ffn.value.weight": (width, inner), "r_k": (width // 64, 64)}
    ranks = (sizes.decay_rank, sizes.rate_rank, sizes.value_rank, sizes.gate_rank)
    for branch, rank in zip("wavg", ranks, strict=True):
        shapes |= {f"att.{branch}1": (width, rank), f"att.{branch}2": (rank, width)}

    spare_rows = len(shapes) * sizes.layers
    normal = np.random.default_rng(0).normal(0, width**-0.5, _PERIOD).astype(np.float16)
    numbers = np.resize(normal, (max(vocabulary, inner, width, *ranks) + spare_rows, width))
    # With ln2's bias of 1, a row's sum is added to a standard normal product.
    keys = numbers[: inner + spare_rows].astype(np.float32)
    keys = (keys - keys.mean(1, keepdims=True) - _TENTH_QUANTILE / width).astype(np.float16)
    first_rows: dict[str, int] = {}  # A name gives the same weights each time, for the model that checks.

    def read(name: str) -> NDArray[Any] | None:
        if name.endswith("time_state"):
            return None
        for suffix, (rows, columns) in shapes.items():
            if name.endswith(suffix):
                source = keys if suffix == "ffn.key.weight" else numbers
                first = first_rows.setdefault(name, len(first_rows))
                return source[first:].reshape(-1)[: rows * columns].reshape(rows, columns)
        return np.full(width, next((v for end, v in _VALUES.items() if name.endswith(end)), 0.5), np.float32)

    return read
