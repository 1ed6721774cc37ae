"""The edits that pad or swizzle a `cuda.shared.array`."""

import ast
from collections.abc import Iterator
from typing import Any

from layoutevo.handover.effects import is_repeatable
from layoutevo.handover.expressions import Expressions
from layoutevo.handover.functions import free_name
from layoutevo.handover.storage import as_tuple, grouped
from layoutevo.handover.values import Array
from layoutevo.layout.twists import Swizzle


def is_atomic(scope: Expressions, call: ast.AST) -> bool:
    """Whether this is one of those of `cuda.atomic` that take an array and then an index."""
    match call:
        case ast.Call(func=ast.Attribute(value=owner, attr=operation), args=[_, _, _, *_], keywords=[]):
            return scope.function.standard_name(owner) == "atomic" and operation != "compare_and_swap"
    return False


def index_parts(index: ast.expr) -> list[ast.expr]:
    return index.elts if isinstance(index, ast.Tuple) else [index]


class SharedArrayEdit:
    """Of the variable `name`, which `call` allocates. With a single axis, its rows follow each other."""

    def __init__(self, scope: Expressions, name: str, call: ast.Call, array: Array) -> None:
        self._scope, self._name, self._call, self._array = scope, name, call, array
        self._shape = [*call.args, *(one.value for one in call.keywords if one.arg == "shape")][0]
        self._rank, self._columns = len(array.buffer.shape), array.buffer.shape[-1]
        self._extents = self._declared_extents()
        self._is_flat = len(self._extents) < self._rank

    def edit(self) -> bool:
        """Gives whether the variable is now a view, whose uses must not show its strides."""
        twist, pad = self._array.storage.twist, self._array.storage.spare[-1]
        *outer, width = self._extents
        if isinstance(twist, Swizzle):
            self._edit_subscripts(1 << twist.width, 0)
            if not width.isdigit():
                self._scope.preamble.append(
                    f"assert {width} % {1 << twist.width} == 0  # as {self._name} needs"
                )
            return False
        more = f"{width} // {self._columns}" + f" * {pad}" * (pad > 1) if self._is_flat else str(pad)
        padded = str(eval(f"{width} + {more}")) if width.isdigit() else f"{width} + {more}"
        shape = as_tuple([*outer, padded]) if outer else padded
        if not padded.isdigit():  # numba takes no sum for a constant
            constant = free_name(
                f"{self._scope.function.name}_{self._name}_shape", self._scope.function.source.words
            )
            self._scope.preamble.append(f"{constant} = {shape}")
            shape = constant
        self._scope.draft.replace(self._shape, shape)
        if self._is_flat:
            self._edit_subscripts(0, pad)
        elif not all(
            index and index[-1] in self._scope.function.indices.nonnegative for index in self._indices()
        ):
            self._scope.draft.replace(
                self._call, f"{self._scope.text(self._call)}[{':, ' * len(outer)}:{width}]"
            )
            return True
        return False

    def _declared_extents(self) -> list[str]:
        """As numbers, or as variables that have their values just above the kernel too."""
        function, parts = self._scope.function, index_parts(self._shape)
        for part in parts:
            if not isinstance(part, ast.Constant) and not self._is_set_above(part):
                raise self._scope.refusal(part, "is not a number, or a variable that is set above the kernel")
        if isinstance(value := function.value_of(self._shape), tuple):
            return [f"{ast.unparse(self._shape)}[{axis}]" for axis in range(len(value))]
        return [*map(ast.unparse, parts)]

    def _is_set_above(self, name: ast.expr) -> bool:
        function = self._scope.function
        if not isinstance(name, ast.Name) or function.value_of(name) is None:
            return False
        later = [one for one in function.source.tree.body if one.lineno > function.node.lineno]
        later = [one for one in later if not isinstance(one, ast.FunctionDef)]
        return not any(
            isinstance(node, ast.Name) and node.id == name.id and isinstance(node.ctx, ast.Store)
            for statement in (function.source.outermost(function.node), *later)
            for node in ast.walk(statement)
            if getattr(node, "lineno", 0) > function.node.lineno
        )

    def _mentions(self) -> Iterator[ast.Name]:
        for node in ast.walk(self._scope.function.node):
            if isinstance(node, ast.Name) and node.id == self._name and isinstance(node.ctx, ast.Load):
                yield node

    def _indices(self) -> list[list[ast.expr]]:
        """For each use, a whole number for each axis. Any other use has none."""
        found = []
        for mention in self._mentions():
            user: Any = self._scope.function.source.parents[mention]
            index = []
            if isinstance(user, ast.Subscript) and user.value is mention:
                index = index_parts(user.slice)
            elif is_atomic(self._scope, user) and user.args[0] is mention:
                index = index_parts(user.args[1])
            is_odd = self._scope.function.makes_slices or any(map(_is_no_number, index))
            found.append(index if len(index) == len(self._extents) and not is_odd else [])
        return found

    def _edit_subscripts(self, flipped: int, pad: int) -> None:
        scope = self._scope
        for mention, index in zip(self._mentions(), self._indices()):
            is_nested = any(isinstance(node, ast.Subscript) for part in index for node in ast.walk(part))
            if not index or is_nested or not is_repeatable(scope.function, index):
                raise scope.refusal(
                    scope.function.source.parents[mention], "uses more than one element by its indices"
                )
            last, row = grouped(scope.text(index[-1])), index[-1 if self._is_flat else -2]
            from_start = grouped(scope.text(row))
            if row not in scope.function.indices.nonnegative:
                from_start = f"({from_start} % {self._extents[-1 if self._is_flat else -2]})"
            if self._is_flat:
                last, from_start = from_start, f"{from_start} // {self._columns}"
            more = (
                f"^ ({from_start} & {flipped - 1})"
                if flipped
                else f"+ {from_start}" + f" * {pad}" * (pad > 1)
            )
            scope.draft.replace(index[-1], f"{last} {more}")


def _is_no_number(part: ast.expr) -> bool:
    return isinstance(part, ast.Slice | ast.Starred) or (
        isinstance(part, ast.Constant) and type(part.value) is not int
    )
