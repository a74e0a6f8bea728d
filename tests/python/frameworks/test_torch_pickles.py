import pickle

import pytest

torch = pytest.importorskip("torch")

from pickled_layers import STORED, make_layers  # noqa: E402


def test_layers_that_the_first_release_pickled_open_and_are_pickled_anew():
    assert b"halfbyte.formats.gptq" in STORED.read_bytes()
    stored = pickle.loads(STORED.read_bytes())
    again = pickle.dumps(stored)
    assert b"halfbyte.formats" not in again
    x = torch.linspace(-1, 1, 128).reshape(2, 64)
    for name, layer in make_layers().items():
        for opened in (stored[name], pickle.loads(again)[name]):
            assert torch.equal(opened.dequantize(), layer.dequantize()), name
            assert torch.equal(opened(x), layer(x)), name
