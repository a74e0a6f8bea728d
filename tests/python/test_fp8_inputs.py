"""Which checkpoints prescribe FP8 activations, who can ask for them, and what Hopper makes of them."""

import numpy as np
import pytest
from tiny_models import random_ids, relative_error, tiny_config, write_model

import halfbyte
import packers
from float_layers import FORMATS, random_layer
from halfbyte import Linear
from halfbyte._formats.loose import read_method

ROWS = 4096


def with_inputs(**inputs):
    config = FORMATS["compressed channel"]
    group = {**config["config_groups"]["group_0"], "input_activations": inputs or None}
    return {**config, "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("config", "prescribed"),
    [
        (FORMATS["fp8 block"], True),
        (FORMATS["modelopt fp8"], True),
        (with_inputs(type="float", num_bits=8, strategy="token", dynamic=True), True),
        (with_inputs(type="float", num_bits=4), False),
        (with_inputs(), False),
        ({"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": ["Linear"]}}, True),
    ],
)
def test_what_configs_prescribe(config, prescribed):
    assert read_method({"format": "float-quantized", **config}).scheme("layer").fp8_inputs == prescribed


def test_only_many_rows_on_hopper_are_rounded(device):
    tensors, config, weight = random_layer("fp8 block", 4096, 4096)
    layer = Linear.from_checkpoint(tensors, config, device)
    rounds = layer.kernel(1).startswith(("gemv", "wgmma"))
    assert (layer.kernel(ROWS) == "wgmma-fp8") == rounds
    assert layer.kernel(16) != "wgmma-fp8"
    assert Linear.from_checkpoint(tensors, config, device, "float").kernel(ROWS) != "wgmma-fp8"

    x = np.random.default_rng(1).normal(size=(ROWS if rounds else 16, 4096)).astype(np.float16)
    expected = x[:16].astype(np.float32) @ weight.T
    error = np.linalg.norm(layer(x)[:16] - expected) / np.linalg.norm(expected)
    assert 0.02 < error < 0.03 if rounds else error < 1e-3


@pytest.fixture
def hopper(device):
    tensors, config = packers.gptq(packers.random_layer(16, 128, 4, 128))
    if not Linear.from_checkpoint(tensors, config, device).kernel(1).startswith(("gemv", "wgmma")):
        pytest.skip("needs the Hopper kernels")
    return device


def test_4_bit_weights_are_rounded_only_on_request(hopper):
    stored = packers.random_layer(2048, 1024, 4, 128, shuffled=True)
    tensors, config = packers.gptq(stored)
    assert "fp8" not in Linear.from_checkpoint(tensors, config, hopper).kernel(ROWS)
    layer = Linear.from_checkpoint(tensors, config, hopper, "fp8")
    assert layer.kernel(ROWS).startswith("wgmma-fp8")

    x = np.random.default_rng(1).normal(size=(ROWS, 1024)).astype(np.float16)
    expected = x[-16:].astype(np.float32) @ stored.weight().T
    assert 0.03 < relative_error(layer(x)[-16:], expected) < 0.045
    assert relative_error(layer(x[-16:]), expected) < 1e-3


def test_a_model_reads_long_prompts_in_fp8(tmp_path, hopper):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 1,
        "max_position_embeddings": 2048,
    }
    write_model(tmp_path, tiny_config(**sizes))
    plain, fp8 = (
        halfbyte.load(tmp_path, hopper, weights="int4", activations=kind) for kind in ("auto", "fp8")
    )
    ids = random_ids(2048)
    assert 0.005 < relative_error(fp8.logits(ids), plain.logits(ids)) < 0.15
    assert np.array_equal(fp8.logits(ids[:8]), plain.logits(ids[:8]))
    with pytest.raises(halfbyte.UnsupportedError, match="this model has none"):
        halfbyte.load(tmp_path, hopper, weights="int8", activations="fp8")


def test_the_cpu_refuses_fp8_for_a_model(tmp_path):
    write_model(tmp_path, tiny_config())
    with pytest.raises(halfbyte.UnsupportedError, match="only with the Hopper kernels, not on cpu"):
        halfbyte.load(tmp_path, "cpu", weights="int4", activations="fp8")
