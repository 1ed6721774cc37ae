"""Reading the statements of a loop, with its helpers inlined and its `continue`s made into branches."""

import ast
import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from numba import types

from layoutevo.handover.functions import Function, Sources
from layoutevo.handover.signs import assigned_names
from layoutevo.rewriting.loops import slices
from layoutevo.rewriting.loops.body import Body, Input, Kinds
from layoutevo.rewriting.loops.expressions import UNSURE, Expressions, Value
from layoutevo.rewriting.loops.nest import Nest, refuse_options
from layoutevo.rewriting.loops.slices import Array, Computed, View
from layoutevo.rewriting.loops.syntax import (
    Block,
    Check,
    Node,
    Require,
    Swap,
    assign,
    blocks_of,
    compare,
    counting,
    found,
    integer_of,
    jumps_in,
    name,
    names_in,
    number,
    stored_arrays,
)

_RETURNED = "returned value"  # no variable can have this name
_DEEPEST = 4  # helpers within helpers, which also ends a recursion
Turns = tuple[Node, Node, Node, Callable[[Node], Value]]
"""The start, stop and step of a counter, and the item that goes with it."""


def read(nest: Nest, kinds: Kinds, sources: Sources) -> Body:
    """Raises `NoEdit`."""
    body = Body(nest, kinds)
    reader = _Reader(body, nest.function, {}, sources, [], 0)
    reader.statement(nest.loop)
    if any(not isinstance(one, Check | Require) or not body.is_fixed(one) for one in body.statements[:-1]):
        raise body.refusal("the range of the loop is computed in several steps", body.loop)
    if integer_of(body.loop.iter.elts[2]) != 1:
        raise body.refusal("the loop does not count up by one", body.loop)
    if leaving := jumps_in(body.loop.body, ast.Break):
        raise body.refusal("a turn may end the loop", leaving[0])
    for value, line in reader.named:
        if changed := value.sources & stored_arrays(body.statements):
            body.line = line
            raise body.refusal(f"an expression of {min(changed)} is kept while the loop writes to it")
    scalars = {one.id for one in found(body.statements, ast.Name)} - reader.values.keys()
    if kept := (assigned_names([nest.loop]) & nest.read_after) - scalars - body.arrays.keys():
        raise body.refusal(f"{min(kept)} is used after the loop", body.loop)
    return body


def _ends(block: Block) -> bool:
    match block[-1:]:
        case [ast.If(body=body, orelse=orelse)]:
            return _ends(body) and _ends(orelse)
    return bool(block) and isinstance(block[-1], ast.Continue | ast.Return | ast.Break | ast.Raise)


def _rebound(block: Block) -> set[str]:
    """`+=` leaves an array the same array."""
    targets = [
        getattr(one, "targets", None) or [one.target]
        for one in found(block, ast.Assign | ast.AnnAssign | ast.For)
    ]
    return assigned_names([target for each in targets for target in each])


class _Reader(Expressions):
    """`named` gathers the array expressions that variables hold, each with its line."""

    def __init__(
        self,
        body: Body,
        function: Function,
        values: dict[str, Value],
        sources: Sources,
        named: list[tuple[Computed, str]],
        depth: int,
    ) -> None:
        super().__init__(body, function, values)
        self._sources, self.named, self._depth = sources, named, depth
        self._code = function.node.body if self.is_helper else [body.nest.loop]
        self._names: dict[str, str] = {}
        self._older = {*body.arrays}
        self._walked: set[str] = set()

    def _own(self, variable: str) -> str:
        """A helper's variables get names that the loop does not use."""
        if self.is_helper and variable not in self._names:
            self._names[variable] = self.body.fresh(
                variable.replace(_RETURNED, self.function.name + "_value")
            )
        return self._names.get(variable, variable)

    def variable(self, variable: str) -> Value:
        if variable in self.values:
            if (value := self.values[variable]) is UNSURE:
                raise self.body.refusal(f"{variable} stands for several arrays")
            return deepcopy(value) if isinstance(value, ast.expr) else value
        if self.is_helper or variable in _rebound(self._code):
            return name(self._own(variable))
        kind = self.body.kind_before(variable)
        is_changed = variable in assigned_names(self._code) and not isinstance(kind, types.Array)
        return name(variable) if is_changed else self.taken(Input(variable, kind))

    def _block(self, statements: Block, first: Callable[[], None] = lambda: None) -> Block:
        before = {**self.values}
        with self.body.block() as block:
            first()
            for statement in statements:
                self.statement(statement)
        changed = [k for k in {*before, *self.values} if before.get(k, 0) is not self.values.get(k, 0)]
        self.values |= dict.fromkeys(changed, UNSURE)
        return block

    def _without_jumps(self, block: Block, kind: Any) -> Block:
        """What follows a `continue` or a `return` moves into the branches that go on."""
        for n, statement in enumerate(block):
            if isinstance(statement, kind):
                if value := getattr(statement, "value", None):
                    return [*block[:n], ast.copy_location(assign(_RETURNED, value), statement)]
                return block[:n]
            if jumps_in([statement], kind):
                rest, branches = block[n + 1 :], blocks_of(statement)
                going = [one for one in branches if not _ends(one)]
                if going[1:] and assigned_names([statement]) & names_in(rest):
                    raise self.function.obstacle(statement, "several paths around a jump set one variable")
                new = [self._without_jumps(one if _ends(one) else one + rest, kind) for one in branches]
                return [*block[:n], ast.copy_location(ast.If(statement.test, *new), statement)]
        return block

    def statement(self, node: Node) -> None:
        self.body.line, self._statement = self.function.line_of(node), node
        match node:
            case ast.Assign(targets=[ast.Tuple()]) if pair := self._swapped(node):
                self.body.add(Swap(pair))
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                self._bind(target, self.value(value))
            case ast.Assign(targets=targets, value=value):
                same = self._steady(self.value(value), "value")
                if not isinstance(same, ast.expr) and found(targets, ast.Subscript):
                    raise self.body.refusal("several slices are assigned at once")
                for target in targets:
                    self._bind(target, deepcopy(same) if isinstance(same, ast.expr) else same)
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                self._branch(node)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.While(orelse=[]):
                self._forget(node)
                with self.body.block() as needed:
                    test = self.scalar(node.test)
                if needed:
                    raise self.unknown(node.test, "is a test that takes several steps")
                self.body.add(ast.While(test, self._block(self._without_jumps(node.body, ast.Continue)), []))
            case ast.Break():
                self.body.add(ast.Break())
            case ast.Raise():
                self.body.add(Check(ast.Constant(True), is_urgent=True))
            case ast.Assert(test=test):
                self.body.add(Check(ast.UnaryOp(ast.Not(), self.scalar(test)), is_urgent=True))
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr(value=ast.Call() as call):
                self.value(call)
            case ast.Return():
                raise self.body.refusal("a turn may end the loop")
            case _:
                raise self.unknown(node)

    def _steady(self, value: Value, wanted: str) -> Value:
        if isinstance(value, tuple):
            return tuple(self._steady(one, wanted) for one in value)
        return self.body.steady(value, wanted) if isinstance(value, ast.expr) else value

    def _bind(self, target: Node, value: Value) -> None:
        match target:
            case ast.Name(id=variable):
                if self._own(variable) in self.body.counters:
                    if getattr(value, "id", "") != self._own(variable):
                        raise self.body.refusal(f"the counter {variable} is set within its loop")
                elif isinstance(value, ast.expr):
                    self.values.pop(variable, None)
                    self.body.add(assign(self._own(variable), value))
                else:
                    self._hold(variable, value)
            case ast.Tuple(elts=targets) if isinstance(value, tuple) and len(value) == len(targets):
                are_names = all(isinstance(one, ast.Name) for one in targets)
                set_here = {self._own(one) for one in assigned_names(targets)}
                read_here = names_in([one for one in value[1:] if isinstance(one, ast.expr)])
                is_in_order = are_names and not set_here & read_here and tuple not in map(type, value)
                for one, part in zip(targets, value if is_in_order else self._steady_but_own(targets, value)):
                    self._bind(one, deepcopy(part) if isinstance(part, ast.expr) else part)
            case ast.Subscript() if isinstance(place := self.value(target), ast.Subscript | View):
                if isinstance(place, View) and (isinstance(value, ast.expr) or self.is_an_array(value)):
                    return slices.fill(self.body, place, value)
                if isinstance(place, View) or not isinstance(value, ast.expr):
                    raise self.unknown(target)
                self.body.add(assign(place, value))
            case _:
                raise self.unknown(target)
        return None

    def _steady_but_own(self, targets: list[Node], values: tuple[Value, ...]) -> list[Value]:
        if any(isinstance(one, Array) for one in values) and found(targets, ast.Subscript):
            raise self.body.refusal("several slices are assigned at once")
        return [self._steady(one, f"next_{getattr(t, 'id', 'value')}") for t, one in zip(targets, values)]

    def _hold(self, variable: str, value: Value) -> None:
        self.values[variable] = value = self._steady(value, variable)
        parts = value if isinstance(value, tuple) else (value,)
        self.named += [(one, self.body.line) for one in parts if isinstance(one, Computed)]

    def _swapped(self, node: Node) -> tuple[str, str] | None:
        """The arrays of `a, b = b, a`, if this function made them alike and has no other view of them."""
        names = [
            [getattr(one, "id", "") for one in getattr(side, "elts", ())]
            for side in (node.targets[0], node.value)
        ]
        views = [self.values.get(one) for one in names[0]]
        if len(views) != 2 or names[0] != names[1][::-1] or not all(isinstance(one, View) for one in views):
            return None
        first, second = (one.array for one in views)  # type: ignore[union-attr]
        others = [one for k, one in self.values.items() if k not in names[0]]
        is_shared = any(
            isinstance(one, tuple) or {first, second} & getattr(one, "sources", set()) for one in others
        )
        are_whole = all(getattr(axis, "is_whole", False) for one in views for axis in one.axes)  # type: ignore[union-attr]
        outlines = {(one.text.replace(one.array, "", 1), self.body.arrays[one.array]) for one in views}  # type: ignore[union-attr]
        are_ours = {first, second} <= self.body.local - self._older - self._walked
        return (first, second) if are_ours and are_whole and len(outlines) == 1 and not is_shared else None

    def _update(self, node: ast.AugAssign) -> None:
        old = self.value(node.target)
        # In place, numba divides an array by NumPy's rules, and not by those of its elements.
        if isinstance(old, Computed) or (
            isinstance(old, View) and isinstance(node.op, ast.FloorDiv | ast.Mod)
        ):
            raise self.unknown(node)
        new = self.binary(
            deepcopy(old) if isinstance(old, ast.expr) else old, node.op, self.value(node.value), node
        )
        if isinstance(old, View):
            slices.fill(self.body, old, new)
        elif isinstance(old, ast.Subscript) and isinstance(new, ast.expr):
            self.body.add(assign(old, new))
        else:
            self._bind(node.target, new)

    def _branch(self, node: ast.If) -> None:
        match node.test:
            case ast.Compare(
                ast.Name(id=tested), [ast.Is() | ast.IsNot() as relation], [ast.Constant(None)]
            ) if (
                tested in self.function.parameters and tested not in self.function.assigned
            ):  # numba drops the other branch too
                holds = (self.variable(tested) is None) == isinstance(relation, ast.Is)
                return self._each(node.body if holds else node.orelse)
        test = self.scalar(node.test)
        if len(node.body) == 1 and isinstance(node.body[0], ast.Raise):
            self.body.add(Check(test, is_urgent=True))
            return self._each(node.orelse)
        before = {**self.values}
        body = self._block(node.body)
        after, self.values = self.values, before
        self.body.add(ast.If(test, body, self._block(node.orelse)))
        self.values |= {variable: UNSURE for variable, value in after.items() if value is UNSURE}
        return None

    def _each(self, statements: Block) -> None:
        for statement in statements:
            self.statement(statement)

    def _forget(self, loop: Node) -> None:
        """A view that a turn replaces is not known in the next one."""
        swaps = [one for one in found(loop, ast.Assign) if self._swapped(one)]
        others = [one for one in found(loop, ast.Assign | ast.AnnAssign | ast.For) if one not in swaps]
        targets = [t for one in others for t in getattr(one, "targets", None) or [one.target]]
        updated = {getattr(one.target, "id", "") for one in found(loop, ast.AugAssign)}
        replaced = assigned_names(targets) | {k for k in updated if not isinstance(self.values.get(k), View)}
        self.values |= dict.fromkeys(replaced & self.values.keys(), UNSURE)

    def _for(self, node: ast.For) -> None:
        start, stop, step, item = self._turns(node.iter)
        self._forget(node)
        way = self.function.standard_name(node.iter.func) if isinstance(node.iter, ast.Call) else ""
        is_enumerated = way == "enumerate" and integer_of(start) == 0 and integer_of(step) == 1
        own = getattr(node.target, "elts", [None])[0] if is_enumerated else node.target
        is_own = isinstance(own, ast.Name) and (is_enumerated or way in ("range", "prange"))
        counter = self._own(own.id) if is_own else self.body.fresh("turn")  # type: ignore[union-attr]
        if counter in self.body.counters:
            raise self.body.refusal(f"the counter {counter} is set within its loop")
        self.values.pop(getattr(own, "id", "") if is_own else "", None)
        self.body.counters.append(counter)
        statements = self._without_jumps(node.body, ast.Continue)
        inner = self._block(statements, lambda: self._bind(node.target, item(name(counter))))
        self.body.counters.pop()
        self.body.add(counting(counter, start, stop, step, inner))

    def _turns(self, node: Node) -> Turns:
        is_call = isinstance(node, ast.Call) and not node.keywords
        match self.function.standard_name(node.func) if is_call else "", getattr(node, "args", ()):
            case "range" | "prange", [_, *more] if len(more) < 3:
                bounds = [*map(self.scalar, node.args)]
                start, stop, step = [*[number(0)] * (not more), *bounds, number(1)][:3]
                if not integer_of(step):
                    self.body.add(Require(compare(step, ast.Gt, number(0))))
                return start, stop, step, lambda counter: counter
            case "enumerate" | "zip" as way, [_, *more] if way == "zip" or not more:
                walks = [*map(self._turns, node.args)]
                if any(integer_of(one[0]) != 0 or integer_of(one[2]) != 1 for one in walks):
                    raise self.unknown(node)
                stop = self.body.call("min", min, *(one[1] for one in walks)) if more else walks[0][1]
                items = [*[lambda counter: counter] * (way == "enumerate"), *(one[3] for one in walks)]
                return number(0), stop, number(1), lambda counter: tuple(item(counter) for item in items)
        if not isinstance(view := self.value(node), View):
            raise self.unknown(node)
        self._walked.add(view.array)
        return (
            number(0),
            view.cuts[0].length,
            number(1),
            lambda counter: slices.indexed(self.body, view, [counter]),
        )

    def inlined(self, call: ast.Call, helper: Any) -> Value:
        line, function = self.body.line, Function(helper, self._sources)
        refuse_options(helper, line)
        if function.is_parallel or self._depth >= _DEEPEST or function.declared[1:]:
            raise self.unknown(call, "calls a parallel function, itself, or one with several signatures")
        reader = _Reader(self.body, function, {}, self._sources, self.named, self._depth + 1)
        if helper.targetoptions.get("inline", "never") != "never":  # it is compiled as a part of its caller
            reader.is_parallel, reader.raises = self.is_parallel, self.raises
        for n, (parameter, value) in enumerate(self._arguments(call, function).items()):
            if function.declared and isinstance(value, ast.expr):
                value = self.body.held(self.body.cast(function.declared[0].args[n], value), parameter)
            if isinstance(value, ast.expr) and parameter in function.assigned:
                self.body.add(assign(reader._own(parameter), value))
            else:
                reader._hold(parameter, value)
        start, statements = len(self.body.statements), reader._without_jumps(function.node.body, ast.Return)
        reader._each(statements)
        self.body.line = line
        is_alone = getattr(self._statement, "value", None) is call and not isinstance(
            self._statement, ast.AugAssign
        )
        if stored_arrays(self.body.statements[start:]) - (self.body.local - reader._older) and not is_alone:
            raise self.unknown(call, "writes to an array in the middle of an expression")
        if _RETURNED not in assigned_names(statements):
            return None
        value = reader.variable(_RETURNED)
        is_cast = function.declared and isinstance(value, ast.expr)
        return self.body.cast(function.declared[0].return_type, value) if is_cast else value

    def _arguments(self, call: ast.Call, helper: Function) -> dict[str, Value]:
        signature = inspect.signature(helper.dispatcher.py_func)
        if found(call, ast.Starred) or signature.parameters.keys() != helper.parameters.keys():
            raise self.unknown(call, "has starred arguments")
        bound = signature.bind(*call.args, **{str(one.arg): one.value for one in call.keywords}).arguments
        written = helper.node.args
        defaults = dict(
            zip([one.arg for one in (*written.posonlyargs, *written.args)][::-1], written.defaults[::-1])
        )
        if any(
            one not in bound and (one not in defaults or names_in(defaults[one])) for one in helper.parameters
        ):
            raise self.unknown(call, "leaves out an argument whose default is no plain number")
        return {one: self.value(bound.get(one) or defaults[one]) for one in helper.parameters}
