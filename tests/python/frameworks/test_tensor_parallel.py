"""Layers and models divided between two CPU ranks."""

from pathlib import Path

import pytest


def test_two_ranks_give_the_results_of_one(torchrun, tmp_path):
    pytest.importorskip("transformers")
    torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path)
    assert sorted(path.name for path in tmp_path.glob("passed-*")) == ["passed-0", "passed-1"]
