"""The cases that go through HTTP, on models of a few kilobytes."""

import io

import pytest
from rich.console import Console

from halfbyte.bench import _own, _report, _runner, _tables
from halfbyte.bench._cases import Decoder, ServeCase
from halfbyte.bench._rwkv_model import Rwkv, Sizes

DECODER = Decoder(128, 128, query_heads=2, kv_heads=1, layers=1, vocabulary_size=500, head_size=64)
RWKV = Rwkv(Sizes(2, 64, 128, 8, 8, 8, 8, vocabulary_size=500))


def run(cases, device):
    pytest.importorskip("fastapi")
    report = _report.new_report("cpu", 1, "commit")
    _runner.run(cases, _runner.Settings(_own.Target(device), 30), report, lambda step: None)
    screen = io.StringIO()
    _tables.show(report, Console(file=screen, width=160))
    return report, screen.getvalue()


def test_clients_and_a_long_prompt():
    cases = [
        ServeCase("two", DECODER, 2),
        ServeCase("pause", DECODER, long_prompt=3000),
        ServeCase("rwkv", RWKV),
    ]
    report, screen = run(cases, "cpu")
    assert report["failures"] == {}
    for name in ("two", "rwkv"):
        case = report["cases"][name]
        assert 8 * 8 <= case["value"] * case["seconds"] / case["clients"] <= 8 * 600
        assert 0 < case["first_token_ms"][0] <= case["first_token_ms"][1] < 1e3 * case["seconds"]
    assert report["cases"]["pause"]["value"] > 0
    assert "between tokens" in screen


def test_a_server_that_does_not_start_fails_its_cases():
    report, screen = run([ServeCase("one", DECODER), ServeCase("two", DECODER, 2)], "cuda:99")
    assert report["incomplete"].keys() == {"one", "two"}
    assert "the server did not start" in screen
    assert "cuda:99 is not available" in screen
