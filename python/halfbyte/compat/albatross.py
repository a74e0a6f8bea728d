"""The functions of Albatross's `torch.ops.rwkv7_v3a_ops`, as uses of `halfbyte.rwkv_ops`.

    from halfbyte.compat import albatross as rwkv7_v3a_ops

They take any shape, on the CPU and on a GPU. Tuning arguments are ignored.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from halfbyte import _core, rwkv_ops
from halfbyte._arguments import INT32_MAX, whole_number
from halfbyte._calls import Call
from halfbyte._errors import ArgumentError
from halfbyte.rwkv_ops import Product, products


def add_f16(x: Any, y: Any) -> Any:
    with Call(x, None) as call:
        return _core.rwkv_add(call, x, y)[0]


def advance_i32(x: Any, amount: int) -> None:
    """Adds `amount` to the int32 counters `x`, in place."""
    with Call(x, None) as call:
        _core.rwkv_advance(call, x, whole_number("amount", amount, -INT32_MAX - 1))


def emb_ln0_bf16_to_f16(emb: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    return rwkv_ops.layer_norm(emb, weight, bias, epsilon=eps, dtype="float16")


def layer_norm_f16(x: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    return rwkv_ops.layer_norm(x, weight, bias, epsilon=eps)


def add_layer_norm_f16(x: Any, residual: Any, weight: Any, bias: Any, eps: float = 1e-5) -> list[Any]:
    """The sum and its norm."""
    return list(rwkv_ops.add_layer_norm(x, residual, weight, bias, epsilon=eps))


def add_last_layer_norm_f16(x: Any, residual: Any, weight: Any, bias: Any, eps: float = 1e-5) -> Any:
    """Maps [B, T, C] to the norm of each sequence's last sum, [B, C]."""
    shapes = [list(getattr(array, "shape", ())) for array in (x, residual)]
    if len(shapes[0]) != 3 or shapes[0][1] == 0 or shapes[0] != shapes[1]:
        raise ArgumentError(
            f"x and residual: expected one shape [B, T, C] with T above 0, found {shapes[0]} and {shapes[1]}"
        )
    return rwkv_ops.add_layer_norm(x[:, -1], residual[:, -1], weight, bias, epsilon=eps)[1]


def add_layer_norm_cmix_mix_f16(
    x: Any, residual: Any, shift_state: Any, weight: Any, bias: Any, x_k: Any, eps: float = 1e-5
) -> list[Any]:
    """The sum and its mix. Updates `shift_state`."""
    total, mixed = rwkv_ops.token_shift(x, weight, bias, shift_state, [x_k], residual=residual, epsilon=eps)
    return [total, *mixed]


def add_layer_norm_tmix_mix6_f16(
    x: Any,
    residual: Any,
    shift_state: Any,
    weight: Any,
    bias: Any,
    x_r: Any,
    x_w: Any,
    x_k: Any,
    x_v: Any,
    x_a: Any,
    x_g: Any,
    eps: float = 1e-5,
) -> list[Any]:
    """The sum and its six mixes. Updates `shift_state`."""
    mixes = [x_r, x_w, x_k, x_v, x_a, x_g]
    total, mixed = rwkv_ops.token_shift(x, weight, bias, shift_state, mixes, residual=residual, epsilon=eps)
    return [total, *mixed]


def linear_f16(x: Any, weight: Any) -> Any:
    """With `weight` [K, N]."""
    return products([Product(x, weight)], order="in_out")[0]


def linear_f16_orig(x: Any, weight: Any) -> Any:
    """With `weight` [N, K], as all functions below."""
    return products([Product(x, weight)])[0]


def linear_t_act_f16(x: Any, weight: Any, act: int) -> Any:
    """`act` 1 applies tanh to `x`, and 2 the sigmoid."""
    before: Literal["tanh", "sigmoid"] = "tanh" if whole_number("act", act, 1, 2) == 1 else "sigmoid"
    return products([Product(x, weight, before)])[0]


def linear_t_vres_f16(x: Any, weight: Any, v: Any, v_first: Any, v0: Any) -> Any:
    return products([Product(x, weight, value=v, first_value=v_first, gate_bias=v0)])[0]


def linear_wag_rank_in_f16(xw: Any, xa: Any, xg: Any, w1: Any, a1: Any, g1: Any) -> list[Any]:
    return products([Product(xw, w1), Product(xa, a1), Product(xg, g1)])


def linear_wagv_rank_in_f16(
    xw: Any, xa: Any, xg: Any, xv: Any, w1: Any, a1: Any, g1: Any, v1: Any
) -> list[Any]:
    return products([Product(xw, w1), Product(xa, a1), Product(xg, g1), Product(xv, v1)])


def linear_wag_rank_out_f16(hw: Any, ha: Any, hg: Any, w2: Any, a2: Any, g2: Any) -> list[Any]:
    return products([Product(hw, w2, "tanh"), Product(ha, a2), Product(hg, g2, "sigmoid")])


def linear_wagv_rank_out_f16(
    hw: Any, ha: Any, hg: Any, hv: Any, w2: Any, a2: Any, g2: Any, v2: Any, v: Any, v_first: Any, v0: Any
) -> list[Any]:
    gated = Product(hv, v2, value=v, first_value=v_first, gate_bias=v0)
    return products([Product(hw, w2, "tanh"), Product(ha, a2), Product(hg, g2, "sigmoid"), gated])


def _tuned(function: Callable[..., Any], *tuning: str) -> Callable[..., Any]:
    """`function`, with further arguments that are ignored."""
    own = len(inspect.signature(function).parameters)

    def variant(*arguments: Any, **named: Any) -> Any:
        kept = arguments[:own] + arguments[own + len(tuning) :]  # Any beyond those are the caller's mistake.
        return function(*kept, **{name: value for name, value in named.items() if name not in tuning})

    variant.__doc__ = f"`{function.__name__}`, which also takes and ignores {', '.join(tuning)}."
    return variant


layer_norm_f16_small = layer_norm_f16
layer_norm_f16_small512 = layer_norm_f16
add_layer_norm_cmix_mix_f16_scalar_stats = add_layer_norm_cmix_mix_f16
add_layer_norm_cmix_mix_f16_cfg = _tuned(add_layer_norm_cmix_mix_f16, "threads")
add_layer_norm_tmix_mix6_f16_scalar_stats = add_layer_norm_tmix_mix6_f16
add_layer_norm_tmix_mix6_f16_cfg = _tuned(add_layer_norm_tmix_mix6_f16, "threads")

linear_f16_lt = linear_f16
linear_f16_m1_splitk = linear_f16
linear_f16_m1_splitk_cfg = _tuned(linear_f16, "chunk_k")
linear_f16_m1_splitk_tile = _tuned(linear_f16, "chunk_k", "tile_cols")
linear_f16_m1_splitk_warpred_tile = _tuned(linear_f16, "chunk_k", "tile_cols")
linear_f16_rows_splitk = _tuned(linear_f16, "chunk_k")

linear_f16_orig_lt = linear_f16_orig
linear_f16_orig_lt_cfg = _tuned(linear_f16_orig, "workspace_mb", "algo_index")
linear_t_f16 = linear_f16_orig
linear_orig_wmma16_f16 = linear_f16_orig
linear_orig_rows_f16 = _tuned(linear_f16_orig, "row_tile", "out_tile")
linear_orig_rows_cfg_f16 = _tuned(linear_f16_orig, "threads", "row_tile", "out_tile")
linear_orig_rows_exact_f16 = _tuned(linear_f16_orig, "threads", "out_tile", "use4")

__all__ = [
    "add_f16",
    "add_last_layer_norm_f16",
    "add_layer_norm_cmix_mix_f16",
    "add_layer_norm_cmix_mix_f16_cfg",
    "add_layer_norm_cmix_mix_f16_scalar_stats",
    "add_layer_norm_f16",
    "add_layer_norm_tmix_mix6_f16",
    "add_layer_norm_tmix_mix6_f16_cfg",
    "add_layer_norm_tmix_mix6_f16_scalar_stats",
    "advance_i32",
    "emb_ln0_bf16_to_f16",
    "layer_norm_f16",
    "layer_norm_f16_small",
    "layer_norm_f16_small512",
    "linear_f16",
    "linear_f16_lt",
    "linear_f16_m1_splitk",
    "linear_f16_m1_splitk_cfg",
    "linear_f16_m1_splitk_tile",
    "linear_f16_m1_splitk_warpred_tile",
    "linear_f16_orig",
    "linear_f16_orig_lt",
    "linear_f16_orig_lt_cfg",
    "linear_f16_rows_splitk",
    "linear_orig_rows_cfg_f16",
    "linear_orig_rows_exact_f16",
    "linear_orig_rows_f16",
    "linear_orig_wmma16_f16",
    "linear_t_act_f16",
    "linear_t_f16",
    "linear_t_vres_f16",
    "linear_wag_rank_in_f16",
    "linear_wag_rank_out_f16",
    "linear_wagv_rank_in_f16",
    "linear_wagv_rank_out_f16",
]
