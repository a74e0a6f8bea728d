"""The manual and the package agree on what is public."""

import re
from pathlib import Path

import halfbyte


def test_the_manual_lists_every_public_name():
    introduction = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8").partition("\n## ")[0]
    first_cells = re.findall(r"^\| (?!In )(.*?) \|", introduction, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == {*halfbyte.__all__, "__version__"}
