"""Finding code whose meaning depends on an array's order, such as `u.ravel()[0] = 1`.

That writes to an array in C order, and to a copy of any other. It may lie on a branch that no run took.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any

from layoutevo.handover.source import PythonSource
from layoutevo.packed.clones import DEPENDS_ON_ORDER


def use_of_order(names: set[str], files: Sequence[PythonSource]) -> str:
    """A clause on the first such use of an array that has these names, or any that it is passed on to."""
    passed = [*_passings(files)]
    while more := {new for old, new in passed if old in names} - names:
        names = names | more
    for file in files:
        for node in ast.walk(file.tree):
            if (use := _use(node)) and last_name(use[0]) in names:
                return f"{file.path.name}:{use[0].lineno} uses {use[1]}, which depends on the order"
    return ""


def last_name(node: Any) -> str:
    """`u` for `u`, `self.u` and `u[1:]`."""
    if isinstance(node, ast.Subscript):
        return last_name(node.value)
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _passings(files: Sequence[PythonSource]) -> Iterator[tuple[str, str]]:
    """Pairs of names, of which the second may come to hold the first one's array."""
    nodes = [node for file in files for node in ast.walk(file.tree)]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    for node in nodes:
        if isinstance(node, ast.Assign):
            called = getattr(node.value, "func", None)
            value = called if last_name(called) in {one.name for one in functions} else node.value
            for target in node.targets:
                sides = (getattr(side, "elts", [side]) for side in (value, target))
                yield from ((last_name(old), last_name(new)) for old, new in zip(*sides) if last_name(new))
        if isinstance(node, ast.Call):
            yield from ((last_name(one.value), one.arg) for one in node.keywords if one.arg)
            for function in (one for one in functions if one.name == last_name(node.func)):
                parameters = [one.arg for one in function.args.posonlyargs + function.args.args]
                yield from zip(map(last_name, node.args), (name for name in parameters if name != "self"))
        if isinstance(node, ast.FunctionDef):
            returned = (one.value for one in ast.walk(node) if isinstance(one, ast.Return))
            yield from ((last_name(value), node.name) for value in returned)


def _use(node: ast.AST) -> tuple[Any, str] | None:
    """The array and the operation, in `u.ravel` or in `np.ravel(u)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np" | "numpy"), attr=name), args=[array, *_]):
            return (array, name) if name in DEPENDS_ON_ORDER else None
        case ast.Attribute(value=array, attr=name) if name in DEPENDS_ON_ORDER:
            return array, name
    return None
