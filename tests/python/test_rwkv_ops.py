"""halfbyte.rwkv_ops, and Albatross's entry points against their formulas."""

import ml_dtypes
import numpy as np
import pytest

from accuracy import TOLERANCE, relative_error
from halfbyte import ArgumentError, rwkv_ops
from halfbyte.compat import albatross
from halfbyte.rwkv_ops import Batch, ChannelMix, Product

C = 72
TOKENS = ("receptance", "decay", "key", "value", "rate", "gate")
PARAMETERS = ("w0", "a0", "k_k", "k_a", "r_k", "norm_weight", "norm_bias")


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def norm(x, weight, bias, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def randoms(*shapes, dtype=np.float32):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def shifted(x, residual, shift, weight, bias, *mixes, eps):
    u = norm(x + residual, weight, bias, eps)
    previous = np.concatenate([shift[:, None], u[:, :-1]], 1)
    shift[:] = u[:, -1]
    return [x + residual, *(u + (previous - u) * mix for mix in mixes)]


def gated(x, weight, v, v_first, v0):
    return v + (v_first - v) * sigmoid(v0 + x @ weight.T)


def rank_out(hw, ha, hg, w2, a2, g2):
    return [np.tanh(hw) @ w2.T, ha @ a2.T, sigmoid(hg) @ g2.T]


X, V = (2, 3, C), (C,)
RANKS = (8, 16, 40, 5)
DOWN, UP, HIDDEN = [(r, C) for r in RANKS], [(C, r) for r in RANKS], [(2, 3, r) for r in RANKS]

# The shapes of a family's arrays, its formula, and the trailing arguments of each of its names.
FAMILIES = [
    ([X, X], np.add, {"add_f16": ()}),
    ([X, V, V], norm, {"layer_norm_f16": (), "layer_norm_f16_small": (), "layer_norm_f16_small512": ()}),
    ([X, X, V, V], lambda x, r, w, b: [x + r, norm(x + r, w, b, 0.5)], {"add_layer_norm_f16": (0.5,)}),
    ([X, X, V, V], lambda x, r, w, b: norm(x + r, w, b)[:, -1], {"add_last_layer_norm_f16": ()}),
    *[
        (
            [X, X, (2, C), V, V, *[V] * count],
            lambda *arrays: shifted(*arrays, eps=0.5),
            {name: (0.5,), f"{name}_scalar_stats": (0.5,), f"{name}_cfg": (0.5, 256)},
        )
        for name, count in (("add_layer_norm_cmix_mix_f16", 1), ("add_layer_norm_tmix_mix6_f16", 6))
    ],
    (
        [X, (C, 50)],
        np.matmul,
        {
            "linear_f16": (),
            "linear_f16_lt": (),
            "linear_f16_m1_splitk": (),
            "linear_f16_m1_splitk_cfg": (64,),
            "linear_f16_m1_splitk_tile": (64, 128),
            "linear_f16_m1_splitk_warpred_tile": (64, 128),
            "linear_f16_rows_splitk": (64,),
        },
    ),
    (
        [X, (50, C)],
        lambda x, w: x @ w.T,
        {
            "linear_f16_orig": (),
            "linear_f16_orig_lt": (),
            "linear_f16_orig_lt_cfg": (32, 1),
            "linear_t_f16": (),
            "linear_orig_wmma16_f16": (),
            "linear_orig_rows_f16": (2, 4),
            "linear_orig_rows_cfg_f16": (64, 2, 4),
            "linear_orig_rows_exact_f16": (64, 2, True),
        },
    ),
    ([X, (50, C)], lambda x, w: np.tanh(x) @ w.T, {"linear_t_act_f16": (1,)}),
    ([X, (50, C)], lambda x, w: sigmoid(x) @ w.T, {"linear_t_act_f16": (2,)}),
    ([HIDDEN[0], UP[0], X, X, V], gated, {"linear_t_vres_f16": ()}),
    ([X] * 3 + DOWN[:3], lambda *a: [a[i] @ a[3 + i].T for i in range(3)], {"linear_wag_rank_in_f16": ()}),
    ([X] * 4 + DOWN, lambda *a: [a[i] @ a[4 + i].T for i in range(4)], {"linear_wagv_rank_in_f16": ()}),
    (HIDDEN[:3] + UP[:3], rank_out, {"linear_wag_rank_out_f16": ()}),
    (
        [*HIDDEN, *UP, X, X, V],
        lambda *a: [*rank_out(*a[:3], *a[4:7]), gated(a[3], *a[7:])],
        {"linear_wagv_rank_out_f16": ()},
    ),
]
CASES = [
    pytest.param(name, shapes, formula, trailing, id=name)
    for shapes, formula, names in FAMILIES
    for name, trailing in names.items()
]


@pytest.fixture(params=[("cpu", "numpy"), ("cpu", "torch"), ("cuda", "torch")], ids="-".join)
def place(request):
    """Turns a NumPy array into one of a library and a device."""
    device, library = request.param
    if library == "numpy":
        return np.copy
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return lambda array: torch.tensor(array, device=device)


def host(array):
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


@pytest.mark.parametrize(("name", "shapes", "formula", "trailing"), CASES)
def test_albatross_function_computes_its_formula(place, name, shapes, formula, trailing):
    arrays = randoms(*shapes, dtype=np.float16)
    exact, placed = [array.astype(np.float64) for array in arrays], [place(array) for array in arrays]
    found, expected = getattr(albatross, name)(*placed, *trailing), formula(*exact)
    if not isinstance(expected, list):
        found, expected = [found], [expected]
    # The arguments too: the shift state must have changed, and nothing else.
    for result, wanted in zip([*found, *placed], [*expected, *exact], strict=True):
        assert (type(result), result.dtype) == (type(placed[0]), placed[0].dtype)
        assert relative_error(host(result), wanted) < TOLERANCE["float16"]


def test_every_albatross_name_is_tested():
    tested = {case.values[0] for case in CASES} | {"advance_i32", "emb_ln0_bf16_to_f16"}
    assert tested == set(albatross.__all__)
    assert len(tested) == 35


def test_albatross_counters_advance_in_place(place):
    counters = place(np.array([0, 5, 2**31 - 1], np.int32))
    albatross.advance_i32(counters, 3)
    assert host(counters).tolist() == [3, 8, 2 - 2**31]


def test_albatross_embedding_becomes_float16():
    arrays = randoms((9, C), V, V, dtype=ml_dtypes.bfloat16)
    found = albatross.emb_ln0_bf16_to_f16(*arrays)
    assert found.dtype == np.float16
    assert relative_error(found, norm(*(a.astype(np.float64) for a in arrays))) < TOLERANCE["float16"]


def test_tuning_arguments_may_be_named_but_not_exceeded():
    x, weight = randoms(X, (C, 4))
    np.testing.assert_array_equal(
        albatross.linear_f16_rows_splitk(x, weight, chunk_k=64), albatross.linear_f16(x, weight)
    )
    with pytest.raises(TypeError):
        albatross.linear_f16_rows_splitk(x, weight, 64, 64)


def test_indices_embed_tokens():
    table, weight, bias = randoms((9, C), (1, 1, C), V)
    found = rwkv_ops.layer_norm(table, weight, bias, indices=np.array([8, 0, 8], np.int32))
    assert relative_error(found, norm(table[[8, 0, 8]], weight[0, 0], bias)) < TOLERANCE["float32"]


def recur(state, tokens, parameters):
    """One sequence, in the matrix form of the recurrence. Returns the outputs and the last state."""
    w0, a0, k_k, k_a, r_k, weight, bias = (
        parameters[name].reshape(-1, 64).astype(float) for name in PARAMETERS
    )
    outs = []
    for r, d, key, v, rate, g in zip(
        *(array.reshape(len(array), -1, 64).astype(float) for array in tokens), strict=True
    ):
        w, a = np.exp(-np.exp(-0.5) * sigmoid(w0 + d)), sigmoid(a0 + rate)
        n = key * k_k / np.linalg.norm(key * k_k, axis=-1, keepdims=True)
        k = key * (1 + (a - 1) * k_a)
        transition = np.eye(64) * w[:, None] - n[:, :, None] * (n * a)[:, None]
        state = state @ transition + v[:, :, None] * k[:, None]
        y = norm(np.einsum("hvk,hk->hv", state, r), weight, bias, 64e-5)
        outs.append(((y + (r * k * r_k).sum(-1, keepdims=True) * v) * g).ravel())
    return np.array(outs), state


def test_uneven_sequences_update_their_own_slots(place):
    tokens = randoms(*[(19, 128)] * 6, dtype=np.float16)
    *vectors, start, initial = randoms(*[(128,)] * 7, (3, 2, 64, 64), (2, 64, 64))
    parameters = dict(zip(PARAMETERS, vectors, strict=True))
    state = place(start)
    out = rwkv_ops.update_state(
        state,
        **{
            name: place(array)
            for name, array in (dict(zip(TOKENS, tokens, strict=True)) | parameters).items()
        },
        batch=Batch(*(place(np.array(values, np.int32)) for values in ([0, 16, 19], [2, 0], [20, 3]))),
        initial_state=place(initial),
    )
    for rows, slot, first in ((slice(0, 16), 2, start[2]), (slice(16, 19), 0, initial)):
        expected, last = recur(first, [array[rows] for array in tokens], parameters)
        assert relative_error(host(out)[rows], expected) < TOLERANCE["float16"]
        assert relative_error(host(state)[slot], last) < TOLERANCE["float32"]
    np.testing.assert_array_equal(host(state)[1], start[1])


# Rounding a normal distribution in groups costs about 0.7% at 8 bits, and 10% at 4.
@pytest.mark.parametrize(
    ("weights", "least", "most"), [(None, 0, 1e-3), ("int8", 2e-3, 1e-2), ("int4", 0.03, 0.13)]
)
@pytest.mark.parametrize("rows", [2, 9])
def test_channel_mix(device, weights, least, most, rows):
    weight, hidden, residual = randoms((C, 256), (rows, 256), (rows, C), dtype=np.float16)
    mix = ChannelMix(weight, device, weights=weights)
    expected = residual + np.maximum(hidden.astype(float), 0) ** 2 @ weight.T.astype(float)
    assert least < relative_error(mix(hidden, residual), expected) < most
    assert hidden.min() < 0
    assert mix.kernel(rows).endswith("sparse") == (device == "cpu" or rows <= 4)


def test_no_rows_give_no_rows():
    x, weight, shift, matrix = randoms((0, C), V, (1, C), (5, C))
    assert rwkv_ops.layer_norm(x, weight, weight).shape == (0, C)
    assert rwkv_ops.token_shift(x, weight, weight, shift, [weight])[1][0].shape == (0, C)
    assert rwkv_ops.products([Product(x, matrix)])[0].shape == ChannelMix(matrix)(x).shape == (0, 5)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x, v, s: rwkv_ops.layer_norm(x, v[:5], v), r"weight: expected shape \[72\], found \[5\]"),
        (
            lambda x, v, s: rwkv_ops.layer_norm(x.astype(float), v, v),
            "x: expected float32 or .*, found float64",
        ),
        (lambda x, v, s: rwkv_ops.layer_norm(x, None, v), "weight: expected shape"),
        (
            lambda x, v, s: rwkv_ops.layer_norm(x, v, v, epsilon=-1),
            "epsilon: expected a finite value of at least 0",
        ),
        (
            lambda x, v, s: rwkv_ops.layer_norm(s, v, v, indices=np.array([2], np.int32)),
            "indices: expected 0 to 1, found 2",
        ),
        (
            lambda x, v, s: rwkv_ops.add_layer_norm(x, x.reshape(3, 2, C), v, v),
            r"residual: expected shape \[2, 3, 72\]",
        ),
        (lambda x, v, s: rwkv_ops.token_shift(x, v, v, s, [v] * 7), "mixes: expected 1 to 6, found 7"),
        (lambda x, v, s: rwkv_ops.token_shift(x, v, v, s[:1], [v]), "sequences: .* the 1 slots, found 2"),
        (lambda x, v, s: rwkv_ops.token_shift(x, v, v, s, [s[0]]), "shift: .* an overlap with mixes"),
        (
            lambda x, v, s: rwkv_ops.token_shift(x, v, v, np.broadcast_to(v, (2, C)), [v]),
            "shift: expected a writable",
        ),
        (lambda x, v, s: rwkv_ops.products([]), "products: expected 1 to 4"),
        (
            lambda x, v, s: rwkv_ops.products([Product(x, v)]),
            r"weight: expected a matrix, found shape \[72\]",
        ),
        (
            lambda x, v, s: rwkv_ops.products([Product(x, s, "relu")]),
            "before: expected None or tanh or sigmoid",
        ),
        (lambda x, v, s: rwkv_ops.products([Product(x, s, gate_bias=v)]), "value: expected shape"),
        (lambda x, v, s: ChannelMix(s, weights="int2"), "weights: expected None or int8 or int4"),
        (lambda x, v, s: ChannelMix(v, weights="int8"), "weight: expected shape"),
        (lambda x, v, s: albatross.add_last_layer_norm_f16(s, s, v, v), "x and residual: expected one shape"),
        (lambda x, v, s: albatross.linear_t_act_f16(x, s, 3), "act: expected a whole number from 1 to 2"),
    ],
)
def test_wrong_arguments_are_named(action, message):
    with pytest.raises(ArgumentError, match=message):
        action(*randoms(X, V, (2, C)))
