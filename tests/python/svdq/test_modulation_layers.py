"""The W4A16 layers of SVDQuant checkpoints, which `Linear` runs."""

import numpy as np
import pytest

from accuracy import TOLERANCE, relative_error
from halfbyte import ArgumentError, CheckpointError, Linear
from halfbyte._formats import read_layer
from halfbyte._formats.nunchaku import write_modulation
from svdq_layers import (
    SVDQUANT,
    Golden,
    assert_same_bytes,
    normal,
    padded,
    random_modulation,
    random_plain,
    stored,
    wide,
)

TENSORS, WEIGHT = random_modulation(24, 192)


@pytest.mark.parametrize("rows", [1, 16])
def test_scales_may_be_padded(device, rows):
    tensors = TENSORS | {name: padded(TENSORS[name], [rows, 1], 0) for name in ("wscales", "wzeros")}
    layer = Linear.from_checkpoint(tensors, SVDQUANT, device, "float")
    np.testing.assert_array_equal(layer.dequantize(), WEIGHT.astype(np.float32))
    x = normal(11, 192)
    assert relative_error(layer(x), wide(x) @ WEIGHT.T + wide(TENSORS["bias"])) < TOLERANCE["bfloat16"]


def test_writing_gives_back_the_bytes():
    written = write_modulation(read_layer(TENSORS, SVDQUANT, None).matrix, "bfloat16")
    assert_same_bytes(written | {"bias": TENSORS["bias"]}, TENSORS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wzeros": None}, "wzeros: this tensor is missing"),
        ({"wscales": TENSORS["wscales"][:2]}, r"wscales: expected shape \[3, 24\], found \[2, 24\]"),
        ({"wzeros": TENSORS["wzeros"] * np.inf}, "wzeros: expected finite values"),
        ({"qweight": TENSORS["qweight"][:, :80]}, "qweight: expected a multiple of 32 columns"),
    ],
)
def test_damage(change, message):
    with pytest.raises(CheckpointError, match=message):
        Linear.from_checkpoint(TENSORS | change, SVDQUANT)


def test_a_w4a4_layer_is_sent_to_its_class():
    with pytest.raises(ArgumentError, match="SvdqLinear"):
        Linear.from_checkpoint(stored(random_plain()), SVDQUANT)


@pytest.mark.parametrize("name", ["adaln3_w4a16", "adaln6_w4a16"])
def test_upstream_layers(fixtures, name, device):
    file = Golden(fixtures, name)
    tensors = file.under("layer")
    y = Linear.from_checkpoint(tensors, SVDQUANT, device, "float")(file["input.x"])
    assert relative_error(y, file["expect.y_stored_order"]) < TOLERANCE["bfloat16"]

    written = write_modulation(read_layer(tensors, SVDQUANT, None).matrix, "bfloat16")
    groups = file.sizes["K"] // 64
    tables = {name: tensors[name][:groups] for name in ("wscales", "wzeros")}
    assert_same_bytes(written, {"qweight": tensors["qweight"], **tables})
