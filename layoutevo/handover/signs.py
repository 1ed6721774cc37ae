"""Which subscripts of a function are never negative, so that an edit can leave their test out.

Values are sums of unknowns, and each unknown has bounds in terms of older ones. Globals count as unknown,
since the author may change them after the edit.
"""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any, NamedTuple

_GPU_INDICES = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_ages = count()


@dataclass(eq=False)
class _Unknown:
    lower: Sequence["_Sum"]
    upper: Sequence["_Sum"]
    is_integer: bool
    age: int = field(default_factory=lambda: next(_ages))


@dataclass(frozen=True)
class _Sum:
    """A constant, and a factor for each unknown."""

    constant: int = 0
    factors: dict[_Unknown, int] = field(default_factory=dict)

    def plus(self, other: "_Sum", times: int = 1) -> "_Sum":
        unknowns = {*self.factors, *other.factors}
        factors = {one: self.factors.get(one, 0) + times * other.factors.get(one, 0) for one in unknowns}
        return _Sum(self.constant + times * other.constant, {one: n for one, n in factors.items() if n})

    @property
    def is_integer(self) -> bool:
        return all(one.is_integer for one in self.factors)

    @property
    def is_nonnegative(self) -> bool:
        """Replaces the newest unknown by each of its bounds in turn, until only a constant is left."""
        if not self.factors:
            return self.constant >= 0
        newest = max(self.factors, key=lambda one: one.age)
        factor = self.factors[newest]
        rest = self.plus(_Sum(0, {newest: factor}), -1)
        return any(rest.plus(one, factor).is_nonnegative for one in (newest.lower, newest.upper)[factor < 0])


def _unknown(lower: Sequence[_Sum] = (), upper: Sequence[_Sum] = (), is_integer: bool = False) -> _Sum:
    return _Sum(0, {_Unknown(lower, upper, is_integer): 1})


def _count() -> _Sum:
    return _unknown([_Sum(0)], is_integer=True)


Values = dict[str, _Sum]


class Indices(NamedTuple):
    nonnegative: set[ast.expr]
    integers: set[ast.expr]


def proved_indices(function: ast.FunctionDef, name_of: Callable[[ast.expr], str]) -> Indices:
    """`name_of` gives the name of a builtin or of a function of numba's, such as `range`, or nothing.

    >>> (function,) = ast.parse("def f(A, n):\\n for i in range(1, n): A[i - 1, i - 2, n - i]").body
    >>> sorted(map(ast.unparse, proved_indices(function, ast.unparse).nonnegative))
    ['i - 1', 'n - i']
    """
    prover = _Prover(function, name_of)
    prover.block(function.body, {})
    return prover.proved


def assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    inner = [one for node in nodes for one in ast.walk(node)]
    return {one.id for one in inner if isinstance(one, ast.Name) and not isinstance(one.ctx, ast.Load)}


class _Prover:
    def __init__(self, function: ast.FunctionDef, name_of: Callable[[ast.expr], str]) -> None:
        self._name_of, self.proved = name_of, Indices(set(), set())
        nodes = [*ast.walk(function)]
        # These can change in the middle of a statement.
        self._unsteady = {one.target.id for one in nodes if isinstance(one, ast.NamedExpr)}
        self._unsteady |= {name for one in nodes if isinstance(one, ast.Nonlocal) for name in one.names}

    def block(self, statements: Sequence[ast.stmt], values: Values) -> None:
        for statement in statements:
            self._statement(statement, values)

    def _statement(self, statement: ast.stmt, values: Values) -> None:
        new: Values = {}
        match statement:
            case ast.For(target=target, iter=iterated, body=body):
                self._note(iterated, values)
                counter = self._counter(iterated, values)
                if isinstance(target, ast.Name) and target.id not in assigned_names(
                    [*body, *statement.orelse]
                ):
                    left_with = counter, self._value(target, values)  # the second if it takes no turn
                    is_count = all(one.is_integer and one.is_nonnegative for one in left_with)
                    new = {target.id: _count()} if is_count else {}
                self._forget(statement, values)
                if isinstance(iterated, ast.Call) and self._name_of(iterated.func) == "enumerate":
                    is_from_zero = len(iterated.args) == 1 and not iterated.keywords
                    target, counter = (
                        getattr(target, "elts", [None])[0],
                        _count() if is_from_zero else counter,
                    )
                self.block(body, values | ({target.id: counter} if isinstance(target, ast.Name) else {}))
            case ast.If(test=test, body=body, orelse=orelse):
                self._note(test, values)
                self.block(body, self._given(test, values))
                self.block(orelse, {**values})
            case ast.While(test=test, body=body):
                self._forget(statement, values)
                self._note(test, values)
                self.block(body, self._given(test, values))
            case ast.Assign(targets=[target], value=value):
                self._note(value, values)
                self._note(target, {n: v for n, v in values.items() if n not in assigned_names([target])})
                new = self._assigned(target, value, values)
            case ast.AugAssign(target=target, op=operator, value=value):
                self._note(statement, values)
                new = self._assigned(target, ast.BinOp(target, operator, value), values)
            case ast.Expr() | ast.Return():
                self._note(statement, values)
        self._forget(statement, values)
        values |= new

    def _forget(self, statement: ast.stmt, values: Values) -> None:
        values |= {name: _unknown() for name in assigned_names([statement])}

    def _note(self, node: ast.AST, values: Values) -> None:
        """It passes over what has variables of its own, such as a comprehension."""
        if isinstance(node, ast.Lambda) or hasattr(node, "generators"):
            return
        if isinstance(node, ast.Subscript):
            indices = getattr(node.slice, "elts", [node.slice])
            sums = {one: self._value(one, values) for one in indices}
            self.proved.nonnegative.update(one for one in indices if sums[one].is_nonnegative)
            self.proved.integers.update(one for one in indices if sums[one].is_integer)
        for child in ast.iter_child_nodes(node):
            self._note(child, values)

    def _assigned(self, target: ast.expr, value: ast.expr, values: Values) -> Values:
        match target, value:
            case ast.Name(id=name), _:
                return {name: self._value(value, values)}
            case ast.Tuple(elts=targets), ast.Tuple(elts=parts) if len(targets) == len(parts):
                found = [self._assigned(*pair, values) for pair in zip(targets, parts)]
                return {name: one for each in found for name, one in each.items()}
            case ast.Tuple(elts=targets), _ if self._holds_counts(value):
                return {one.id: _count() for one in targets if isinstance(one, ast.Name)}
        return {}

    def _holds_counts(self, node: ast.expr) -> bool:
        is_grid = isinstance(node, ast.Call) and self._name_of(node.func) in ("grid", "gridsize")
        return is_grid or (isinstance(node, ast.Attribute) and node.attr == "shape")

    def _counter(self, iterated: ast.expr, values: Values) -> _Sum:
        if not (isinstance(iterated, ast.Call) and self._name_of(iterated.func) in ("range", "prange")):
            return _unknown()
        bounds = [self._value(one, values) for one in iterated.args]
        if any(isinstance(one, ast.Starred) for one in iterated.args) or not bounds:
            return _unknown()
        start, stop, step = [*[_Sum(0)] * (len(bounds) == 1), *bounds, _Sum(1)][:3]
        if step.is_nonnegative:
            return _unknown([start], [stop.plus(_Sum(-1))], True)
        if _Sum().plus(step, -1).is_nonnegative:
            return _unknown([stop.plus(_Sum(1))], [start], True)
        return _unknown(is_integer=True)

    def _given(self, test: ast.expr, values: Values) -> Values:
        """The values where a test holds. Only lower bounds of variables are taken from it."""
        values = {**values}
        match test:
            case ast.BoolOp(op=ast.And(), values=tests):
                for one in tests:
                    values = self._given(one, values)
            case ast.Compare(left=first, ops=operators, comparators=others):
                for operator, (left, right) in zip(operators, pairwise([first, *others])):
                    low, high = (right, left) if isinstance(operator, ast.Gt | ast.GtE) else (left, right)
                    if isinstance(operator, ast.Gt | ast.GtE | ast.Lt | ast.LtE) and isinstance(
                        high, ast.Name
                    ):
                        old, bound = self._value(high, values), self._value(low, values)
                        is_strict = (
                            isinstance(operator, ast.Gt | ast.Lt) and old.is_integer and bound.is_integer
                        )
                        values[high.id] = _unknown([bound.plus(_Sum(is_strict)), old], [old], old.is_integer)
        return values

    def _value(self, node: Any, values: Values) -> _Sum:
        match node:
            case ast.Constant(value=number) if type(number) is int:
                return _Sum(number)
            case ast.Name(id=name) if name not in self._unsteady:
                return values.setdefault(name, _unknown())
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return _Sum().plus(self._value(operand, values), -1)
            case ast.BinOp(left=left, op=operator, right=right):
                return _combined(operator, self._value(left, values), self._value(right, values))
            case ast.Subscript(value=counts, slice=ast.Constant()) if self._holds_counts(counts):
                return _count()
            case ast.Attribute(value=owner, attr="x" | "y" | "z") if self._name_of(owner) in _GPU_INDICES:
                return _count()
            case ast.Call(func=function, args=args, keywords=[]):
                return _called(self._name_of(function), [self._value(one, values) for one in args])
        return _unknown()


def _combined(operator: ast.operator, left: _Sum, right: _Sum) -> _Sum:
    are_integers = left.is_integer and right.is_integer
    match operator:
        case ast.Add() | ast.Sub():
            return left.plus(right, 1 if isinstance(operator, ast.Add) else -1)
        case ast.Mult() if not (left.factors and right.factors):
            return _Sum().plus(left, right.constant) if left.factors else _Sum().plus(right, left.constant)
        case ast.Mult() | ast.FloorDiv() | ast.RShift() if left.is_nonnegative and right.is_nonnegative:
            return _unknown([_Sum(0)], is_integer=are_integers)
        case ast.BitOr() if are_integers and left.is_nonnegative and right.is_nonnegative:
            return _count()
        case ast.Mod() | ast.BitAnd() if are_integers and right.is_nonnegative:
            return _count()
    return _unknown()


def _called(name: str, arguments: list[_Sum]) -> _Sum:
    are_integers = all(one.is_integer for one in arguments)
    if name == "len" or (name in ("grid", "gridsize") and arguments == [_Sum(1)]):
        return _count()
    if name == "int" and len(arguments) == 1:
        return _count() if arguments[0].is_nonnegative else _unknown(is_integer=True)
    if name == "uintp" and are_integers:
        return _count() if all(one.is_nonnegative for one in arguments) else _unknown(is_integer=True)
    if name == "max" and len(arguments) > 1:
        return _unknown(arguments, (), are_integers)
    if name == "min" and len(arguments) > 1:
        return _unknown([_Sum(0)] * all(one.is_nonnegative for one in arguments), arguments, are_integers)
    return _unknown()
