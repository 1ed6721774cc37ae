"""The scalars of a loop: which assignments reach which uses, and the types that numba gives them."""

import ast
import operator
from collections import defaultdict
from contextlib import suppress
from functools import reduce
from typing import Any

from numba import types
from numba.core.errors import NumbaError
from numba.core.registry import cpu_target

from layoutevo.rewriting.loops.body import NUMBERS, Body, Input, is_signed
from layoutevo.rewriting.loops.syntax import (
    Block,
    Check,
    Like,
    Node,
    Sum,
    expressions_of,
    found,
    integer_of,
    is_store,
    name,
    names_in,
    walk,
)

_OPERATORS: dict[type, Any] = {
    getattr(ast, node): getattr(operator, function)
    for node, function in zip(
        "Add Sub Mult Div FloorDiv Mod Pow LShift RShift BitAnd BitOr BitXor USub UAdd Invert".split(),  # noqa: SIM905
        "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor neg pos invert".split(),  # noqa: SIM905
    )
}
_CONSTANTS = {bool: types.boolean, int: types.int64, float: types.float64, complex: types.complex128}
Reaching = dict[str, frozenset[Node]]
"""The targets that may have set each variable last."""


class Variables:
    """It renames the body's scalars, so that a name's assignments all meet in some use. Raises `NoEdit`.

    `shared` are those that pass from one turn to the next, or out of the loop. `kinds` has the type of each
    expression, and `storage` the type that holds all values of a variable.
    """

    def __init__(self, body: Body) -> None:
        self.body = body
        self._reaching: dict[Node, frozenset[Node]] = defaultdict(frozenset)
        targets = [one for one in found(body.loop, ast.Name) if is_store(one)]
        scalars = names_in(body.loop) - body.fixed.keys() - body.arrays.keys()
        entry = {variable: name(variable) for variable in sorted(scalars)}
        at_end = self._flow([body.loop], {variable: frozenset([one]) for variable, one in entry.items()}, [])
        for variable in sorted(scalars & body.nest.read_after):
            self._reaching[name(variable)] = (at_end or {})[variable]
        self._separate([*entry.values(), *targets], {*entry.values()})
        used = frozenset[Node]().union(*self._reaching.values())
        self.shared = {one.id for one in entry.values() if one in used}
        self.targets: dict[str, list[Node]] = defaultdict(list)
        for target in targets:
            self.targets[target.id].append(target)
        self.counters = {loop.target.id for loop in found(body.loop, ast.For)}
        for loop in found(body.loop, ast.For):
            own = {*walk(loop.body)}
            users = {use for use, sources in self._reaching.items() if loop.target in sources}
            if not users <= own or any(len(self._reaching[use]) > 1 for use in users):
                raise body.refusal(f"the counter {loop.target.id} is used after its loop", loop)
        self.kinds: dict[Node, Any] = {}
        for variable in sorted(self.shared):
            body.inputs[variable] = Input(variable, body.kind_before(variable))
            self.kinds[entry[variable]] = body.inputs[variable].kind
            self.targets[variable].append(entry[variable])
        self._infer()
        self.storage = {variable: self._unified(own) for variable, own in self.targets.items()}
        self.definitions = self._steady_definitions()
        self._refuse_unsure_types()

    def _flow(self, block: Block, state: Reaching | None, breaks: list[Reaching | None]) -> Reaching | None:
        """What reaches the end of a block, or None if no path does."""
        for statement in block:
            if state is None:
                raise self.body.refusal("a statement is never reached", statement)
            if not isinstance(statement, ast.While):
                self._note_uses(statement, state)
            match statement:
                case ast.Assign(targets=[ast.Name(id=variable) as target]):
                    state = state | {variable: frozenset([target])}
                case ast.If():
                    state = _joined(
                        [self._flow(one, state, breaks) for one in (statement.body, statement.orelse)]
                    )
                case ast.For() | ast.While():
                    state = self._loop(statement, state)
                case ast.Break():
                    breaks.append(state)
                    state = None
                case Check(test=ast.Constant(value=True)):
                    state = None
        return state

    def _loop(self, loop: Node, state: Reaching) -> Reaching | None:
        counter = {} if isinstance(loop, ast.While) else {loop.target.id: frozenset([loop.target])}
        head, breaks = None, list[Reaching | None]()
        while head != (head := state):
            state = _joined([state, self._flow(loop.body, state | counter, breaks)]) or state
        if isinstance(loop, ast.While):
            self._note_uses(loop, state)
        return _joined(breaks if isinstance(getattr(loop, "test", None), ast.Constant) else [state, *breaks])

    def _note_uses(self, statement: Node, state: Reaching) -> None:
        parts = getattr(statement, "shape", None) or expressions_of(statement)
        for use in found(parts, ast.Name):
            if not is_store(use) and use.id in state:
                self._reaching[use] |= state[use.id]

    def _separate(self, targets: list[Node], entry: set[Node]) -> None:
        groups = {target: {target} for target in targets}
        for sources in self._reaching.values():
            merged = {one for source in sources for one in groups[source]}
            groups |= dict.fromkeys(merged, merged)
        counters = {loop.target for loop in found(self.body.loop, ast.For)}
        others = {one.id for one in targets if one not in counters and one not in entry}
        used = {one for sources in self._reaching.values() for one in sources}
        taken, new = set[str](), dict[Node, str]()
        for target in (one for one in targets if one not in entry or one in used):
            # Loops that count alike may share a name, since no statement ever leaves its loop.
            is_plain_counter = target in counters and target.id not in others and self._counts_alike(target)
            if target not in new:
                text = target.id if target.id not in taken or is_plain_counter else self.body.fresh(target.id)
                new |= dict.fromkeys(groups[target], text)
                taken.add(text)
        for use, sources in self._reaching.items():
            use.id = new[next(iter(sources))]
        for target, text in new.items():
            target.id = text

    def _counts_alike(self, counter: Node) -> bool:
        """Whether no loop with this counter can take other turns in one lane than in another."""
        loops = [one for one in found(self.body.loop, ast.For) if one.target.id == counter.id]
        top = self.body.loop.body
        return all(one in top and self.body.is_fixed(one.iter) and not found(one, ast.Break) for one in loops)

    def _unified(self, targets: Any) -> Any:
        known = sorted({self.kinds[one] for one in targets if self.kinds.get(one)}, key=str)
        return cpu_target.typing_context.unify_types(*known) if known else None

    def _infer(self) -> None:
        statements, before = found(self.body.statements, ast.stmt), None
        while before != (before := {**self.kinds}):
            for statement in statements:
                self._statement = statement
                for part in getattr(statement, "shape", None) or expressions_of(statement):
                    self._kind(part)
                if isinstance(statement, ast.For):
                    self.kinds[statement.target] = types.intp
                elif isinstance(statement, ast.Assign) and isinstance(
                    target := statement.targets[0], ast.Name
                ):
                    self.kinds[target] = self._unified([target, statement.value])
        for statement in statements:
            parts = getattr(statement, "shape", None) or expressions_of(statement)
            counts = getattr(statement, "shape", None) or getattr(
                getattr(statement, "iter", None), "elts", []
            )
            indices = [index for one in found(parts, ast.Subscript) for index in one.slice.elts]
            if (
                not all(
                    isinstance(self.kinds.get(one), NUMBERS)
                    for one in parts
                    if not isinstance(one, ast.Tuple)
                )
                or not all(isinstance(self.kinds.get(one), types.Integer) for one in indices)
                or not all(is_signed(self.kinds.get(one)) for one in counts)
            ):
                raise self.body.refusal("a statement has types that lanes do not take", statement)

    def _kind(self, node: Node) -> Any:
        if not (isinstance(node, ast.Name) and is_store(node)):
            parts = [self._kind(one) for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr)]
            self.kinds[node] = self._combined(node, parts) if all(parts) else None
            if getattr(node, "is_reduced", False) and self.kinds[node] in {
                *types.integer_domain,
                types.boolean,
            }:
                raise self.body.refusal("a slice of integers is reduced", self._statement)
        return self.kinds.get(node)

    def _combined(self, node: Node, parts: list[Any]) -> Any:
        match node:
            case ast.Constant(value=value):
                return None if isinstance(value, int) and value >> 63 else _CONSTANTS[type(value)]
            case ast.Name(id=text):
                return (
                    self.body.fixed.get(text)
                    or self.body.arrays.get(text)
                    or self._unified(self._reaching[node])
                )
            case ast.Subscript():
                return parts[0].dtype
            case ast.Tuple() | ast.Compare() | ast.UnaryOp(op=ast.Not()):
                return types.boolean
            case ast.Attribute():
                return getattr(parts[0], "underlying_float", parts[0])
            case ast.BoolOp() | ast.IfExp():
                return cpu_target.typing_context.unify_types(*parts[isinstance(node, ast.IfExp) :])
            case Like(model=model):
                return self.kinds.get(model)
        function, operands = (
            (parts[0], parts[1:]) if isinstance(node, ast.Call) else (_OPERATORS[type(node.op)], parts)
        )
        kind = _resolved(function, operands)
        if marks := getattr(node, "of_arrays", None):
            whole = _resolved(
                function, [types.Array(k, 1, "C") if mark else k for k, mark in zip(operands, marks)]
            )
            is_complex_division = (
                isinstance(getattr(node, "op", None), ast.Div) and kind in types.complex_domain
            )
            if getattr(whole, "dtype", None) != kind or is_complex_division:
                raise self.body.refusal(
                    "an array expression rounds otherwise than its elements", self._statement
                )
        return kind

    def _steady_definitions(self) -> dict[str, Node]:
        """The variables whose one assignment gives the same value wherever they are used."""
        once = {variable for variable, own in self.targets.items() if len(own) == 1} | self.counters
        return {
            one.targets[0].id: one.value
            for one in found(self.body.loop, ast.Assign)
            if getattr(one.targets[0], "id", "") in once
            and names_in(one.value) <= once | self.body.fixed.keys()
        }

    def roots(self, node: Node) -> set[str]:
        """The names in an expression, with those that have `definitions` followed to the end."""
        inner = [
            self.roots(self.definitions[one]) if one in self.definitions else {one} for one in names_in(node)
        ]
        return reduce(operator.or_, inner, set())

    def sum_of(self, node: Node) -> Sum:
        """In terms of the lane's counter, where that shows."""
        moving = {
            variable: value
            for variable, value in self.definitions.items()
            if self.body.lane in self.roots(value) and self.is_whole_number(value)
        }
        return Sum.of(node, moving)

    def is_whole_number(self, node: Node) -> bool:
        """Whether arithmetic on it is that of the integers."""
        parts = [one for one in found(node, ast.expr) if isinstance(self.kinds.get(one), NUMBERS)]
        return all(is_signed(self.kinds[one]) for one in parts)

    def read_as(self, use: Node) -> Any:
        """The type that a use of a variable has, which must come back exactly from the variable's storage."""
        kind, storage = self.kinds[use], self.storage[use.id]
        values = [
            one.value for one in found(self.body.loop, ast.Assign) if one.targets[0] in self._reaching[use]
        ]
        is_wide = isinstance(kind, types.Integer) and kind.bitwidth > 32 and kind != storage
        is_small = all(abs(integer_of(one) or 0) < 2**24 and integer_of(one) is not None for one in values)
        # Python tests a `while` at its end again, with the types that the variables have there.
        is_tested = any(use in found(one.test, ast.Name) for one in found(self.body.loop, ast.While))
        is_mixed = len({self.kinds[one] for one in self._reaching[use]}) > 1
        if (
            (is_wide and not is_small)
            or (is_tested and is_mixed)
            or (kind != storage and storage in types.complex_domain)
        ):
            raise self.body.refusal(f"{use.id} changes its type", self.body.loop)
        return kind

    def _refuse_unsure_types(self) -> None:
        """numba drops a branch whose test it knows, and that branch's types with it."""

        def may_be_known(test: Node) -> bool:
            if isinstance(test, ast.BoolOp | ast.UnaryOp):
                return any(map(may_be_known, getattr(test, "values", None) or [test.operand]))  # type: ignore[union-attr]
            return self.roots(test) <= self.body.fixed.keys()

        mixed = [own for own in self.targets.values() if len({self.kinds[one] for one in own}) > 1]
        for choice in found(self.body.loop, ast.If | ast.IfExp):
            if not may_be_known(choice.test):
                continue
            if isinstance(choice, ast.IfExp):
                is_unsure = self.kinds[choice.body] != self.kinds[choice.orelse]
            else:
                branches = [{*walk(one)} for one in (choice.body, choice.orelse)]
                is_unsure = any(inner & {*own} and {*own} - inner for own in mixed for inner in branches)
            if is_unsure:
                raise self.body.refusal("a variable's type depends on a branch that numba may drop", choice)
        for use in (one for one in self._reaching if one.id in self.shared and one in self.kinds):
            if self.kinds[use] != self.storage[use.id]:
                raise self.body.refusal(f"{use.id} changes its type", self.body.loop)


def _joined(states: list[Reaching | None]) -> Reaching | None:
    live = [one for one in states if one is not None]
    return {key: frozenset().union(*(one[key] for one in live)) for key in live[0]} if live else None


def _resolved(function: Any, operands: list[Any]) -> Any:
    with suppress(NumbaError):
        signature = cpu_target.typing_context.resolve_function_type(function, (*operands,), {})
        return signature and types.unliteral(signature.return_type)
    return None
