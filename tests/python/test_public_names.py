"""The manual and the package agree on what is public."""

import ast
import re
from pathlib import Path

import halfbyte

PACKAGE = Path(__file__).parents[2] / "python/halfbyte"

# Three have no names of their own: `compat` holds three modules, `bench` is a command and `vllm` a plugin.
PUBLIC_MODULES = {
    "halfbyte",
    *(
        f"halfbyte.{name}"
        for name in (
            "bench",
            "compat",
            "diffusers",
            "quantization",
            "rwkv_ops",
            "svdq",
            "torch",
            "transformers",
            "vllm",
        )
    ),
    *(f"halfbyte.compat.{name}" for name in ("albatross", "awq", "qwen")),
}


def test_a_module_is_private_if_a_part_of_its_name_begins_with_an_underscore():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    assert {name for name in paths if "._" not in name} == PUBLIC_MODULES
    for name in PUBLIC_MODULES:
        names = [
            node.id
            for node in ast.walk(ast.parse(paths[name].read_text("utf-8")))
            if isinstance(node, ast.Name)
        ]
        assert "__all__" in names, f"{name} must list its public names"


def test_the_manual_lists_every_public_name():
    introduction = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8").partition("\n## ")[0]
    first_cells = re.findall(r"^\| (?!In )(.*?) \|", introduction, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(first_cells))) == {*halfbyte.__all__, "__version__"}
