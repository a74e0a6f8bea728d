import os
import subprocess
import sys
from pathlib import Path

import pytest

import halfbyte


@pytest.fixture(autouse=True)
def _torch_has_the_device(request):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda":
        import torch

        if not torch.cuda.is_available():
            pytest.skip("PyTorch has no GPU")


@pytest.fixture
def torchrun():
    """Runs a script as two ranks on this machine's loopback interface, and returns what they print."""
    pytest.importorskip("torch")

    def run(script, *arguments):
        paths = [str(Path(module).parents[1]) for module in (__file__, halfbyte.__file__)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)}
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
        ]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
