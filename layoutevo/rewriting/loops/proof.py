"""Which elements the turns of a loop may touch, as sets of integers for isl.

What is not known, such as an index that is read from an array, may be any number. So a set is never too
small, unless a question asks for an exact one.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, pairwise, takewhile
from typing import Any

import islpy as isl
import numpy as np

from layoutevo.rewriting.loops.body import is_signed
from layoutevo.rewriting.loops.syntax import (
    Block,
    Node,
    Sum,
    expressions_of,
    found,
    integer_of,
    is_store,
    name,
    names_in,
)
from layoutevo.rewriting.loops.variables import Variables

Cases = Any
"""A set of values of the loop's inputs."""

_RELATIONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "=", ast.NotEq: "!="}
_OPPOSITE = dict(zip(("<", "<=", ">", ">=", "=", "!="), (">=", ">", "<=", "<", "!=", "=")))
_ANY, _TRUE, _FALSE = "any", "0 = 0", "0 = 1"
_ORDINARY = 64  # a test that fails when every input has this value would fail for most calls


@dataclass(frozen=True)
class Point:
    """Where a statement runs. In a formula, `@` stands for which of two turns is meant."""

    loops: tuple[tuple[Node, str], ...] = ()  # each with a number that grows from one turn to the next
    ranges: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    position: int = 0

    @property
    def domain(self) -> str:
        return _all([*self.ranges, *self.conditions])


@dataclass(frozen=True, eq=False)
class Access:
    """Of an element, or of a scalar that turns share."""

    node: Node
    array: str
    indices: tuple[str, ...]
    point: Point
    statement: Node

    @property
    def is_write(self) -> bool:
        return is_store(self.node)

    @property
    def is_known(self) -> bool:
        """Whether it touches all of its set."""
        return not any(_ANY in one for one in (*self.indices, *self.point.ranges[1:], *self.point.conditions))

    @property
    def is_exact(self) -> bool:
        """Whether its set is also the same in every turn."""
        inner = (*self.indices, *self.point.ranges[1:], *self.point.conditions)
        return self.is_known and not any(self.point.loops[0][1] in one for one in inner)


class Proof:
    """`excluded` gathers the cases that a test at entry must leave to the loops as written."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._body = variables, variables.body
        self._inputs: dict[str, str] = {}
        self._numbers = count()
        self._places: dict[Node, tuple[Point, dict[str, str]]] = {}
        self.accesses: dict[Node, Access] = {}
        self.excluded: list[Cases] = []
        self._walk(self._body.statements, Point(), {})

    def _walk(self, block: Block, point: Point, values: dict[str, str]) -> None:
        for statement in block:
            assigned = {one.id for one in found(statement, ast.Name) if is_store(one)}
            if isinstance(statement, ast.While):
                values |= {variable: self._any() for variable in sorted(assigned)}
            point = replace(point, position=next(self._numbers))
            self._places[statement] = point, {**values}
            is_loop = isinstance(statement, ast.For | ast.While)
            inner = self._entered(statement, point, values) if is_loop else point
            for node in found(expressions_of(statement), ast.Subscript | ast.Name):
                if not isinstance(node, ast.Name):
                    array = node.value.id
                    indices = [self._index(array, n, one, values) for n, one in enumerate(node.slice.elts)]
                    self.accesses[node] = Access(node, array, (*indices,), point, statement)
                elif node.id in self._variables.shared:
                    self.accesses[node] = Access(node, node.id, (), point, statement)
            if isinstance(statement, ast.If):
                for holds, branch in ((True, statement.body), (False, statement.orelse)):
                    condition = self._condition(statement.test, holds, values)
                    self._walk(branch, replace(point, conditions=(*point.conditions, condition)), {**values})
            new = self._number(statement.value, values) if isinstance(statement, ast.Assign) else None
            values |= {variable: new or self._any() for variable in sorted(assigned)}
            if is_loop:
                counter = dict.fromkeys(
                    names_in(getattr(statement, "target", [])), inner.loops[-1][1].lstrip("-")
                )
                self._walk(statement.body, inner, values | counter)

    def _entered(self, loop: Node, point: Point, values: dict[str, str]) -> Point:
        counter, sign = f"turn{next(self._numbers)}@", ""
        ranges = [f"{self._any()} = 0"] * bool(isinstance(loop, ast.While) or found(loop, ast.Break))
        if not isinstance(loop, ast.While):
            start, stop = (self._number(one, values, not point.loops) for one in loop.iter.elts[:2])
            step = integer_of(loop.iter.elts[2])
            sign = "-" * ((step or 1) < 0)
            ranges.append(f"{stop} < {counter} <= {start}" if sign else f"{start} <= {counter} < {stop}")
            ranges.append(f"({counter} - {start}) mod {abs(step)} = 0" if step else f"{self._any()} = 0")
        return replace(
            point, loops=(*point.loops, (loop, sign + counter)), ranges=(*point.ranges, _all(ranges))
        )

    def _any(self) -> str:
        return f"{_ANY}{next(self._numbers)}@"

    def _index(self, array: str, axis: int, node: Node, values: dict[str, str]) -> str:
        if (integer_of(node) or 0) < 0 and array not in self._body.local:
            return f"({self._number(self._body.extent(array, axis), values)} + {integer_of(node)})"
        return self._number(node, values)

    def _number(self, node: Node, values: dict[str, str], is_certain: bool = False) -> str:
        """An expression that `is_certain` to be evaluated at entry may be an input, whatever it reads."""
        if (value := integer_of(node)) is not None:
            return f"({value})"
        if not is_signed(self._variables.kinds.get(node) or self._body.fixed.get(getattr(node, "id", ""))):
            return self._any()
        callee = self._body.callee_of(node)
        match node:
            case ast.Name(id=variable) if variable not in self._body.fixed:
                return values.get(variable) or self._any()
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return f"(0 - {self._number(operand, values)})"
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as sign, right=right):
                first, second = (self._number(one, values, is_certain) for one in (left, right))
                return f"({first} {'+' if isinstance(sign, ast.Add) else '-'} {second})"
            case ast.BinOp(op=ast.Mult()) if ast.unparse(node) not in (total := Sum.of(node)).terms:
                terms = [f"{factor} * {self._number(one, values)}" for factor, one in total.terms.values()]
                return f"({' + '.join([str(total.constant), *terms])})"
            case ast.BinOp(left=left, op=ast.FloorDiv() | ast.Mod(), right=right) if (
                integer_of(right) or 0
            ) > 0:
                form = "({} mod {})" if isinstance(node.op, ast.Mod) else "floor({} / {})"
                return "(" + form.format(self._number(left, values), integer_of(right)) + ")"
            case ast.Call(args=[_, _, *_] as arguments) if callee in (min, max):
                return f"({callee.__name__}({', '.join(self._number(one, values) for one in arguments)}))"
            case ast.Call(args=[argument]) if callee in (int, np.int64) and is_signed(
                self._variables.kinds[argument]
            ):
                return self._number(argument, values)
        if is_certain or self._body.is_fixed(node):
            return self._inputs.setdefault(ast.unparse(node), f"input{len(self._inputs)}")
        return self._any()

    def _condition(self, test: Node, holds: bool, values: dict[str, str]) -> str:
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self._condition(operand, not holds, values)
            case ast.BoolOp(op=joint, values=tests):
                parts = [self._condition(one, holds, values) for one in tests]
                return _all(parts) if isinstance(joint, ast.And) == holds else _some(parts)
            case ast.Compare(left=first, ops=relations, comparators=others):
                numbers = [self._number(one, values) for one in (first, *others)]
                signs = [_RELATIONS[type(one)] for one in relations]
                parts = [
                    f"{a} {sign if holds else _OPPOSITE[sign]} {b}"
                    for sign, (a, b) in zip(signs, pairwise(numbers))
                ]
                return _all(parts) if holds else _some(parts)
        return f"{self._any()} = 0"

    def _set(self, formula: str, kept: Sequence[str] = ()) -> Any:
        """The values of the `kept` unknowns for which the others can make the formula true."""
        formula = formula.replace("@", "a")
        unknowns = sorted({*re.findall(rf"(?:turn|{_ANY})\d+[ab]", formula)} - {*kept})
        known = [f"{one} >= 0" for text, one in self._inputs.items() if text in self._body.extents]
        inputs, names = ", ".join(self._inputs.values()), ", ".join([*kept, *unknowns])
        whole = isl.Set(f"[{inputs}] -> {{ [{names}] : {_all([formula, *known])} }}")
        return whole.project_out(isl.dim_type.set, len(kept), len(unknowns))

    def _cases(self, domain: str, formula: str) -> Cases:
        """Those in which a formula holds somewhere in a domain, simplified for where that has points."""
        cases = self._set(_all([domain, formula])).params()
        return cases if cases.is_empty() else cases.gist(self._set(domain).params()).remove_divs().coalesce()

    def failures(self, statement: Node, test: Node, holds: bool = True) -> Cases:
        """The cases in which a test may come out otherwise than `holds`, just before a statement."""
        point, values = self._places[statement]
        return self._cases(point.domain, self._condition(test, not holds, values))

    def negative(self, access: Access, axis: int) -> Cases:
        return self._cases(access.point.domain, f"{access.indices[axis]} < 0")

    def often_wraps(self, access: Access) -> bool:
        """If it rarely does and its array is written, `settle_signs` excludes those cases."""
        return not all(self.is_rare(self.negative(access, axis)) for axis in range(len(access.indices)))

    def outside(self, access: Access) -> Cases:
        """The cases in which it may leave its array, if it ran whatever the branches around it say."""
        extents = [self._number(self._body.extent(access.array, n), {}) for n in range(len(access.indices))]
        beyond = [f"{index} < 0 or {index} >= {extent}" for index, extent in zip(access.indices, extents)]
        return self._cases(_all(access.point.ranges), _some(beyond))

    def is_rare(self, cases: Cases) -> bool:
        for n in range(cases.dim(isl.dim_type.param)):
            cases = cases.fix_val(isl.dim_type.param, n, _ORDINARY)
        return cases.is_empty()

    def is_avoidable(self, cases: Cases) -> bool:
        return not self._set(_TRUE).params().is_subset(cases)

    def settle_signs(self) -> None:
        """An index into a written array is either never negative, or may be anything."""
        written = {one.array for one in self.accesses.values() if one.is_write} - self._body.local
        for node, access in self.accesses.items():
            for axis in range(len(access.indices)) if access.array in written else ():
                if self.is_rare(cases := self.negative(access, axis)):
                    self.excluded.append(cases)
                else:
                    indices = (*access.indices[:axis], self._any(), *access.indices[axis + 1 :])
                    self.accesses[node] = access = replace(access, indices=indices)

    def rivals(self, access: Access) -> Iterator[Access]:
        """Those of the same array, if one of the two writes."""
        if access.array not in self._body.local:
            yield from (
                one
                for one in self.accesses.values()
                if one.array == access.array and (one.is_write or access.is_write)
            )

    def may_meet(self, first: Access, second: Access, when: str = _TRUE) -> bool:
        return not self._set(_all([first.point.domain, _meeting(first, second), when])).is_empty()

    def is_overtaken(
        self, first: Access, second: Access, is_outer: Callable[[Node], bool], is_ahead: bool
    ) -> bool:
        """Whether, in lanes, `second` of a later turn may touch an element before `first` does.

        All lanes take each turn of the loops that `is_outer` picks together. Within such a turn, `second`
        either `is_ahead` for all lanes, or not for any later one.
        """
        lane, *inner = _common(first, second)
        outer = [counter for _, counter in takewhile(lambda one: is_outer(one[0]), inner)]
        return self.may_meet(
            first, second, _all([f"{lane[1]} < {_other(lane[1])}", _earlier(outer, is_ahead)])
        )

    def stays_within(self, access: Access, known: Access) -> bool:
        """Whether a turn touches no element by one access that it does not touch by the other."""
        kept = [f"at{n}" for n in range(len(access.indices))]
        lane = access.point.loops[0][1].replace("@", "a")
        ours, theirs = (self._set(_touching(one, kept), [*kept, lane]) for one in (access, known))
        return ours.is_subset(theirs)

    def leftovers(self, read: Access) -> Cases:
        """The cases in which a read may see what another turn wrote. Every write must be exact."""
        writes = [*self.rivals(read)]
        lane, kept = read.point.loops[0][1], [f"at{n}" for n in range(len(read.indices))]
        own = re.findall(rf"(?:turn|{_ANY})\d+a", _all([read.point.domain, *read.indices]).replace("@", "a"))
        own = [
            *dict.fromkeys(
                [*own, *(counter.lstrip("-").replace("@", "a") for _, counter in read.point.loops)]
            )
        ]

        exposed = self._set(_touching(read, kept), [*kept, *own])
        for write in writes:
            counters = [counter for _, counter in _common(read, write)[1:]]
            before = _earlier(counters, write.point.position < read.point.position)
            formula = _all([_touching(read, kept), _meeting(read, write), f"{lane} = {_other(lane)}", before])
            exposed = exposed.subtract(self._set(formula, [*kept, *own]))
        seen = exposed.intersect(
            self._set(_other(_some([_touching(one, kept) for one in writes])), [*kept, *own])
        )
        return seen.params().gist(self._set(read.point.ranges[0]).params()).remove_divs().coalesce()

    def entry_tests(self) -> list[Node]:
        """Expressions of which none holds, unless the case is `excluded`."""
        if not self.excluded:
            return []
        spelled = {one: ast.parse(text, mode="eval").body for text, one in self._inputs.items()}
        tests = []
        for part in reduce(operator.or_, self.excluded).coalesce().remove_divs().get_basic_sets():
            clauses = [_clause(one, spelled) for one in part.get_constraints()] or [name("True")]
            tests.append(ast.BoolOp(ast.And(), clauses) if clauses[1:] else clauses[0])
        return tests


def _clause(constraint: Any, spelled: dict[str, Node]) -> Node:
    sides = [Sum(0, {}), Sum(0, {})]
    for key, value in constraint.get_coefficients_by_name().items():
        factor = value.to_python()
        term = Sum(1, {}) if key == 1 else Sum(0, {key: (1, spelled[key])})
        sides[factor < 0] = sides[factor < 0].plus(term, abs(factor))
    if constraint.is_equality():
        return ast.Compare(sides[0].node, [ast.Eq()], [sides[1].node])
    if sides[1].constant:
        return ast.Compare(sides[1].plus(Sum(-1, {})).node, [ast.Lt()], [sides[0].node])
    return ast.Compare(sides[1].node, [ast.LtE()], [sides[0].node])


def _all(parts: Sequence[str]) -> str:
    return " and ".join(f"({one})" for one in parts) or _TRUE


def _some(parts: Sequence[str]) -> str:
    return " or ".join(f"({one})" for one in parts) or _FALSE


def _other(formula: str) -> str:
    return formula.replace("@", "b")


def _common(first: Access, second: Access) -> list[tuple[Node, str]]:
    return [one for one, other in zip(first.point.loops, second.point.loops) if one == other]


def _touching(access: Access, element: Sequence[str]) -> str:
    return _all([access.point.domain, *(f"{a} = {b}" for a, b in zip(element, access.indices))])


def _meeting(first: Access, second: Access) -> str:
    """The second access, in the other turn, touches the element of the first."""
    same = [f"{ours} = {_other(theirs)}" for ours, theirs in zip(first.indices, second.indices)]
    return _all([_other(second.point.domain), *same])


def _earlier(counters: Sequence[str], at_a_tie: bool) -> str:
    """The other turn's counters come first in the order of a dictionary."""
    equal = [f"{_other(one)} = {one}" for one in counters]
    ways = [_all([*equal[:n], f"{_other(one)} < {one}"]) for n, one in enumerate(counters)]
    return _some([*ways, *[_all(equal)] * at_a_tie])
