"""Passes over the statements of a function and its callees, until no expression gains a value."""

import ast
import inspect
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from layoutevo.backends.numpy.blindness.expressions import Expressions, Given
from layoutevo.backends.numpy.blindness.values import (
    ARRAY,
    GIVEN,
    OTHER,
    Box,
    Live,
    Reordered,
    Values,
    boxes_among,
    constant,
    items_of,
    reordered_in,
    share_memory,
)
from layoutevo.backends.numpy.source import definition_of
from layoutevo.handover.source import Span
from layoutevo.program import overlaps
from layoutevo.program.obstacle import Obstacle, ObstacleKind


class Summary(NamedTuple):
    """Whether a call `writes` the reordered arguments, and whether its result `is_reordered` or `is_view`."""

    obstacles: tuple[Obstacle, ...]
    writes: bool
    is_reordered: bool
    is_view: bool

    def obstacle(self, may_round: bool) -> Obstacle | None:
        """Rounding is named only if nothing else is in the way."""
        firm = [one for one in self.obstacles if one.kind != ObstacleKind.ROUNDING]
        return next(iter(firm or (() if may_round else self.obstacles)), None)


def summary_of(
    function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any], exact_sums: Collection[Span] = ()
) -> Summary:
    """Each argument is `Reordered`, `ARRAY`, a `constant`, `OTHER`, or a list of those that it holds."""
    reader = _Reader(exact_sums)
    given = {
        key: reader.box(key, {None: {*one}}) if isinstance(one, list) else {one}
        for key, one in (*enumerate(args), *kwargs.items())
    }
    while reader.has_grown:
        reader.has_grown, reader.read = False, set()
        origins = {one.origin for one in reordered_in(reader.run(None, function, given))}
    # Whether it is a view shows if either side is written afterwards, which the caller too may do.
    for (node, obstacle), viewed in reader.perhaps_copied.items():
        can_show = reader.written & {node, *viewed} or (GIVEN in viewed and node in origins)
        if can_show and node not in reader.only_read and not viewed <= reader.dying.get(node, set()):
            reader.obstacles[obstacle] = None
    return Summary((*reader.obstacles,), GIVEN in reader.written, bool(origins), GIVEN in origins)


class _Reader(Expressions):
    """The calls in `only_read` are operands. Those in `dying` are returned, with what their function made."""

    def __init__(self, exact_sums: Collection[Span]) -> None:
        super().__init__(exact_sums)
        self.read: set[Any] = set()
        self.only_read: set[Any] = set()
        self.dying: dict[Any, set[Any]] = {}
        self._tree: Any = None

    def run(self, node: Any, function: Any, given: Given) -> Values:
        """An inner function is a box that holds its outer one's variables, and shares them."""
        outer = self.scope, self._tree
        if isinstance(function, Box):
            if not function.function:
                return self.escape(node, set().union({function}, *given.values()))
            self._tree, (self.scope,) = function.function, function.slots[None]
            self._bind(given, {})
        elif (
            tree := definition_of(code := function.__code__, code.co_filename)
        ) and not code.co_flags & inspect.CO_GENERATOR:
            self._tree, self.scope = tree, self.boxes.setdefault((function, node), Box(function))
            parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
            self._bind(given, {one.name: one.default for one in parameters if one.default is not one.empty})
        else:
            line = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
            self.obstacles[Obstacle(f"the source of {code.co_name} cannot be followed", line, True)] = None
            return {OTHER}
        if (self.scope, self._tree) not in self.read:
            self.read.add((self.scope, self._tree))
            nodes = {*ast.walk(self._tree)}
            self.only_read |= {
                side for one in nodes if isinstance(one, ast.BinOp) for side in (one.left, one.right)
            }
            self.dying |= {one.value: nodes for one in nodes if isinstance(one, ast.Return)}
            if not self._block(self._tree.body):
                self.grow(self.scope, self._tree, {Live(None)})
        results, (self.scope, self._tree) = {*self.scope.slots[self._tree]}, outer
        return results

    def _bind(self, given: Given, defaults: Mapping[str, Any]) -> None:
        declared, rest = self._tree.args, dict(given)
        positional = [one.arg for one in (*declared.posonlyargs, *declared.args)]
        for n, name in enumerate([*positional, *(one.arg for one in declared.kwonlyargs)]):
            otherwise = given.get(None, set()) | {constant(defaults.get(name, ...))}
            self.grow(self.scope, name, rest.pop(n if n in rest and n < len(positional) else name, otherwise))
        extra = {key - len(positional) if isinstance(key, int) else key: one for key, one in rest.items()}
        for parameter, other_kind in ((declared.vararg, str), (declared.kwarg, int)):
            if parameter:
                items = {key: one for key, one in extra.items() if not isinstance(key, other_kind)}
                self.grow(self.scope, parameter.arg, self.box(parameter, items))

    def _block(self, statements: Sequence[Any]) -> bool:
        """Whether it always leaves its function. What follows such a statement never runs."""
        return any(map(self._statement, statements))

    def _statement(self, node: Any) -> bool:
        match node:
            case ast.Assign() | ast.AnnAssign() if node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self.assign(target, values := self.value(node.value))
                    if isinstance(target, ast.Subscript) and not overlaps.are_parallel(target, node.value):
                        self._note_crossing(target, values)
            case ast.AugAssign():
                old, change = self.value(node.target), self.value(node.value)
                self.write(old)
                if isinstance(node.op, ast.Mult | ast.Div) and ast.unparse(node.target) != ast.unparse(
                    node.value
                ):
                    self.rounds(node, old if share_memory(old, change) else set())
                for box in boxes_among(old):
                    self.put(node, box, items_of(change))
                new = self.operate(node, node.op, old, change)
                self.assign(node.target, set() if all(isinstance(one, Reordered) for one in old) else new)
            case ast.Return():
                self.grow(self.scope, self._tree, self.value(node.value) if node.value else {Live(None)})
            case ast.If():
                return all(
                    [*map(self._block, (node.body if one else node.orelse for one in self.truths(node.test)))]
                )
            case ast.For():
                self.assign(node.target, items_of(self.value(node.iter)))
            case ast.Expr(value=part) | ast.Assert(test=part) | ast.While(test=part):
                self.value(part)
            case ast.With():
                for item in node.items:
                    self.assign(
                        item.optional_vars, self.escape(item.context_expr, self.value(item.context_expr))
                    )
            case ast.Raise(exc=ast.expr() as error):
                self.escape(error, self.value(error))
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                for name in names:
                    self.grow(self.scope, name, self.escape(node, {*self.scope.slots[name]}))
            case ast.ExceptHandler():
                self.grow(self.scope, node.name, {OTHER})
            case ast.FunctionDef(decorator_list=[], args=ast.arguments(defaults=[], kw_defaults=[])):
                (inner,) = self.box(node, {None: {self.scope}})
                inner.function = node
                self.grow(self.scope, node.name, {inner})
                return False
            case _ if not isinstance(node, ast.Delete | ast.AnnAssign | ast.Try):
                self.unknown(node)
                return False
        for name in ("body", "orelse", "finalbody"):
            self._block(getattr(node, name, ()))
        [*map(self._statement, getattr(node, "handlers", ()))]
        return isinstance(node, ast.Return | ast.Raise)

    def _note_crossing(self, target: ast.Subscript, values: Values) -> None:
        if share_memory(self.value(target.value), values):
            self.obstacles[self.obstacle(target, "may cross the row that it is assigned from")] = None

    def assign(self, target: Any, values: Values) -> None:
        match target:
            case ast.Name():
                self.grow(self.scope, target.id, values)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                is_fixed = not any(isinstance(one, ast.Starred) for one in parts)
                for n, part in enumerate(parts):
                    self.assign(part, items_of(values, n if is_fixed else None))
            case ast.Starred():
                self.assign(target.value, self.box(target, {None: values}))
            case ast.Subscript():
                index, owners = self.value(target.slice), self.value(target.value) - {Live(None), ARRAY}
                if not all(one.is_mask for one in reordered_in(index)):  # of repeated indices, the last wins
                    self.escape(target, index)
                self.write(owners)
                for box in boxes_among(owners):
                    self.put(target, box, values)
                if not all(isinstance(one, Box | Reordered) for one in owners):
                    self.escape(target, values)
            case ast.Attribute():
                self.escape(target, values | self.value(target.value))
