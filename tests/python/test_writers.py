"""Writing a layer is the inverse of reading it."""

import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import halfbyte
from halfbyte import _core
from halfbyte._formats import read_layer
from halfbyte._formats.writers import WRITERS
from packers import compressed, random_layer

pytestmark = pytest.mark.filterwarnings("ignore:.*zero point of 0")

INTEGER_FORMATS = [format for format in WRITERS if format != "fp8"]
REPRODUCED = """
    awq_gemm_g128 awq_gemm_g32_legacy_config ct_w4a16_channel_odd_k ct_w4a16_g128 ct_w4a16_g32_asym_actorder
    ct_w8a16_channel gptq_v1_b2_g32 gptq_v1_b3_g64_actorder gptq_v1_b4_channel gptq_v1_b4_g128_ragged
    gptq_v1_b4_g128_sym gptq_v1_b4_g32_actorder gptq_v1_b8_g128_sym gptq_v2_b4_g64_actorder
""".split()  # noqa: SIM905


def read_fixture(fixtures, name):
    with safe_open(fixtures / "llm/layers" / f"{name}.safetensors", "np") as file:
        tensors, config = file.get_tensors(), json.loads(file.metadata()["quantization_config"])
    return read_layer(tensors, config, None).matrix, tensors


def write(matrix, format, dtype="float16", v2=False):
    writer = WRITERS[format]({"layer": matrix.format}, _core.DType[dtype])
    if v2:
        writer.version = _core.GptqVersion.v2
    return writer.tensors("layer", matrix), writer.config()


def values(tensors, config):
    return halfbyte.Linear.from_checkpoint(tensors, config).dequantize()


def rounded(rows, columns, bits=4, group_size=32, symmetric=False, scale=1.0, **options):
    weight = np.random.default_rng(0).normal(0, scale, (rows, columns)).astype(np.float32)
    return weight, _core.round_to_nearest(weight, _core.GridRule(bits, group_size, symmetric, **options))


@pytest.mark.parametrize("name", REPRODUCED)
def test_upstream_tensors_are_reproduced_byte_for_byte(fixtures, name):
    matrix, stored = read_fixture(fixtures, name)
    format = {"awq": "awq", "gptq": "gptq", "ct": "compressed-tensors"}[name.partition("_")[0]]
    dtype = stored.get("weight_scale", stored.get("scales")).dtype.name
    written, _ = write(matrix, format, dtype, v2="v2" in name)
    assert written.keys() == stored.keys() - {"x", "expected_weight", "expected_y", "bias", "prepack_zeros"}
    for key, array in written.items():
        assert (array.dtype, array.shape) == (stored[key].dtype, stored[key].shape), key
        assert array.tobytes() == stored[key].tobytes(), key


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize(
    "name",
    ["awq_gemm_g128", "awq_gemv_g64", "autoround_gptq_b4_sym", "ct_w4a16_g128", "gptq_v1_b4_zero0_borrow"],
)
def test_upstream_layers_convert_exactly(fixtures, name, format):
    matrix, stored = read_fixture(fixtures, name)
    written = write(matrix, format, v2=format == "gptq" and _core.has_zero_of_0(matrix))
    np.testing.assert_array_equal(values(*written), stored["expected_weight"])


@pytest.mark.parametrize(
    ("name", "format", "reason"),
    [
        ("awq_gemv_fast_g128", "awq", "float offsets"),
        ("ct_w8a8_dynamic", "compressed-tensors", "W8A8"),
        ("gptq_v1_b4_g32_actorder", "awq", "no act-order"),
        ("gptq_v1_b4_g128_ragged", "compressed-tensors", "whole groups of 128"),
        ("gptq_v1_b4_zero0_borrow", "gptq", "only gptq_v2"),
        ("ct_w4a16_g128", "fp8", "only FP8 blocks"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(fixtures, name, format, reason):
    with pytest.raises(halfbyte.UnsupportedError, match=reason):
        write(read_fixture(fixtures, name)[0], format)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_format_holds_the_same_weights(bits, group_size, symmetric):
    weight, matrix = rounded(264, 96, bits, group_size, symmetric, nonzero_zeros=True)
    first, *others = (
        values(*write(matrix, format)) for format in INTEGER_FORMATS if bits == 4 or format != "awq"
    )
    assert np.linalg.norm(first - weight) < 1.8 * 2.0**-bits * np.linalg.norm(weight)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("format", [*INTEGER_FORMATS, "gptq_v2"])
@settings(max_examples=60)
@given(data=st.data())
def test_any_layer_that_a_format_can_hold_is_read_back_exactly(format, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    awq, any_size = format == "awq", format == "compressed-tensors"
    bits, group_size = 4 if awq else pick(2, 3, 4, 8), pick(-1, 16, 32, 48, 128)
    unit = {"awq": 8, "compressed-tensors": 1}.get(format, 32 // np.gcd(32, bits))  # What fills a word.
    whole_groups = group_size > 0 and (awq or any_size)
    source = random_layer(
        unit * pick(*range(1, 12)),
        (group_size if whole_groups else unit) * pick(*range(1, 20)),
        bits,
        group_size,
        symmetric=pick(False, True),
        shuffled=not awq and pick(False, True),
        dtype=pick(np.float16, ml_dtypes.bfloat16),
    )
    if format != "gptq":
        source.zeros[-1, -1] *= pick(0, 1)
    matrix = read_layer(*compressed(source), None).matrix
    written = write(matrix, format.removesuffix("_v2"), pick("float16", "bfloat16"), v2=format == "gptq_v2")
    np.testing.assert_array_equal(values(*written), source.weight())


def test_groups_without_negative_weights_fit_gptq_v1():
    weight = np.tile(np.linspace(0, 1, 32, dtype=np.float32), (8, 1))
    assert _core.has_zero_of_0(_core.round_to_nearest(weight, _core.GridRule(8, 32, False)))
    matrix = _core.round_to_nearest(weight, _core.GridRule(8, 32, False, nonzero_zeros=True))
    np.testing.assert_allclose(values(*write(matrix, "gptq")), weight, atol=0.51 / 254)


@pytest.mark.parametrize("scale", [1, 1e-5, 1e-30, 0])
def test_scales_for_bfloat16_models_are_exact_in_both_types(scale):
    _, matrix = rounded(8, 64, scale=scale, bfloat16_scales=True)
    written = write(matrix, "compressed-tensors", "bfloat16")
    assert written[0]["weight_scale"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(values(*write(matrix, "awq")), values(*written))


def test_scales_are_never_rounded():
    assert write(rounded(8, 64)[1], "compressed-tensors", "bfloat16")[0]["weight_scale"].dtype == np.float16
    with pytest.raises(halfbyte.UnsupportedError, match="is not exact in float16"):
        write(rounded(8, 64, scale=1e7)[1], "gptq")


@pytest.mark.parametrize(
    ("shape", "format", "reason"),
    [
        ((12, 64, 4), "awq", "multiple of 8 outputs"),
        ((8, 48, 4), "awq", "multiple of 32 inputs"),
        ((8, 64, 8), "awq", "only 4 bits"),
        ((8, 36, 4), "gptq", "multiple of 8 inputs"),
        ((6, 64, 8), "gptq", "multiple of 4 outputs"),
    ],
)
def test_shapes_that_a_format_cannot_hold(shape, format, reason):
    with pytest.raises(halfbyte.UnsupportedError, match=f"layer: .*{reason}"):
        write(rounded(*shape)[1], format)


def test_uneven_groups_are_refused():
    tensors, config = write(rounded(8, 64, symmetric=True)[1], "gptq")
    matrix = read_layer({**tensors, "g_idx": np.int32(np.arange(64) >= 40)}, config, None).matrix
    with pytest.raises(halfbyte.UnsupportedError, match="groups differ in size"):
        write(matrix, "gptq")
