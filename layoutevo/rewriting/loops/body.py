"""A loop once it is read: its statements, and the type of each name that no turn changes."""

import ast
import builtins
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.core.registry import cpu_target

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import free_name
from layoutevo.rewriting.loops.nest import Nest
from layoutevo.rewriting.loops.syntax import Block, Node, assign, found, name, names_in, number

Kinds = Callable[[str], Any]
"""Gives the numba type that a variable, or a field of one, has where the loop starts, or None."""

NUMBERS = types.Integer | types.Float | types.Complex | types.Boolean
_OWN_WORDS = (
    "fits",
    "start",
    "stop",
    "width",
    "first",
    "count",
    "lane",
    "failed",
    "threads",
    "thread",
    "share",
    "since",
    "until",
)
_WRAPPED = {"class": types.NumberClass, "dtype": types.DType}


@dataclass(frozen=True)
class Input:
    """A value from outside the loop, as the loop's function spells it. A global need not be passed."""

    text: str
    kind: Any
    is_global: bool = False


def spelled(kind: Any) -> str:
    """As `has_types` spells a type. An array's order is left out."""
    return f"{kind.dtype}[{kind.ndim}]" if isinstance(kind, types.Array) else str(types.unliteral(kind))


def kind_from(text: str) -> Any:
    """The type that is spelled so, or None for one that lanes cannot take.

    >>> [spelled(kind_from(text)) for text in ("float32[2]", "UniTuple(int64 x 8)", "class(float32)")]
    ['float32[2]', 'UniTuple(int64 x 8)', 'class(float32)']
    """
    if text == "none":
        return types.none
    match = re.fullmatch(r"(?:(UniTuple|class|dtype)\()?(\w+)(?:\[([1-9])\]([CFA])?| x (\d+)\)|\))?", text)
    inner = match and getattr(types, "boolean" if match[2] == "bool" else match[2], None)
    if not match or not isinstance(inner, NUMBERS):
        return None
    if match[3]:
        return types.Array(inner, int(match[3]), match[4] or "A")
    if match[1] == "UniTuple":
        return types.UniTuple(inner, int(match[5]))
    return _WRAPPED[match[1]](inner) if match[1] else inner


class Body:
    """`statements` end with the loop. `fixed` has the types of the names that are the same in every turn.

    `arrays` has the type of every array or tuple, `local` those that belong to one turn, and `ordered`
    those whose order in memory decides the order of a sum. `callees` says what a function's name means,
    and `words` has the names of the variables that the lanes add.
    """

    def __init__(self, nest: Nest, kinds: Kinds) -> None:
        self.nest, self.kinds, self.line = nest, kinds, nest.line
        self.np, self.numpy_import = nest.function.source.name_for("numpy", short="np")
        self._taken = {*nest.function.words, *nest.function.scope, *dir(builtins), self.np}
        self.words = {one: self.fresh(one) for one in _OWN_WORDS}
        self.statements: Block = []
        self._outermost = self.statements
        self.inputs: dict[str, Input] = {}
        self.fixed: dict[str, Any] = {}
        self.callees: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        self.local: set[str] = set()
        self.ordered: set[str] = set()
        self.extents: set[str] = set()
        self._held: set[str] = set()
        self.counters: list[str] = []  # of the loops around the statement that is being read

    @property
    def loop(self) -> Node:
        return self._outermost[-1]

    @property
    def lane(self) -> str:
        return self.loop.target.id

    def refusal(self, reason: str, at: Node = None) -> NoEdit:
        return NoEdit(reason, getattr(at, "line", self.line))

    def fresh(self, wanted: str) -> str:
        self._taken.add(new := free_name(re.sub(r"\W+", "_", wanted).strip("_"), self._taken))
        return new

    def add(self, statement: Node) -> None:
        statement.line = self.line
        self.statements.append(statement)

    @contextmanager
    def block(self) -> Iterator[Block]:
        """Takes the statements that are added meanwhile."""
        outer, line, self.statements = self.statements, self.line, []
        yield self.statements
        self.statements, self.line = outer, line

    def held(self, value: Node, wanted: str) -> Node:
        """A new variable with this value."""
        self.add(assign(variable := self.fresh(wanted), value))
        self._held.add(variable)
        return name(variable)

    def steady(self, value: Node, wanted: str) -> Node:
        """An expression that keeps this value through the statements that follow."""
        is_steady = names_in(value) <= {*self.fixed, *self.counters, *self._held} and not found(
            value, ast.Call
        )
        return value if is_steady else self.held(value, wanted)

    def is_fixed(self, node: Node) -> bool:
        return names_in(node) <= self.fixed.keys()

    def kind_before(self, text: str) -> Any:
        """The type of a variable or a field that must have a value where the loop starts."""
        if text.partition(".")[0] not in self.nest.set_before:
            raise self.refusal(f"{text} may be read before it is set")
        if (kind := self.kinds(text)) is None:
            raise self.refusal(f"{text} is neither a number nor an array of numbers")
        return kind

    def take(self, given: Input) -> str:
        """The name by which the lanes know a value that the loop does not replace."""
        known = next((name for name, one in self.inputs.items() if one.text == given.text), None)
        known = known or (given.text if given.is_global or "." not in given.text else self.fresh(given.text))
        self.inputs[known] = given
        is_indexed = isinstance(given.kind, types.Array | types.UniTuple)
        (self.arrays if is_indexed else self.fixed)[known] = given.kind
        return known

    def constant(self, text: str, kind: Any) -> Node:
        self.fixed[text] = kind
        return name(text)

    def extent(self, array: str, axis: int) -> Node:
        if isinstance(kind := self.arrays[array], types.UniTuple):
            return number(len(kind))
        self.extents.add(text := f"{array}.shape[{axis}]")
        return self.constant(text, types.intp)

    def call(self, text: str, callee: Any, *arguments: Node) -> Node:
        self.callees[text] = callee
        function = self.constant(text, cpu_target.typing_context.resolve_value_type(callee))
        return ast.Call(function, [*arguments], [])

    def numpy(self, function: str, *arguments: Node) -> Node:
        return self.call(f"{self.np}.{function}", getattr(np, function), *arguments)

    def cast(self, kind: Any, value: Node) -> Node:
        return self.numpy(dtype_name(kind), deepcopy(value))

    def callee_of(self, node: Node) -> Any:
        return self.callees.get(node.func.id) if isinstance(node, ast.Call) else None  # type: ignore[attr-defined]


def dtype_name(kind: Any) -> str:
    return "bool_" if isinstance(kind, types.Boolean) else str(kind)


def is_signed(kind: Any) -> bool:
    return isinstance(kind, types.Integer) and kind.signed
