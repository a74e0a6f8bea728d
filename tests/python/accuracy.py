"""Tolerances of the linear layers, and the routes that they apply to."""

import ml_dtypes
import numpy as np
import pytest

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

# Relative L2 error against the exact product. With float activations it is the rounding of the output.
TOLERANCE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
INT8_TOLERANCE = 2e-2

each_route = pytest.mark.parametrize(
    ("device", "activations", "dtype"),
    [
        *[("cpu", activations, dtype) for activations in ("float", "int8") for dtype in DTYPES],
        ("cuda", "float", "float16"),
        ("cuda", "float", "bfloat16"),
    ],
    indirect=["device"],
)


def relative_error(found, expected):
    expected = np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)
