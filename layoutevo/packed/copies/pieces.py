"""Copying where an offset is no sum over the axes, or an element lies in several pieces.

One compiled routine serves twists, lanes with blocks and records, at all extents. It finds the places of a
row of elements once, and then moves each piece of them.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layoutevo.compiling import cached_jit
from layoutevo.layout.groups import Lane
from layoutevo.layout.strides import Ints, address_of
from layoutevo.packed.copies.boxes import LARGEST_UNIT_BYTES, LOW_BITS, LOW_MASK, move_row
from layoutevo.packed.copies.copying import FEWEST_UNITS, grown_box, parts_in_units
from layoutevo.packed.copies.terms import ElementTerms
from layoutevo.packed.view import View

_PIECES_BOX_BYTES = 1 << 14
"""A box stays in the first cache while one piece after the other is taken from it."""
_FEWEST_IN_BOX = 64
"""However large the elements are, for the upkeep of the loops."""


class Piece(NamedTuple):
    """`length` bytes, at `offset` in a plain element.

    The first element's are at `start` in the storage. Those of 2**block elements lie `width` apart, and such
    blocks lie `period` apart.
    """

    start: int
    block: int
    period: int
    width: int
    offset: int
    length: int

    @classmethod
    def in_lane(cls, lane: Lane, itemsize: int, start: int, offset: int, length: int) -> "Piece":
        period, width = lane.place(1 << lane.block) * itemsize, lane.place(1) * itemsize
        return cls(start, lane.block, period, width, offset, length)


class Picked(NamedTuple):
    """On this axis of the array, the view's indices 0, 1, 2... stand for `indices`."""

    axis: int
    indices: np.ndarray


def copy_pieces(
    storage: np.ndarray,
    terms: ElementTerms,
    view: View,
    pieces: tuple[Piece, ...],
    plain: np.ndarray,
    *,
    packing: bool,
    picked: Picked | None = None,
) -> None:
    """Like `copy_elements`, with the same duties for the caller. `picked` needs a scheme without a twist."""
    if not plain.size:
        return
    size, strides, is_number = plain.itemsize, plain.strides, storage.dtype == plain.dtype
    here = address_of(storage) + terms.within(view.start) * size
    dense, twisting = [is_number and stride == size for stride in strides], terms.twisting
    if picked:
        # That is a swizzle of the axis by itself.
        twisting = picked.axis, picked.axis, picked.indices ^ np.arange(len(picked.indices)), 0
        dense = [is_dense and along != picked.axis for is_dense, along in zip(dense, view.along)]
    for axis, skipped, run, shape in parts_in_units(terms, view, dense, size):
        starts, there = np.array(view.start, np.int64), address_of(plain) + skipped * strides[axis]
        starts[view.along[axis]] += skipped
        step, distances = ((*old[:axis], old[axis] * run, *old[axis + 1 :]) for old in (view.step, strides))
        axes, inner = _rows_plan(terms, shape, view.along, step, distances, size, run)
        units = _units_of(tuple(piece._replace(length=size * run) for piece in pieces) if run > 1 else pieces)
        _copy_rows(here, there, terms.tables, starts, axes, units, inner, *twisting, packing)


@lru_cache(maxsize=256)
def _units_of(pieces: Sequence[Piece]) -> np.ndarray:
    """The same bytes, as few pieces whose lengths are powers of two. They are sorted by their spacing."""
    joined: list[Piece] = []
    for piece in sorted(pieces, key=lambda piece: (piece.block, piece.period, piece.width, piece.start)):
        if joined and _without_first(joined[-1], joined[-1].length) == piece._replace(length=0):
            joined[-1] = joined[-1]._replace(length=joined[-1].length + piece.length)
        else:
            joined.append(piece)
    units = []
    for piece in joined:
        while piece.length:
            units.append(piece._replace(length=min(1 << piece.length.bit_length() - 1, LARGEST_UNIT_BYTES)))
            piece = _without_first(piece, units[-1].length)
    return np.array(units, np.int64).reshape(-1, len(Piece._fields))


def _without_first(piece: Piece, count: int) -> Piece:
    return piece._replace(start=piece.start + count, offset=piece.offset + count, length=piece.length - count)


@lru_cache(maxsize=256)
def _rows_plan(
    terms: ElementTerms, shape: Ints, along: Ints, step: Ints, strides: Ints, itemsize: int, run: int
) -> tuple[np.ndarray, int]:
    """A row of numbers for each axis, as `_copy_rows` reads them, and the axis along which it copies."""

    def moved(axis: int, count: int) -> list[int]:
        return [
            abs(step[axis]) * count % extent * (n == along[axis])
            for n, extent in enumerate(terms.whole_view.shape)
        ]

    def in_storage(axis: int, count: int) -> int:
        return terms.place(moved(axis, count))

    def in_plain(axis: int, count: int) -> int:
        return abs(strides[axis]) * count or in_storage(axis, count)

    axes = range(len(shape))
    widths = grown_box(
        shape, max(_PIECES_BOX_BYTES // (itemsize * run), _FEWEST_IN_BOX), (in_storage, in_plain)
    )
    long_axes = [axis for axis in axes if widths[axis] >= min(FEWEST_UNITS, max(widths))]
    inner = min(long_axes, key=lambda axis: (abs(strides[axis]), -widths[axis]))
    within = [terms.within(moved(axis, 1)) * np.sign(step[axis]) * itemsize for axis in axes]
    return np.array([*zip(shape, along, step, strides, widths, within)], np.int64), inner


@cached_jit(nogil=True, no_cfunc_wrapper=True)
def _copy_rows(
    storage: int,
    plain: int,
    tables: np.ndarray,
    starts: np.ndarray,
    axes: np.ndarray,
    units: np.ndarray,
    inner: int,
    twisted: int,
    by: int,
    changes: np.ndarray,
    wrap: int,
    packing: bool,
) -> None:
    """Copy box by box, in rows. `storage` and `plain` are addresses. See `ElementTerms.twisting`."""
    extent, along, step, stride, width, within = range(6)
    rank, runs_along, row_step = len(axes), axes[inner, along], axes[inner, step]
    counters = np.empty((3, max(rank, len(starts))), np.int64)
    corner, at, index = counters[0], counters[1], counters[2]
    rows = np.empty((2, axes[inner, width]), np.int64)
    elements, places = rows[0], rows[1]
    low, high, twisted_low, twisted_high = (
        tables[runs_along, 0],
        tables[runs_along, 1],
        tables[twisted, 0],
        tables[twisted, 1],
    )
    for n in range(rank):
        corner[n] = at[n] = 0
    n = 0
    while n >= 0:
        here, there, shared = storage, plain, 0
        for n in range(len(starts)):
            index[n] = starts[n]
        for n in range(rank):
            index[axes[n, along]] += at[n] * axes[n, step]
            here, there = here + at[n] * axes[n, within], there + at[n] * axes[n, stride]
        for n in range(len(starts)):
            if n != twisted and n != runs_along:
                shared += tables[n, 0, index[n] & LOW_MASK] + tables[n, 1, index[n] >> LOW_BITS]
        count, first = min(axes[inner, width], axes[inner, extent] - at[inner]), index[runs_along]
        # Unsigned indices spare the test for those that count from the end.
        for k in range(count):
            i = first + k * row_step
            own = low[i & LOW_MASK] + high[np.uint64(i >> LOW_BITS)] if runs_along != twisted else 0
            elements[k] = shared + own
        if twisted >= 0:
            first, other = index[twisted], index[by]
            own_step, other_step = row_step * (runs_along == twisted), row_step * (runs_along == by)
            for k in range(count):
                i, change = first + k * own_step, changes[np.uint64(other + k * other_step)]
                i = i + change - wrap * (i + change >= wrap) if wrap else i ^ change
                elements[k] += twisted_low[i & LOW_MASK] + twisted_high[np.uint64(i >> LOW_BITS)]
        for u in range(len(units)):
            block, period, spread = units[u, 1], units[u, 2], units[u, 3]
            if not u or block != units[u - 1, 1] or period != units[u - 1, 2] or spread != units[u - 1, 3]:
                mask, skip = (1 << block) - 1, axes[inner, within]
                for k in range(count):
                    places[k] = (elements[k] >> block) * period + (elements[k] & mask) * spread + k * skip
            table, part = np.int64(places.ctypes.data), there + units[u, 4]
            move_row(here + units[u, 0], table, count, part, axes[inner, stride], units[u, 5], packing)
        n = rank - 1
        while n >= 0:  # the next row of this box
            at[n] += n != inner
            if n != inner and at[n] < min(corner[n] + axes[n, width], axes[n, extent]):
                break
            at[n] = corner[n]
            n -= 1
        if n < 0:
            n = rank - 1
            while n >= 0:  # the next box
                at[n] = corner[n] = corner[n] + axes[n, width]
                if corner[n] < axes[n, extent]:
                    break
                at[n] = corner[n] = 0
                n -= 1
