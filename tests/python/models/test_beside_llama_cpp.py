"""bench/beside_llama_cpp.py, where llama.cpp is installed."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import tiny_config, write_model

SCRIPT = Path(__file__).parents[3] / "bench/beside_llama_cpp.py"


def test_both_engines_are_timed_at_about_the_same_size(tmp_path):
    program = shutil.which("llama-bench") or pytest.skip("llama-bench is not on the PATH")
    pytest.importorskip("gguf")
    write_model(tmp_path, tiny_config(hidden_size=256, vocab_size=256, tie_word_embeddings=True))
    command = [sys.executable, SCRIPT, tmp_path, Path(program).parent, "--rounds=1", "--prompt-tokens=8"]
    table = subprocess.check_output([*command, "--new-tokens=2"], text=True)
    ours, theirs = (
        [float(cell) for cell in re.findall(r"\| ([\d.]+)", row)] for row in table.splitlines()[-2:]
    )
    bits, prefill, prefill_ratio, decode, decode_ratio = theirs
    assert ours[0] == pytest.approx(bits, rel=0.1)
    assert prefill_ratio == pytest.approx(ours[1] / prefill, rel=0.05, abs=0.01)
    assert decode_ratio == pytest.approx(ours[2] / decode, rel=0.05, abs=0.01)
