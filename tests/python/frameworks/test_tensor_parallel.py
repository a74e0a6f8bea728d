"""Layers, models and the example, divided between two CPU ranks. One launch serves all: it takes seconds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfbyte


def test_two_ranks_give_the_results_of_one(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    tests = Path(__file__).parents[1]
    paths = map(str, [tests, tests / "models", Path(halfbyte.__file__).parents[1]])
    environment = {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [*torchrun, *on_loopback, Path(__file__).with_name("two_ranks.py"), tmp_path],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert "The capital of France isPaul\n" in result.stdout
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
