"""Every operator behind one interface, with its formula in NumPy, so that one test covers them all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import halfbyte
import kv_oracle
import svdq_layers
from accuracy import DTYPES, INT8_TOLERANCE, TOLERANCE
from halfbyte import _arrays, rwkv_ops, svdq
from halfbyte.compat import albatross
from packers import compressed, random_layer
from svdq_layers import gelu, random_plain, wide
from test_products import pack
from test_rwkv_ops import PARAMETERS, TOKENS, gated, norm, recur, shifted, sigmoid


class Case:
    """Where an operator runs, and on how many rows. `pick` takes one of several sizes or options."""

    def __init__(self, device, dtype, rows, pick):
        self.device, self.dtype, self.rows, self.pick = device, dtype, rows, pick
        self.tolerance = TOLERANCE[dtype]
        self.rng = np.random.default_rng(rows)
        self.torch = None
        if device == "cuda":
            self.torch = pytest.importorskip("torch")
            if not self.torch.cuda.is_available():
                pytest.skip("this PyTorch has no CUDA")

    def width(self, multiple=1):
        return multiple * self.pick(range(1, 600 // multiple))

    def normal(self, *shape, scale=1.0, dtype=None):
        values = self.rng.standard_normal(shape, np.float32) * np.float32(scale)
        return values.astype(DTYPES[dtype or self.dtype])

    def any_type(self):
        return self.pick(list(DTYPES))

    def input_type(self):
        """For an array that on a GPU must have the type of the inputs."""
        return self.any_type() if self.device == "cpu" else self.dtype

    def put(self, array):
        """A copy on the device."""
        if self.torch is None:
            return array.copy()
        if array.dtype == ml_dtypes.bfloat16:
            return self.put(array.astype(np.float32)).bfloat16()
        return self.torch.from_numpy(array.copy()).to(self.device)


def get(array):
    return _arrays.library_of(array).to_numpy(array).copy()


@dataclass
class Operator:
    """Maps matrices of `widths` columns to a list of arrays. The first has a row for each of theirs."""

    widths: list
    run: Callable
    exact: Callable  # The same from float64 matrices, after a run.
    tolerance: float  # Of the relative L2 error.
    decode: Callable = list  # From results on the host to what `exact` gives.
    rounding: Callable = np.zeros_like  # How far from the first of those a code may lie.
    alignment: int = 1  # What the rows of a view must start on, in elements.

    def inputs(self, case):
        return [case.normal(case.rows, width) for width in self.widths]

    def values(self, results):
        return [wide(array) for array in self.decode([get(result) for result in results])]

    def check(self, inputs, results):
        """The operators keep the size of their inputs. The few elements of a small result may cancel, and
        their errors scatter more."""
        expected = self.exact(*map(wide, inputs))
        for found, exact in zip(self.values(results), expected, strict=True):
            assert found.shape == exact.shape
            error = np.maximum(abs(found - exact) - (self.rounding(exact) if exact is expected[0] else 0), 0)
            size = max(1, np.linalg.norm(exact) / max(exact.size, 1) ** 0.5)
            assert np.linalg.norm(error) <= self.tolerance * size * (exact.size**0.5 + 3)
            assert (error <= 10 * self.tolerance * np.maximum(size, abs(exact))).all()


def linear(case, activations):
    pick, inputs = case.pick, case.width()
    source = random_layer(
        case.width(),
        inputs,
        pick([4, 2, 3, 8]),
        pick([128, -1, 7, 16, 32, 48, 64]),
        symmetric=pick([False, True]),
        shuffled=pick([False, True]),
        dtype=DTYPES[pick(["float16", "bfloat16"])],
    )
    source.scales = (wide(source.scales) * 2 / inputs**0.5).astype(source.scales.dtype)
    tensors, config = compressed(source)
    bias = case.normal(len(source.codes), dtype=case.any_type())
    layer = halfbyte.Linear.from_checkpoint(tensors | {"bias": bias}, config, case.device, activations)
    tolerance = INT8_TOLERANCE if (case.device, activations) == ("cpu", "auto") else case.tolerance
    return Operator([inputs], lambda x: [layer(x)], lambda x: [x @ source.weight().T + wide(bias)], tolerance)


def w8a8(case):
    codes = case.rng.integers(-127, 128, (case.width(), case.width()), np.int8)
    scales = np.float32(case.rng.uniform(0.5, 1.5, (len(codes), 1)) / 74 / codes.shape[1] ** 0.5)
    config = {"quant_method": "compressed-tensors", "config_groups": {"W8A8": ["Linear"]}}
    layer = halfbyte.Linear.from_checkpoint({"weight": codes, "weight_scale": scales}, config, case.device)
    return Operator(
        [codes.shape[1]], lambda x: [layer(x)], lambda x: [x @ (codes * scales).T], INT8_TOLERANCE
    )


# Against unquantized activations.
ROUTE_TOLERANCE = {"float": 1e-2, "int8": INT8_TOLERANCE, "fp8": 5e-2, "int4": 0.15}


def code_values(kind, codes, scales, width):
    if kind in ("int8", "e4m3"):
        return wide(codes.view(np.int8 if kind == "int8" else ml_dtypes.float8_e4m3fn)) * scales
    fields = np.stack((codes & 15, codes >> 4), -1).reshape(len(codes), 2 * codes.shape[1])
    table = {"int4": (np.arange(16) ^ 8) - 8, "uint4": np.arange(16), "e2m1": svdq_layers.E2M1}[kind]
    return (table[fields] * scales.repeat(16 if kind == "e2m1" else 64, axis=1))[:, :width]


def svdq_layer(case, route, outputs, inputs, kind="int4", **options):
    dtype = DTYPES[case.pick(["float16", "bfloat16"]) if case.dtype == "float32" else case.dtype]
    rank = 0 if kind == "w8a8" else case.pick([32, 0, 5, 16, 72])
    plain = random_plain(outputs, inputs, rank, kind, **{"dtype": dtype} | options)
    return plain, plain.layer(case.device, route, dtype=plain.bias.dtype.type)


def svdq_linear(case, route, kind="int4"):
    plain, layer = svdq_layer(case, route, case.width(2), case.width(), kind)
    name = case.pick([None, "gelu", "silu", "glu"])
    ending = {
        None: lambda z: z,
        "gelu": gelu,
        "silu": lambda z: z * sigmoid(z),
        "glu": lambda z: z[:, 0::2] * gelu(z[:, 1::2]),
    }[name]

    def exact(x):
        if route != "int4":
            return [ending(plain(x))]
        # From the layer's own codes, since their noise would hide a lost column.
        codes = layer.quantize(case.put(x.astype(DTYPES[case.dtype])))
        seen = code_values(codes.type, get(codes.codes), get(codes.scales), layer.in_features)
        branch = x @ wide(plain.down).T @ wide(plain.up).T
        return [ending(seen * wide(plain.smooth) @ plain.residual().T + wide(plain.bias) + branch)]

    tolerance = ROUTE_TOLERANCE["float" if route == "int4" else layer.activations]
    tolerance *= 2 if name == "glu" else 1  # Both factors have the error.
    return Operator([layer.in_features], lambda x: [layer(x, nonlinearity=name)], exact, tolerance)


def svdq_mlp(case, route):
    first, fc1 = svdq_layer(case, route, case.width(), case.width())
    second, fc2 = svdq_layer(
        case, route, case.width(), fc1.out_features, shifted=True, dtype=first.bias.dtype.type, seed=1
    )
    mlp, tolerance = svdq.SvdqMlp(fc1, fc2), 2 * ROUTE_TOLERANCE[fc1.activations]  # Once for each layer.
    return Operator([fc1.in_features], lambda x: [mlp(x)], lambda x: [second(gelu(first(x)))], tolerance)


def rotated_heads(case):
    plain, layer = svdq_layer(case, "auto", 384 * case.pick([1, 2]), case.width())
    heads = svdq_layers.random_heads(case.pick([1, max(case.rows, 1)]))
    stage = svdq.RotatedHeads(*map(case.put, heads))
    return Operator(
        [layer.in_features],
        lambda x: [layer(x, stage=stage)],
        lambda x: [svdq_layers.rotated(plain(x), *heads) if len(x) else plain(x)],
        ROUTE_TOLERANCE[layer.activations],
    )


def linear_attention(case):
    heads = case.pick([1, 2, 5])
    plain, layer = svdq_layer(case, "float", 96 * heads, case.width())

    def exact(x):
        z = plain(x)
        q = np.maximum(z[:, : 32 * heads], 0).reshape(len(x), heads, 32).swapaxes(0, 1)
        k, v = z[:, 32 * heads :].reshape(len(x), heads, 2, 32).transpose(2, 1, 0, 3)
        weights = q @ np.maximum(k, 0).swapaxes(1, 2)
        out = weights / (weights.sum(-1, keepdims=True) + 1e-6) @ v
        return [out.swapaxes(0, 1).reshape(len(x), 32 * heads)]

    stage = svdq.LinearAttention()
    return Operator([layer.in_features], lambda x: [layer(x, stage=stage)], exact, ROUTE_TOLERANCE["float"])


def quantizer(case, kind):
    width, shift = case.width(), 6.0 if kind == "uint4" else 0.0
    smooth = np.float32(case.rng.uniform(1, 2, width))
    down = case.normal(case.pick([32, 1, 20]), width, scale=width**-0.5, dtype=case.input_type())
    arrays = {"smooth": case.put(smooth), "down": case.put(down)}

    def run(x):
        codes = svdq.quantize_activations(x, kind, shift=shift, **arrays)
        return [codes.codes, codes.scales, codes.low_rank]

    def half_a_step(values):
        if kind == "e4m3":
            return abs(values) / 16 + abs(values).max(1, keepdims=True) / 448 / 2**10
        group, parts = {"int4": (64, 14), "uint4": (64, 30), "e2m1": (16, 6), "int8": (width, 254)}[kind]
        largest = np.maximum.reduceat(abs(values), np.arange(0, width, group), axis=1)
        half = largest.repeat(group, axis=1)[:, :width] / parts
        # The scale of E2M1 is rounded to E4M3 after the codes have been chosen.
        return half + (kind == "e2m1") * ((abs(values) + half) / 16 + 6 * 2.0**-10)

    return Operator(
        [width],
        run,
        lambda x: [(x + shift) / smooth, x @ wide(down).T],
        case.tolerance,
        lambda results: [code_values(kind, *results[:2], width), results[2]],
        half_a_step,
    )


def attention(case, bits):
    pick, bits = case.pick, bits or 8 * np.dtype(DTYPES[case.dtype]).itemsize
    size = pick([64, 96, 128, 256] + [2, 10, 80] * (case.device == "cpu"))
    heads, group = pick([2, 1, 3]), pick([2, 1, 5])
    frequencies = pick([kv_oracle.frequencies_of(size), None])
    options = {"key_bits": bits, "value_bits": bits, "rope_frequencies": frequencies}
    cache = halfbyte.KvCache(1, heads, size, dtype=case.dtype, device=case.device, **options)
    past = pick([0, 1, 63, 200])
    cache.append(*case.normal(2, past, heads, size))

    def split(x):
        return x.reshape(len(x), x.shape[1] // size, size)

    def run(*inputs):
        cache.crop(past)
        return [cache.append_and_attend(*map(split, inputs)).reshape(inputs[0].shape)]

    def exact(queries, keys, values):
        if not len(queries):
            return [queries]
        stored = cache.dequantize(0)
        given = kv_oracle.rotate(split(keys), frequencies, past), split(values)
        for kept, rows in zip(stored, given, strict=True):
            error = np.linalg.norm(kept[past:] - rows) / max(np.linalg.norm(rows), 1)
            assert error <= max(3 * 2.0**-bits, case.tolerance)
        return [kv_oracle.attention(split(queries), *stored, frequencies).reshape(queries.shape)]

    # The query, the probabilities and the output are each rounded.
    widths = [group * heads * size, heads * size, heads * size]
    return Operator(widths, run, exact, 2 * case.tolerance, alignment=1 if case.device == "cpu" else 2)


def matmul(case):
    k, n, bits = case.width(), case.width(), case.pick([8, 4])
    per, along = case.pick(["column", "row", "group"]), case.pick(["n", "k"])
    table = {"column": (n,), "row": (k,), "group": (3, n)}[per]
    codes, groups = case.rng.integers(0, 2**bits, (k, n)), case.rng.integers(0, 3, k, np.int32)
    scales = case.normal(*table, scale=2 / 2**bits / k**0.5, dtype=case.any_type())
    zeros = case.rng.uniform(0, 2**bits, table).astype(DTYPES[case.any_type()])
    spread = {"column": np.s_[None], "row": np.s_[:, None], "group": groups}[per]
    weight = wide(scales)[spread] * (codes - wide(zeros)[spread])
    words = pack(codes, bits, -1 if along == "n" else -2, case.pick([np.uint8, np.int32]))
    arrays = [case.put(array) for array in (words, scales, zeros)]
    options = {"scales_per": per, "bits": bits, "packed_along": along}
    options["g_idx"] = case.put(groups) if per == "group" else None

    def run(x):
        out = _arrays.library_of(x).empty(x, (len(x), n), case.dtype)
        return [halfbyte.quantized_matmul(x, *arrays, out=out, **options)]

    return Operator([k], run, lambda x: [x @ weight], case.tolerance)


def vectors(case, count, width):
    """Of any types: on the device, and in float64."""
    arrays = [case.normal(width, dtype=case.any_type()) for _ in range(count)]
    return [case.put(array) for array in arrays], [wide(array) for array in arrays]


def renewed(state):
    """A copy for a call to update, made in a way that a graph can capture."""
    return state.copy() if isinstance(state, np.ndarray) else state.clone()


def add(case):
    width = case.width()
    return Operator([width] * 2, lambda *x: [albatross.add_f16(*x)], lambda x, y: [x + y], case.tolerance)


def layer_norm(case):
    width = case.width()
    placed, exact = vectors(case, 2, width)
    return Operator(
        [width] * 2,
        lambda *inputs: rwkv_ops.add_layer_norm(*inputs, *placed)[::-1],
        lambda x, residual: [norm(x + residual, *exact), x + residual],
        case.tolerance,
    )


def token_shift(case):
    width = case.width()
    placed, exact = vectors(case, 2 + case.pick([6, 1, 3]), width)
    before = case.normal(1, width, dtype=case.pick([case.dtype, "float32"]))
    start = case.put(before)

    def run(x, residual):
        shift = renewed(start)
        total, mixed = rwkv_ops.token_shift(x, *placed[:2], shift, placed[2:], residual=residual)
        return [*mixed, total, shift]

    def formula(x, residual):
        shift = wide(before)
        if not len(x):
            return [x] * (len(exact) - 1) + [shift]
        total, *mixed = (rows[0] for rows in shifted(x[None], residual[None], shift, *exact, eps=1e-5))
        return [*mixed, total, shift]

    return Operator([width] * 2, run, formula, case.tolerance)


def products(case, order):
    inputs, outputs, rank = case.width(), case.width(), case.width()
    weights = [case.normal(n, inputs, scale=inputs**-0.5, dtype=case.input_type()) for n in (outputs, rank)]
    placed = [case.put(weight if order == "out_in" else weight.T) for weight in weights]
    (gate_bias,), (exact_bias,) = vectors(case, 1, outputs)

    def run(x, value, first):
        items = [
            rwkv_ops.Product(x, placed[0], value=value, first_value=first, gate_bias=gate_bias),
            rwkv_ops.Product(x, placed[1], "sigmoid", "tanh"),
        ]
        return rwkv_ops.products(items, order=order)

    def exact(x, value, first):
        return [
            gated(x, wide(weights[0]), value, first, exact_bias),
            np.tanh(sigmoid(x) @ wide(weights[1]).T),
        ]

    return Operator([inputs, outputs, outputs], run, exact, case.tolerance)


def update_state(case):
    heads = case.pick([2, 1, 3])
    parameters = {name: case.normal(64 * heads, dtype="float32") for name in PARAMETERS}
    placed = {name: case.put(array) for name, array in parameters.items()}
    state_type = "float32" if case.dtype == "float32" else case.pick(["float32", "float16"])
    before = case.normal(1, heads, 64, 64, dtype=state_type)
    start = case.put(before)

    def run(*tokens):
        state = renewed(start)
        return [rwkv_ops.update_state(state, **dict(zip(TOKENS, tokens, strict=True)), **placed), state]

    def exact(*tokens):
        out, state = recur(wide(before[0]), tokens, parameters) if case.rows else (tokens[0], before[0])
        return [out, state[None]]

    return Operator([64 * heads] * 6, run, exact, case.tolerance, alignment=1 if case.device == "cpu" else 8)


def channel_mix(case, weights):
    outputs, inputs = case.width(), case.width(2)
    codes = case.rng.integers(-8, 8, (outputs, inputs))
    codes[:, ::32], codes[:, 1::32] = -8, 7  # On the grid, so that rounding changes nothing.
    weight = codes * 2.0 ** -round(np.log2(6 * inputs**0.5))
    options = {"dtype": case.dtype} if case.device == "cuda" else {}
    mix = rwkv_ops.ChannelMix(weight.astype(DTYPES[case.any_type()]), case.device, weights=weights, **options)
    return Operator(
        [inputs, outputs],
        lambda hidden, residual: [mix(hidden, residual)],
        lambda hidden, residual: [residual + np.maximum(hidden, 0) ** 2 @ weight.T],
        case.tolerance,
    )


OPERATORS = {
    **{f"linear-{route}": partial(linear, activations=route) for route in ("float", "auto")},
    "w8a8": w8a8,
    **{f"svdq-{route}": partial(svdq_linear, route=route) for route in ("float", "auto", "int4")},
    **{f"nvfp4-{route}": partial(svdq_linear, route=route, kind="nvfp4") for route in ("auto", "int4")},
    "svdq-w8a8": partial(svdq_linear, route="auto", kind="w8a8"),
    **{f"mlp-{route}": partial(svdq_mlp, route=route) for route in ("auto", "int4")},
    "rotated-heads": rotated_heads,
    "linear-attention": linear_attention,
    **{
        f"quantize-{kind}": partial(quantizer, kind=kind)
        for kind in ("int4", "uint4", "e2m1", "int8", "e4m3")
    },
    **{f"attention-{bits or 'float'}": partial(attention, bits=bits) for bits in (None, 8, 4)},
    "matmul": matmul,
    "add": add,
    "layer-norm": layer_norm,
    "token-shift": token_shift,
    **{f"products-{order}": partial(products, order=order) for order in ("out_in", "in_out")},
    "update-state": update_state,
    **{
        f"channel-mix-{weights or 'float'}": partial(channel_mix, weights=weights)
        for weights in (None, "int4")
    },
}


def each_operator(*left_out):
    """Parametrizes `build`, but for the operators whose names start with one of these."""
    names = [name for name in OPERATORS if not name.startswith(left_out)]
    return pytest.mark.parametrize("build", [OPERATORS[name] for name in names], ids=names)
