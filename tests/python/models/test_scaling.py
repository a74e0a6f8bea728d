"""bench/scaling.py, and how memory grows in it. Times are left to the benchmark itself."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "bench/scaling.py"


def test_memory_grows_no_faster_than_the_job():
    pytest.importorskip("halfbyte._serve")
    sizes = ["--prompt=32", "--layers=4", "--clients=8", "--rounds=1"]
    table = subprocess.check_output([sys.executable, SCRIPT, *sizes], text=True)
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines() if "x10 |" in line]
    growth = {(row[1], row[2]): [float(cell[1:]) for cell in row[-3:-1]] for row in rows}
    assert len(growth) == 10
    for (model, job), (counted, host_peak) in growth.items():
        least = 0 if model == "Server" else 5 if job == "layers x10" else 1  # A server's batches vary.
        assert least <= counted <= 10
        assert host_peak <= 10
