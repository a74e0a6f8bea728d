"""Includes and imports point one way, as docs/architecture.md lays them out."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# A part may use itself and the rows above its own, but not its neighbours in a row.
LIBRARY = """
    halfbyte
    core
    layouts
    reference
    cpu cuda
    ops
    quantize
    models
    engine
    bench
"""
GPU_KERNELS = """
    ptx
    common
    decoder_kernels
    attention linear memory products rwkv sampling scaled
"""
PACKAGE = """
    _core errors
    _arguments _arrays _devices _output
    _calls _products formats
    _rwkv_call _text kv_cache linear svdq
    _models rwkv_ops torch
    _generation compat diffusers transformers
    _model
    __init__
    bench quantization
    cli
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
    """Each module with each file of the package that it imports."""
    for path in package.rglob("*.py"):
        names = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Import):
                names += [f"{alias.name}.__init__" for alias in node.names]
        for name in names:
            if name.startswith("halfbyte."):
                yield path.relative_to(package), name.split(".")[1]


@pytest.mark.parametrize(
    ("layers", "find_uses"),
    [
        (LIBRARY, lambda: [*includes(ROOT / "include"), *includes(ROOT / "src")]),
        (GPU_KERNELS, lambda: [*includes(ROOT / "src/cuda", "cuda/")]),
        (PACKAGE, lambda: [*imports(ROOT / "python/halfbyte")]),
    ],
    ids=["library", "gpu-kernels", "package"],
)
def test_dependencies_point_one_way(layers, find_uses):
    rows = {name: row for row, line in enumerate(layers.splitlines()) for name in line.split()}
    uses = {(str(user), used) for user, used in find_uses() if part(user) != part(used)}
    assert uses
    unplaced = {part(path) for use in uses for path in use} - rows.keys()
    assert not unplaced, "give each new part a row above"
    assert not {(user, used) for user, used in uses if rows[part(used)] >= rows[part(user)]}


def test_public_headers_need_only_the_standard_library():
    for header in (ROOT / "include/halfbyte").iterdir():
        assert not re.findall(r"#include <(.*[./].*)>", header.read_text("utf-8")), header
