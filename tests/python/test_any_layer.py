"""Linear layers and experts of any format, size and routing, element by element against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import float_layers
import packers
from accuracy import DTYPES, INT8_TOLERANCE, TOLERANCE
from halfbyte import Experts, Linear
from test_experts import activate

MORE = settings(max_examples=4 * settings.default.max_examples)
ROWS = st.sampled_from([0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 130])
SEEDS = st.integers(0, 2**16)
FORMATS = [*float_layers.FORMATS, *["gptq", "awq", "compressed"] * 3]

# An error is a sum of independent roundings. A tolerance is at least three of their standard deviations.
SPREADS = 4


@st.composite
def formats(draw, names=FORMATS):
    """What the sizes must be multiples of, and a function from them and a seed to a random layer's tensors,
    config and weights."""
    name = draw(st.sampled_from(names))
    if name in float_layers.FORMATS:
        multiple = 16 if name.endswith("nvfp4") else 32 if name.endswith(("mxfp4", "gpt-oss")) else 1
        return 1, multiple, lambda *sizes: float_layers.random_layer(name, *sizes)
    awq = name == "awq"
    bits = 4 if awq else draw(st.sampled_from([2, 3, 4, 8]))
    group_size = draw(st.sampled_from([32, 64, 128] if awq else [-1, 7, 16, 32, 48, 64, 128]))
    symmetric, shuffled = draw(st.booleans()), not awq and draw(st.booleans())
    dtype = draw(st.sampled_from(list(DTYPES.values())))

    def make(outputs, inputs, seed):
        options = {"symmetric": symmetric, "shuffled": shuffled, "dtype": dtype, "seed": seed}
        layer = packers.random_layer(outputs, inputs, bits, group_size, **options)
        layer.scales = (layer.scales.astype(np.float32) * 4 / inputs**0.5).astype(dtype)
        tensors, config = getattr(packers, name)(layer)
        # A small layer may look symmetric or ordered by chance, but all must have one config.
        if name == "gptq":
            config["sym"] = symmetric
        if name == "compressed":
            config["config_groups"]["group_0"]["weights"] |= {"symmetric": False, "actorder": "group"}
            tensors["weight_zero_point"] = packers.transposed(packers.pack_rows(layer.zeros.T, bits))
            tensors["weight_g_idx"] = layer.groups.astype(np.int32)
        return tensors, config, layer.weight()

    return (8, group_size, make) if awq else (1, 32 if name == "gptq" else 1, make)


def sizes(multiple, most):
    """Whole tiles as often as ragged ones."""
    either = st.integers(1, most) | st.sampled_from(range(128, most + 1, 128))
    return either.map(lambda size: -(-size // multiple) * multiple)


def dtypes(device):
    return st.sampled_from(list(DTYPES) if device == "cpu" else ["float16", "bfloat16"])


def strided(data, random, rows, columns, dtype):
    """Normal numbers, as a view into NaN."""
    before, after = data.draw(st.sampled_from([(0, 0), (1, 0), (0, 3), (8, 8)]))
    x = np.full((rows, before + columns + after), np.nan, DTYPES[dtype])[:, before : before + columns]
    x[:] = random.normal(size=x.shape)
    return x


def spread(x, weight):
    """The size that a product has where its terms do not cancel."""
    return np.sqrt(np.mean(x**2, -1, keepdims=True) * np.sum(weight.astype(np.float64) ** 2, -1))


def assert_within(found, expected, bound):
    assert found.shape == expected.shape
    np.testing.assert_array_less(np.abs(found.astype(np.float64) - expected), bound + 2.0**-24)


@MORE
@given(formats(), SEEDS, st.data())
def test_any_linear(device, format, seed, data):
    output_multiple, input_multiple, make = format
    outputs, inputs = data.draw(sizes(output_multiple, 400)), data.draw(sizes(input_multiple, 1100))
    tensors, config, weight = make(outputs, inputs, seed)
    random, dtype = np.random.default_rng(seed), data.draw(dtypes(device))
    if data.draw(st.booleans()):
        tensors["bias"] = random.normal(size=outputs).astype(np.float16)
    activations = data.draw(st.sampled_from(["float", "auto"] if device == "cpu" else ["float"]))
    invariant = data.draw(st.booleans())
    layer = Linear.from_checkpoint(tensors, config, device, activations, batch_invariant=invariant)
    np.testing.assert_array_equal(layer.dequantize(), weight)

    tolerance = TOLERANCE[dtype] if activations == "float" else INT8_TOLERANCE
    for rows in data.draw(st.lists(ROWS, min_size=1, max_size=3)):
        x = strided(data, random, rows, inputs, dtype)
        x[random.random(rows) < 0.1] = 0
        found, exact = layer(x), x.astype(np.float64)
        expected = exact @ weight.T + tensors.get("bias", 0)
        assert found.dtype == x.dtype
        assert_within(found, expected, tolerance * (np.abs(expected) + SPREADS * spread(exact, weight)))
        if invariant:
            np.testing.assert_array_equal(layer(x[-1:]), found[-1:])


class Block:
    """A router and experts, of which some may be dense. The router's logits are exact."""

    def __init__(self, data, format, dtype, random):
        multiple, self._make = np.lcm(*format[:2]), format[2]
        self.count = data.draw(st.sampled_from([1, 2, 3, 8, 17, 40]))
        self.hidden, inner = (data.draw(sizes(multiple, 300 if self.count < 17 else 128)) for _ in range(2))
        self.tensors, self.weights, self.config = {}, {}, None
        self._dtype, self._random = DTYPES[dtype], random
        dense, biased = (data.draw(st.sampled_from([0, 0.3, 1])) for _ in range(2))
        self.shared = data.draw(st.sampled_from([None, "plain", "gated"]))
        for expert in [f"experts.{e}" for e in range(self.count)] + ["shared_expert"] * bool(self.shared):
            for part in ("gate", "up", "down"):
                shape = (self.hidden, inner) if part == "down" else (inner, self.hidden)
                self._add(f"{expert}.{part}_proj", shape, random.random() < dense, random.random() < biased)
        if self.shared == "gated":
            self._add("shared_expert_gate", (1, self.hidden), True, False)

        # Each logit is one input and a bias, so that there are ties, and favourites that leave others idle.
        router = np.eye(self.hidden, dtype=np.float16)[random.integers(self.hidden, size=self.count)]
        bias = random.integers(2, size=self.count) * data.draw(st.sampled_from([0, 1, 16]))
        self.tensors |= {"gate.weight": router, "gate.bias": bias.astype(np.float32)}
        self.weights["gate"] = router

    def _add(self, module, shape, dense, biased):
        if dense:
            weight = self._random.normal(0, shape[1] ** -0.5, shape).astype(self._dtype)
            parts = {"weight": weight}
        else:
            parts, self.config, weight = self._make(*shape, len(self.weights))
        if biased:
            parts["bias"] = self._random.normal(size=shape[0]).astype(np.float16)
        self.tensors |= packers.flatten({module: parts})
        self.weights[module] = weight.astype(np.float64)

    def linear(self, module, x):
        return x @ self.weights[module].T + self.tensors.get(f"{module}.bias", 0)

    def route(self, x, top_k, normalize):
        logits = self.linear("gate", x).astype(np.float32).astype(np.float64)
        chosen = np.argsort(-logits, kind="stable")[:, :top_k]
        shares = np.exp(np.take_along_axis(logits, chosen, -1))
        return chosen, shares / (shares if normalize else np.exp(logits)).sum(-1, keepdims=True)

    def outputs(self, x, chosen, shares, activation):
        """The result, and the size that its errors are in proportion to."""
        weights = {f"experts.{e}": ((chosen == e) * shares).sum(-1, keepdims=True) for e in range(self.count)}
        if self.shared:
            gated = self.shared == "gated"
            weights["shared_expert"] = 1 / (1 + np.exp(-self.linear("shared_expert_gate", x))) if gated else 1
        y = size = 0
        for expert, weight in weights.items():
            modules = [f"{expert}.{part}_proj" for part in ("gate", "up")]
            gate, up = (self.linear(module, x) for module in modules)
            own = self.linear(f"{expert}.down_proj", activate(gate, up, **activation))
            # No activation has a slope much above one, so errors of one factor are multiplied by the other.
            gate, up = (np.abs(self.linear(m, x)) + spread(x, self.weights[m]) for m in modules)
            inner = spread(gate * (up + 1), self.weights[f"{expert}.down_proj"])
            y, size = y + weight * own, size + weight * (2 * np.abs(own) + SPREADS * inner)
        return y, size


@settings(max_examples=2 * settings.default.max_examples)
@given(formats(), SEEDS, st.data())
def test_any_experts(device, format, seed, data):
    random, dtype = np.random.default_rng(seed), data.draw(dtypes(device))
    block = Block(data, format, dtype, random)
    top_k = data.draw(st.integers(1, min(block.count, 32)))
    normalize, invariant = data.draw(st.booleans()), data.draw(st.booleans())
    activation = {"activation": data.draw(st.sampled_from(["swiglu", "geglu_tanh", "clamped_swiglu"]))}
    if activation["activation"] == "clamped_swiglu":
        activation["limit"] = data.draw(st.sampled_from([0.5, 7]))
    options = {"top_k": top_k, "normalize": normalize, "dtype": dtype, "batch_invariant": invariant}
    layer = Experts.from_checkpoint(block.tensors, block.config, device, "float", **options, **activation)

    for rows in data.draw(st.lists(ROWS, min_size=1, max_size=3)):
        x = strided(data, random, rows, block.hidden, dtype)
        exact, given_routing = x.astype(np.float64), ()
        if data.draw(st.booleans()):  # With repeated experts, with none, and with all rows on the last one.
            lowest, end = data.draw(
                st.sampled_from([(-1, block.count), (-1, 0), (block.count - 1, block.count)])
            )
            given_routing = (
                random.integers(lowest, end, (rows, top_k)),
                random.random((rows, top_k), np.float32),
            )
        found = layer(x, *given_routing)
        expected, size = block.outputs(
            exact, *(given_routing or block.route(exact, top_k, normalize)), activation
        )
        assert_within(found, expected, TOLERANCE[dtype] * size)
        if invariant:
            np.testing.assert_array_equal(layer(x[-1:], *(part[-1:] for part in given_routing)), found[-1:])
