"""Includes and imports point one way, as docs/architecture.md lays them out."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# A part may use itself and the rows above its own, but not its neighbours in a row.
LIBRARY = """
    halfbyte
    core
    device
    weights
    ops
    cache quantize
    models
    engine
"""
OPERATORS = """
    kernel_choice operands reference sequences token_starts
    act_quant attention dense_gemm elementwise gather norm recurrence sample scale vecquant
    gemm
    moe sparse_ffn
"""
PACKAGE = """
    _errors _model_files
    _arrays _core
    _arguments _calls
    _devices _formats _output _vecquant
    _kv_cache _linear _text
    _models rwkv_ops svdq
    _experts _generation
    torch
    _model compat diffusers transformers vllm
    __init__
    _serve bench quantization
    _cli
    __main__
"""


def part(path):
    return Path(Path(path).parts[0]).stem


def includes(folder, prefix=""):
    """Each C++ file below `folder` with each header that it names by a path that starts with `prefix`."""
    for path in folder.rglob("*"):
        if path.suffix in (".h", ".cpp", ".cuh", ".cu"):
            for header in re.findall(f'#include "{prefix}(.*)"', path.read_text("utf-8")):
                yield path.relative_to(folder), header


def imports(package):
    """Each module's file with each file of the package that it imports, in a function or for typing too."""
    files = {path.relative_to(package) for path in package.rglob("*.py")} | {Path("_core.py")}
    modules = {
        ".".join(("halfbyte", *file.with_suffix("").parts)).removesuffix(".__init__"): file for file in files
    }
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            assert not getattr(node, "level", 0), f"{path}: a relative import"
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = getattr(node, "module", None)
                for alias in node.names:
                    name = f"{parent}.{alias.name}" if parent else alias.name
                    if used := modules.get(name) or modules.get(parent):
                        yield path.relative_to(package), used


@pytest.mark.parametrize(
    ("layers", "find_uses"),
    [
        (LIBRARY, lambda: [*includes(ROOT / "include"), *includes(ROOT / "src")]),
        (OPERATORS, lambda: [*includes(ROOT / "src/ops", "ops/")]),
        (PACKAGE, lambda: [*imports(ROOT / "python/halfbyte")]),
    ],
    ids=["library", "operators", "package"],
)
def test_dependencies_point_one_way(layers, find_uses):
    rows = {name: row for row, line in enumerate(layers.splitlines()) for name in line.split()}
    uses = {(str(user), used) for user, used in find_uses() if part(user) != part(used)}
    assert uses
    unplaced = {part(path) for use in uses for path in use} - rows.keys()
    assert not unplaced, "give each new part a row above"
    assert not {(user, used) for user, used in uses if rows[part(used)] >= rows[part(user)]}


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter()
    for user, used in imports(ROOT / "python/halfbyte"):
        # Importing a module also runs the packages around it, unless the importer lies in them.
        order.add(
            user, used, *(folder / "__init__.py" for folder in used.parents if folder not in user.parents)
        )
    assert len(list(order.static_order())) > 100  # It raises a CycleError that names the modules.


def test_public_headers_need_only_the_standard_library():
    for header in (ROOT / "include/halfbyte").iterdir():
        assert not re.findall(r"#include <(.*[./].*)>", header.read_text("utf-8")), header


def test_only_kernels_are_compiled_for_an_instruction_set():
    """A shared inline function that was parsed after the switch could reach a processor without that set."""

    def headers(text):
        return [ROOT / "src" / name for name in re.findall('#include [<"](.*)[>"]', text)]

    def is_kernel(header):
        if header.name == "vectors.h":
            return True
        used = headers(header.read_text("utf-8")) if header.exists() else []
        return bool(used) and all(map(is_kernel, used))

    texts = {path: path.read_text("utf-8") for path in (ROOT / "src").rglob("*.cpp")}
    kinds = {path: [*map(is_kernel, headers(text))] for path, text in texts.items()}
    assert sum(map(any, kinds.values())) >= 8
    assert not [path for path, kernels in kinds.items() if kernels != sorted(kernels)]
