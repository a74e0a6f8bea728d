"""Reading and writing Nunchaku's INT4, NVFP4 and W8A8 layers."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from accuracy import relative_error
from halfbyte import ArgumentError, CheckpointError, SvdqLinear, UnsupportedError
from halfbyte._formats.tensors import open_file
from halfbyte.svdq import quantize_layer
from svdq_layers import BF16, assert_same_bytes, normal, random_modulation, random_plain, stored, vector, wide

PLAIN = random_plain(200, 150, 24)
TENSORS = stored(PLAIN)
NEW_NAMES = {
    "smooth": "smooth_factor",
    "smooth_orig": "smooth_factor_orig",
    "lora_down": "proj_down",
    "lora_up": "proj_up",
}


def load(tensors, plain=PLAIN, **options):
    return SvdqLinear.from_checkpoint(tensors, **plain.sizes() | options)


def assert_is(layer, plain):
    assert relative_error(layer.dequantize(), plain.weight()) < 2e-7
    np.testing.assert_allclose(layer.dense_bias(), plain.dense_bias(), atol=1e-6)


@pytest.mark.parametrize("kind", ["int4", "nvfp4", "w8a8"])
@pytest.mark.parametrize(("outputs", "inputs", "rank"), [(256, 256, 32), (200, 150, 24), (1, 3, 0)])
def test_weights(device, kind, outputs, inputs, rank):
    plain = random_plain(outputs, inputs, 0 if kind == "w8a8" else rank, kind, shifted=kind == "int4")
    assert_is(plain.layer(device), plain)


def test_new_names_and_float16():
    plain = random_plain(dtype=np.float16)
    layer = load({NEW_NAMES.get(name, name): tensor for name, tensor in stored(plain).items()}, plain)
    assert layer.dtype == "float16"
    assert_is(layer, plain)


def test_absent_tensors_are_neutral():
    layer = load({name: TENSORS[name] for name in ("qweight", "wscales")} | {"bias": None, "note": "ignored"})
    assert layer.rank == 0
    assert relative_error(layer.dequantize(), PLAIN.residual() * wide(PLAIN.smooth)) < 2e-7
    assert not layer.dense_bias().any()


@pytest.mark.parametrize("whole", [np.array([0.75], BF16), np.array(0.75, np.float32), 0.75])
def test_nvfp4_scales_only_the_residual_and_has_no_shift(whole):
    plain = random_plain(kind="nvfp4")
    channels = normal(128)
    layer = load(stored(plain) | {"wtscale": whole, "wcscales": vector(channels)}, plain, shifted=True)
    assert not layer.shifted
    plain.scales = wide(plain.scales) * 0.75 * wide(channels)[:, None]
    assert_is(layer, plain)


def test_float8_comes_from_files_and_from_torch(tmp_path):
    plain = random_plain(kind="nvfp4")
    tensors = stored(plain)
    save_file(tensors, tmp_path / "layer.safetensors")
    assert_is(
        load({name: t.read() for name, t in open_file(tmp_path / "layer.safetensors").items()}, plain), plain
    )
    torch = pytest.importorskip("torch")
    scales = torch.from_numpy(tensors["wscales"].view(np.uint8)).view(torch.float8_e4m3fn)
    assert_is(load(tensors | {"wscales": scales}, plain), plain)


@pytest.mark.parametrize("rank", [0, 24])
def test_writing_gives_back_the_bytes(device, rank):
    plain = random_plain(200, 150, rank)
    assert_same_bytes(plain.layer(device).to_checkpoint(), stored(plain))


@pytest.mark.parametrize("kind", ["int4", "nvfp4", "w8a8"])
@given(
    st.integers(2, 400),
    st.integers(2, 400),
    st.integers(0, 70),
    st.sampled_from([BF16, np.float16]),
    st.booleans(),
)
def test_any_layer_is_read_and_written_exactly(device, kind, outputs, inputs, rank, dtype, shifted):
    rank, shifted = rank * (kind != "w8a8"), shifted and kind == "int4"
    plain = random_plain(outputs, inputs, rank, kind, shifted=shifted, dtype=dtype)
    layer = plain.layer(device)
    assert_is(layer, plain)
    if kind == "int4":
        assert_same_bytes(layer.to_checkpoint(), stored(plain))


def test_loras_are_written_at_their_strength():
    layer = load(TENSORS).with_lora("a", normal(4, 150), normal(200, 4), 0.5)
    np.testing.assert_allclose(load(layer.to_checkpoint()).dequantize(), layer.dequantize(), atol=1e-6)


@pytest.mark.parametrize("kind", ["nvfp4", "w8a8"])
def test_only_int4_is_written(kind):
    with pytest.raises(UnsupportedError, match="only 4-bit integers"):
        random_plain(rank=0, kind=kind).layer().to_checkpoint()


def spoiled(name, value):
    tensor = TENSORS[name].copy()
    tensor.flat[0] = value
    return {name: tensor}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qweight": None}, "qweight: this tensor is missing"),
        ({"wscales": None}, "wscales: this tensor is missing"),
        ({"lora_up": None}, "lora_up or proj_up: this tensor is missing"),
        ({"lora_down": None}, "lora_down or proj_down: this tensor is missing"),
        ({"proj_up": TENSORS["lora_up"]}, "expected lora_up or proj_up, found both"),
        ({"qweight": TENSORS["qweight"][:128]}, r"qweight: expected shape \[256, 128\], found \[128, 128\]"),
        ({"wscales": TENSORS["wscales"].T}, r"wscales: expected shape \[4, 256\], found \[256, 4\]"),
        ({"bias": TENSORS["bias"][:200]}, r"bias: expected shape \[256\], found \[200\]"),
        ({"bias": wide(TENSORS["bias"])}, "bias: no layer has a tensor of float64"),
        ({"smooth": TENSORS["smooth"].astype(np.float16)}, "smooth.*: expected bfloat16, found float16"),
        ({name: TENSORS[name][:, :24] for name in ("lora_down", "lora_up")}, "a multiple of 16.* found 24"),
        ({"wtscale": np.ones(1, BF16)}, "wtscale: only NVFP4 layers"),
        ({"wscales": np.full((16, 256), np.nan, ml_dtypes.float8_e4m3fn)}, "wscales: expected finite"),
        (
            {"wscales": np.ones((16, 256), np.uint8), "wtscale": 1e30, "wcscales": np.full(256, 1e30, BF16)},
            "wtscale: its product with wcscales is not finite",
        ),
        (spoiled("smooth", 0), "found 0 for input 0"),
        *[(spoiled(name, np.inf), f"{name}.*: expected finite") for name in ("wscales", "bias", "lora_up")],
    ],
)
def test_damage(change, message):
    with pytest.raises(CheckpointError, match=message):
        load(TENSORS | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_features": 0}, "in_features: expected a whole number"),
        ({"shifted": "no"}, "shifted: expected True or False"),
        ({"activations": "fp4"}, "activations: expected auto or"),
        ({"dtype": "float32"}, "dtype: expected float16 or bfloat16"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        load(TENSORS, **options)


def test_a_modulation_layer_is_sent_to_its_class():
    with pytest.raises(ArgumentError, match=r"W4A16 layer, for Linear\.from_checkpoint"):
        load(random_modulation(200, 128)[0])


@pytest.mark.parametrize("shifted", [False, True])
def test_the_tensors_of_a_layer_remember_its_shift_until_they_are_copied(shifted):
    tensors = quantize_layer(np.eye(128, dtype=np.float32), rank=0, shifted=shifted).to_checkpoint()
    assert SvdqLinear.from_checkpoint(tensors, 128, 128).shifted is shifted
    with pytest.raises(ArgumentError, match="shifted: an INT4 layer needs"):
        SvdqLinear.from_checkpoint(dict(tensors), 128, 128)


def test_only_an_int4_layer_must_be_told_of_its_shift():
    with pytest.raises(ArgumentError, match="shifted: an INT4 layer needs True if it follows a GELU"):
        SvdqLinear.from_checkpoint(stored(random_plain()), 128, 128)
    for plain in (random_plain(kind="nvfp4"), random_plain(rank=0, kind="w8a8")):
        layer = SvdqLinear.from_checkpoint(stored(plain), 128, 128)
        assert not layer.shifted
        assert relative_error(layer.dense_bias(), plain.dense_bias()) < 1e-6


@pytest.mark.parametrize("name", ["hadamard_matrix", "lora_A.weight", "weight_global_scale"])
def test_a_tensor_that_would_change_the_layer_is_refused(name):
    with pytest.raises(UnsupportedError, match=name):
        load({**TENSORS, name: np.ones((2, 2), np.float32)})
