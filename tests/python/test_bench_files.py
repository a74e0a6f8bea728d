"""`halfbyte bench` replaces only its own results and charts."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from halfbyte._cli import main
from halfbyte.bench import _report as report

SAVED = Path(__file__).parents[2] / "bench/results/h100.json"


@pytest.mark.parametrize(("option", "name"), [("--json", "config.json"), ("--plot", "photo.png")])
def test_another_file_is_refused_before_measuring(tmp_path, capsys, option, name):
    (tmp_path / name).write_text("{}")
    assert main(["bench", "--quick", "--device", "cpu", option, str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "never replaced" in line
    assert (tmp_path / name).read_text() == "{}"


def test_several_runs_save_to_one_name(tmp_path):
    results = report.new_report("cpu", 1, "abc")
    (tmp_path / "run.json.part").write_text("mine")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(report.save, [results] * 16, [tmp_path / "run.json"] * 16))
    assert report.load(tmp_path / "run.json") == results
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.json", "run.json.part"]


@pytest.mark.parametrize("name", ["chart.png", "chart.svg", "chart.pdf"])
def test_only_an_earlier_chart_is_replaced(tmp_path, name):
    figure = pytest.importorskip("matplotlib.figure")
    command = ["bench", "--load", str(SAVED), "--plot", str(tmp_path / name)]
    assert [main(command), main(command)] == [0, 0]
    figure.Figure().savefig(tmp_path / name)
    own = (tmp_path / name).read_bytes()
    assert main(command) == 1
    assert (tmp_path / name).read_bytes() == own
