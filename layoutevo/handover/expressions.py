"""Following changed arrays through the expressions of one function, and editing their subscripts."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.effects import is_repeatable
from layoutevo.handover.functions import Function, is_jitted
from layoutevo.handover.operations import ALLOCATORS_LIKE, BLIND_ATTRIBUTES, METHODS, Effect, effect_of
from layoutevo.handover.subscripts import Subscripts, as_scalar
from layoutevo.handover.support import Support
from layoutevo.handover.values import Array, Holder, Plain, Stored, Subscript, Value, merged
from layoutevo.program.guards import is_has_types, is_span_of
from layoutevo.program.places import EACH

_IN_A_SUM = ast.BinOp | ast.Add | ast.Sub | ast.Name | ast.Load | ast.Constant
_LONGEST_QUOTE = 60  # characters of the user's code in an obstacle


class Expressions(ABC):
    """`value` edits what it can of an expression. It leaves a `Stored` to whoever uses it, which must take it
    as it is, or turn it into an `operand`, or a `kept` array.
    """

    def __init__(
        self, function: Function, support: Support, variables: dict[str, Value], arrays: frozenset[str]
    ) -> None:
        """`arrays` names variables that are known to hold arrays, changed or not."""
        self.function, self.support, self.variables = function, support, variables
        self.arrays = {*arrays}
        self.draft, self.code = function.source.draft(), Subscripts(function, support)
        self.preamble: list[str] = []  # statements that the edited function needs just above it
        self.operands: set[tuple[Array, str]] = set()  # what the current statement reads as arrays

    @abstractmethod
    def helper_call(self, call: ast.Call, helper: Any) -> Value: ...

    def refusal(self, node: ast.AST, why: str = "may depend on the order of its array in memory") -> NoEdit:
        quote = ast.unparse(node).partition("\n")[0]
        return self.function.obstacle(node, f"`{quote[:_LONGEST_QUOTE]}` {why}")

    def text(self, node: ast.AST) -> str:
        return self.draft.edited_text_of(node)

    def value_named(self, node: ast.expr) -> Value:
        """What a variable holds. None for any other expression."""
        return self.variables.get(node.id) if isinstance(node, ast.Name) else None

    def untracked(self, node: ast.AST, user: ast.AST) -> None:
        if self.value(node) is not None:
            raise self.refusal(user if hasattr(user, "lineno") else node)

    def operand(self, node: ast.expr) -> Plain | None:
        """A value that is only read, at once."""
        plain = self.as_plain(node, self.value(node))
        self.operands |= plain.views if plain else set()
        if plain and plain.may_go_stale and self._is_beside_a_writer(node):
            raise self.refusal(node, "is read beside a call that may write to it")
        return plain

    def _is_beside_a_writer(self, node: ast.AST) -> bool:
        """Whether its whole expression passes a changed array to a helper that has effects."""
        while not isinstance(parent := self.function.source.parents[node], ast.stmt):
            node = parent
        return any(
            is_jitted(self.function.value_of(one.func))
            and any(map(self.value_named, one.args))
            and not is_repeatable(self.function, [one])
            for one in ast.walk(node)
            if isinstance(one, ast.Call)
        )

    def as_plain(self, node: ast.expr, value: Value) -> Plain | None:
        if isinstance(value, Holder):
            raise self.refusal(node, "holds a changed array, and is used in a way that cannot be followed")
        if not isinstance(value, Stored):
            return value
        if value.is_records or self._subarray_rank(value):
            raise self.refusal(node, "needs its records whole")
        self.draft.replace(
            node, self.code.view(value) if value.array.storage.is_strided else self.code.part(value)
        )
        return Plain(len(value.free_axes), frozenset([(value.array, value.field)]))

    def kept(self, node: ast.expr, value: Value) -> Plain | None:
        """An array that outlives the expression. A copy will do only if nothing ever writes to its source."""
        plain = self.as_plain(node, value)
        if plain and plain.may_go_stale:
            raise self.refusal(node, "is kept as a view, which this layout cannot give")
        return plain

    def value(self, node: Any) -> Value:
        match node:
            case ast.Name(id=name):
                return self.variables.get(name)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Call():
                return self._call(node)
            case ast.Compare(left=left, ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                if isinstance(value := self.value(left), Stored):
                    self.draft.replace(left, self.code.storage(value))
            case ast.BinOp(left=left, op=ast.MatMult(), right=right):
                return self._result(node, Effect.ALONG_ONE_AXIS, [left, right])
            case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
                return self._result(node, Effect.INHERITS, [left, right])
            case ast.UnaryOp(operand=operand):
                return self._result(node, Effect.INHERITS, [operand])
            case ast.Lambda() | ast.FunctionDef() | ast.NamedExpr() | ast.comprehension():
                self._refuse_mentions(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    self.untracked(child, node)
        return None

    def _refuse_mentions(self, node: Any) -> None:
        """These bind names of their own."""
        is_function = isinstance(node, ast.Lambda | ast.FunctionDef)
        for one in ast.walk(node if is_function else node.target):
            if self.variables.get(getattr(one, "id", None) or getattr(one, "arg", "")):
                raise self.refusal(one, "is used in an inner function, or bound in an expression")
        for child in () if is_function else ast.iter_child_nodes(node):
            self.untracked(child, node)

    def _result(self, node: ast.AST, effect: Effect, operands: Sequence[ast.expr]) -> Plain | None:
        return self._outcome(node, effect, [self.operand(one) for one in operands])

    def _outcome(self, node: ast.AST, effect: Effect, operands: Sequence[Plain | None]) -> Plain | None:
        rank = max((one.rank for one in operands if one), default=0)
        has_fields = any(name for one in operands if one for _, name in one.views)
        if has_fields and effect is not Effect.BLIND and self.function.is_parallel:
            raise self.refusal(node, "would round otherwise, once numba can make a parallel loop of it")
        if effect is Effect.ALONG_ONE_AXIS and rank > 1:
            raise self.refusal(node)
        return Plain(rank) if effect is Effect.INHERITS and rank > 1 else None

    def _call(self, node: ast.Call) -> Value:
        callee, arguments = (
            self.function.value_of(node.func),
            [*node.args, *(one.value for one in node.keywords)],
        )
        if is_span_of(callee) or is_has_types(callee):
            return self._guard(node)
        if is_jitted(callee):
            return self.helper_call(node, callee)
        if callee is len and len(arguments) == 1:
            self._length(node, self.value(arguments[0]))
            return None
        if callee is np.asarray and len(arguments) == 1:
            return self.kept(arguments[0], self.value(arguments[0]))
        if self._allocates_like(node, callee):
            return None
        if hasattr(callee, "kernel_ir"):
            return self._stencil(node, callee)
        if effect := effect_of(callee, len(node.args), [one.arg for one in node.keywords]):
            return self._result(node, effect, arguments)
        if isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            return self._method(node, node.func, arguments)
        for child in (node.func, *arguments):
            self.untracked(child, node)
        return None

    def _stencil(self, node: ast.Call, stencil: Any) -> Value:
        """It goes by indices, but numba takes its result to be in the order of its first operand."""
        parent = self.function.source.parents[node]
        whole = stencil.options.get("standard_indexing", ())
        for name, one in zip(stencil.kernel_ir.arg_names, node.args):
            if self.operand(one) and (name in whole or not isinstance(parent, ast.Return | ast.Expr)):
                raise self.refusal(one, "goes to a stencil whose result would depend on its order")
        for keyword in node.keywords:
            if plain := self.kept(keyword.value, self.value(keyword.value)):
                if not isinstance(parent, ast.Expr):
                    raise self.refusal(keyword.value, "is handed out by a stencil")
                plain.note_written()
        return None

    def _guard(self, node: ast.Call) -> Value:
        """What tests the arguments of rewritten loops takes an array's storage, unless it asks its order."""
        text = node.args[0].value if isinstance(node.args[0], ast.Constant) else ""
        asks_order, kinds = re.search(r"\][CFA]", str(text)), ["", *str(text).split(", ")]
        for n, argument in enumerate(node.args):
            value = self.value(argument)
            is_storage = (
                isinstance(value, Stored) and value.is_whole and not value.array.groups and not asks_order
            )
            if isinstance(value, Stored) and not (storage := value.array.storage).is_strided:
                if not is_storage:
                    raise self.refusal(node, "tests an array that has no strides")
                rank = len(storage.extents(["n"] * storage.rank))
                kinds[n] = kinds[n].replace(f"[{storage.rank}]", f"[{rank}]")
            if not is_storage:
                self.as_plain(argument, value)
        if (wanted := ", ".join(kinds[1:])) != text:
            self.draft.replace(node.args[0], f'"{wanted}"')
        return None

    def _allocates_like(self, node: ast.Call, callee: Any) -> bool:
        """Edits `np.zeros_like(A)` into an array in the C order that it had, which is free to go anywhere."""
        name = next((name for one, name in ALLOCATORS_LIKE.items() if one is callee), "")
        model = self.value_named(node.args[0]) if name and node.args else None
        if not isinstance(model, Stored) or not model.is_whole or model.is_records:
            return False
        rest = [*node.args[1:], *node.keywords]
        order = [*model.array.buffer.order]
        if order != sorted(order) or not self.support.style.orders_as_tuned:
            return False
        for one in rest:
            self.untracked(one, node)
        arguments = [self.code.shape(model), *map(self.text, rest)]
        arguments += [f"dtype={model.base}.dtype"] * (len(rest) == (name == "full"))
        self.draft.replace(node, f"{self.support.np}.{name}({', '.join(arguments)})")
        return True

    def _length(self, node: ast.Call, value: Value) -> None:
        if isinstance(value, Stored) and value.free_axes and _has_known_extents(node.args[0], value):
            extent = self.code.extent(value, value.free_axes[0])
            self.draft.replace(node, f"len({extent[:-9]})" if extent.endswith(".shape[0]") else extent)
        elif not isinstance(value, Holder):
            self.as_plain(node.args[0], value)

    def _method(self, node: ast.Call, method: ast.Attribute, arguments: list[ast.expr]) -> Plain | None:
        effect, owner = METHODS[method.attr], self.value(method.value)
        for argument in arguments:
            self.untracked(argument, node)
        if effect is not Effect.FILLS:
            return self._outcome(node, effect, [self.as_plain(method.value, owner)])
        if isinstance(owner, Stored) and not owner.is_records and not owner.array.storage.is_strided:
            owner.array.written.add(owner.field)
            self.draft.replace(node, self.code.part(owner, self.text(arguments[0])))
        elif plain := self.kept(method.value, owner):
            plain.note_written()
        return None

    def _attribute(self, node: ast.Attribute) -> Value:
        owner, name = self.value(node.value), node.attr
        if isinstance(owner, Holder):
            if isinstance(node.ctx, ast.Store) and _member(owner, f".{name}"):
                raise self.refusal(node, "is replaced")
            return _member(owner, f".{name}")
        if isinstance(owner, Stored):
            is_field = owner.is_records and name in [one.name for one in owner.array.buffer.fields]
            if is_field and not (owner.free_axes and name in BLIND_ATTRIBUTES):
                return self._picked(node, replace(owner, field=name))
            if _has_known_extents(node.value, owner) and (code := self._blind_attribute(owner, name)):
                parent = self.function.source.parents[node]
                is_alone = isinstance(parent, ast.Assign) or (name == "size" and isinstance(parent, ast.Call))
                self.draft.replace(node, code[1:-1] if is_alone and code.startswith("(") else code)
                return None
        plain = self.as_plain(node.value, owner)
        if plain and name == "T":
            return plain
        if plain and name not in BLIND_ATTRIBUTES:
            raise self.refusal(node)
        return None

    def _blind_attribute(self, value: Stored, name: str) -> str:
        if self._subarray_rank(value):
            return ""
        if name in ("dtype", "itemsize") and not value.is_records:
            return f"{self.code.storage(value)}.{name}"
        size = f"({' * '.join(self.code.extent(value, axis) for axis in value.free_axes)})"
        return {"shape": self.code.shape(value), "ndim": str(len(value.free_axes)), "size": size}.get(
            name, ""
        )

    def _subscript(self, node: ast.Subscript) -> Value:
        if self._extent(node):
            return None
        owner = self.value(node.value)
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for part in parts:
            if (index := self.operand(part)) and index.rank > 1:
                raise self.refusal(node)
        if isinstance(owner, Holder):
            return self._item(node, owner)
        if isinstance(owner, Stored) and (picked := self._indexed(node, node.value, owner, parts)):
            return self._picked(node, picked)
        if owner is None and getattr(node.value, "id", "") in self.arrays:
            self._make_unsigned(parts)
        is_store = isinstance(node.ctx, ast.Store)
        if not (plain := self.kept(node.value, owner) if is_store else self.as_plain(node.value, owner)):
            return None
        if is_store:
            plain.note_written()
        integers = sum(not self._is_slice(one) and not _is_constant(one, None, ...) for one in parts)
        rank = (
            plain.rank
            - integers
            + sum(self._is_new_axis(one) * (1 + (not _is_constant(one, None))) for one in parts)
        )
        return Plain(rank, plain.views) if rank > 0 else None

    def _make_unsigned(self, parts: list[ast.expr]) -> None:
        """A diagonal sweep gets vectors only once its other arrays lose their test for negative indices."""
        stored = [one for one in self.variables.values() if isinstance(one, Stored)]
        if not (self.support.style.unsigned and any(one.array.storage.is_skewed for one in stored)):
            return
        for part in parts:
            is_sum = isinstance(part, ast.BinOp) and all(isinstance(one, _IN_A_SUM) for one in ast.walk(part))
            if is_sum and part in self.function.indices.nonnegative:
                self.draft.replace(part, f"{self.support.np}.uintp({self.function.source.text_of(part)})")

    def _extent(self, node: ast.Subscript) -> bool:
        """Edits `A.shape[1]` as a whole, which reads better than an index into the new shape."""
        match node:
            case ast.Subscript(ast.Attribute(owner, attr="shape"), index) if isinstance(
                value := self.value_named(owner), Stored
            ):
                axes = value.free_axes
                written = {str(n): axes[n] for n in range(-len(axes), len(axes))}
                if (axis := written.get(ast.unparse(index))) is not None:
                    self.draft.replace(node, self.code.extent(value, axis))
                    return True
        return False

    def _is_new_axis(self, part: ast.expr) -> bool:
        return _is_constant(part, None) or (isinstance(part, ast.Attribute) and part.attr == "newaxis")

    def _is_an_array(self, part: ast.expr) -> bool:
        """Only where that is plain to see. For any other array, the edited code does not compile."""
        is_sliced = isinstance(part, ast.Subscript) and any(
            isinstance(one, ast.Slice) for one in ast.walk(part.slice)
        )
        name = getattr(part, "id", "")
        return is_sliced or name in self.arrays or isinstance(part, ast.Starred | ast.Compare | ast.List)

    def _is_slice(self, part: ast.expr) -> bool:
        """In a function that makes slice objects, any variable may hold one."""
        return isinstance(part, ast.Slice) or (
            self.function.makes_slices and not isinstance(part, ast.Constant)
        )

    def _indexed(
        self, node: ast.expr, array: ast.expr, owner: Stored, parts: list[ast.expr]
    ) -> Stored | None:
        """`array` is the code for `owner`. None where the subscript has to be applied to a view or a copy."""
        match parts:
            case [ast.Constant(value=str(name))] if owner.is_records:
                return replace(owner, field=name)
            case [ast.Name(id=name)] if name in self.function.index_tuples and not owner.is_cut:
                return owner.picking([Subscript(f"{name}[{n}]", True) for n in range(len(owner.free_axes))])
        given = [one for one in parts if not _is_constant(one, ...)]
        is_odd = any(self._is_new_axis(one) or self._is_an_array(one) for one in parts)
        if owner.is_cut or is_odd or self.function.makes_slices or len(given) > len(owner.free_axes):
            return None
        if not is_repeatable(self.function, parts):
            raise self.refusal(node, "has a subscript with effects of its own")
        subscripts: list[Subscript] = []
        for part in parts:
            if isinstance(part, ast.Slice):
                bounds = (part.lower, part.upper, part.step)
                subscripts.append(Subscript(bounds=tuple(self.text(one) if one else "" for one in bounds)))
            elif _is_constant(part, ...):
                subscripts += [Subscript()] * (len(owner.free_axes) - len(given))
            else:
                is_nonnegative, is_integer = (part in one for one in self.function.indices)
                subscripts.append(Subscript(self.text(part), is_nonnegative, is_proved_integer=is_integer))
        if len(subscripts) == len(owner.free_axes) and all(one.is_integer for one in subscripts):
            return _element(array, owner, given, subscripts)
        return owner.picking(subscripts)

    def _picked(self, node: ast.Subscript | ast.Attribute, value: Stored) -> Value:
        """Once it is down to one element, its code is written."""
        if value.is_records:
            return value
        if self._subarray_rank(value) and not value.array.storage.is_c_order:
            raise self.refusal(node, "is a subarray, in records whose order changes")
        value.array.used.add(value.field)
        if isinstance(node.ctx, ast.Store):
            value.array.written.add(value.field)
        if value.free_axes:
            return value
        self.draft.replace(node, self.code.element(value))
        if rank := self._subarray_rank(value):
            if isinstance(node.ctx, ast.Store):
                raise self.refusal(node, "replaces a whole subarray")
            return Plain(rank, frozenset([(value.array, value.field)]))
        return None

    def _subarray_rank(self, value: Stored) -> int:
        return sum(len(one.shape) for one in value.array.buffer.fields if one.name == value.field)

    def _item(self, node: ast.Subscript, holder: Holder) -> Value:
        if isinstance(node.ctx, ast.Store) or isinstance(node.slice, ast.Slice):
            raise self.refusal(node, "rearranges a container of changed arrays")
        return item_of(holder, node.slice.value if isinstance(node.slice, ast.Constant) else None)


def _element(
    array: ast.expr, owner: Stored, parts: Sequence[ast.expr], subscripts: Sequence[Subscript]
) -> Stored:
    """The edit joins `A[s][t]`, and may swap `A[s, t]`. Both need integers, so `int` refuses slices."""
    if not isinstance(array, ast.Name):
        owner = replace(owner, index=tuple(map(_checked, owner.index)))
    storage = owner.array.storage
    are_swapped = storage.is_strided and [*storage.order] != sorted(storage.order)
    if are_swapped and sum(not one.is_surely_integer for one in subscripts) > 1:
        subscripts = [
            one if isinstance(part, ast.BinOp | ast.UnaryOp) else _checked(one)  # arithmetic gives no slice
            for part, one in zip(parts, subscripts)
        ]
    return owner.picking(subscripts)


def _checked(subscript: Subscript) -> Subscript:
    return replace(subscript, code=as_scalar(subscript)) if subscript.is_integer else subscript


def _has_known_extents(node: ast.expr, value: Stored) -> bool:
    """Whether they follow from the array's shape. A variable was checked when it was assigned."""
    are_integers = isinstance(node, ast.Name) or all(one.is_surely_integer for one in value.fixed)
    return are_integers and not value.is_cut


def item_of(holder: Holder, position: Any = None) -> Plain | Holder | None:
    """With no position, it may be any of them. A namedtuple's fields have positions too."""
    steps = {_first_step(path) for path, _ in holder.items}
    if position is not None and all(step.startswith("[") for step in steps):
        steps = {f"[{position}]", EACH}
    return _member(holder, *steps)


def _first_step(path: str) -> str:
    return path[0] + path[1:].partition(".")[0].partition("[")[0]


def _member(holder: Holder, *steps: str) -> Plain | Holder | None:
    inner: dict[str, Plain] = {}
    for path, plain in holder.items:
        if (step := _first_step(path)) in steps:
            rest = path.removeprefix(step)
            inner[rest] = merged(inner.get(rest, plain), plain)
    return inner.get("") or (Holder.of(inner) if inner else None)


def _is_constant(node: ast.expr, *values: Any) -> bool:
    return isinstance(node, ast.Constant) and any(node.value is one for one in values)
