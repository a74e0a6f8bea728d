"""Every packing is read exactly, and damaged tensors are refused."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte import CheckpointError, CheckpointWarning, Linear, UnsupportedError
from packers import assert_reads, awq, compressed, gptq, pack_rows, random_layer

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
scale_types = st.sampled_from([np.float16, ml_dtypes.bfloat16])


def layers(inputs):
    return st.builds(
        random_layer,
        st.integers(1, 300),
        inputs,
        st.sampled_from([2, 3, 4, 8]),
        st.sampled_from([-1, 7, 16, 32, 48, 128, 1024]),
        symmetric=st.booleans(),
        shuffled=st.booleans(),
        dtype=scale_types,
    )


@seeded
@given(
    layers(st.sampled_from(range(32, 1000, 32))),
    st.sampled_from(["gptq", "gptq_v2"]),
    st.sampled_from([np.int8, np.int16, np.int32, np.int64]),
)
def test_gptq(device, layer, version, word):
    assert_reads(*gptq(layer, version, np.int32 if layer.bits == 3 else word), layer.weight(), device=device)


@seeded
@given(layers(st.integers(1, 900)))
def test_compressed_tensors(device, layer):
    assert_reads(*compressed(layer), layer.weight(), device=device)


@seeded
@given(st.integers(1, 40), st.integers(1, 9), st.sampled_from([32, 64, 128, 256]), scale_types)
def test_awq(device, words, groups, group_size, dtype):
    layer = random_layer(8 * words, groups * max(group_size, 64), 4, group_size, dtype=dtype)
    assert_reads(*awq(layer, "gemm"), layer.weight(), device=device)
    assert_reads(*awq(layer, "gemv"), layer.weight(), device=device)

    tensors, config = awq(layer, "gemv_fast")
    scales, offsets = (tensors[name].T[:, layer.groups].astype(np.float32) for name in ("scales", "qzeros"))
    assert_reads(tensors, config, layer.codes.astype(np.float32) * scales + offsets, device=device)


@pytest.mark.parametrize(("version", "stored"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_v1_stores_zeros_minus_one_and_v2_does_not(version, stored):
    tensors = {
        "qweight": np.full((16, 64), 0x88888888, np.uint32),
        "qzeros": np.full((1, 8), stored, np.uint32),
        "scales": np.ones((1, 64), np.float16),
    }
    config = {"bits": 4, "group_size": 128, "sym": True, "checkpoint_format": version}
    assert_reads(tensors, config, np.zeros((64, 128), np.float32))


@pytest.mark.parametrize("sym", [True, None])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("written", "label"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_a_wrong_version_label_is_named(written, label, bits, sym):
    tensors, config = gptq(random_layer(bits=bits, symmetric=True), written)
    with pytest.raises(CheckpointError, match=f"sym is true.* set checkpoint_format to {written}$"):
        Linear.from_checkpoint(tensors, {**config, "sym": sym, "checkpoint_format": label})


@pytest.mark.parametrize(
    "keys", [{}, {"sym": True}, {"sym": False, "extra_config": {"a.b": {"sym": True}}}], ids=str
)
@pytest.mark.parametrize(
    ("written", "right", "wrong"),
    [("gptq", "auto_round:auto_gptq", "auto_round"), ("gptq_v2", "auto_round", "auto_round:auto_gptq")],
)
def test_a_wrong_packing_format_is_named(written, right, wrong, keys):
    layer = random_layer(symmetric=True)
    tensors, config = (
        gptq(layer, written)[0],
        {"quant_method": "auto-round", "bits": 4, "group_size": 32, **keys},
    )
    with pytest.raises(CheckpointError, match=f"set packing_format to {right}$"):
        Linear.from_checkpoint(tensors, {**config, "packing_format": wrong}, name="a.b")
    assert_reads(tensors, {**config, "packing_format": right}, layer.weight(), name="a.b")


def test_symmetric_zeros_that_are_filler_are_refused():
    tensors, config = gptq(random_layer(symmetric=True))
    tensors["qzeros"][:] = 0
    with pytest.raises(CheckpointError, match=r"repeats a pattern that does not read as 8$"):
        Linear.from_checkpoint(tensors, {**config, "sym": True})


def test_symmetric_3_bit_zeros_of_old_gptqmodel_need_its_name():
    layer = random_layer(bits=3, symmetric=True)
    tensors, config = gptq(layer)
    tensors["qzeros"][:] = np.array([0, 0xB6DB6DB7, 0x49249249], np.uint32).view(np.int32)
    with pytest.raises(CheckpointError, match=r"meta\.quantizer must name"):
        Linear.from_checkpoint(tensors, {**config, "sym": True})
    assert_reads(tensors, {**config, "sym": True, "meta": {"quantizer": "gptqmodel:2.2.0"}}, layer.weight())


def test_zeros_win_over_a_symmetric_label():
    layer = random_layer()
    tensors, config = gptq(layer)
    with pytest.warns(CheckpointWarning, match="sym is true, but the zero points are not all 8"):
        assert_reads(tensors, {**config, "sym": True}, layer.weight())


def test_compressed_zeros_may_not_contradict_a_symmetric_label():
    tensors, config = compressed(random_layer())
    config["config_groups"]["group_0"]["weights"]["symmetric"] = True
    with pytest.raises(CheckpointError, match="weight_zero_point: expected only zeros"):
        Linear.from_checkpoint(tensors, config)


def test_a_partly_unset_g_idx_is_refused():
    tensors, config = compressed(random_layer(shuffled=True))
    tensors["weight_g_idx"][:3] = -1
    with pytest.raises(CheckpointError, match="weight_g_idx: 3 of its 128 entries are -1"):
        Linear.from_checkpoint(tensors, config)


def test_awq_takes_a_g_idx_only_if_it_is_in_order():
    layer = random_layer()
    tensors, config = awq(layer)
    assert_reads({**tensors, "g_idx": layer.groups}, config, layer.weight())
    with pytest.raises(UnsupportedError, match="g_idx: groups that are out of order"):
        Linear.from_checkpoint({**tensors, "g_idx": layer.groups[::-1]}, config)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("word", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_v1_zeros_of_0_borrow_within_their_word(bits, word):
    layer = random_layer(64, bits=bits)
    layer.zeros[::3] = layer.zeros[5:9] = 0
    tensors, config = gptq(layer, "gptq_v2", word)
    tensors["qzeros"] -= pack_rows(np.ones_like(layer.zeros.T), bits, word)
    with pytest.warns(CheckpointWarning, match="zero point of 0"):
        assert_reads(tensors, {**config, "checkpoint_format": "gptq"}, layer.weight())


def test_3_bit_zeros_of_old_gptqmodel():
    layer = random_layer(64, bits=3)
    tensors, config = gptq(layer)
    assert_reads(tensors, {**config, "meta": {"quantizer": ["gptqmodel:10.1.0"]}}, layer.weight())
    subtracted = np.array([0x24924924, 0x92492492, 0x49249249] * 2, np.uint32)
    tensors["qzeros"] = pack_rows(layer.zeros.T, 3, np.uint32) - subtracted
    assert_reads(
        tensors, {**config, "meta": {"quantizer": ["optimum:1.24", "gptqmodel:6.0.3"]}}, layer.weight()
    )


@pytest.mark.parametrize("sizes", [(1, 97, 0, 30), (0, 0, 0, 128), (31, 33, 32, 32), (64, 64, 0, 0)])
@pytest.mark.parametrize("packer", [gptq, compressed])
def test_uneven_groups(device, packer, sizes):
    layer = random_layer()
    layer.groups = np.random.default_rng(0).permutation(np.repeat(np.arange(4), sizes))
    tensors, config = packer(layer)
    tensors["weight_g_idx"] = layer.groups
    linear = Linear.from_checkpoint(tensors, config, device, "float")
    np.testing.assert_array_equal(linear.dequantize(), layer.weight())
    np.testing.assert_allclose(linear(np.eye(128, dtype=np.float16)).T, layer.weight(), rtol=2**-10)


def test_compressed_3_bit_before_release_0_18():
    def whole_fields(fields, bits):
        tens = np.pad(fields, [(0, 0), (0, -fields.shape[1] % 10)]).reshape(-1, 10)
        return pack_rows(tens, bits).reshape(len(fields), -1)

    layer = random_layer(33, 100, bits=3, group_size=20)  # Both packings take 10 words for these rows.
    tensors, config = compressed(layer, whole_fields)
    assert_reads(tensors, {**config, "version": "0.12.2"}, layer.weight())


def test_compressed_per_tensor_and_unset_g_idx():
    layer = random_layer(group_size=-1)
    layer.scales[:], layer.zeros[:] = 0.25, 5
    tensors, config = compressed(layer)
    config["config_groups"]["group_0"]["weights"].update(strategy="tensor", group_size=None)
    tensors.update(
        weight_scale=np.array(0.25, np.float32),
        weight_zero_point=np.int8([-3]),
        weight_g_idx=np.full(128, -1),
    )
    assert_reads(tensors, config, layer.weight())
    with pytest.raises(CheckpointError, match="weight_zero_point: expected -8 to 7, found 8"):
        Linear.from_checkpoint({**tensors, "weight_zero_point": np.int8([8])}, config)


@pytest.mark.parametrize(("written", "label"), [("gemm", "gemv"), ("gemv", "gemm"), ("gemv_fast", "gemm")])
def test_a_wrong_awq_label_is_an_error(written, label):
    tensors, config = awq(random_layer(256, 256, 4, 128), written)
    with pytest.raises(CheckpointError, match=f"read as 4-bit awq {label}: (scales|qweight): expected"):
        Linear.from_checkpoint(tensors, {**config, "version": label})


@pytest.mark.parametrize("version", ["gemv", "gemv_fast"])
@pytest.mark.parametrize(("written", "label"), [(128, 256), (256, 128)])
def test_padding_exposes_a_wrong_group_size(version, written, label):
    tensors, config = awq(random_layer(8, 1024, 4, written), version)
    with pytest.raises(CheckpointError, match=f"group_size {label} gives .* set group_size to {written}$"):
        Linear.from_checkpoint(tensors, {**config, "group_size": label})


def test_padding_that_no_group_size_explains_is_not_read():
    layer = random_layer(8, 512, 4, 128)
    tensors, config = awq(layer, "gemv")
    tensors["scales"][:, 4:] = 1
    with pytest.warns(CheckpointWarning, match="group_size 128 gives 4 groups"):
        assert_reads(tensors, config, layer.weight())


def complete_layers():
    plain, shuffled = random_layer(), random_layer(shuffled=True)
    tensors, config = gptq(shuffled)
    return {
        **{f"awq-{version}": awq(plain, version) for version in ("gemm", "gemv", "gemv_fast")},
        "gptq": (tensors, {**config, "desc_act": True}),
        "compressed": compressed(shuffled),
    }


LAYERS = complete_layers()
DAMAGE = {
    "missing": lambda array: None,
    "short": lambda array: array[:-1],
    "empty": lambda array: array[:0],
    "extra-axis": lambda array: array[None],
    "wrong-kind": lambda array: array.view(f"{'i' if array.dtype.kind == 'f' else 'f'}{array.itemsize}"),
    "bool": lambda array: array.astype(bool),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("layout", "name"), [(layout, name) for layout in LAYERS for name in LAYERS[layout][0]]
)
def test_any_damaged_tensor_is_a_one_line_error(layout, name, damage):
    tensors, config = LAYERS[layout]
    with pytest.raises(CheckpointError) as error:
        Linear.from_checkpoint({**tensors, name: DAMAGE[damage](tensors[name])}, config)
    assert "\n" not in str(error.value)
    # A smaller matrix of codes is valid by itself: it is the other tensors that then do not fit.
    assert name in str(error.value) or (name == "qweight" and damage in ("short", "empty"))


@pytest.mark.parametrize(
    ("layout", "name", "value", "message"),
    [
        ("gptq", "g_idx", 4, "g_idx: expected groups 0 to 3, found 4 for input 1"),
        ("gptq", "g_idx", -1, "g_idx: expected groups 0 to 3, found -1"),
        ("gptq", "scales", np.nan, "scales: expected finite values, found NaN for output 1, group 0"),
        ("awq-gemm", "scales", np.inf, "scales: expected finite values, found infinity"),
        ("awq-gemv_fast", "qzeros", np.nan, "scaled_zeros: expected finite values"),
        ("compressed", "weight_g_idx", 2**31 - 1, "weight_g_idx: expected groups 0 to 3"),
        ("compressed", "weight_shape", 2**62, "expected 1 to 16777216 outputs and inputs"),
        ("compressed", "weight_shape", -128, "expected 1 to 16777216 outputs and inputs"),
        ("compressed", "weight_shape", 2**24, r"weight_packed: expected shape \[32, 2097152\]"),
    ],
)
def test_impossible_values(layout, name, value, message):
    tensors, config = LAYERS[layout]
    damaged = tensors[name].copy()
    damaged.flat[1] = value
    with pytest.raises(CheckpointError, match=message):
        Linear.from_checkpoint({**tensors, name: damaged}, config)


@pytest.mark.parametrize(
    "bias", [np.ones(31, np.float16), np.ones(32, np.int32), np.full(32, np.nan, np.float16)]
)
def test_a_bad_bias(bias):
    tensors, config = LAYERS["gptq"]
    with pytest.raises(CheckpointError, match="bias: expected"):
        Linear.from_checkpoint({**tensors, "bias": bias}, config)


def test_3_bits_need_32_bit_words():
    with pytest.raises(UnsupportedError, match="3-bit weights with pack_dtype int16"):
        Linear.from_checkpoint(*gptq(random_layer(bits=3), word=np.int16))
