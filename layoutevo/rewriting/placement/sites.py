"""The expressions of a function that allocate an array, and whose memory an edit can choose."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from layoutevo.handover.functions import Function, is_jitted
from layoutevo.handover.operations import ALLOCATORS, ALLOCATORS_LIKE, BLIND_ATTRIBUTES

# What numba fuses into one loop, with the names of the operators in Python's `operator`.
_NODES = """Add Sub Mult Div FloorDiv Mod Pow LShift RShift BitAnd BitOr BitXor UAdd USub Invert
    Eq NotEq Lt LtE Gt GtE"""
_NAMES = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor pos neg invert eq ne lt le gt ge"
_OPERATORS = dict(zip(_NODES.split(), _NAMES.split(), strict=True))
# Their names are not the function's own, or they branch, which ends numba's fusing.
_INNER_SCOPES = ast.FunctionDef | ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp
_BRANCHES = ast.IfExp | ast.BoolOp | ast.NamedExpr | ast.Starred | _INNER_SCOPES


@dataclass(frozen=True)
class Site:
    """A call of `callee`, such as `zeros` or `astype`, or a formula: an array expression, with `operands`.

    The `callee` of a formula is its last operation.
    """

    function: Function
    node: Any
    callee: str
    operands: tuple[ast.expr, ...] = ()

    @property
    def name(self) -> str:
        parent = self.function.source.parents[self.node]
        text = ast.unparse(parent if isinstance(parent, ast.Assign | ast.Return) else self.node)
        return f"{self.function.dispatcher.py_func.__qualname__}: {text}"

    @property
    def is_unwritten(self) -> bool:
        return self.callee in ("empty", "empty_like")


def sites_in(function: Function) -> Iterator[Site]:
    """Inner ones come first. Loops that numba runs in parallel are left out, since it moves their arrays."""

    def within(node: ast.AST) -> Iterator[Site]:
        is_loop = isinstance(node, ast.For) and isinstance(node.iter, ast.Call)
        is_prange = is_loop and function.standard_name(node.iter.func) == "prange"  # type: ignore[attr-defined]
        if isinstance(node, _INNER_SCOPES | ast.With) or (is_prange and function.is_parallel):
            return
        is_formula = bool(_operation(function, node))
        inner: list[Any] = [*(_operands(function, node) if is_formula else ast.iter_child_nodes(node))]
        for part in inner[:1] if isinstance(node, ast.Subscript) else inner:
            yield from within(part)
        if is_formula and _can_stand_alone(function, node, inner):
            yield Site(function, node, _operation(function, node), tuple(inner))
        elif callee := _allocator(function, node):
            yield Site(function, node, callee)

    for statement in function.node.body:
        yield from within(statement)


def _allocator(function: Function, node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    arguments, callee = [*node.args, *(one.value for one in node.keywords)], function.value_of(node.func)
    if any(isinstance(one, ast.Starred) for one in arguments):
        return ""
    if any(callee is one for one in (*ALLOCATORS, *ALLOCATORS_LIKE, np.copy)):
        return callee.__name__
    if callee is None and isinstance(node.func, ast.Attribute) and not node.keywords:
        return node.func.attr if (node.func.attr, len(arguments)) in (("copy", 0), ("astype", 1)) else ""
    return ""


def _operation(function: Function, node: ast.AST) -> str:
    match node:
        case ast.BinOp(op=operator) | ast.UnaryOp(op=operator) | ast.Compare(ops=[operator]):
            return _OPERATORS.get(type(operator).__name__, "")
        case ast.Call(keywords=[]):
            callee = function.value_of(node.func)
            is_ufunc = getattr(callee, "nout", 0) == 1 and not getattr(callee, "signature", None)
            return callee.__name__ if is_ufunc and len(node.args) == callee.nin else ""
    return ""


def _parts(node: Any) -> list[ast.expr]:
    parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [one for one in parts if isinstance(one, ast.expr)]


def _operands(function: Function, node: ast.AST) -> Iterator[ast.expr]:
    """A constant of the module stays in the formula, where numba treats it as it did."""
    for part in _parts(node):
        is_constant = isinstance(function.value_of(part), Number) and _is_of_the_module(function, part)
        if _operation(function, part):
            yield from _operands(function, part)
        elif not (is_constant or isinstance(part, ast.Constant)):
            yield part


def _is_of_the_module(function: Function, node: ast.AST) -> bool:
    free = function.dispatcher.py_func.__code__.co_freevars
    return not any(isinstance(one, ast.Name) and one.id in free for one in ast.walk(node))


def _can_stand_alone(function: Function, formula: ast.AST, operands: list[ast.expr]) -> bool:
    """As a function of the module. It must fuse as it did, since fused steps are not rounded in between."""
    nodes, inside = [*ast.walk(formula)], {one for operand in operands for one in ast.walk(operand)}
    is_result = isinstance(function.source.parents[formula], ast.Return)
    return (
        not function.is_parallel
        and not (is_result and _is_inlined(function.dispatcher))
        and not any(isinstance(one, _BRANCHES) or len(getattr(one, "ops", ())) > 1 for one in nodes)
        and not any(_may_be_fused(function, one) for one in inside if isinstance(one, ast.Call))
        and all(_is_of_the_module(function, one.func) for one in {*nodes} - inside if hasattr(one, "func"))
        and not all(map(_is_an_extent, operands))
    )


def _may_be_fused(function: Function, call: ast.Call) -> bool:
    callee = function.value_of(call.func)
    is_unknown = callee is None and not isinstance(call.func, ast.Attribute)
    return is_unknown or (is_jitted(callee) and _is_inlined(callee))


def _is_inlined(dispatcher: Any) -> bool:
    return dispatcher.targetoptions.get("inline", "never") != "never"


def _is_an_extent(node: ast.expr) -> bool:
    return getattr(node.value if isinstance(node, ast.Subscript) else node, "attr", "") in BLIND_ATTRIBUTES
