"""The operators of RWKV-7, for those who write the model themselves.

Arrays are NumPy or anything with DLPack, of float32, float16 or bfloat16, and all lie on one device.
Results are new arrays of the input's library. For PyTorch or CuPy on a GPU the work is queued on `stream`, by
default the current one, and can be captured in a CUDA graph. Any other call has finished when it returns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from halfbyte import _arrays, _core
from halfbyte._arguments import BITS, FLOAT_TYPES, HALF_TYPES, choice, real_number, whole_number
from halfbyte._calls import Call
from halfbyte._devices import resolve_device
from halfbyte._errors import ArgumentError

__all__ = [
    "Batch",
    "ChannelMix",
    "Product",
    "add_layer_norm",
    "layer_norm",
    "products",
    "token_shift",
    "update_state",
]

_ACTIVATIONS = {
    None: _core.Nonlinearity.none,
    "tanh": _core.Nonlinearity.tanh,
    "sigmoid": _core.Nonlinearity.sigmoid,
}


@dataclass(frozen=True)
class Batch:
    """Which rows belong to which sequence, and where its state lies, as int32 arrays on the device.

    Attributes:
        token_starts: [sequences + 1], from 0 to the number of rows. Without it an input [B, T, C] is B
            sequences, and any other is one.
        slots: [sequences], each sequence's index along the first axis of the state. By default its number.
        lengths: [sequences], each sequence's tokens so far, these included. One without earlier tokens starts
            afresh, whatever its slot holds.
    """

    token_starts: Any = None
    slots: Any = None
    lengths: Any = None


@dataclass(frozen=True)
class Product:
    """`p = after(before(x) @ W)`.

    With `value` the result is `value + (first_value - value) * sigmoid(gate_bias + p)`.
    """

    x: Any
    weight: Any
    before: Literal["tanh", "sigmoid"] | None = None
    after: Literal["tanh", "sigmoid"] | None = None
    value: Any = None
    first_value: Any = None
    gate_bias: Any = None


def layer_norm(
    x: Any,
    weight: Any,
    bias: Any,
    *,
    indices: Any = None,
    epsilon: float = 1e-5,
    dtype: str | None = None,
    stream: object = None,
) -> Any:
    """The layer norm of each row of `x`, as `dtype` or the type of `x`.

    With int32 `indices` [M] it takes only those rows and returns [M, C]: an embedding and its norm.
    """
    arrays = {"x": x, "weight": weight, "bias": bias, "indices": indices}
    result_type = None if dtype is None else choice("dtype", dtype, FLOAT_TYPES)
    with Call(x, stream) as call:
        return _core.rwkv_layer_norm(call, arrays, real_number("epsilon", epsilon), result_type)[0]


def add_layer_norm(
    x: Any, residual: Any, weight: Any, bias: Any, *, epsilon: float = 1e-5, stream: object = None
) -> tuple[Any, Any]:
    """`x + residual`, and the layer norm of that sum before it is rounded."""
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias}
    with Call(x, stream) as call:
        total, out = _core.rwkv_layer_norm(call, arrays, real_number("epsilon", epsilon))
    return total, out


def token_shift(
    x: Any,
    weight: Any,
    bias: Any,
    shift: Any,
    mixes: Sequence[Any],
    *,
    residual: Any = None,
    batch: Batch | None = None,
    epsilon: float = 1e-5,
    stream: object = None,
) -> tuple[Any, list[Any]]:
    """Normalizes `x + residual` to u, and mixes each token's u with that of the token before, p.

    Args:
        shift: [slots, C], the u before each sequence's first token. It is replaced by the sequence's last.
        mixes: One to six vectors [C].

    Returns:
        The sum, which without `residual` is `x` itself, and `u + (p - u) * mix` for each mix.
    """
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "shift": shift, **_fields(batch)}
    items = [{"mixes": mix} for mix in _items("mixes", mixes)]
    with Call(x, stream) as call:
        results = _core.rwkv_token_shift(call, arrays, items, real_number("epsilon", epsilon))
    return (x, results) if residual is None else (results[0], results[1:])


def products(
    items: Sequence[Product],
    *,
    order: Literal["out_in", "in_out"] = "out_in",
    batch_invariant: bool = False,
    stream: object = None,
) -> list[Any]:
    """One to four dense products with the same leading axes, in one launch.

    Args:
        order: "out_in" for weights [N, K], "in_out" for [K, N]. They are read where they lie.
        batch_invariant: Makes a row's bits independent of the other rows.
    """
    weight_order = choice("order", order, _core.RwkvWeightOrder.__members__)
    if not _items("products", items) or not all(isinstance(item, Product) for item in items):
        raise ArgumentError("products: expected 1 to 4 of Product")
    fields = [
        vars(item) | {name: choice(name, getattr(item, name), _ACTIVATIONS) for name in ("before", "after")}
        for item in items
    ]
    with Call(items[0].x, stream) as call:
        return _core.rwkv_products(call, fields, weight_order, bool(batch_invariant))


def update_state(
    state: Any,
    *,
    receptance: Any,
    decay: Any,
    key: Any,
    value: Any,
    rate: Any,
    gate: Any,
    w0: Any,
    a0: Any,
    k_k: Any,
    k_a: Any,
    r_k: Any,
    norm_weight: Any,
    norm_bias: Any,
    batch: Batch | None = None,
    initial_state: Any = None,
    epsilon: float = 64e-5,
    stream: object = None,
) -> Any:
    """Runs the time mix's recurrence, and returns what its output matrix multiplies.

    Args:
        state: float32 or float16 [slots, heads, 64, 64], as [value, key]. It is updated in place.
        receptance, decay, key, value, rate, gate: [..., C]. `decay` and `rate` are the low-rank branches,
            without `w0` and `a0`.
        w0, a0, k_k, k_a, r_k, norm_weight, norm_bias: C values each, in float32.
        initial_state: float32 [heads, 64, 64], for sequences that `batch.lengths` shows to be fresh.
    """
    arrays = {
        "receptance": receptance,
        "decay": decay,
        "key": key,
        "value": value,
        "rate": rate,
        "gate": gate,
    }
    arrays |= {"w0": w0, "a0": a0, "k_k": k_k, "k_a": k_a, "r_k": r_k}
    arrays |= {"norm_weight": norm_weight, "norm_bias": norm_bias}
    arrays |= {"state": state, "initial_state": initial_state, **_fields(batch)}
    with Call(receptance, stream) as call:
        return _core.rwkv_update_state(call, arrays, real_number("epsilon", epsilon))[0]


class ChannelMix:
    """`residual + max(hidden, 0) ** 2 @ W.T`, reading only the weights whose activation is not zero.

    Args:
        weight: [C, F], the checkpoint's `ffn.value.weight`. It is not kept.
        device: "cpu", "cuda", "cuda:N" or "auto".
        dtype: What a GPU converts unquantized weights to, and `hidden` must then be.
        weights: "int8" or "int4" rounds the weights.
    """

    def __init__(
        self,
        weight: Any,
        device: object = "cpu",
        *,
        dtype: Literal["float16", "bfloat16"] = "float16",
        weights: Literal["int8", "int4"] | None = None,
    ) -> None:
        self._device = resolve_device(device)
        self._packed = _core.RwkvChannelMix(
            _arrays.to_numpy("weight", weight),
            choice("weights", weights, BITS),
            choice("dtype", dtype, HALF_TYPES),
            _core.LinearOptions(self._device),
        )

    def __call__(self, hidden: Any, residual: Any = None, *, stream: object = None) -> Any:
        """Maps [..., F] to [..., C]. `residual` has the type of `hidden`, and so has the result."""
        with Call(hidden, stream) as call:
            return self._packed.run(call, self._device, hidden, residual)[0]

    def kernel(self, rows: int = 1) -> str:
        """The name of the kernel that a call with this many rows runs."""
        return self._packed.kernel(whole_number("rows", rows, 0))

    @property
    def nbytes(self) -> int:
        """The memory that the weights take on their device."""
        return self._packed.bytes


def _items(name: str, items: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(items, list | tuple):
        raise ArgumentError(f"{name}: expected a list, found {type(items).__name__}")
    return items


def _fields(batch: Batch | None) -> dict[str, Any]:
    if not isinstance(batch, Batch | None):
        raise ArgumentError(f"batch: expected a Batch, found {type(batch).__name__}")
    return {} if batch is None else vars(batch)
