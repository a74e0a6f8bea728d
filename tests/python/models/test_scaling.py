"""bench/scaling.py, and how memory grows in it. Times are left to the benchmark itself."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "bench/scaling.py"


def test_memory_grows_no_faster_than_the_job():
    table = subprocess.check_output(
        [sys.executable, SCRIPT, "--prompt=32", "--layers=4", "--rounds=1"], text=True
    )
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()[2:]]
    growth = {(row[1], row[2]): [float(cell[1:]) for cell in row[-3:-1]] for row in rows if "x10" in row[2]}
    assert len(growth) == 6
    for (_, job), (counted, host_peak) in growth.items():
        assert (5 if job == "layers x10" else 1) <= counted <= 10
        assert host_peak <= 10
