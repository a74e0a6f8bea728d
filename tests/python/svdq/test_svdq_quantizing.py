"""SVDQuant of one dense layer."""

import numpy as np
import pytest

from accuracy import relative_error
from halfbyte import ArgumentError, SvdqLinear, svdq
from svdq_layers import gelu, normal, wide

WEIGHT = normal(256, 192, dtype=np.float32, scale=0.1)
BIAS = normal(256, dtype=np.float32)


def with_outliers(seed):
    x = normal(4, 16, 192, dtype=np.float32, seed=seed)
    x[..., ::40] *= 30
    return x


@pytest.mark.parametrize("kind", ["int4", "e2m1"])
def test_it_beats_plain_rounding_on_outliers(kind):
    x = with_outliers(3)
    exact = wide(x) @ WEIGHT.T
    plain = svdq.quantize_weights(WEIGHT, kind, activations="int4")
    layer = svdq.quantize_layer(WEIGHT, None, with_outliers(2), type=kind, rank=16, activations="int4")
    assert (layer.rank, layer.weight_type) == (16, kind)
    assert relative_error(layer(x), exact) < 0.5 * relative_error(plain(x), exact)


def test_a_shifted_layer_keeps_its_bias_through_a_file():
    x = gelu(with_outliers(2)).astype(np.float32)
    tensors = svdq.quantize_layer(WEIGHT, BIAS, x, shifted=True, smoothing=0.5).to_checkpoint()
    layer = SvdqLinear.from_checkpoint(tensors, 192, 256, shifted=True, activations="int4")
    assert relative_error(layer.dense_bias(), BIAS) < 4e-3
    assert relative_error(layer(x), wide(x) @ WEIGHT.T + BIAS) < 5e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "int8"}, "type: expected int4 or e2m1"),
        ({"rank": 2000}, "rank: expected a whole number from 0 to 1024"),
        ({"smoothing": 0.5}, "samples: expected"),
        ({"samples": normal(4, 100)}, "samples: expected shape"),
        ({"bias": BIAS[:5]}, "bias: expected shape"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ArgumentError, match=message):
        svdq.quantize_layer(WEIGHT, **options)
