"""Copying between packed storage and a plain array: one compiled loop for every layout and dtype.

The array is cut into boxes, which span the index bits that are nearest on either side, so that both sides use
whole cache lines. An element's place is a sum over the bits of its indices. So one table of places serves all
boxes of a shape, and only a twisted axis is looked up for each element.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures.thread import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layoutevo.compiling import cached_jit
from layoutevo.layout.groups import Lane
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.shapes import index_bits
from layoutevo.layout.strides import Ints, address_of, fastest_first
from layoutevo.layout.twists import Skew, Swizzle

_BOX_BITS = 10
"""The 32 rows of a transposed box can all fall into one set of a cache. Twice as many would thrash it."""
_BYTES_FOR_A_THREAD = 1 << 21
"""Less is copied before a thread has started."""
_MOST_THREADS = 4
"""Memory is busy by then."""
_PLACE, _OFFSET, _TWISTED, _BY = range(4)
"""A table has these rows: the place without the share of a twisted axis, the bytes into the plain array, the
index on the twisted axis, and the index that twists it."""


class Piece(NamedTuple):
    """`length` bytes at `offset` in a plain element: a whole number, or one field of a record.

    The first element's are at `start` in the storage. Those of 2**block elements follow each other, and such
    blocks lie `period` apart. Changes are looked for in steps of `grain` bytes.
    """

    start: int
    block: int
    period: int
    offset: int
    length: int
    grain: int

    @classmethod
    def in_lane(cls, lane: Lane, scalar: np.dtype, start: int, offset: int, length: int) -> "Piece":
        grain = scalar.itemsize // 2 if scalar.kind == "c" else scalar.itemsize
        return cls(start, lane.block, lane.place(1 << lane.block) * scalar.itemsize, offset, length, grain)


class Boxes:
    """How to copy between a geometry's storage and plain arrays with these strides."""

    def __init__(self, geometry: Geometry, pieces: tuple[Piece, ...], strides: Ints) -> None:
        self._geometry, self._pieces, self._strides = geometry, pieces, strides
        self._widths = _box_widths(geometry, strides)
        self._twisting = _twisting(geometry)
        self._boxes: dict[tuple[Ints, bool], tuple[np.ndarray, np.ndarray]] = {}
        self._whole: list[tuple[Ints, np.ndarray]] | None = None

    def around(self, ranges: Sequence[range]) -> tuple[slice, ...]:
        """The region of whole boxes that has these indices on each axis."""
        return tuple(
            slice(one.start & -width, min(one.stop + width - 1 & -width, extent))
            for one, width, extent in zip(ranges, self._widths, self._geometry.shape)
        )

    def copy(
        self, storage: Any, plain: Any, region: Any = None, *, packing: bool, before: Any = None
    ) -> None:
        """Copy all, or a region from `around`: from `plain` to `storage` if `packing`, or else back.

        `before` is an earlier copy of the source, with its strides. Then only the scalars are stored whose
        bits have changed since. The caller vouches for the shapes, a writable target, and no overlap.
        """
        if region is None and self._whole is None:
            self._whole = self._corners(tuple(slice(0, extent) for extent in self._geometry.shape))
        here, there = address_of(storage), address_of(plain)
        to_before = 0 if before is None else address_of(before) - (there if packing else here)
        for shape, corners in self._corners(region) if region else self._whole or ():
            if (shape, packing) not in self._boxes:
                self._boxes[shape, packing] = self._box(shape, packing)
            box, pieces = self._boxes[shape, packing]
            rest = box, pieces, *self._twisting, here, there, to_before, packing
            size = len(corners) * box.shape[1] * sum(pieces[:, Piece._fields.index("length")].tolist())
            _in_threads(corners, rest, size // _BYTES_FOR_A_THREAD)

    def _corners(self, region: tuple[slice, ...]) -> list[tuple[Ints, np.ndarray]]:
        """Each shape of box in a region, with the table of their corners, transposed."""
        choices = []
        for one, width in zip(region, self._widths):
            ragged = (one.stop - one.start) % width
            full = np.arange(one.start, one.stop - ragged, width)
            choices.append([(width, full)] * bool(full.size) + [(ragged, [one.stop - ragged])] * bool(ragged))
        slowest_first = sorted(range(len(region)), key=lambda axis: -abs(self._strides[axis]))
        tables = []
        for choice in itertools.product(*choices):
            shape, starts = zip(*choice)
            corners = [one.transpose(slowest_first).ravel() for one in np.meshgrid(*starts, indexing="ij")]
            tables.append((shape, self._table(corners).T.copy()))
        return tables

    def _box(self, shape: Ints, packing: bool) -> tuple[np.ndarray, np.ndarray]:
        """The table of a box, in the order of the target, and the pieces."""
        index, twist = np.indices(shape).reshape(len(shape), -1), self._geometry.scheme.twist
        table, places = self._table(index), self._geometry.offset([*index])
        order = np.argsort(places if packing or isinstance(twist, Skew) else table[_OFFSET], kind="stable")
        table, places, (first, *others), run = table[:, order], places[order], self._pieces, 1
        if not others and not first.block and first.period == first.length:
            # Numbers that are adjacent on both sides, in every box, move as one piece.
            unflipped = twist.shift if isinstance(twist, Swizzle) else 0
            apart = (np.diff(places) != 1) | (np.diff(table[_OFFSET]) != first.length)
            apart |= (np.diff(table[_TWISTED] >> unflipped) != 0) | (np.diff(table[_BY]) != 0)
            run = int(np.gcd.reduce([*np.flatnonzero(apart) + 1, len(places)]))
        pieces = first._replace(length=first.length * run), *others
        return table[:, ::run].copy(), np.array(pieces, np.int64)

    def _table(self, index: Any) -> np.ndarray:
        table, twist = np.zeros((4, len(index[0])), np.int64), self._geometry.scheme.twist
        for axis, i in enumerate(index):
            table[_OFFSET] += i * self._strides[axis]
            if not twist or axis != twist.axis:
                table[_PLACE] += self._geometry.untwisted_term(axis, i)
        if twist:
            table[_TWISTED], table[_BY] = index[twist.axis], index[twist.by]
        return table


boxes_for = lru_cache(maxsize=64)(Boxes)


def _box_widths(geometry: Geometry, strides: Ints) -> list[int]:
    """A box spans the nearest index bits of the plain array and of the storage, taken in turn."""
    shape, twist = geometry.shape, geometry.scheme.twist
    bits = [(axis, n) for axis in fastest_first(shape, strides) for n in range(index_bits(shape[axis]))]
    in_storage = {(axis, n): geometry.untwisted_term(axis, 1 << n) for axis, n in bits}
    if twist:  # a neighbour along `by` lies further along the twisted axis too
        for n in range(index_bits(shape[twist.axis])):
            if (twist.axis, n) in in_storage and (twist.by, n) in in_storage:
                in_storage[twist.axis, n] = min(in_storage[twist.axis, n], in_storage[twist.by, n])
    turns = itertools.chain(*zip(bits, sorted(bits, key=in_storage.__getitem__)))
    axes = [axis for axis, _ in dict.fromkeys(turns)][:_BOX_BITS]
    return [1 << axes.count(axis) for axis in range(len(shape))]


def _twisting(geometry: Geometry) -> tuple[np.ndarray, np.ndarray, int]:
    """The twisted axis's share of a place, what each index on the other axis makes of index 0, and a wrap.

    A skew adds that change to any other index, modulo the wrap. A swizzle has no wrap, and flips bits.
    """
    shape, twist = geometry.shape, geometry.scheme.twist
    if not twist or 0 in shape:
        return np.empty(0, np.int64), np.empty(0, np.int64), 0
    index = [np.arange(extent) if axis == twist.by else 0 for axis, extent in enumerate(shape)]
    terms = geometry.untwisted_term(twist.axis, np.arange(geometry.spans[twist.axis]))
    return terms, twist.changed(index, shape), shape[twist.axis] if isinstance(twist, Skew) else 0


def _in_threads(corners: np.ndarray, rest: tuple[Any, ...], wanted: int) -> None:
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS, _MOST_THREADS)  # type: ignore[attr-defined]
    if threads < 2:
        _copy_boxes(corners, *rest)
        return
    first, *others = np.array_split(corners, threads)
    jobs, own = [], [first]
    with ThreadPoolExecutor(len(others)) as pool:
        for part in others:
            try:
                jobs.append(pool.submit(_copy_boxes, part, *rest))
            except RuntimeError:  # no thread can start, as while Python exits
                own.append(part)
        for part in own:
            _copy_boxes(part, *rest)
    for job in jobs:
        job.result()


def _by_size(builder: Any, size: Any, sizes: Sequence[int], emit: Callable[[Any], None]) -> None:
    """Emit code for each of these sizes, in which the size is a constant, and once more for any other."""
    if not sizes:
        emit(size)
        return
    with builder.if_else(builder.icmp_signed("==", size, size.type(sizes[0]))) as (equal, other):
        with equal:
            emit(size.type(sizes[0]))
        with other:
            _by_size(builder, size, sizes[1:], emit)


@intrinsic
def _move(typing: Any, target: Any, source: Any, length: Any, grain: Any, to_before: Any) -> Any:
    """Move `length` bytes for each entry of the tables. A side is (address, table, scale).

    With `to_before`, only the scalars move that differ from those which lie so many bytes further.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        *sides, length, grain, to_before = values
        sides = [cgutils.unpack_tuple(builder, side) for side in sides]
        tables = [context.make_array(target[1])(context, builder, table) for _, table, _ in sides]

        def for_each_entry(emit: Callable[..., None], size: Any) -> None:
            with cgutils.for_range(builder, tables[0].nitems) as loop:
                entries = (builder.load(builder.gep(table.data, [loop.index])) for table in tables)
                pairs = zip(sides, entries)
                emit(size, *(builder.add(first, builder.mul(n, scale)) for (first, _, scale), n in pairs))

        def move(size: Any, *addresses: Any) -> None:
            to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in addresses)
            cgutils.raw_memcpy(builder, to, origin, size, 1)

        def move_if_changed(size: Any, to: Any, new: Any) -> None:
            kind = llvm.IntType(8 * size.constant).as_pointer()
            to, new, old = (builder.inttoptr(one, kind) for one in (to, new, builder.add(new, to_before)))
            value = builder.load(new, align=1)
            with builder.if_then(builder.icmp_unsigned("!=", value, builder.load(old, align=1))):
                builder.store(value, to, align=1)

        def move_each_changed(size: Any, *addresses: Any) -> None:
            with cgutils.for_range(builder, builder.udiv(length, size)) as loop:
                move_if_changed(size, *(builder.add(one, builder.mul(loop.index, size)) for one in addresses))

        def move_changes(size: Any) -> None:
            size = size if isinstance(size, llvm.Constant) else size.type(1)
            with builder.if_else(builder.icmp_signed("==", length, size)) as (single, several):
                with single:
                    for_each_entry(move_if_changed, size)
                with several:
                    for_each_entry(move_each_changed, size)

        with builder.if_else(cgutils.is_not_null(builder, to_before)) as (comparing, copying):
            with comparing:
                _by_size(builder, grain, (8, 4, 2), move_changes)
            with copying:
                _by_size(builder, length, (8, 4, 16, 32, 2, 1), partial(for_each_entry, move))

    return types.void(target, source, *[types.int64] * 3), generate


@cached_jit(nogil=True, no_cfunc_wrapper=True, boundscheck=False)
def _copy_boxes(
    corners: np.ndarray,
    box: np.ndarray,
    pieces: np.ndarray,
    terms: np.ndarray,
    changes: np.ndarray,
    wrap: int,
    storage: int,
    plain: int,
    to_before: int,
    packing: bool,
) -> None:
    """`storage` and `plain` are addresses. An earlier copy of the source lies `to_before` bytes from it."""
    count, offsets, own_places = box.shape[1], box[_OFFSET], box[_PLACE]
    scratch = np.empty((2, count), np.int64)
    places, in_blocks = scratch[0] if len(terms) else own_places, scratch[1]
    for n in range(len(corners)):
        first_place, first_offset, first_twisted, first_by = corners[n]
        for k in range(count if len(terms) else 0):
            # Unsigned indices spare the test for those that count from the end.
            i, change = first_twisted + box[_TWISTED, k], changes[np.uint64(first_by + box[_BY, k])]
            i = i + change - wrap * (i + change >= wrap) if wrap else i ^ change
            places[k] = own_places[k] + terms[np.uint64(i)]
        for p in range(len(pieces)):
            start, block, period, offset, length, grain = pieces[p]
            for k in range(count if block else 0):
                place = first_place + places[k]
                in_blocks[k] = (place >> block) * period + (place & (1 << block) - 1) * length
            first = storage + start
            here = (
                (first, in_blocks, np.int64(1)) if block else (first + first_place * period, places, period)
            )
            there = plain + first_offset + offset, offsets, np.int64(1)
            _move(here if packing else there, there if packing else here, length, grain, to_before)
