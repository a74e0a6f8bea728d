"""Layers written by Nunchaku's converter, against float64 results."""

from dataclasses import replace

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import SvdqLinear, svdq
from svdq_layers import SHIFT, Golden, Plain, assert_same_bytes, code_values, stored, wide

PLAIN_LAYERS = ["linear_int4", "linear_int4_padded_fp16", "linear_nvfp4", "qkv_nvfp4"]
OTHERS = ["mlp_gelu_int4", "qkv_int4", "qkv_pool_int4", "lora_merge_int4", "linear_w8a8", "litela_w8a8"]
ELSEWHERE = ["adaln3_w4a16", "adaln6_w4a16", "flux_tiny", "flux_tiny_dequant", "flux_tiny_io"]

# Which result each route must be near, and how near.
ROUTES = {
    "int4": ("quant", 1e-2),
    "float": ("unquant", 1e-2),
    "fp8": ("unquant", 5e-2),
    "auto": ("unquant", 5e-2),
}
each_route = pytest.mark.parametrize("route", ROUTES)


def load(file, device, route, tensors=None):
    sizes = file.sizes["K"], file.sizes["N"]
    return SvdqLinear.from_checkpoint(tensors or file.under("layer"), *sizes, False, device, route)


def load_mlp(file, device, route):
    outer, inner = file.sizes["K"], file.sizes["hidden"]
    return (
        SvdqLinear.from_checkpoint(file.under("fc1"), outer, inner, False, device, route),
        SvdqLinear.from_checkpoint(file.under("fc2"), inner, outer, True, device, route),
    )


def assert_near(found, file, name, layer):
    kind, tolerance = ROUTES.get(layer.activations, ROUTES["auto"])
    assert relative_error(found, file[f"expect.{name}_{kind}"]) < tolerance


def assert_codes(codes, expected, prefix="act"):
    values = expected[f"{prefix}_codes"]
    np.testing.assert_array_equal(code_values(codes, values.shape[1]), values)
    np.testing.assert_array_equal(codes.scales, wide(expected[f"{prefix}_scales"]).reshape(len(values), -1))
    if codes.low_rank is not None:
        low_rank = expected["lora_act"]
        assert relative_error(codes.low_rank[:, : low_rank.shape[1]], low_rank) < 1e-5


def test_no_file_is_left_out(fixtures):
    found = {path.stem for path in (fixtures / "svdquant").glob("*.safetensors")}
    assert found == {*PLAIN_LAYERS, *OTHERS, *ELSEWHERE}


@pytest.mark.parametrize("name", [*PLAIN_LAYERS, "linear_w8a8"])
def test_weights_are_exact(fixtures, name, device):
    file = Golden(fixtures, name)
    given = file.under("plain.layer")
    outputs, inputs = given["qweight"].shape
    kind = name.split("_")[1]
    plain = Plain(
        kind,
        given["qweight"],
        given["wscales"].reshape(outputs, -1),
        given.get("smooth", np.ones(inputs)),
        given["bias"],
        given.get("lora_down", np.zeros((0, inputs))),
        given.get("lora_up", np.zeros((outputs, 0))),
        shifted=False,
    )
    factor = wide(given.get("wtscale", 1)) * wide(given.get("wcscales", 1))
    layer = load(file, device, "auto")
    expected = replace(plain, scales=wide(plain.scales) * factor.reshape(-1, 1)).weight()
    assert relative_error(layer.dequantize(), expected) < 2e-7
    np.testing.assert_array_equal(layer.dense_bias(), given["bias"].astype(np.float32))

    # The other tests rely on this packer.
    assert stored(plain)["qweight"].tobytes() == file["layer.qweight"].tobytes()


def test_writing_gives_back_the_bytes(fixtures, device):
    file = Golden(fixtures, "linear_int4")
    assert_same_bytes(load(file, device, "auto").to_checkpoint(), file.under("layer"))


@pytest.mark.parametrize("name", PLAIN_LAYERS)
@each_route
def test_output(fixtures, name, device, route):
    file = Golden(fixtures, name)
    layer = load(file, device, route)
    assert_near(layer(file["input.x"]), file, "y", layer)


@pytest.mark.parametrize("name", PLAIN_LAYERS)
def test_codes(fixtures, name, device):
    file = Golden(fixtures, name)
    layer = load(file, device, "int4")
    codes = layer.quantize(file["input.x"])
    assert_codes(codes, file.under("expect"))
    assert_near(layer(codes), file, "y", layer)


@pytest.mark.parametrize("name", PLAIN_LAYERS[:2])
def test_quantizers_by_themselves(fixtures, name, device):
    file = Golden(fixtures, name)
    x, expected = file["input.x"], file.under("expect")
    assert_codes(svdq.quantize_activations(x, by_reciprocal=True, device=device), expected, "simple")
    smooth, down = file["plain.layer.smooth"].astype(np.float32), file["plain.layer.lora_down"]
    assert_codes(svdq.quantize_activations(x, smooth=smooth, down=down, device=device), expected)


@each_route
def test_mlp(fixtures, device, route):
    file = Golden(fixtures, "mlp_gelu_int4")
    fc1, fc2 = load_mlp(file, device, route)
    y = svdq.SvdqMlp(fc1, fc2)(file["input.x"])
    if fc1.activations == "int4":
        assert relative_error(y, file["expect.y_quant"]) < 2.5e-2
    else:
        assert_near(y, file, "y", fc1)


def test_mlp_step_by_step(fixtures, device):
    file = Golden(fixtures, "mlp_gelu_int4")
    fc1, fc2 = load_mlp(file, device, "int4")
    assert_codes(fc1.quantize(file["input.x"]), file.under("expect.fc1"))
    hidden = np.empty_like(file["expect.hidden"])
    handed_over = fc1(file["input.x"], nonlinearity="gelu", stage=svdq.Requantization(fc2, y=hidden))
    assert relative_error(hidden, file["expect.hidden"]) < 1e-2
    np.testing.assert_array_equal(handed_over.codes, fc2.quantize(hidden).codes)

    expected = file.under("expect.fc2")
    assert_codes(fc2.quantize(file["expect.hidden"]), expected)
    smooth = file["plain.fc2.smooth"].astype(np.float32)
    alone = svdq.quantize_activations(
        file["expect.hidden"], "uint4", smooth=smooth, shift=SHIFT, device=device
    )
    assert_codes(alone, expected)
    assert_near(fc2(file["expect.hidden"]), file, "y", fc2)


@pytest.mark.parametrize("name", ["qkv_int4", "qkv_pool_int4"])
@each_route
def test_rotated_heads(fixtures, name, device, route):
    file = Golden(fixtures, name)
    layer = load(file, device, route)
    norms = (file[f"norm_{part}.weight"].astype(np.float32) for part in "qk")
    pool = np.empty((1, 256), np.float32) if "pool" in name else None
    y = layer(file["input.x"], stage=svdq.RotatedHeads(*norms, file["input.rotary"], pool=pool))
    assert_near(y, file, "y", layer)
    if pool is not None:
        assert_near(pool, file, "pool", layer)


@each_route
def test_lora(fixtures, device, route):
    file = Golden(fixtures, "lora_merge_int4")
    merged = load(file, device, route, file.under("layer") | file.under("merged"))
    merged = merged.with_rank_scales(file["input.lora_scales"])
    assert_near(merged(file["input.x"]), file, "y", merged)

    layer = load(file, device, route)
    for third, part in enumerate("qkv"):
        up = np.zeros((384, 4), np.float32)
        up[128 * third : 128 * (third + 1)] = file[f"user.to_{part}.lora_B.weight"]
        layer = layer.with_lora(part, file[f"user.to_{part}.lora_A.weight"], up, 0.75)
    assert_near(layer(file["input.x"]), file, "y", layer)
    assert relative_error(layer.dequantize(), merged.dequantize()) < 1e-6


def test_w8a8(fixtures, device):
    file = Golden(fixtures, "linear_w8a8")
    x, expected = file["input.x"], file.under("expect")
    codes = svdq.quantize_activations(x, "int8", by_reciprocal=True, device=device)
    assert_codes(codes, expected)
    layer = load(file, device, "auto")
    assert relative_error(layer(codes), expected["y_quant"]) < 1e-3
    assert relative_error(layer(x), expected["y_quant"]) < 1e-2

    unbiased = load(file, device, "auto", file.under("layer") | {"bias": None})
    for function in ("silu", "glu"):
        assert relative_error(unbiased(codes, nonlinearity=function), expected[f"{function}_quant"]) < 1e-3
    gated = svdq.quantize_activations(
        file["input.x_glu"], "int8", by_reciprocal=True, glu=True, device=device
    )
    assert_codes(gated, expected, "glu_in")


def test_linear_attention(fixtures, device):
    file = Golden(fixtures, "litela_w8a8")
    layer = load(file, device, "auto", file.under("layer") | {"bias": None})
    codes = svdq.quantize_activations(file["input.x"], "int8", by_reciprocal=True, device=device)
    for x, tolerance in ((codes, 1e-3), (file["input.x"], 1e-2)):
        sums = np.empty((1, 4, 33, 32), np.float32)
        y = layer(x, stage=svdq.LinearAttention(sums=sums))
        assert relative_error(y, file["expect.y_quant"]) < tolerance
        assert relative_error(sums, file["expect.vk_quant"]) < tolerance


@pytest.mark.parametrize("name", ["linear_w8a8", "litela_w8a8"])
def test_w8a8_on_floats(fixtures, name):
    file, attends = Golden(fixtures, name), "litela" in name
    layer = load(file, "cpu", "float", file.under("layer") | ({"bias": None} if attends else {}))
    assert_near(layer(file["input.x"], stage=svdq.LinearAttention() if attends else None), file, "y", layer)
