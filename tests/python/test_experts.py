"""`halfbyte.Experts` against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import float_layers
import halfbyte
import packers
from halfbyte.bench import _cases, _own
from halfbyte.bench._experts import ExpertsCase

HIDDEN, INNER, COUNT = 128, 64, 4
SHAPES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}


def dense_block(shared=False):
    rng = np.random.default_rng(0)
    experts = [f"experts.{number}" for number in range(COUNT)] + ["shared_expert"] * shared
    shapes = {f"{expert}.{part}": shape for expert in experts for part, shape in SHAPES.items()}
    shapes |= {"gate": (COUNT, HIDDEN)} | ({"shared_expert_gate": (1, HIDDEN)} if shared else {})
    return {
        f"{name}.weight": rng.normal(0, shape[1] ** -0.5, shape).astype(np.float16)
        for name, shape in shapes.items()
    }


def activate(gate, up, activation="swiglu", limit=7):
    if activation == "geglu_tanh":
        return gate * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if activation == "clamped_swiglu":
        gate = np.minimum(gate, limit)
        return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -limit, limit) + 1)
    return gate / (1 + np.exp(-gate)) * up


def expected(weights, x, top_k=2, normalize=True, routing=None, **activation):
    x = x.astype(np.float64)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T.astype(np.float64) + weights.get(f"{name}.bias", 0)

    def mlp(name):
        gate, up = linear(f"{name}.gate_proj", x), linear(f"{name}.up_proj", x)
        return linear(f"{name}.down_proj", activate(gate, up, **activation))

    if routing is None:
        scores = np.exp(linear("gate", x))
        chosen = np.argsort(-scores)[..., :top_k]
        shares = np.take_along_axis(scores, chosen, -1)
        routing = chosen, shares / (shares if normalize else scores).sum(-1, keepdims=True)
    chosen, shares = routing
    y = sum(((chosen == e) * shares).sum(-1, keepdims=True) * mlp(f"experts.{e}") for e in range(COUNT))
    if "shared_expert_gate.weight" in weights:
        y += mlp("shared_expert") / (1 + np.exp(-linear("shared_expert_gate", x)))
    return y


def make(tensors, config=None, device="cpu", **options):
    options = {"top_k": 2, "dtype": "float16"} | options
    return halfbyte.Experts.from_checkpoint(tensors, config, device, "float", **options)


def tokens(*shape):
    return np.random.default_rng(1).normal(0, 1, (*shape, HIDDEN)).astype(np.float16)


def assert_close(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, np.float16)
    assert np.linalg.norm(found - wanted) < 2e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("normalize", [True, False])
def test_dense_experts_with_biases_and_a_shared_one(device, normalize):
    weights = dense_block(shared=True)
    weights["gate.bias"] = np.linspace(-1, 1, COUNT, dtype=np.float32)
    weights["experts.1.up_proj.bias"] = np.linspace(-1, 1, INNER, dtype=np.float32)
    layer, x = make(weights, device=device, normalize=normalize), tokens(2, 3)
    assert_close(layer(x), expected(weights, x, normalize=normalize))
    assert layer(x[:0]).shape == (0, 3, HIDDEN)
    assert repr(layer) == f"Experts(experts=4, top_k=2, hidden_size=128, device={layer.device!r})"
    assert 1 <= layer.nbytes / sum(array.nbytes for array in weights.values()) < 1.5


@pytest.mark.parametrize(
    ("pack", "shuffled"), [(packers.awq, False), (packers.gptq, True), (packers.compressed, True)]
)
def test_quantized_experts_beside_dense_ones(device, pack, shuffled):
    weights = dense_block()
    tensors = dict(weights)
    for seed, (number, part) in enumerate(itertools.product((0, 1, 3), SHAPES)):
        layer = packers.random_layer(*SHAPES[part], shuffled=shuffled, seed=seed)
        parts, config = pack(layer)
        module = f"experts.{number}.{part}"
        del tensors[f"{module}.weight"]
        tensors |= packers.flatten({module: parts})
        weights[f"{module}.weight"] = layer.weight()
    x = tokens(9)
    assert_close(make(tensors, config, device)(x), expected(weights, x))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"activation": "geglu_tanh"}, 1),
        ({"activation": "clamped_swiglu"}, 6),
        ({"activation": "clamped_swiglu", "limit": 0.5}, 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("quantized", [[], ["gate_proj"], SHAPES], ids=["dense", "mixed", "int4"])
def test_other_activations(device, options, size, quantized):
    weights, config = dense_block(shared=True), None
    weights["experts.1.gate_proj.bias"] = np.linspace(-1, 1, INNER, dtype=np.float32)
    tensors = dict(weights)
    for seed, (number, part) in enumerate(itertools.product(range(COUNT), quantized)):
        layer, module = packers.random_layer(*SHAPES[part], seed=seed), f"experts.{number}.{part}"
        parts, config = packers.gptq(layer)
        tensors |= packers.flatten({module: parts}) | {f"{module}.weight": None}
        weights[f"{module}.weight"] = layer.weight()
    layer = make(tensors, config, device, **options)
    for x in (size * tokens(1), size * tokens(70)):
        assert_close(layer(x), expected(weights, x, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "gelu"}, "activation: expected swiglu or geglu_tanh or clamped_swiglu, found 'gelu'"),
        ({"limit": 7}, "limit: expected None with swiglu"),
        ({"activation": "clamped_swiglu", "limit": 0}, "limit: expected a positive number"),
        ({"activation": "clamped_swiglu", "limit": np.nan}, "limit: expected a positive number"),
    ],
)
def test_a_wrong_activation_is_named(options, message):
    with pytest.raises(halfbyte.ArgumentError, match=message):
        make(dense_block(), **options)


def test_fp8_experts_each_have_their_scales(device):
    weights = dense_block()
    tensors = dict(weights)
    for index, name in enumerate(name for name in tensors.copy() if name.startswith("experts.")):
        scale = np.full((1, 1), 0.002 * (index + 1), np.float32)
        codes = (weights[name] / scale).astype(ml_dtypes.float8_e4m3fn)
        tensors |= {name: codes, f"{name}_scale_inv": scale}
        weights[name] = codes.astype(np.float32) * scale
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    assert_close(make(tensors, config, device)(tokens(5)), expected(weights, tokens(5)))


@pytest.mark.parametrize(
    ("router", "gate_up", "down"),
    [
        ("gate.weight", "experts.gate_up_proj", "experts.down_proj"),
        ("router.layer.weight", "input_linear.weight", "output_linear.weight"),
    ],
)
def test_stacked_experts_are_the_same_layer(router, gate_up, down):
    weights = dense_block()
    gates, ups, downs = (
        np.stack([weights[f"experts.{e}.{part}.weight"] for e in range(COUNT)]) for part in SHAPES
    )
    stacked = {router: weights["gate.weight"], gate_up: np.concatenate([gates, ups], 1), down: downs}
    np.testing.assert_array_equal(make(stacked)(tokens(5)), make(weights)(tokens(5)))


@pytest.mark.parametrize("mxfp4", [False, True])
def test_the_stacks_of_gpt_oss(device, mxfp4):
    rng, weights = np.random.default_rng(3), dense_block()
    tensors = {"router.weight": weights["gate.weight"]}
    for stem, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
        rows, columns = SHAPES[parts[0]]
        stacks = {}
        for number in range(COUNT):
            stored, config, weight = float_layers.random_layer("gpt-oss", len(parts) * rows, columns, number)
            bias = rng.normal(0, 1, len(weight)).astype(np.float32)
            members = {f"_{name}": array for name, array in stored.items()} if mxfp4 else {"": weight.T}
            for suffix, array in (members | {"_bias": bias}).items():
                stacks.setdefault(f"experts.{stem}{suffix}", []).append(array)
            for index, part in enumerate(parts):
                weights[f"experts.{number}.{part}.weight"] = weight[index :: len(parts)]
                weights[f"experts.{number}.{part}.bias"] = bias[index :: len(parts)]
        tensors |= {name: np.stack(arrays) for name, arrays in stacks.items()}
    config, options = config if mxfp4 else None, {"activation": "clamped_swiglu", "limit": 1.5}
    assert_close(make(tensors, config, device, **options)(tokens(9)), expected(weights, tokens(9), **options))
    with pytest.raises(halfbyte.ArgumentError, match="activation: expected clamped_swiglu with gpt-oss's"):
        make(tensors, config)


def fp8_stacks(block_rows):
    """The tensors, their config, and the weights that they stand for."""
    rng, weights = np.random.default_rng(2), dense_block()
    tensors = {"gate.weight": weights["gate.weight"]}
    for stack, parts in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
        rows, columns = SHAPES[parts[0]]
        rows *= len(parts)
        codes = rng.normal(0, 40, (COUNT, rows, columns)).astype(ml_dtypes.float8_e4m3fn)
        scales = rng.uniform(0.001, 0.004, (COUNT, -(-rows // block_rows), columns // 64)).astype(np.float32)
        tensors |= {f"experts.{stack}": codes, f"experts.{stack}_scale_inv": scales}
        tensors[f"experts.{stack}_activation_scale"] = np.ones(COUNT, np.float32)
        exact = codes.astype(np.float32) * scales.repeat(block_rows, 1)[:, :rows].repeat(64, 2)
        for number in range(COUNT):
            for part, weight in zip(parts, np.split(exact[number], len(parts)), strict=True):
                weights[f"experts.{number}.{part}.weight"] = weight
    return tensors, {"quant_method": "fp8", "weight_block_size": [block_rows, 64]}, weights


@pytest.mark.parametrize("block_rows", [1, 32, 64, 128])
def test_stacked_fp8_experts(device, block_rows):
    tensors, config, weights = fp8_stacks(block_rows)
    assert_close(make(tensors, config, device)(tokens(9)), expected(weights, tokens(9)))


@pytest.mark.parametrize("block_rows", [40, 48, 96])
def test_a_block_across_gate_and_up_is_refused(block_rows):
    with pytest.raises(halfbyte.UnsupportedError, match="covers rows of both the gate and the up"):
        make(*fp8_stacks(block_rows)[:2])


def test_a_stack_without_its_scales_is_refused():
    tensors, config, _ = fp8_stacks(64)
    with pytest.raises(halfbyte.CheckpointError, match="down_proj_scale_inv: this tensor is missing"):
        make(tensors | {"experts.down_proj_scale_inv": None}, config)


@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_the_callers_routing(device, integers):
    weights = dense_block()
    del weights["gate.weight"]
    layer, x = make(weights, device=device), tokens(1, 3)
    routing = (
        np.array([[[0, 3], [2, 2], [-1, 1]]], integers),
        np.array([[[0.5, 2], [1, -3], [9, 1]]], np.float32),
    )
    assert_close(layer(x, *routing), expected(weights, x, routing=routing))
    for arguments, message in [
        ((), "routing: expected experts and weights for a layer without a router"),
        (routing[:1], "expected both or neither"),
        ((routing[0][0], routing[1]), r"experts: expected shape \[1, 3, 2\], found \[3, 2\]"),
        ((routing[0], routing[1][..., :1]), r"weights: expected shape \[1, 3, 2\]"),
        ((routing[1], routing[1]), "experts: expected .*int32.*found float32"),
    ]:
        with pytest.raises(halfbyte.ArgumentError, match=message):
            layer(x, *arguments)


ONES = np.ones((INNER, HIDDEN), np.float16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gate.e_score_correction_bias": ONES[0]}, halfbyte.UnsupportedError, "e_score_correction_bias"),
        ({"experts.gate_up_proj_bias": ONES}, halfbyte.UnsupportedError, "gate_up_proj_bias has no place"),
        ({"experts.0.w1.weight": ONES}, halfbyte.UnsupportedError, "w1.weight has no place"),
        ({"experts.2.up_proj.weight": None}, halfbyte.CheckpointError, "experts.2.up_proj: .* missing"),
        ({"experts.2.up_proj.weight": ONES * np.nan}, halfbyte.CheckpointError, "2.up_proj: expected finite"),
        ({"experts.2.down_proj.weight": ONES}, halfbyte.ArgumentError, "expert 2: down: expected shape"),
        ({"shared_expert_gate.weight": ONES[:1]}, halfbyte.ArgumentError, "expected a shared expert"),
        ({"input_linear.weight": ONES}, halfbyte.CheckpointError, "input_linear.weight: expected shape"),
        ({"input_linear.weight": np.ones((2**40, 0, 8), "f")}, halfbyte.CheckpointError, "expected weights"),
        ({"input_linear.weight": ONES[None]}, halfbyte.CheckpointError, "both hold the same weights"),
    ],
)
def test_wrong_tensors_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        make(dense_block() | changes)


def test_the_bench_checks_and_times_a_layer_and_a_model(device):
    case = ExpertsCase("tiny", 3, experts=4, top_k=2, hidden_size=128, intermediate_size=128, dtype="float16")
    record = case.measure(device, 1)
    assert record["value"] > 0
    assert 0 < record["error"] < 0.03
    model = _cases.Decoder(128, 128, 2, 1, 1, 64, head_size=64, qk_norm=True, experts=3, top_k=2)
    assert _own.time_model(_own.Target(device, 1), _cases.ModelCase("tiny", model, 1, context=4))["value"] > 0
