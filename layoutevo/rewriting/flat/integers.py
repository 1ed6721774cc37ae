"""Following the integers of a function: what each variable holds, and what is known of it on each path."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from layoutevo.handover.functions import Function
from layoutevo.handover.signs import assigned_names
from layoutevo.rewriting.flat.polynomials import Polynomial, constant, given, operation, unknown

_EXITS = ast.Continue | ast.Break | ast.Return | ast.Raise
_OPERATIONS = {ast.FloorDiv: "//", ast.Mod: "%"}


@dataclass(frozen=True)
class Given:
    """An argument or a part of one that is no integer, by its code on entry."""

    text: str


class Integers:
    """A value is a polynomial, a `Given` or a tuple of values. A subclass may add others.

    `facts` are never negative on the present path, if their atoms are integers. `is_integer` says whether
    some code gives an integer on entry to the `kernel`, which stays the same.
    """

    def __init__(
        self,
        function: Function,
        kernel: Function,
        is_integer: Callable[[str], bool],
        variables: dict[str, Any],
        facts: tuple[Polynomial, ...] = (),
    ) -> None:
        self.function, self.kernel, self.is_integer = function, kernel, is_integer
        self.variables, self.facts = variables, facts
        self.values: dict[ast.AST, Any] = {}

    def given(self, text: str) -> Any:
        return given(text) if self.is_integer(text) else Given(text)

    def number(self, node: ast.expr) -> Polynomial:
        """It need not be an integer, nor even a number."""
        return value if isinstance(value := self.used(node), Polynomial) else unknown()

    def used(self, node: Any) -> Any:
        """The value of an expression that goes where it is not followed."""
        return self.value(node)

    def value(self, node: Any) -> Any:
        self.values[node] = self.evaluate(node)
        return self.values[node]

    def evaluate(self, node: Any) -> Any:
        match node:
            case ast.Constant(value) if type(value) is int:
                return constant(value)
            case ast.Name(name):
                return self.variables.get(name) or self._global(node)
            case ast.Tuple(items) if not any(isinstance(one, ast.Starred) for one in items):
                return tuple(map(self.value, items))
            case ast.UnaryOp(ast.USub(), operand):
                return self.number(operand) * -1
            case ast.BinOp(left, operator, right):
                return _combined(operator, self.number(left), self.number(right))
            case ast.Attribute(owner, name):
                whole = self.used(owner)
                return self.given(f"{whole.text}.{name}") if isinstance(whole, Given) else unknown()
            case ast.Subscript(owner, index):
                whole, position = self.used(owner), self.number(index).number
                return unknown() if position is None else self.item(whole, position)
            case ast.IfExp(test, chosen, other):
                self.used(test)
                before = self.facts
                for truth, branch in ((True, chosen), (False, other)):
                    self.facts += self._implied(test, truth)
                    self.used(branch)
                    self.facts = before
                return unknown()
            case ast.Call(function, [_, *_] as arguments, []):
                name = self.function.standard_name(function)
                if name == "len":
                    return self.length(self.used(arguments[0]))
                if name in ("min", "max") and len(arguments) > 1:
                    return operation(name, *map(self.number, arguments))
        for child in ast.iter_child_nodes(node):
            self.used(child)
        return unknown(isinstance(node, ast.Call) and self.function.value_of(node.func) is int)

    def _global(self, node: ast.Name) -> Any:
        """It must mean the same in the kernel, where the extents are worked out."""
        value = self.function.value_of(node)
        return self.given(node.id) if value is not None and value is self.kernel.value_of(node) else unknown()

    def length(self, whole: Any) -> Any:
        return self.given(f"len({whole.text})") if isinstance(whole, Given) else unknown(is_integer=True)

    def item(self, whole: Any, position: int) -> Any:
        if isinstance(whole, tuple) and -len(whole) <= position < len(whole):
            return whole[position]
        if not isinstance(whole, Given):
            return unknown()
        if position == 0 and whole.text.endswith(".shape"):
            return self.length(Given(whole.text.removesuffix(".shape")))
        part = self.given(f"{whole.text}[{position}]")
        return part if isinstance(part, Polynomial) else unknown()

    def items(self, whole: Any) -> list[Polynomial]:
        """Those of a tuple of integers, or none."""
        found: list[Polynomial] = []
        while isinstance(item := self.item(whole, len(found)), Polynomial) and not item.age:
            found.append(item)
        return found if not isinstance(whole, tuple) or len(found) == len(whole) else []

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, source):
                value = self.value(source)
                for target in targets:
                    self.assign(target, value)
            case ast.AugAssign(ast.Name(name) as target, operator, source):
                self.assign(target, _combined(operator, self.number(ast.Name(name)), self.number(source)))
            case ast.If():
                self._branches(node)
            case ast.For() | ast.While():
                self._loop(node)
            case _:
                self._unfollowed(node)

    def _unfollowed(self, node: ast.AST) -> None:
        """Any block in it may be left at any point."""
        before = self.facts
        for child in ast.iter_child_nodes(node):
            self.forget(assigned_names([node]))
            if isinstance(child, ast.stmt):
                self.statement(child)
            elif isinstance(child, ast.expr):
                self.used(child)
            else:
                self._unfollowed(child)
            self.facts = before
        self.forget(assigned_names([node]))

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple) and not any(isinstance(one, ast.Starred) for one in target.elts):
            for n, one in enumerate(target.elts):
                self.assign(one, self.item(value, n))
        else:
            self.used(target)
            self.forget(assigned_names([target]))

    def forget(self, names: Iterable[str]) -> None:
        self.variables |= {name: unknown() for name in names if name in self.variables}

    def _branches(self, node: ast.If) -> None:
        self.used(node.test)
        implied = [self._implied(node.test, truth) for truth in (True, False)]
        before, facts, ends = self.variables, self.facts, []
        for more, block in zip(implied, (node.body, node.orelse)):
            self.variables, self.facts = {**before}, facts + more
            self.block(block)
            ends.append(self.variables)
        go_on = [not (block and isinstance(block[-1], _EXITS)) for block in (node.body, node.orelse)]
        self.variables = self.joined(*ends)
        self.facts = facts + (implied[go_on.index(True)] if sum(go_on) == 1 else ())

    def joined(self, one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        return {
            name: v if one.get(name) == other.get(name) else unknown() for name, v in (one | other).items()
        }

    def _implied(self, test: ast.expr, truth: bool) -> tuple[Polynomial, ...]:
        """For a test that has just been evaluated."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._implied(operand, not truth)
            case ast.BoolOp(joint, tests) if isinstance(joint, ast.And) == truth:
                return tuple(fact for one in tests for fact in self._implied(one, truth))
            case ast.Compare(first, operators, others) if truth or len(others) == 1:
                facts = []
                for operator, (a, b) in zip(operators, pairwise(map(self.values.get, [first, *others]))):
                    if isinstance(a, Polynomial) and isinstance(b, Polynomial):
                        gaps = {ast.Lt: b - a - 1, ast.LtE: b - a, ast.Gt: a - b - 1, ast.GtE: a - b}
                        if gap := gaps.get(type(operator)):
                            facts.append(gap if truth else gap * -1 - 1)
                return tuple(facts)
        return ()

    def _loop(self, node: ast.For | ast.While) -> None:
        """A first pass finds the variables that advance by a fixed step. The second has their values."""
        changing, before, facts = assigned_names([node]), {**self.variables}, self.facts
        since = unknown().age
        counter, bounds, turn, turns = self._counting(node.iter) if isinstance(node, ast.For) else _UNCOUNTED
        steps: dict[str, Polynomial] = {}
        for _ in range(2):
            self.forget(changing)
            self.variables |= {name: before[name] + step * turn for name, step in steps.items()}
            start = {**self.variables}
            if isinstance(node, ast.For):
                self.assign(node.target, counter or unknown())
                self.facts += bounds
            else:
                self.used(node.test)
                self.facts += self._implied(node.test, True)
            self.block(node.body)
            self.facts = facts
            if turns and not any(isinstance(one, ast.Continue | ast.Break) for one in ast.walk(node)):
                ends: dict[str, tuple[Any, ...]] = {
                    name: (before.get(name), start.get(name), self.variables.get(name)) for name in changing
                }
                steps = {
                    name: last - first
                    for name, (old, first, last) in ends.items()
                    if all(isinstance(one, Polynomial) for one in (old, first, last))
                    if (last - first).age < since
                }
        self.forget(changing)
        if steps and self.is_never_negative(turns):
            self.variables |= {name: before[name] + step * turns for name, step in steps.items()}
        self._unfollowed(ast.Module(node.orelse, []))

    def is_never_negative(self, count: Polynomial) -> bool:
        return (count.number or -1) > 0

    def _counting(self, source: ast.expr) -> Any:
        """The counter, its facts, and where they are known, the turns so far and the turns in all."""
        self.used(source)
        if not isinstance(source, ast.Call) or source.keywords or not source.args:
            return _UNCOUNTED
        name, values = self.function.standard_name(source.func), [*map(self.values.get, source.args)]
        numbers = [one if isinstance(one, Polynomial) else unknown() for one in values]
        if any(isinstance(one, ast.Starred) for one in source.args):
            return _UNCOUNTED
        if self.function.value_of(source.func) is np.ndindex:
            extents = self.items(values[0]) or [one for one in values if isinstance(one, Polynomial)]
            counters = tuple(unknown(is_integer=True) for _ in extents)
            return counters, (*counters, *(n - 1 - one for n, one in zip(extents, counters))), None, None
        turn = unknown(is_integer=True)
        if name == "enumerate" and len(values) == 1 and isinstance(end := self.length(values[0]), Polynomial):
            return (turn, unknown()), (turn, end - 1 - turn), None, None
        if name not in ("range", "prange"):
            return _UNCOUNTED
        start, stop, step = [*[constant(0)] * (len(numbers) == 1), *numbers, constant(1)][:3]
        if step.number in (1, -1):
            counter, turn = turn, (turn - start) * step
        else:
            counter = start + step * turn
        last = [(stop - counter) * (1 if step.number > 0 else -1) - 1] if step.number else []
        turns = (stop - start) * step if step.number in (1, -1) else unknown()
        return counter, (turn, *last), turn, turns if name == "range" else None


_UNCOUNTED: Any = None, (), None, None


def _combined(operator: ast.operator, left: Polynomial, right: Polynomial) -> Polynomial:
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return left * right
        case ast.LShift() if 0 < (right.number or 0) < 32:
            return left * (1 << (right.number or 0))
    return operation(_OPERATIONS[type(operator)], left, right) if type(operator) in _OPERATIONS else unknown()
