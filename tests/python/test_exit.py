"""What a program prints when it ends while it still holds halfbyte's objects."""

import subprocess
import sys

import pytest

SERVER = """
import threading, halfbyte
def serve(cache):
    threading.Event().wait()
threading.Thread(target=serve, args=[halfbyte.KvCache(1, 1, 64, device="cpu")], daemon=True).start()
"""


@pytest.mark.parametrize("development", [False, True])
def test_living_objects_are_reported_only_in_development_mode(monkeypatch, development):
    monkeypatch.setenv("PYTHONDEVMODE", "1" if development else "")
    result = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True, check=True)
    if development:
        assert "halfbyte._core.KvCache" in result.stderr
    else:
        assert result.stderr == ""
