"""The compiled loops that copy box by box. They work on addresses, so one compilation serves every dtype."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layoutevo.compiling import cached_jit

LOW_BITS = 10
"""An index is looked up in two parts, so that the tables of terms stay small however long an axis is."""
LOW_MASK = (1 << LOW_BITS) - 1
WINDOW = 1 << 14
"""The places along an axis are worked out for this many indices at a time. No box has more units."""
LINE_BYTES = 64
LARGEST_UNIT_BYTES = LINE_BYTES
"""Larger units move no faster."""
_ROWS_AHEAD = 4
"""The processor does not foresee the jump to another short row, so we ask for its lines this early."""
_LONGEST_FETCHED_BYTES = 1024
"""Along a longer row the processor fetches ahead by itself."""

_SQUARE = 8
"""So many rows of so many units are transposed in registers at a time."""
_LARGEST_TURNED_BYTES = 8

_EXTENT, _ALONG, _STEP, _STRIDE, _WIDTH, _BUFFER_STRIDE = range(6)
"""The rows of `BoxPlan.axes`."""
_FIRST, _COUNT, _INDEX = range(3)
"""The rows of a `box`: where it starts among the places, its extents, and room for counting through it."""


class BoxPlan(NamedTuple):
    """How to copy a view in units of `unit` bytes.

    `axes` has a column for each axis: its extent, the array's axis that it runs along, its step there, its
    stride in the plain array, the width of a box, and the stride in the buffer. Rows run along `inner`.
    If there is a buffer, those between it and the storage run along `across`.
    """

    axes: np.ndarray
    itemsize: int
    unit: int
    inner: int
    across: int
    buffer_bytes: int


def _emit_move(builder: Any, target: Any, source: Any, count: Any) -> None:
    to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, to, origin, count, 1)


@intrinsic
def _move_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """`memcpy` between two addresses."""
    return types.void(*[types.int64] * 3), lambda context, builder, _, values: _emit_move(builder, *values)


@intrinsic
def _fetch_lines(typing: Any, address: Any, count: Any) -> Any:
    """Ask for some bytes to be brought into the cache. Any address is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, count = values
        kind = llvm.FunctionType(llvm.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, into_second_cache, as_data = map(cgutils.int32_t, (0, 2, 1))
        with cgutils.for_range_slice(builder, count.type(0), count, count.type(LINE_BYTES)) as (skipped, _):
            line = builder.inttoptr(builder.add(address, skipped), cgutils.voidptr_t)
            builder.call(prefetch, [line, for_reading, into_second_cache, as_data])

    return types.void(types.int64, types.int64), generate


@intrinsic
def move_row(
    typing: Any, here: Any, places: Any, count: Any, there: Any, stride: Any, unit: Any, packing: Any
) -> Any:
    """Move `count` units between `here + places[k]` and `there + k * stride`. `places` is an address.

    Each size of unit and each direction gets its own loop of plain moves.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        here, places, count, there, stride, unit, packing = values
        table = builder.inttoptr(places, places.type.as_pointer())
        for size in (1 << bits for bits in range(LARGEST_UNIT_BYTES.bit_length())):
            for inward in (True, False):
                direction = packing if inward else builder.not_(packing)
                chosen = builder.and_(direction, builder.icmp_signed("==", unit, unit.type(size)))
                with builder.if_then(chosen), cgutils.for_range(builder, count) as loop:
                    packed = builder.add(here, builder.load(builder.gep(table, [loop.index])))
                    plain = builder.add(there, builder.mul(loop.index, stride))
                    target, source = (packed, plain) if inward else (plain, packed)
                    _emit_move(builder, target, source, unit.type(size))

    return types.void(*[types.int64] * 6, types.boolean), generate


@intrinsic
def _turn_square(typing: Any, target: Any, to_next: Any, source: Any, from_next: Any, unit: Any) -> Any:
    """Transpose a square of units. Its rows are `from_next` bytes apart, and will be `to_next` apart."""
    half, lanes = _SQUARE // 2, llvm.VectorType(cgutils.int32_t, _SQUARE)
    zips = [lanes([start + n // 2 + n % 2 * _SQUARE for n in range(_SQUARE)]) for start in (0, half)]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, to_next, source, from_next, unit = values

        def rows_at(first: Any, apart: Any, size: int) -> list[Any]:
            row = llvm.VectorType(llvm.IntType(8 * size), _SQUARE).as_pointer()
            addresses = [builder.add(first, builder.mul(apart, apart.type(n))) for n in range(_SQUARE)]
            return [builder.inttoptr(address, row) for address in addresses]

        for size in (1 << bits for bits in range(_LARGEST_TURNED_BYTES.bit_length())):
            with builder.if_then(builder.icmp_signed("==", unit, unit.type(size))):
                rows = [builder.load(row, align=1) for row in rows_at(source, from_next, size)]
                for _ in range(half.bit_length()):
                    rows = [builder.shuffle_vector(a, b, z) for a, b in zip(rows, rows[half:]) for z in zips]
                for row, place in zip(rows, rows_at(target, to_next, size)):
                    builder.store(row, place, align=1)

    return types.void(*[types.int64] * 5), generate


@cached_jit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _turn_box(
    buffer: int, box: np.ndarray, there: int, axes: np.ndarray, inner: int, across: int, packing: bool
) -> None:
    """Copy a box of whole squares between the buffer and a plain array that has no gaps along `inner`."""
    unit, here_next, there_next = axes[_STRIDE, inner], axes[_BUFFER_STRIDE, inner], axes[_STRIDE, across]
    n = 0
    while n >= 0:
        for row in range(0, box[_COUNT, across], _SQUARE):
            for ahead in range(row + _SQUARE, min(row + 2 * _SQUARE, box[_COUNT, across])):
                _fetch_lines(there + ahead * there_next, box[_COUNT, inner] * unit)
            for column in range(0, box[_COUNT, inner], _SQUARE):
                ours = buffer + row * unit + column * here_next
                theirs = there + row * there_next + column * unit
                if packing:
                    _turn_square(ours, here_next, theirs, there_next, unit)
                else:
                    _turn_square(theirs, there_next, ours, here_next, unit)
        n = axes.shape[1] - 1
        while n >= 0:
            if n != inner and n != across:
                old = box[_INDEX, n]
                box[_INDEX, n] = new = old + 1 if old + 1 < box[_COUNT, n] else 0
                buffer += (new - old) * axes[_BUFFER_STRIDE, n]
                there += (new - old) * axes[_STRIDE, n]
                if new:
                    break
            n -= 1


@cached_jit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _copy_box(
    here: int,
    places: np.ndarray,
    box: np.ndarray,
    there: int,
    strides: np.ndarray,
    inner: int,
    unit: int,
    packing: bool,
) -> None:
    """Copy one box, in rows along the `inner` axis."""
    first, count, stride = box[_FIRST, inner], box[_COUNT, inner], strides[inner]
    row = np.int64(places.ctypes.data) + inner * places.strides[0] + first * places.itemsize
    start, length = places[inner, first], count * unit
    # Terms only rise, or only fall, and by a unit at least, so the ends tell.
    adjacent = places[inner, first + count - 1] - start == length - unit
    outer = inner
    for n in range(len(strides)):
        if n != inner:
            here += places[n, box[_FIRST, n]]
            outer = n if box[_COUNT, n] > 1 else outer
    fetches = outer != inner and length <= _LONGEST_FETCHED_BYTES
    n = 0
    while n >= 0:
        if fetches and box[_INDEX, outer] + _ROWS_AHEAD < box[_COUNT, outer]:
            at = box[_FIRST, outer] + box[_INDEX, outer]
            if adjacent:
                _fetch_lines(here + start + places[outer, at + _ROWS_AHEAD] - places[outer, at], length)
            if stride == unit:
                _fetch_lines(there + _ROWS_AHEAD * strides[outer], length)
        if adjacent and stride == unit:
            _move_bytes(here + start if packing else there, there if packing else here + start, length)
        else:
            move_row(here, row, count, there, stride, unit, packing)
        n = len(strides) - 1
        while n >= 0:
            if n != inner:
                old = box[_INDEX, n]
                box[_INDEX, n] = new = old + 1 if old + 1 < box[_COUNT, n] else 0
                here += places[n, box[_FIRST, n] + new] - places[n, box[_FIRST, n] + old]
                there += (new - old) * strides[n]
                if new:
                    break
            n -= 1


@cached_jit(nogil=True, no_cfunc_wrapper=True)
def copy_boxes(
    storage: int,
    tables: np.ndarray,
    starts: np.ndarray,
    plain: int,
    axes: np.ndarray,
    itemsize: int,
    unit: int,
    inner: int,
    across: int,
    buffer_bytes: int,
    packing: bool,
) -> None:
    """Follow a `BoxPlan`. `storage` and `plain` are addresses, and `starts` are indices of the array."""
    rank, longest, widest = len(starts), 0, 0
    for n in range(rank):
        longest, widest = max(longest, min(axes[_EXTENT, n], WINDOW)), max(widest, axes[_WIDTH, n])
    places, buffer_places = np.empty((rank, longest), np.int64), np.empty((rank, widest), np.int64)
    box, buffer_box = np.empty((3, rank), np.int64), np.empty((3, rank), np.int64)
    corner, window = np.empty((2, rank), np.int64), np.empty((1, rank), np.int64)
    memory = np.empty((1, buffer_bytes // 8 + 1), np.int64)
    for n in range(rank):
        corner[0, n] = box[_INDEX, n] = buffer_box[_FIRST, n] = buffer_box[_INDEX, n] = 0
        window[0, n] = -1
        for k in range(axes[_WIDTH, n] if buffer_bytes else 0):
            buffer_places[n, k] = k * axes[_BUFFER_STRIDE, n]
    n = 0
    while n >= 0:
        there = plain
        for n in range(rank):
            box[_FIRST, n] = corner[0, n] % WINDOW
            box[_COUNT, n] = buffer_box[_COUNT, n] = min(axes[_WIDTH, n], axes[_EXTENT, n] - corner[0, n])
            there += corner[0, n] * axes[_STRIDE, n]
            if window[0, n] != corner[0, n] - box[_FIRST, n]:
                window[0, n] = corner[0, n] - box[_FIRST, n]
                along, step = axes[_ALONG, n], axes[_STEP, n]
                for k in range(min(WINDOW, axes[_EXTENT, n] - window[0, n])):
                    i = starts[n] + (window[0, n] + k) * step if step else 0
                    places[n, k] = (
                        tables[along, 0, i & LOW_MASK] + tables[along, 1, i >> LOW_BITS]
                    ) * itemsize
        first, count = box[_FIRST, across], box[_COUNT, across]
        if buffer_bytes and places[across, first + count - 1] - places[across, first] == (count - 1) * unit:
            buffer = np.int64(memory.ctypes.data)
            in_squares = count % _SQUARE == box[_COUNT, inner] % _SQUARE == 0
            turns = in_squares and axes[_STRIDE, inner] == unit <= _LARGEST_TURNED_BYTES
            for is_plain_side in (packing, not packing):
                if not is_plain_side:
                    _copy_box(storage, places, box, buffer, axes[_BUFFER_STRIDE], across, unit, packing)
                elif turns:
                    _turn_box(buffer, buffer_box, there, axes, inner, across, packing)
                else:
                    _copy_box(buffer, buffer_places, buffer_box, there, axes[_STRIDE], inner, unit, packing)
        else:
            _copy_box(storage, places, box, there, axes[_STRIDE], inner, unit, packing)
        n = rank - 1
        while n >= 0:
            corner[0, n] += axes[_WIDTH, n]
            if corner[0, n] < axes[_EXTENT, n]:
                break
            corner[0, n] = 0
            n -= 1
