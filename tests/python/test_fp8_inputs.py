"""Which checkpoints prescribe FP8 activations, and what Hopper makes of them."""

import numpy as np
import pytest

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
