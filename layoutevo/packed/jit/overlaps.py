"""Refusing, under `parallel=True`, a write to many elements that reads others of the same array.

For plain arrays, numba makes `A[1:, :] = A[:-1, :]` a parallel loop that reads what it has just written,
and fuses the expression on the right into that loop. The answer depends on its analysis and on the threads,
so a packed array cannot imitate it. Where the source shows such a shift, the kernel does not compile. Where
only the arguments make one, it raises.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
from numba import prange, types
from numba.core import ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.ir_utils import get_definition, guard
from numba.extending import intrinsic, register_jitable
from numba.np.ufunc.dufunc import DUFunc

from layoutevo.packed.jit.editing import Replacement, replace_statements
from layoutevo.packed.jit.indexing import is_basic
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import PackedType, is_array_type
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue

_WHOLE_AXIS = ("slice", None, None)


def is_in_prange(state: Any, label: int) -> bool:
    blocks = state.func_ir.blocks
    for loop in compute_cfg_from_blocks(blocks).loops().values():
        calls = [call for entry in loop.entries for call in blocks[entry].find_exprs("call")]
        keys = [getattr(state.typemap.get(call.func.name), "typing_key", None) for call in calls]
        if label in loop.body and any(key is prange for key in keys):
            return True
    return False


def guard_overlaps(state: Any) -> bool:
    """Add the checks to a typed function. Returns whether it needed any."""
    guards = _Guards(state)
    if not replace_statements(state.func_ir, guards.edit):
        return False
    # An exception cannot leave a parallel loop, so one that is due there is raised when the function returns.
    entry = state.func_ir.blocks[min(state.func_ir.blocks)]
    start = Replacement(entry.scope, entry.body[0])
    start.call(_new_flag, [], target=guards.flag)
    first = sum(isinstance(getattr(statement, "value", None), ir.Arg) for statement in entry.body)
    entry.body[first:first] = start.statements
    replace_statements(state.func_ir, guards.check_at_return)
    return True


class _Guards:
    def __init__(self, state: Any) -> None:
        self._state, self._types = state, state.typemap
        entry = state.func_ir.blocks[min(state.func_ir.blocks)]
        self.flag = entry.scope.redefine("$overlapped", entry.loc)

    def edit(self, label: int, statement: Any, new: Replacement) -> None:
        if not (write := self._write_in(statement)) or not isinstance(self._types[write[0].name], PackedType):
            return
        target, index, value = write
        kind = self._types[target.name]
        sources = [
            source
            for source in self._arrays_read_for(value)
            if self._types[source.name].addressing == kind.addressing
        ]
        base, slices = self._origin(target, index)
        for source in sources:
            source_base, source_slices = self._origin(source)
            if source_base == base and index and None not in source_slices and self._is_computed(value):
                continue  # numba sees that the loops depend on each other, and computes the value first
            if source_base == base and source_slices != slices:
                raise kind.addressing.refusal("Under parallel=True, writing a slice from a shifted one")
            written = new.assign(ir.Expr.getitem(target, index, new.location)) if index else target
            new.call(_note_overlap, [self.flag, written, source])
        if new.statements:
            if not is_in_prange(self._state, label):
                new.call(_raise_if_noted, [self.flag])
            new.statements.append(statement)

    def check_at_return(self, label: int, statement: Any, new: Replacement) -> None:
        if isinstance(statement, ir.Return):
            new.call(_raise_if_noted, [self.flag])
            new.statements.append(statement)

    def _write_in(self, statement: Any) -> tuple[Any, Any, Any] | None:
        """The target, its index if any, and the value, of a statement that numba may make a parallel loop."""
        if isinstance(statement, ir.Assign) and getattr(statement.value, "op", "") == "inplace_binop":
            return statement.value.lhs, None, statement.value.rhs
        if not isinstance(statement, ir.SetItem | ir.StaticSetItem):
            return None
        index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
        if index is None or not is_basic(kind := self._types[index.name]):
            return None
        parts = [*kind] if isinstance(kind, types.BaseTuple) else [kind]
        slices = [part for part in parts if not isinstance(part, types.Integer)]
        are_plain = all(isinstance(part, types.SliceType) and not part.has_step for part in slices)
        fits = are_plain and len(slices) == getattr(self._types[statement.value.name], "ndim", None)
        return (statement.target, index, statement.value) if fits else None

    def _definition(self, variable: Any) -> Any:
        return guard(get_definition, self._state.func_ir, variable)

    def _is_computed(self, value: Any) -> bool:
        return not isinstance(self._types[value.name], PackedType)

    def _arrays_read_for(self, value: Any) -> Iterator[Any]:
        """The packed arrays that a value is, or that operators and ufuncs compute it from."""
        made, kind = self._definition(value), self._types[value.name]
        operation = getattr(made, "op", "")
        if isinstance(kind, PackedType):
            yield from [value] * (operation != "inplace_binop")  # `A[1:] += x` ends by assigning to itself
        elif is_array_type(kind):
            function = (
                getattr(self._types[made.func.name], "typing_key", None) if operation == "call" else None
            )
            if operation in ("binop", "unary") or isinstance(function, np.ufunc | DUFunc):
                for operand in made.list_vars():
                    yield from self._arrays_read_for(operand)

    def _origin(self, array: Any, index: Any = None) -> tuple[Any, list[Any]]:
        """The variable that a view was taken from, and the slices on the way. None marks a transpose."""
        slices = [part for part in self._index_parts(index) if part != _WHOLE_AXIS] if index else []
        made = self._definition(array)
        operation = getattr(made, "op", "")
        is_transpose = operation == "getattr" and made.attr == "T"
        if is_transpose or operation in ("getitem", "static_getitem"):
            owner = self._types[made.value.name]
            if isinstance(owner, PackedType) and owner.addressing == self._types[array.name].addressing:
                key = None if is_transpose else made.index if operation == "getitem" else made.index_var
                base, earlier = self._origin(made.value, key)
                return base, earlier + [None] * is_transpose + slices
        return id(made) if made else array.name, slices

    def _index_parts(self, index: Any) -> list[Any]:
        """The parts of an index that are no integers, each in a form that equals another written alike."""
        made = self._definition(index)
        parts = made.items if getattr(made, "op", "") == "build_tuple" else [index]
        return [
            self._spelled(part) for part in parts if not isinstance(self._types[part.name], types.Integer)
        ]

    def _spelled(self, variable: Any) -> Any:
        made = self._definition(variable)
        operation = getattr(made, "op", "")
        if isinstance(made, ir.Const | ir.Global):
            return "slice" if made.value is slice else made.value
        if operation == "call":
            return tuple(map(self._spelled, [made.func, *made.args]))
        if operation in ("binop", "unary"):
            return made.fn, *map(self._spelled, made.list_vars())
        return ("variable", id(made) if made else variable.name)


@register_jitable
def _new_flag() -> np.ndarray:
    return np.zeros(1, np.bool_)


@register_jitable
def _note_overlap(flag: np.ndarray, written: Any, read: Any) -> None:
    if _overlap_shifted(written, read):
        flag[0] = True


@register_jitable
def _raise_if_noted(flag: np.ndarray) -> None:
    if flag[0]:
        raise ValueError(
            "Under parallel=True, a slice of a packed array is written from a shifted slice of that array. "
            "The answer would depend on the threads. Read from a copy."
        )


@intrinsic
def _overlap_shifted(typing_context: Any, first: Any, second: Any) -> Any:
    """Whether two views of one array are not the same one, and their ranges of indices meet on every axis."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        views = [PackedValue(context, builder, *pair) for pair in zip(signature.args, args)]

        def hold(relation: str, left: Any, right: Any) -> Any:
            return reduce(builder.and_, map(builder.icmp_signed, [relation] * len(left), left, right))

        ranges, marks = [], []
        meet = builder.icmp_signed("==", *(builder.ptrtoint(view.data, I64) for view in views))
        for view in views:
            ends = [*zip(view.start, view.whole_index([builder.sub(extent, ONE) for extent in view.shape]))]
            lows = [builder.select(builder.icmp_signed("<", a, b), a, b) for a, b in ends]
            ranges.append((lows, [builder.sub(builder.add(*pair), low) for pair, low in zip(ends, lows)]))
            marks.append([*view.start, *view.along, *view.step, *view.shape])
            meet = builder.and_(meet, builder.icmp_signed(">", view.size, ZERO))
        for (lows, _), (_, highs) in (ranges, ranges[::-1]):
            meet = builder.and_(meet, hold("<=", lows, highs))
        return builder.and_(meet, builder.not_(hold("==", *marks))) if first.ndim == second.ndim else meet

    return types.boolean(first, second), generate
