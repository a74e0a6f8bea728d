"""compressed-tensors' `int-quantized` layers and models."""

import numpy as np
import pytest

import halfbyte
from accuracy import TOLERANCE, relative_error
from halfbyte import CheckpointError, Linear, UnsupportedError
from halfbyte._cli import main
from models.tiny_models import random_tensors, tiny_config, write_model
from svdq_layers import normal, wide

DYNAMIC = {"num_bits": 8, "type": "int", "dynamic": True, "strategy": "token"}
STATIC = {"num_bits": 8, "type": "int", "dynamic": False, "strategy": "tensor", "symmetric": False}


def config_of(inputs, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "strategy": "channel", **weights},
        "input_activations": inputs,
    }
    header = {"quant_method": "compressed-tensors", "format": "int-quantized", "version": "0.18.0"}
    return {**header, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def rounded(weight):
    scale = (abs(weight).max(axis=1, keepdims=True) / 127).astype(np.float32)
    return {"weight": np.round(weight / scale).astype(np.int8), "weight_scale": scale}


TENSORS = rounded(normal(24, 100, dtype=np.float32))
FIXED = {"input_scale": np.array([1 / 32], np.float32), "input_zero_point": np.array([-20], np.int8)}
WEIGHT = TENSORS["weight"] * TENSORS["weight_scale"]
X = normal(7, 100, dtype=np.float16, scale=2, seed=2)


@pytest.mark.parametrize(
    "config",
    [config_of(DYNAMIC), {"quant_method": "compressed-tensors", "config_groups": {"W8A8": ["Linear"]}}],
)
def test_dynamic_inputs_use_all_255_steps(device, config):
    x = np.random.default_rng(0).integers(-127, 128, (7, 100)) + 0.25
    x[:, 0] = -127.5
    layer = Linear.from_checkpoint(TENSORS, config, device)
    np.testing.assert_array_equal(layer.dequantize(), WEIGHT)
    assert relative_error(layer(x.astype(np.float16)), np.round(x) @ WEIGHT.T) < 5e-4


def test_static_inputs_are_clamped_around_their_zero_point(device):
    layer = Linear.from_checkpoint(TENSORS | FIXED, config_of(STATIC), device)
    seen = (np.clip(np.round(wide(X) * 32) - 20, -128, 127) + 20) / 32
    assert relative_error(layer(X), seen @ WEIGHT.T) < TOLERANCE["float16"]


@pytest.mark.parametrize("inputs", [STATIC, None])
def test_inputs_can_be_left_alone(device, inputs):
    layer = Linear.from_checkpoint(TENSORS | FIXED, config_of(inputs), device, "float")
    assert relative_error(layer(X), wide(X) @ WEIGHT.T) < TOLERANCE["float16"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale": None}, "weight_scale: this tensor is missing"),
        ({"input_scale": None}, "input_scale: this tensor is missing"),
        ({"input_zero_point": None}, "input_zero_point: this tensor is missing"),
        ({"input_scale": np.zeros(1, np.float16)}, "input_scale: expected a finite value above 0, found 0"),
        ({"input_scale": np.ones(24, np.float16)}, r"input_scale: expected shape \[1\]"),
    ],
)
def test_damage(change, message):
    with pytest.raises(CheckpointError, match=message):
        Linear.from_checkpoint(TENSORS | FIXED | change, config_of(STATIC))


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (config_of(DYNAMIC, num_bits=4), {}, "4-bit int-quantized"),
        (config_of(DYNAMIC | {"type": "float"}), {}, "type float8"),
        (config_of(DYNAMIC | {"symmetric": False}), {}, "dynamic asymmetric"),
        (config_of(STATIC | {"strategy": "group"}), {}, "per group"),
        (config_of(DYNAMIC, strategy="group", group_size=50), {"weight_scale": normal(24, 2)}, "with groups"),
        (
            config_of(DYNAMIC, symmetric=False),
            {"weight_zero_point": np.ones((24, 1), np.int8)},
            "zero points",
        ),
    ],
)
def test_other_schemes_are_refused_by_name(config, change, message):
    with pytest.raises(UnsupportedError, match=message):
        Linear.from_checkpoint(TENSORS | change, config)


@pytest.mark.parametrize("inputs", [DYNAMIC, STATIC], ids=["dynamic", "static"])
def test_a_model(tmp_path, capsys, device, inputs):
    config = tiny_config(num_hidden_layers=1)
    dense, quantized = random_tensors(config), {}
    for index, (name, weight) in enumerate(dense.items()):
        module = name.removesuffix(".weight")
        tensors = {"weight": weight}
        if module.endswith("_proj"):
            tensors = rounded(weight.astype(np.float32))
            if inputs is STATIC:  # Each layer has its own, so that none can be joined.
                tensors |= FIXED | {"input_scale": np.array([0.045 + index / 1000], np.float32)}
        quantized |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
    write_model(tmp_path / "dense", config, dense)
    folder = tmp_path / "w8a8"
    write_model(folder, config | {"quantization_config": config_of(inputs)}, quantized)

    tokens = [3, 200, 17, 90]
    expected = halfbyte.load(tmp_path / "dense", "cpu", activations="float").logits(tokens)
    errors = {
        route: relative_error(halfbyte.load(folder, device, activations=route).logits(tokens), expected)
        for route in ("float", "auto")
    }
    assert errors["float"] < errors["auto"] < 5e-2
    assert main(["inspect", str(folder), "--device", device]) == 0
    assert "W8A8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "layers"),
    [
        ({}, ["q + k + v"]),
        ({"input_scale": FIXED["input_scale"].astype(np.float16)}, ["q + k + v"]),
        ({"input_scale": FIXED["input_scale"] * 2}, ["q", "k", "v"]),
        ({"input_zero_point": np.array([5], np.int8)}, ["q", "k", "v"]),
    ],
    ids=["equal", "equal-in-another-type", "scale", "zero-point"],
)
def test_inspect_joins_only_layers_that_round_their_inputs_alike(tmp_path, capsys, change, layers):
    config = tiny_config(num_hidden_layers=1, quantization_config=config_of(STATIC))
    tensors = random_tensors(config)
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("proj.weight")]:
        own = rounded(tensors[f"{module}.weight"].astype(np.float32)) | FIXED
        own |= change if module.endswith("k_proj") else {}
        tensors |= {f"{module}.{key}": tensor for key, tensor in own.items()}
    write_model(tmp_path, config, tensors)
    assert main(["inspect", str(tmp_path), "--device", "cpu"]) == 0
    rows = [line.partition("  ")[0] for line in capsys.readouterr().out.splitlines() if "static W8A8" in line]
    assert rows == [*layers, "o", "gate + up", "down"]
