"""Runs the examples, but for those of test_tensor_parallel.py and `.ci/installed-library`."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import write_reciting_model, write_tokenizer

EXAMPLES = Path(__file__).parents[3] / "examples"
TAKE_A_MODEL = ("transformers_model.py", "tensor_parallel.py")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """In this process, since importing the frameworks takes longer than any example."""

    def run_example(name, *arguments):
        for package in re.findall(r"\b(torch|transformers|diffusers)\b", (EXAMPLES / name).read_text()):
            pytest.importorskip(package)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - set(TAKE_A_MODEL)))
def test_an_example_runs(run, name):
    assert run(name)


def test_the_transformers_example(run, tmp_path):
    dense = write_reciting_model(tmp_path / "dense", "Paul", eos_token_id=257, dtype="float16")
    write_tokenizer(dense, eos_token="</s>")
    assert run("transformers_model.py", dense, tmp_path / "quantized").endswith("isPaul\n")
