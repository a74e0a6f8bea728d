"""What `device="auto"` takes, and what it says."""

import warnings

import pytest

import halfbyte
from halfbyte import _core, _devices


def chosen():
    return halfbyte.KvCache(1, 1, 64, device="auto").device


@pytest.mark.parametrize("count", [0, 1], ids=["driver too old", "no code for the card"])
def test_auto_says_why_it_leaves_a_gpu_unused(monkeypatch, count):
    def refuse(device):
        raise halfbyte.DeviceError(f"{device}: the reason")

    monkeypatch.setattr(_core, "cuda_device_count", lambda: count)
    monkeypatch.setattr(_core, "device_name", refuse)
    monkeypatch.setattr(_devices, "_gpu_present", lambda: True)
    with pytest.warns(RuntimeWarning, match="^running on the CPU: cuda:0: the reason$"):
        assert chosen() == "cpu"


@pytest.mark.parametrize("visible", ["", "-1"])
def test_auto_is_silent_about_hidden_gpus(monkeypatch, visible):
    monkeypatch.setattr(_core, "cuda_device_count", lambda: 0)
    monkeypatch.setattr(_devices.Path, "glob", lambda *_: iter(["nvidia0"]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert _devices._gpu_present()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert chosen() == "cpu"
