"""Single FP8, NVFP4 and MXFP4 layers, against their formulas in NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest

from accuracy import DTYPES, INT8_TOLERANCE, TOLERANCE, each_route, relative_error
from float_layers import E4M3, FORMATS, compressed_config, random_layer, save_tensors
from halfbyte import ArgumentError, CheckpointError, Linear, UnsupportedError, _core
from halfbyte._formats import Checkpoint
from halfbyte._models.stacks import unstack_gpt_oss

each_format = pytest.mark.parametrize("name", FORMATS)


@each_format
def test_weights_are_exact(device, name):
    tensors, config, weight = random_layer(name, 200, 352)
    np.testing.assert_array_equal(Linear.from_checkpoint(tensors, config, device).dequantize(), weight)


@each_route
@pytest.mark.parametrize("name", ["fp8 block", "compressed channel", "modelopt nvfp4", "gpt-oss"])
def test_products(device, activations, dtype, name):
    tensors, config, weight = random_layer(name, 200, 352)
    tensors["bias"] = np.linspace(-1, 1, 200, dtype=np.float32)
    if activations == "int8" and "weight" in tensors and tensors["weight"].dtype == E4M3:
        with pytest.raises(UnsupportedError, match="FP8 weights run on float activations"):
            Linear.from_checkpoint(tensors, config, device, activations)
        return
    layer = Linear.from_checkpoint(tensors, config, device, activations)
    for rows in (1, 16, 150):
        x = np.random.default_rng(rows).normal(size=(rows, 352)).astype(DTYPES[dtype])
        error = relative_error(layer(x), x.astype(np.float64) @ weight.T + tensors["bias"])
        assert error < (INT8_TOLERANCE if activations == "int8" else TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["fp8 block", "fp8 tensor", "compressed channel"])
def test_fp8_without_a_block_size_follows_the_scales(name):
    tensors, _, weight = random_layer(name, 200, 352)
    layer = Linear.from_checkpoint(tensors, {"quant_method": "fp8"})
    np.testing.assert_array_equal(layer.dequantize(), weight)


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("FP8", "compressed tensor"),
        ("FP8_DYNAMIC", "compressed channel"),
        ("NVFP4", "compressed nvfp4"),
        ("MXFP4A16", "compressed mxfp4"),
    ],
)
def test_presets(preset, name):
    tensors, config, weight = random_layer(name, 8, 64)
    config["config_groups"] = {preset: ["Linear"]}
    np.testing.assert_array_equal(Linear.from_checkpoint(tensors, config).dequantize(), weight)


def test_modelopt_mixed_precision():
    algorithms = {"mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}, "attn.q": {"quant_algo": "FP8"}}
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}}
    for module, name in (("mlp.experts.3.up", "modelopt nvfp4"), ("attn.q", "modelopt fp8")):
        tensors, _, weight = random_layer(name, 8, 64)
        np.testing.assert_array_equal(
            Linear.from_checkpoint(tensors, config, name=module).dequantize(), weight
        )
    with pytest.raises(CheckpointError, match="no quant_algo for it"):
        Linear.from_checkpoint(tensors, config, name="attn.k")
    with pytest.raises(ArgumentError, match="expected the module's name"):
        Linear.from_checkpoint(tensors, config)


def test_one_expert_of_gpt_oss(tmp_path):
    layers = [random_layer("gpt-oss", 24, 96, seed) for seed in range(3)]
    stacked = {
        f"experts.down_proj_{part}": np.stack([layer[0][part] for layer in layers])
        for part in ("blocks", "scales")
    }
    biases = np.arange(72).reshape(3, 24).astype(ml_dtypes.bfloat16)
    save_tensors(tmp_path, {**stacked, "experts.down_proj_bias": biases})
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": layers[0][1]}))
    checkpoint = Checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="down_proj_blocks: expected 4 axes, for 4 experts"):
        unstack_gpt_oss(dict(checkpoint.tensors), "", 4)
    assert unstack_gpt_oss(checkpoint.tensors, "", 3)
    for index, (_, _, weight) in enumerate(layers):
        stored = checkpoint.layer(f"experts.{index}.down_proj")
        assert stored.describe().layout == "gpt-oss MXFP4"
        weights = stored.weights()
        layer = Linear(_core.Linear(weights.matrix, None, _core.LinearOptions(_core.Device("cpu"))))
        np.testing.assert_array_equal(layer.dequantize(), weight)
        np.testing.assert_array_equal(weights.bias, biases[index])


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        (
            "fp8 block",
            "weight",
            np.nan,
            "weight: expected finite values, found NaN for output 199, input 351",
        ),
        ("fp8 block", "weight_scale_inv", np.nan, "weight_scale_inv: .* NaN for output 128, group 2"),
        ("fp8 e8m0", "weight_scale_inv", np.nan, "weight_scale_inv: .* NaN"),
        ("compressed channel", "weight_scale", np.inf, "weight_scale: .* infinite for output 199"),
        ("compressed nvfp4", "weight_scale", np.nan, "weight_scale: .* NaN for output 199, group 21"),
        ("compressed nvfp4", "weight_global_scale", 0, "weight_global_scale: .* divided by, found 0"),
        ("modelopt nvfp4", "weight_scale_2", np.nan, "weight_scale_2: expected a finite value, found NaN"),
        ("compressed mxfp4", "weight_scale", 255, "weight_scale: .* NaN for output 199, group 10"),
        ("gpt-oss", "scales", 254, "scales: .* makes weights infinite"),
    ],
)
def test_values_that_are_not_finite_are_refused(name, tensor, value, message):
    tensors, config, _ = random_layer(name, 200, 352)
    tensors[tensor].reshape(-1)[-1] = value
    with pytest.raises(CheckpointError, match=message):
        Linear.from_checkpoint(tensors, config)


@each_format
def test_missing_and_misshapen_tensors_are_named(name):
    tensors, config, _ = random_layer(name, 200, 352)
    codes, *scales = (key for key in tensors if not key.startswith("input_"))
    for scale in scales:
        for wrong in (None, np.zeros((5, 7), tensors[scale].dtype), tensors[scale].astype(np.int32)):
            with pytest.raises(CheckpointError, match=f"{scale.removesuffix('_inv')}(_inv)?: "):
                Linear.from_checkpoint({**tensors, scale: wrong}, config)
    with pytest.raises((CheckpointError, UnsupportedError), match=f"{codes}.*int8"):
        Linear.from_checkpoint({**tensors, codes: tensors[codes].view(np.int8)}, config)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("modelopt nvfp4", "pre_quant_scale"),
        ("modelopt nvfp4", "weight_global_scale"),
        ("compressed nvfp4", "weight_scale_2"),
        ("compressed mxfp4", "weight_global_scale"),
        ("compressed channel", "weight_zero_point"),
        ("compressed channel", "weight_g_idx"),
        ("compressed channel", "weight_scale_inv"),
    ],
)
def test_tensors_that_would_change_the_weights_are_refused(name, other):
    tensors, config, _ = random_layer(name, 8, 64)
    with pytest.raises((UnsupportedError, CheckpointError), match=other):
        Linear.from_checkpoint({**tensors, other: np.ones(1, np.float32)}, config)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype fp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size of 32"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        (compressed_config("mxfp8-quantized", num_bits=8, strategy="group", group_size=32), "mxfp8"),
        (compressed_config("mxfp6-pack-quantized", num_bits=6, group_size=32), "6-bit"),
        (compressed_config("nvfp4-pack-quantized", num_bits=4, group_size=32), "group_size 32"),
        (compressed_config("float-quantized", symmetric=False), "symmetric false"),
        (compressed_config("float-quantized", group_size=128, actorder="group"), "actorder"),
    ],
)
def test_other_float_schemes_are_refused_by_name(config, name):
    with pytest.raises(UnsupportedError, match=name):
        Linear.from_checkpoint({}, config)


def test_a_block_size_may_have_decimal_points():
    tensors, config, weight = random_layer("fp8 block", 200, 352)
    layer = Linear.from_checkpoint(tensors, config | {"weight_block_size": [128.0, 128.0]})
    np.testing.assert_array_equal(layer.dequantize(), weight)


@pytest.mark.parametrize("block", [[128], [0, 128], [128, 1.5], "big", 128])
def test_a_wrong_block_size_is_refused(block):
    with pytest.raises(CheckpointError, match="weight_block_size: expected two positive sizes"):
        Linear.from_checkpoint({}, {"quant_method": "fp8", "weight_block_size": block})
