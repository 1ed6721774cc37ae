"""A loop in its function: what surrounds it, and which variables are set before it and read after it."""

import ast
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function
from layoutevo.handover.operations import ALLOCATORS
from layoutevo.handover.signs import assigned_names
from layoutevo.rewriting.loops.syntax import (
    Block,
    Node,
    blocks_of,
    expressions_of,
    found,
    is_store,
    jumps_in,
    names_in,
)

_OWN_SCOPES = ast.FunctionDef | ast.Lambda | ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp
_EXITS = ast.Return | ast.Raise | ast.Assert
_UNFOLLOWED = ast.Try | ast.With | ast.Match | ast.Yield | ast.Nonlocal | ast.Global | ast.Delete
# They change what a statement means. Under `fastmath` the bits depend on what the compiler sees together.
_OPTIONS_IN_THE_WAY = ("fastmath", "boundscheck", "debug", "forceobj")


def loops_of(function: Function) -> list[ast.For]:
    """In the order of the text. A rewrite names its loop by the position here."""
    inner = {one for scope in found(function.node.body, _OWN_SCOPES) for one in found(scope, ast.For)}
    return [one for one in found(function.node.body, ast.For) if one not in inner]


def refuse_options(dispatcher: Any, line: str) -> None:
    name = dispatcher.py_func.__name__
    for option in _OPTIONS_IN_THE_WAY:
        if dispatcher.targetoptions.get(option):
            raise NoEdit(f"{name} has {option}, under which other loops may answer otherwise", line)
    if dispatcher.locals:
        raise NoEdit(f"{name} declares the types of its variables", line)


class Nest:
    """`callers` are the dispatchers through which the kernel reaches this one. Raises `NoEdit`."""

    def __init__(self, function: Function, loop: ast.For, callers: Sequence[Any] = ()) -> None:
        self.function, self.loop, self.line = function, loop, function.line_of(loop)
        self._callers = callers
        for one in (*callers, function.dispatcher):  # numba hands a caller's options down
            refuse_options(one, self.line)
        if unfollowed := found(function.node.body, _UNFOLLOWED):
            raise function.obstacle(unfollowed[0], "the flow of its function cannot be followed")
        if isinstance(function.source.parents[function.node], ast.ClassDef):
            raise NoEdit(f"{function.name} is a method", self.line)
        if loop.orelse or not function.source.has_its_own_lines(loop) or loop.body[0].lineno == loop.lineno:
            raise NoEdit("the loop has an `else`, or shares a line", self.line)
        if not self.threaded and any(map(self._is_prange, found(loop, ast.For))):
            raise NoEdit("the loop holds a parallel one", self.line)
        is_usual = function.dispatcher.targetoptions.get("parallel") is True
        if self.threaded and (
            not is_usual or jumps_in(self.threaded.body, ast.Break) or found(self.threaded, _EXITS)
        ):
            raise NoEdit("numba may not run this prange on threads", function.line_of(self.threaded))

    def _is_prange(self, node: Node) -> bool:
        is_call = isinstance(node, ast.For) and isinstance(node.iter, ast.Call)
        return (
            is_call and self.function.is_parallel and self.function.standard_name(node.iter.func) == "prange"
        )

    def _outwards(self) -> Iterator[tuple[Node, Block, Block]]:
        """Each statement around the loop, with what comes before and after in the block that leads there."""
        node: Node = self.loop
        while node is not self.function.node:
            parent = self.function.source.parents[node]
            block = next(one for one in blocks_of(parent) if node in one)
            yield parent, block[: block.index(node)], block[block.index(node) + 1 :]
            node = parent

    @cached_property
    def threaded(self) -> Node:
        """The loop whose turns go to threads, if it is this one or lies around it."""
        loops = [self.loop, *(parent for parent, _, _ in self._outwards())]
        return next((one for one in reversed(loops) if self._is_prange(one)), None)

    @property
    def is_parallel(self) -> bool:
        return self.threaded is self.loop

    def is_ours_alone(self, array: str) -> bool:
        """Whether no other thread can be writing to a part of an array while the loop runs."""
        if not self.threaded and not self._may_run_beside_itself:
            return True
        return not self.is_parallel and self._is_made_in(self.threaded or self.function.node, array)

    def is_split_along(self, array: str, indices: Sequence[Node]) -> bool:
        """Whether other threads are only the function's own, which all keep to their counter on some axis."""
        if not self.threaded or (
            self._may_run_beside_itself and not self._is_made_in(self.function.node, array)
        ):
            return False
        counter, parents = ast.unparse(self.threaded.target), self.function.source.parents
        uses = [parents[one] for one in found(self.threaded, ast.Name) if one.id == array]
        rows = [
            getattr(one.slice, "elts", [one.slice]) if isinstance(one, ast.Subscript) else [] for one in uses
        ]
        axes = [axis for axis, index in enumerate(indices) if getattr(index, "id", "") == counter]
        return any(
            all([*map(ast.unparse, row[axis : axis + 1])] == [counter] for row in rows) for axis in axes
        )

    @property
    def _may_run_beside_itself(self) -> bool:
        is_called_on_threads = any(one.targetoptions.get("parallel") for one in self._callers)
        dispatchers = (*self._callers, self.function.dispatcher)
        return is_called_on_threads or any(one.targetoptions.get("nogil") for one in dispatchers)

    def _is_made_in(self, home: Node, array: str) -> bool:
        stores = [one for one in found(self.function.node, ast.Name) if one.id == array and is_store(one)]
        match [self.function.source.parents[one] for one in stores]:
            case [ast.Assign(value=ast.Call(func=ast.Attribute(attr=allocator))) as made]:
                is_new = allocator.removesuffix("_like") in ALLOCATORS.values()
                return is_new and made in found(home, ast.Assign) and array not in self.function.parameters
        return False

    @cached_property
    def set_before(self) -> set[str]:
        """The variables that surely have a value where the loop starts."""
        names = {*self.function.parameters}
        for parent, before, _ in self._outwards():
            names |= _surely_set(before) | assigned_names([getattr(parent, "target", ast.Pass())])
        return names

    @cached_property
    def read_after(self) -> set[str]:
        """The variables whose values at the end of the loop may be read outside it."""
        names = names_in(found(self.function.node.body, _OWN_SCOPES))
        has_jumps = found(self.function.node.body, ast.Break | ast.Continue)
        later = set[str]()
        for parent, _, after in self._outwards():
            names |= read_first(after) - later
            later |= set() if has_jumps else _surely_set(after)
            if isinstance(parent, ast.For | ast.While):
                counters = assigned_names([getattr(parent, "target", ast.Pass())])
                names |= (read_first(parent.body) - counters) | read_first(parent.orelse)
                names |= names_in(parent.test) if isinstance(parent, ast.While) else set()
        return names


def _surely_set(block: Block) -> set[str]:
    names = set[str]()
    for statement in block:
        if isinstance(statement, ast.Assign):
            names |= assigned_names(statement.targets)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            names |= assigned_names([statement.target])
        elif isinstance(statement, ast.If):
            names |= _surely_set(statement.body) & _surely_set(statement.orelse)
    return names


def read_first(block: Block) -> set[str]:
    """The variables that it may read before it sets them."""
    read, done = set[str](), set[str]()
    for statement in block:
        names = found(expressions_of(statement), ast.Name)
        now = {one.id for one in names if not is_store(one) or isinstance(statement, ast.AugAssign)}
        for inner in blocks_of(statement):
            is_counted = isinstance(statement, ast.For) and inner is statement.body
            now |= read_first(inner) - assigned_names([statement.target] if is_counted else [])
        read |= now - done
        done |= _surely_set([statement])
    return read
