"""Copying between a packed array and a plain one by vectors, where the rows of its tiles are that wide."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils

from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_value import ZERO, PackedValue

_VECTOR_BYTES = 32


def copy_by_runs(array: PackedValue, plain: Any, by_element: Callable[[], None], *, storing: bool) -> None:
    """Copy to or from a plain operand of the same dtype, or run `by_element` where that cannot be done."""
    builder, known = array.builder, array.kind.known
    if not array.kind.addressing.has_runs or known.mixed or known.along[-1] is None or not known.unit[-1]:
        by_element()
        return
    width = _VECTOR_BYTES // array.itemsize.constant
    # If the first run of an axis is adjacent, then so is each that starts at a multiple of its width.
    probe = [I64((width - 1) * (axis == known.along[-1])) for axis in range(array.kind.addressing.rank)]
    fits = builder.icmp_signed("==", array.kind.addressing.offset_of(builder, array, probe), I64(width - 1))
    for ours, theirs in zip([*array.shape, array.itemsize], [*plain.shape, plain.strides[-1]]):
        fits = builder.and_(fits, builder.icmp_signed("==", ours, theirs))
    with builder.if_else(fits) as (wide, narrow):
        with wide, cgutils.loop_nest(builder, array.shape[:-1], I64) as row:
            _copy_row(array, plain, [*row], width, storing)
        with narrow:
            by_element()


def _copy_row(array: PackedValue, plain: Any, row: list[Any], width: int, storing: bool) -> None:
    builder, length = array.builder, array.shape[-1]
    first = array.whole_index([*row, ZERO])[array.kind.known.along[-1] or 0]
    head = builder.and_(builder.neg(first), I64(width - 1))
    head = builder.select(builder.icmp_signed("<", head, length), head, length)
    tail = builder.add(head, builder.and_(builder.sub(length, head), I64(-width)))
    for start, end, count in ((ZERO, head, 1), (head, tail, width), (tail, length, 1)):
        block = llvm.VectorType(llvm.IntType(8), count * array.itemsize.constant).as_pointer()
        with cgutils.for_range_slice(builder, start, end, I64(count)) as (i, _):
            places = [array.pointer([*row, i]), plain._load_effective_address([*row, i])]
            source, target = (
                builder.bitcast(place, block) for place in (places[::-1] if storing else places)
            )
            builder.store(builder.load(source, align=1), target, align=1)
