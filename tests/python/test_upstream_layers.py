"""Layers written by the upstream packers."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors import safe_open

import halfbyte
from accuracy import DTYPES, INT8_TOLERANCE, TOLERANCE, each_route, relative_error

WEIGHT_ONLY = """
    autoround_awq_zero_point_false autoround_gptq_b4_sym autoround_native_b2_asym
    awq_gemm_g128 awq_gemm_g32_legacy_config awq_gemv_fast_g128 awq_gemv_g64 awq_llmawq_g128_bf16
    ct_w4a16_channel_odd_k ct_w4a16_g128 ct_w4a16_g32_asym_actorder ct_w4a16_g64_asym_unpacked_zp
    ct_w8a16_channel gptq_v1_b2_g32 gptq_v1_b3_g64_actorder gptq_v1_b3_gptqmodel_legacy gptq_v1_b4_channel
    gptq_v1_b4_g128_ragged gptq_v1_b4_g128_sym gptq_v1_b4_g32_actorder gptq_v1_b4_zero0_borrow
    gptq_v1_b4_zero0_lossy gptq_v1_b8_g128_sym gptq_v2_b4_g64_actorder
""".split()  # noqa: SIM905
W8A8 = ["ct_w8a8_dynamic", "ct_w8a8_static_asym"]


def load(fixtures, name, **options):
    with safe_open(fixtures / "llm/layers" / f"{name}.safetensors", "np") as file:
        tensors, config = file.get_tensors(), json.loads(file.metadata()["quantization_config"])
    warns = pytest.warns(halfbyte.CheckpointWarning, match="zero point of 0")
    with warns if "zero0" in name else nullcontext():
        return halfbyte.Linear.from_checkpoint(tensors, config, **options), tensors


def test_no_layer_is_left_out(fixtures):
    assert {path.stem for path in (fixtures / "llm/layers").iterdir()} == {*WEIGHT_ONLY, *W8A8}


@pytest.mark.parametrize("name", WEIGHT_ONLY + W8A8)
def test_weights_are_exact(fixtures, name, device):
    layer, tensors = load(fixtures, name, device=device)
    np.testing.assert_array_equal(layer.dequantize(), tensors["expected_weight"], strict=True)


@pytest.mark.parametrize("name", WEIGHT_ONLY)
@each_route
def test_output(fixtures, name, device, activations, dtype):
    layer, tensors = load(fixtures, name, device=device, activations=activations)
    y = layer(tensors["x"].astype(np.float32).astype(DTYPES[dtype]))
    assert y.dtype == DTYPES[dtype]
    assert relative_error(y, tensors["expected_y"]) < (
        INT8_TOLERANCE if activations == "int8" else TOLERANCE[dtype]
    )


@pytest.mark.parametrize("name", W8A8)
@pytest.mark.parametrize(("activations", "expected"), [("auto", "expected_y_w8a8"), ("float", "expected_y")])
def test_w8a8_output(fixtures, name, device, activations, expected):
    layer, tensors = load(fixtures, name, device=device, activations=activations)
    y = layer(tensors["x"])
    assert relative_error(y, tensors[expected]) < TOLERANCE[y.dtype.name]
