"""Finds the layers whose tensors a model uses itself, where most models only call the layer.

Mamba multiplies by `self.dt_proj.weight`, and `nn.MultiheadAttention` passes `out_proj.weight` on. A trial
run would need inputs for every part of any model, so this reads the source of the forward passes.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache

import torch

_TENSORS = ("weight", "bias")
_MARKED = ("dtype", "device", "requires_grad")  # What a quantized layer's empty `weight` can tell.
_RARE = ("self.training", "pretraining_tp > 1")  # Conditions of branches that inference does not take.


def used_directly(model: torch.nn.Module, method: str = "forward") -> set[str]:
    """The names of the modules whose tensors this method uses, in any part of the model."""
    return {
        f"{owner}.{name}".lstrip(".")
        for owner, parent in model.named_modules()
        for path in _paths(parent.__class__, method)
        for name, _ in parent.named_modules()
        if name == path or (path[0] == "." and f".{name}".endswith(path))
    }


@cache
def _paths(kind: type, start: str) -> frozenset[str]:
    """Their names below `self`, in the method `start` and those that it reaches.

    After a dot comes only the end of a name, where the start is a variable, as in a loop over blocks.
    """
    paths, methods = set(), [start]
    for method in methods:
        for root, *names in _chains(kind, method):
            if root == "self" and len(names) == 1 and names[0] not in methods:
                methods.append(names[0])
            place = next((index for index, name in enumerate(names) if name in _TENSORS), 0)
            if place and names[-1] not in _MARKED:
                path = ".".join(names[:place])
                paths.add(path if root == "self" else f".{path}")
    return frozenset(paths)


def _chains(kind: type, method: str) -> Iterator[list[str]]:
    for base in kind.__mro__:
        if inspect.isfunction(function := vars(base).get(method)):
            try:
                # Under a header, since the lines of a long string may rule out removing the indentation.
                tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))
            except OSError:  # It was typed at a prompt.
                continue
            yield from _attributes(tree)


def _attributes(node: ast.AST) -> Iterator[list[str]]:
    """Each `a.b.c` as its names. The first is empty where `a` is an expression."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Attribute):
        names: list[str] = []
        while isinstance(node, ast.Attribute):
            names.insert(0, node.attr)
            node = node.value
        yield [node.id if isinstance(node, ast.Name) else "", *names]
        children = [node]
    elif isinstance(node, ast.If) and _is_rare(node.test):
        children = list(node.orelse)
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":  # T5 asks before the dtype.
        children = []
    for child in children:
        yield from _attributes(child)


def _is_rare(condition: ast.expr) -> bool:
    if isinstance(condition, ast.BoolOp):
        return (any if isinstance(condition.op, ast.And) else all)(map(_is_rare, condition.values))
    return not isinstance(condition, ast.UnaryOp) and ast.unparse(condition).endswith(_RARE)
