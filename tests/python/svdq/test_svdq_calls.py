"""Calls of `SvdqLinear` on random layers: routes, arrays, endings, codes and LoRAs."""

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import ArgumentError, UnsupportedError, svdq
from svdq_layers import BF16, code_values, gelu, normal, random_heads, random_plain, rotated, wide

PLAIN = random_plain(72, 150, 24)
X = normal(2, 5, 150)

# Against unquantized activations. Fifteen levels leave about a tenth of a Gaussian as noise.
TOLERANCE = {"float": 1e-2, "int8": 2e-2, "fp8": 5e-2, "int4": 0.15}
each_route = pytest.mark.parametrize("route", ["auto", "float", "fp8", "int4"])


def assert_near(found, expected, layer):
    assert relative_error(found, expected) < TOLERANCE[layer.activations]


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@each_route
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_routes(device, route, dtype):
    layer = PLAIN.layer(device, route, dtype=dtype)
    assert layer.activations in (TOLERANCE if route == "auto" else [route])
    x = X.astype(np.float32).astype(dtype)
    y = layer(x)
    assert y.dtype == dtype
    assert_near(y, PLAIN(x), layer)
    assert_same(layer(x), y)


@pytest.mark.parametrize("x", [X[0, 0], X[:, ::2], X[:0], X[None, None, None], normal(3, 300)[:, ::2]])
def test_shapes_and_views(device, x):
    y = PLAIN.layer(device, "float")(x, dtype="float32")
    assert (y.dtype, y.shape) == (np.float32, (*x.shape[:-1], 72))
    np.testing.assert_allclose(y, PLAIN(x), atol=3e-2)


class Foreign:
    """An array of a library that halfbyte does not know."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return type("Namespace", (), {"from_dlpack": Foreign})


def test_any_dlpack_array(device):
    layer, x = PLAIN.layer(device, "int4", dtype="float16"), X.astype(np.float32).astype(np.float16)
    for y in (layer(Foreign(x)), layer(layer.quantize(Foreign(x)))):
        assert isinstance(y, Foreign)
        assert relative_error(np.from_dlpack(y), layer(x)) < 1e-3


def test_nonlinearities(device):
    layer, z = PLAIN.layer(device, "float"), PLAIN(X)
    expected = {"gelu": gelu(z), "silu": z / (1 + np.exp(-z)), "glu": z[..., 0::2] * gelu(z[..., 1::2])}
    for name, y in expected.items():
        assert_near(layer(X, nonlinearity=name), y, layer)


def normed(x, scale, shift, epsilon):
    x = wide(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon) * wide(scale) + wide(
        shift
    )


@each_route
def test_an_adaptive_norm_and_a_gated_residual(device, route):
    second = random_plain(150, 72, 16, shifted=True, seed=1)
    layers = PLAIN.layer(device, route), second.layer(device, route)
    norm = svdq.AdaptiveNorm(normal(2, 1, 150, seed=3), normal(2, 1, 150, seed=4), 0.5)
    z = PLAIN(normed(X, *norm))
    stage = svdq.GatedResidual(normal(2, 5, 72, seed=5), normal(2, 1, 72, seed=6))
    assert_near(layers[0](X, norm=norm, stage=stage), wide(stage.residual) + wide(stage.gate) * z, layers[0])
    gate = normal(1, 150, seed=7)
    found = svdq.SvdqMlp(*layers)(X, norm=norm, stage=svdq.GatedResidual(X, gate))
    assert_near(found, wide(X) + wide(gate) * second(gelu(z)), layers[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": (X[0], X[0])}, "norm: expected an AdaptiveNorm"),
        ({"norm": svdq.AdaptiveNorm(X[0, :3], X[0, :3])}, "scale: expected a batch that divides the 10 rows"),
        ({"norm": svdq.AdaptiveNorm(X[0, :0], X[0, :0])}, "scale: expected a batch that divides the 10 rows"),
        ({"norm": svdq.AdaptiveNorm(X[0, :, :9], X[0])}, "scale: expected shape"),
        ({"norm": svdq.AdaptiveNorm(X[0], X[0, :2])}, "shift: expected shape"),
        ({"norm": svdq.AdaptiveNorm(X[0], None)}, "shift: "),
        ({"norm": svdq.AdaptiveNorm(X[0].astype(np.float32), X[0])}, "scale: expected .*bfloat16"),
        ({"norm": svdq.AdaptiveNorm(X[0], X[0], -1)}, "epsilon: "),
        ({"stage": svdq.GatedResidual(X, X[0, :, :72])}, "residual: expected shape"),
        ({"stage": svdq.GatedResidual(X[..., :72], X[0, :4, :72])}, "gate: expected a batch that divides"),
        ({"stage": svdq.GatedResidual(X[..., :72], None)}, "gate: "),
        ({"stage": svdq.GatedResidual(None, X[0, :, :72])}, "needs a residual"),
        ({"stage": svdq.GatedResidual(X[..., :72], X[0, :, :72]), "nonlinearity": "gelu"}, "no nonlinearity"),
    ],
)
def test_wrong_norms_and_residuals(options, message):
    with pytest.raises((ArgumentError, UnsupportedError), match=message):
        PLAIN.layer("cpu", "float")(X, **options)


@each_route
def test_one_rotary_table_serves_a_batch(device, route):
    plain, heads = random_plain(384, 150), random_heads(5)
    layer = plain.layer(device, route)
    pool = np.empty((1, 256), np.float32)
    y = layer(X, stage=svdq.RotatedHeads(*heads, pool=pool))
    assert_near(y, rotated(plain(X), *heads), layer)
    given = np.zeros((3, 5, 384), BF16)
    assert layer(X, stage=svdq.RotatedHeads(*heads, y=given[1:])).base is given
    assert_same(given, np.concatenate((np.zeros_like(y[:1]), y)))
    assert relative_error(pool[0], wide(y)[..., :256].mean(axis=(0, 1))) < 1e-2
    assert relative_error(layer(X[1], stage=svdq.RotatedHeads(*heads)), y[1]) < 4e-3


def test_linear_attention_keeps_batch_items_apart(device):
    plain = random_plain(192, 150)
    layer, z = plain.layer(device, "float"), plain(X)
    q, (k, v) = (
        np.maximum(z[..., :64], 0).reshape(2, 5, 2, 32),
        np.moveaxis(z[..., 64:].reshape(2, 5, 2, 2, 32), 3, 0),
    )
    weights = np.einsum("bthi,bshi->bths", q, np.maximum(k, 0))
    expected = np.einsum("bths,bshj->bthj", weights / weights.sum(-1, keepdims=True), v).reshape(2, 5, 64)
    y = layer(X, stage=svdq.LinearAttention())
    assert_near(y, expected, layer)
    assert_same(layer(X.reshape(10, 150), stage=svdq.LinearAttention(tokens=5)), y.reshape(10, 64))


@each_route
def test_mlp(device, route):
    second = random_plain(40, 72, shifted=True, seed=2)
    fc1, fc2 = PLAIN.layer(device, route), second.layer(device, route)
    y = svdq.SvdqMlp(fc1, fc2)(X)
    assert_near(y, second(gelu(PLAIN(X))), fc1)
    if fc1.activations == "int4":
        codes = fc1(X, nonlinearity="gelu", stage=svdq.Requantization(fc2))
        assert (codes.type, codes.codes.shape, codes.low_rank.shape) == ("uint4", (2, 5, 64), (2, 5, 16))
        assert_same(fc2(codes), y)


@pytest.mark.parametrize("route", ["fp8", "int4"])
def test_codes_give_what_their_rows_give(device, route):
    layer = PLAIN.layer(device, route)
    assert relative_error(layer(layer.quantize(X)), layer(X)) < 4e-3


@pytest.mark.parametrize("kind", ["int4", "uint4", "e2m1", "int8", "e4m3"])
def test_zeros_give_zero_codes_and_scales(device, kind):
    x = X[0].copy()
    x[1] = 0
    codes = svdq.quantize_activations(x, kind, device=device)
    assert codes.scales[0].all()
    assert not codes.codes[1].any()
    assert not codes.scales[1].any()


def test_codes_times_scales_are_the_smoothed_rows(device):
    smooth = PLAIN.smooth.astype(np.float32)
    codes = svdq.quantize_activations(X, smooth=smooth, down=PLAIN.down, device=device)
    steps = codes.scales.repeat(64, axis=-1)[..., :150]
    assert (abs(code_values(codes, 150) * steps - wide(X) / smooth) <= 0.56 * steps).all()
    assert relative_error(codes.low_rank, wide(X) @ wide(PLAIN.down).T) < 1e-5


@pytest.mark.parametrize(("kind", "error"), [("int4", 0.12), ("e2m1", 0.11), ("int8", 0.01)])
def test_quantize_weights(device, kind, error):
    weight = normal(72, 150, dtype=np.float32)
    layer = svdq.quantize_weights(weight, kind, device=device)
    assert (layer.weight_type, layer.rank) == (kind, 0)
    assert relative_error(layer.dequantize(), weight) < error
    assert_near(layer(X), wide(X) @ wide(layer.dequantize()).T, layer)


@each_route
def test_lora_strengths_do_not_linger(device, route):
    base = PLAIN.layer(device, route)
    down, up = normal(4, 150, scale=0.1), normal(72, 4, seed=3)
    layer = base.with_lora("style", down, up)
    for strength in (1, 0.5):
        layer = layer.with_lora_strength("style", strength)
        assert layer.loras == {"style": strength}
        assert_same(layer(X), base.with_lora("style", down, up, strength)(X))
        assert_near(layer(X), PLAIN(X) + strength * wide(X) @ (wide(up) @ wide(down)).T, layer)
    assert layer.rank_scales == (1, 1, 0.5)
    assert_same(layer.with_lora_strength("style", 0)(X), base(X))
    assert_same(layer.without_lora("style")(X), base(X))
    assert (base.loras, base.rank) == ({}, 32)


QKV = random_plain(384, 150)
HEADS = random_heads(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: layer(X[..., :149]), r"x: expected shape \[..., 150\], found \[2, 5, 149\]"),
        (lambda layer: layer(wide(X)), "x: expected float32 or .* found float64"),
        (lambda layer: layer([1.0] * 150), "x: expected a NumPy or DLPack array, found list"),
        (lambda layer: layer(None), "x: expected a NumPy or DLPack array, found NoneType"),
        (lambda layer: layer(X, nonlinearity="relu"), "nonlinearity: expected gelu or silu or glu"),
        (lambda layer: layer(X, stage="rope"), "stage: expected a stage"),
        (lambda layer: layer(X, stage=svdq.RotatedHeads(*HEADS[:2], HEADS[2][:3])), "rotary: expected .*3"),
        (lambda layer: layer(X, stage=svdq.RotatedHeads(*HEADS[:2], None)), "rotary: expected"),
        (lambda layer: layer(X, stage=svdq.RotatedHeads(HEADS[0][:64], *HEADS[1:])), "query_norm_weight: "),
        (lambda layer: layer(X, stage=svdq.LinearAttention(tokens=3)), "tokens: expected"),
        (lambda layer: layer(X, stage=svdq.Requantization(layer)), "layer: expected an SvdqLinear with 384"),
        (lambda layer: layer(svdq.quantize_activations(X, "int8")), "expected int4.* found int8"),
        (lambda layer: layer(svdq.quantize_activations(X)), "low_rank: expected"),
        (lambda layer: layer(svdq.ActivationCodes("int4", layer.quantize(X).codes, X)), "scales: expected"),
        (lambda layer: layer.with_lora("a", normal(4, 149), normal(384, 4)), r"down: expected .* \[4, 149\]"),
        (
            lambda layer: layer.with_lora("a", normal(4, 150), normal(384, 5)),
            r"up: expected shape \[384, 4\]",
        ),
        (lambda layer: layer.with_lora("a", normal(4, 150), normal(384, 4), np.nan), "strength: expected"),
        (lambda layer: layer.without_lora("a"), "name: expected"),
        (lambda layer: layer.with_rank_scales([1, 1]), "scales: expected"),
        (lambda layer: svdq.SvdqMlp(layer, layer), "fc2"),
        (lambda layer: QKV.layer(layer.device, "float").quantize(X), "whose compute type has none"),
    ],
)
def test_a_wrong_call_is_an_error_and_the_next_works(device, call, message):
    layer = QKV.layer(device, "int4")
    with pytest.raises(ArgumentError, match=message):
        call(layer)
    assert_near(layer(X), QKV(X), layer)
