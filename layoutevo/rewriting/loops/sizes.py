"""How often each loop of a call runs, judged by its arguments. It steers the search, and proves nothing."""

import ast
import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, is_jitted
from layoutevo.handover.operations import ALLOCATORS, ALLOCATORS_LIKE
from layoutevo.layout import Layout
from layoutevo.program.places import Place
from layoutevo.rewriting.loops.syntax import Block, Node, blocks_of, expressions_of, found

USUAL_TURNS = 8  # of a loop whose range depends on data
_DEEPEST = 6  # helpers within helpers, which also ends a recursion
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_WORK = ast.BinOp | ast.Compare | ast.Call | ast.Subscript
Values = dict[str, Any]
"""Numbers, `Outline`s and tuples of those, by variable. What is not known is None."""


@dataclass(frozen=True)
class Outline:
    """An array without its elements. Neighbours lie along `inner`. One that can move has a `place`."""

    shape: tuple[int, ...]
    inner: int | None
    place: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        """A view with no neighbours is taken to lack the last axis of its array."""
        if self.inner is None:
            return Outline((*self.shape, USUAL_TURNS), len(self.shape)).layout
        return self.with_innermost(self.inner)

    def with_innermost(self, axis: int) -> Layout:
        others = [one for one in range(len(self.shape)) if one != axis]
        return Layout.ordered(tuple(max(extent, 1) for extent in self.shape), [*others, axis])


@dataclass
class Visit:
    """A loop with the `values` at its start, the number of its `runs`, and all the `work` of those."""

    function: Function
    loop: ast.For
    values: Values
    runs: float
    work: float = 0


def outlined(value: Any, place: str = "") -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        steps = [
            abs(stride) if extent > 1 else math.inf for stride, extent in zip(value.strides, value.shape)
        ]
        return Outline(value.shape, min(reversed(range(value.ndim)), key=steps.__getitem__), place)
    if isinstance(value, tuple):
        fields = getattr(value, "_fields", ())
        places = [f"{place}.{one}" for one in fields] or [f"{place}[{n}]" for n in range(len(value))]
        parts = [outlined(one, at * bool(place)) for one, at in zip(value, places)]
        return type(value)(*parts) if fields else tuple(parts)
    return value.item() if isinstance(value, np.number) else value if isinstance(value, int | float) else None


def estimate(node: Node, values: Values, function: Function) -> Any:
    """The value of an expression, or None."""
    with suppress(TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        return _estimate(node, values, function)
    return None


def _estimate(node: Node, values: Values, function: Function) -> Any:
    def of(part: Node) -> Any:
        return part and estimate(part, values, function)

    match node:
        case ast.Constant(value=value):
            return outlined(value)
        case ast.Name(id=text) if not text.isidentifier():
            return of(ast.parse(text, mode="eval").body)
        case ast.Name(id=variable):
            return values[variable] if variable in values else outlined(function.value_of(node))
        case ast.Tuple(elts=parts):
            return tuple(map(of, parts))
        case ast.Slice():
            return slice(of(node.lower), of(node.upper), of(node.step))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -of(operand)
        case ast.BinOp(left=left, op=sign, right=right):
            pair = of(left), of(right)
            arrays = [replace(one, place="") for one in pair if isinstance(one, Outline)]
            return arrays[0] if arrays else _OPERATORS[type(sign)](*pair)
        case ast.Attribute(value=owner, attr=member):
            return len(of(owner).shape) if member == "ndim" else getattr(of(owner), member)
        case ast.Subscript(value=owner, slice=index):
            whole = of(owner)
            return _part(whole, of(index)) if isinstance(whole, Outline) else whole[of(index)]
        case ast.Call(func=ast.Attribute(value=owner, attr="copy" | "astype")) if isinstance(
            of(owner), Outline
        ):
            return _new(of(owner).shape)
        case ast.Call(func=ast.Attribute(attr="reshape"), args=given) if function.value_of(node.func) is None:
            return _new(tuple(map(of, given)) if given[1:] else of(given[0]))
        case ast.Call(func=callee, args=given):
            keywords = [one.value for one in node.keywords if one.arg == "shape"]
            return _called(function.value_of(callee), [*map(of, given or keywords)])
    return None


def _new(shape: Any) -> Outline:
    extents = tuple(
        USUAL_TURNS if n is None else int(n) for n in (shape if isinstance(shape, tuple) else [shape])
    )
    return Outline(extents, len(extents) - 1)


def _part(whole: Outline, index: Any) -> Outline | None:
    parts = [*index] if isinstance(index, tuple) else [index]
    parts += [slice(None)] * (len(whole.shape) - len(parts))
    kept = [axis for axis, part in enumerate(parts) if isinstance(part, slice)]
    shape = tuple(len(range(whole.shape[axis])[parts[axis]]) for axis in kept)
    return Outline(shape, kept.index(whole.inner) if whole.inner in kept else None) if kept else None


def _called(callee: Any, given: list[Any]) -> Any:
    if callee is len:
        return given[0].shape[0] if isinstance(given[0], Outline) else len(given[0])
    if callee in (min, max, abs, round, int, math.ceil, math.floor):
        return callee(*given)
    if callee in ALLOCATORS:
        return _new(given[0])
    if callee in (*ALLOCATORS_LIKE, np.ascontiguousarray, np.copy) or isinstance(callee, np.ufunc):
        return _new(given[0].shape)
    return given[0] if callee in (np.asarray, np.int32, np.int64) else None


def turns_of(bounds: list[Any]) -> tuple[int, int | None]:
    """The number of turns of a range, and its counter in the middle one."""
    if not all(isinstance(one, int | float) and math.isfinite(one) for one in bounds) or bounds[2:] == [0]:
        return USUAL_TURNS, None
    turns = range(*map(int, bounds))
    return len(turns), turns[len(turns) // 2] if turns else None


class Sizes:
    """`visits` has each loop of a kernel and its helpers, and `work` counts the operations of the call."""

    def __init__(self, kernel: Any, given: Mapping[str, Any], sources: Sources) -> None:
        self._sources, self._functions = sources, dict[Any, Function]()
        self.visits: dict[ast.For, Visit] = {}
        self.work = self._call(kernel, {name: outlined(one, name) for name, one in given.items()}, 1, 0)

    def _call(self, dispatcher: Any, values: Values, runs: float, depth: int) -> float:
        with suppress(NoEdit):
            if dispatcher not in self._functions:
                self._functions[dispatcher] = Function(dispatcher, self._sources)
            function = self._functions[dispatcher]
            defaults = zip(reversed(function.parameters), reversed(dispatcher.py_func.__defaults__ or ()))
            values = {name: outlined(one) for name, one in defaults} | values
            return self._block(function, function.node.body, values, runs, depth) if depth < _DEEPEST else 0
        return 0

    def _block(self, function: Function, block: Block, values: Values, runs: float, depth: int) -> float:
        work = 0.0
        for statement in block:
            for node in found(expressions_of(statement), _WORK):
                work += self._operation(function, node, values, runs, depth)
            if isinstance(statement, ast.For):
                work += self._loop(function, statement, values, runs, depth)
            elif isinstance(statement, ast.Assign):
                value = estimate(statement.value, values, function)
                for target in statement.targets:
                    _bind(target, _with_its_site(function, target, statement.value, value), values)
            elif not isinstance(statement, ast.FunctionDef):
                times = runs * (USUAL_TURNS if isinstance(statement, ast.While) else 1)
                for inner in blocks_of(statement):
                    leaves = found(inner[-1:], ast.Break | ast.Return | ast.Raise)[:1] == inner[-1:]
                    work += self._block(function, inner, {**values} if leaves else values, times, depth)
        return work

    def _operation(self, function: Function, node: Node, values: Values, runs: float, depth: int) -> float:
        if isinstance(node, ast.Call) and is_jitted(helper := function.value_of(node.func)):
            given = [*zip(helper.py_func.__code__.co_varnames, node.args)]
            given += [(str(one.arg), one.value) for one in node.keywords]
            return self._call(
                helper, {name: estimate(one, values, function) for name, one in given}, runs, depth + 1
            )
        is_view = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
        if is_view or (isinstance(node, ast.Call) and function.value_of(node.func) in (len, enumerate, zip)):
            return runs
        operands = [*node.args, getattr(node.func, "value", None)] if isinstance(node, ast.Call) else [node]
        arrays = [estimate(one, values, function) for one in operands if one]
        return runs * max((one.size for one in arrays if isinstance(one, Outline)), default=1)

    def _loop(self, function: Function, loop: ast.For, values: Values, runs: float, depth: int) -> float:
        visit = self.visits.setdefault(loop, Visit(function, loop, {**values}, 0))
        turns, item = _walk(loop.iter, values, function)
        _bind(loop.target, item, values)
        work = self._block(function, loop.body, values, runs * turns, depth)
        visit.runs, visit.work = visit.runs + runs, visit.work + work
        return work


def _walk(node: Node, values: Values, function: Function) -> tuple[int, Any]:
    """The number of items of what a loop goes through, and a typical one."""
    match function.standard_name(node.func) if isinstance(node, ast.Call) and node.args else "":
        case "range" | "prange":
            return turns_of([estimate(one, values, function) for one in node.args])
        case "enumerate" | "zip" as way:
            walks = [_walk(one, values, function) for one in node.args]
            return walks[0][0], (*[walks[0][0] // 2] * (way == "enumerate"), *(item for _, item in walks))
    if isinstance(whole := estimate(node, values, function), Outline):
        return whole.shape[0], _part(whole, 0)
    return len(whole) if isinstance(whole, tuple) else USUAL_TURNS, None


def _with_its_site(function: Function, target: Node, made: Node, value: Any) -> Any:
    callee = function.value_of(made.func) if isinstance(made, ast.Call) else None
    is_new = any(callee is one for one in (*ALLOCATORS, *ALLOCATORS_LIKE)) and isinstance(target, ast.Name)
    return replace(value, place=str(Place(target.id, function=function.name))) if is_new and value else value


def _bind(target: Node, value: Any, values: Values) -> None:
    if isinstance(target, ast.Name):
        values[target.id] = value
    elif isinstance(target, ast.Tuple):
        is_known = isinstance(value, tuple) and len(value) == len(target.elts)
        for n, part in enumerate(target.elts):
            _bind(part, value[n] if is_known else None, values)
