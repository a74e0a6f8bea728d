"""The case that times `halfbyte.load`, on a model of a few kilobytes."""

import io

import numpy as np
import pytest
from rich.console import Console

import halfbyte
from halfbyte.bench import _loading, _own, _report, _runner, _tables
from halfbyte.bench._cases import Decoder, LoadCase

CASE = LoadCase("tiny.load", Decoder(256, 384, 4, 2, layers=3, vocabulary_size=500, head_size=64))


def test_a_load_is_checked_and_timed(device, monkeypatch):
    monkeypatch.setattr(_loading, "_RUNS", 1)
    report = _report.new_report("cpu", 1, "commit")
    _runner.run([CASE], _runner.Settings(_own.Target(device), 60), report, lambda step: None)
    assert report["failures"] == {}
    case = report["cases"][CASE.name]
    assert case["unit"] == "s"
    assert case["value"] > 0
    assert case["error"] < (1e-5 if device == "cpu" else 5e-3)
    screen = io.StringIO()
    _tables.show(report, Console(file=screen, width=160))
    assert "Loading in a new process" in screen.getvalue()


def test_wrong_logits_give_no_time(monkeypatch):
    right = _loading._reference_logits
    monkeypatch.setattr(_loading, "_reference_logits", lambda *given: np.roll(right(*given), 1, axis=0))
    with pytest.raises(halfbyte.Error, match="wrong result"):
        _loading.measure(CASE, "cpu", 240)
