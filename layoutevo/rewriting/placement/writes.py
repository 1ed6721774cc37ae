"""Whether all of an `np.empty` is written before any of it is read.

Fresh pages hold zeros and reused ones do not, so an earlier read would give another answer.
"""

import ast
from collections.abc import Sequence
from typing import Any

from layoutevo.handover.functions import Function
from layoutevo.handover.operations import BLIND_ATTRIBUTES
from layoutevo.rewriting.placement.sites import Site


def is_written_first(site: Site) -> bool:
    """The first statement to use it must fill it: at once, or in loops over all of its extents."""
    function, statement = site.function, site.function.source.parents[site.node]
    if not site.node.args or any(isinstance(one, ast.Try | ast.FunctionDef) for one in _inside(function)):
        return False
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            parent = function.source.parents[statement]
            block = getattr(parent, "body", [])
            later = block[block.index(statement) + 1 :] if statement in block else []
            first = next((one for one in later if _uses(one, name) or _jumps(one)), None)
            return first is not None and len(_uses(first, name)) == 1 and _fills(site, name, first, [])
    return False


def _inside(function: Function) -> list[ast.AST]:
    return [one for statement in function.node.body for one in ast.walk(statement)]


def _uses(node: ast.AST, name: str) -> list[ast.AST]:
    """Those that do more than ask for its extents."""
    nodes: list[Any] = [*ast.walk(node)]
    sized = {one.value for one in nodes if getattr(one, "attr", "") in BLIND_ATTRIBUTES}
    sized |= {one.args[0] for one in nodes if isinstance(one, ast.Call) and ast.unparse(one.func) == "len"}
    return [one for one in nodes if isinstance(one, ast.Name) and one.id == name and one not in sized]


def _jumps(node: ast.AST) -> bool:
    return any(isinstance(one, ast.Break | ast.Continue) for one in ast.walk(node))


def _fills(site: Site, name: str, statement: ast.stmt, loops: Sequence[Any]) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=filled), attr="fill"))):
            return filled == name and not loops
        case ast.For(target=ast.Name(id=counter), iter=ast.Call(func=callee, args=[_]), orelse=[]):
            is_range = site.function.standard_name(callee) in ("range", "prange")
            is_plain = is_range and not _jumps(statement) and len(_stores(statement, counter)) == 1
            return is_plain and any(_fills(site, name, one, [*loops, statement]) for one in statement.body)
        case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=filled), slice=index)]) if filled == name:
            waiting = {loop.target.id: loop.iter.args[0] for loop in loops}
            for axis, part in enumerate(index.elts if isinstance(index, ast.Tuple) else [index]):
                stop = waiting.pop(getattr(part, "id", ""), None)
                is_whole = ast.unparse(part) == ":" or ast.unparse(index) == "..."
                if not (is_whole or (stop and _is_extent(site, name, axis, stop))):
                    return False
            return not waiting  # a loop that is no subscript might not run at all
    return False


def _is_extent(site: Site, name: str, axis: int, stop: ast.expr) -> bool:
    function, shape = site.function, site.node.args[0]
    if ast.unparse(stop) in (f"{name}.shape[{axis}]", *[f"len({name})"] * (axis == 0)):
        return True
    if site.callee == "empty_like":
        extent = f"{_settled(function, shape)}.shape[{axis}]"
    elif isinstance(shape, ast.Tuple):
        extent = _settled(function, shape.elts[axis]) if axis < len(shape.elts) else ""
    else:
        extent = _settled(function, shape)
        extent += f"[{axis}]" if extent.endswith(".shape") else "?" * axis
    return "?" not in extent and extent == _settled(function, stop)


def _stores(node: ast.AST, name: str) -> list[ast.AST]:
    names = (one for one in ast.walk(node) if isinstance(one, ast.Name))
    return [one for one in names if one.id == name and not isinstance(one.ctx, ast.Load)]


def _settled(function: Function, node: ast.expr) -> str:
    """One text for the ways of writing an extent. It has a `?` for whatever could change during a call."""
    match node:
        case ast.Constant():
            return ast.unparse(node)
        case ast.BinOp(left=left, op=operator, right=right):
            return f"({_settled(function, left)} {type(operator).__name__} {_settled(function, right)})"
        case ast.Attribute(value=array, attr="shape" | "size" as attribute):
            return f"{_settled(function, array)}.{attribute}"
        case ast.Subscript(value=ast.Attribute(attr="shape") as shape, slice=ast.Constant(value=axis)):
            return f"{_settled(function, shape)}[{axis!r}]"
        case ast.Call(func=callee, args=[ast.Name(id=name)]) if function.standard_name(callee) == "len":
            parents = (function.source.parents[one] for one in _uses(function.node, name))
            is_only_read = all(
                isinstance(getattr(one, "ctx", 0), ast.Load) and hasattr(one, "slice") for one in parents
            )
            return (
                f"{_settled_variable(function, name)}.shape[0]" if is_only_read else "?"
            )  # a list can shrink
        case ast.Name(id=name):
            return _settled_variable(function, name)
    return "?"


def _settled_variable(function: Function, name: str) -> str:
    stores, parents = _stores(function.node, name), function.source.parents
    if not stores:
        return name
    statement = function.source.statement_of(stores[0])
    is_once = len(stores) == 1 and name not in function.parameters and statement in function.node.body
    if not (is_once and isinstance(statement, ast.Assign)):
        return "?"
    value, target = _settled(function, statement.value), parents[stores[0]]
    if isinstance(target, ast.Tuple) and value.endswith(".shape"):
        value += f"[{target.elts.index(stores[0])}]"  # type: ignore[arg-type]
    elif target is not statement:
        return name
    return name if "?" in value else value
