"""Copying between a view of a packed array and a plain array, for every layout with one compiled routine.

The view is cut into boxes that span what is nearest on either side, so that both use whole cache lines.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from layoutevo.runtime.compiling import cached_jit
from layoutevo.runtime.strides import address_of
from layoutevo.runtime.view import View

LOW_BITS = 10
"""An index is looked up in two parts, so that the tables stay small however long an axis is."""
LOW_MASK = (1 << LOW_BITS) - 1
_BOX_BYTES = 1 << 15
"""A box stays in the first or second cache while it is copied."""
_RUN = 8
"""Adjacent elements are moved this many at a time."""
_SHORTEST_ROW = 8
"""A shorter inner loop costs more in its own upkeep than a stride inside the box does."""
_UNITS = {1: np.uint8(0), 2: np.uint16(0), 4: np.uint32(0), 8: np.uint64(0), 16: np.complex128(0)}
"""The routine is compiled for each size of element, which a value of that size selects."""


class Terms:
    """Each axis's share of the offset, as tables.

    A term is a sum over the bits of its index, so it is `low[i & LOW_MASK] + high[i >> LOW_BITS]`.
    """

    def __init__(self, shape: Sequence[int], term: Callable[[int, Any], Any]) -> None:
        indices = [(np.arange(min(n, LOW_MASK + 1)), np.arange(0, n, LOW_MASK + 1)) for n in shape]
        self.tables = [[term(axis, part) for part in parts] for axis, parts in enumerate(indices)]
        self.joined = np.zeros((len(shape), 2, max(len(t) for pair in self.tables for t in pair)), np.int64)
        for axis, (low, high) in enumerate(self.tables):
            self.joined[axis, 0, : len(low)], self.joined[axis, 1, : len(high)] = low, high

    @cached_property
    def lists(self) -> list[tuple[list[int], list[int]]]:
        """The tables for single indices, which Python's own numbers serve faster."""
        return [(low.tolist(), high.tolist()) for low, high in self.tables]

    def origin(self, view: View) -> int:
        """The share of the axes that a view, which is not empty, holds at one index."""
        moving = [along for along, step in zip(view.along, view.step) if step]
        return sum(
            low[i & LOW_MASK] + high[i >> LOW_BITS]
            for axis, (i, (low, high)) in enumerate(zip(view.start, self.lists))
            if axis not in moving
        )


def copy_elements(storage: np.ndarray, terms: Terms, view: View, plain: np.ndarray, *, packing: bool) -> None:
    """Copy from `plain` into a view of `storage` if `packing`, or else the other way.

    The caller vouches for equal shapes and dtypes, a writable target, and no overlap.
    """
    if plain.size:
        starts = [view.start[along] for along in view.along]
        axes = np.array((*view.shape, *view.along, *starts, *view.step, *plain.strides), np.int64)
        unit = _UNITS[plain.itemsize]
        _copy_boxes(
            unit, address_of(storage), terms.joined, terms.origin(view), axes, address_of(plain), packing
        )


def _bytes_in(unit: Any) -> int:
    return unit.bitwidth // 8


@intrinsic
def _size_of(typing: Any, unit: Any) -> Any:
    return types.int64(unit), lambda context, *_: context.get_constant(types.int64, _bytes_in(unit))


@intrinsic(prefer_literal=True)
def _move_bytes(typing: Any, unit: Any, count: Any, target: Any, source: Any) -> Any:
    """Copy `count` elements between two addresses. A constant count becomes a few plain moves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, origin = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[2:])
        cgutils.raw_memcpy(builder, to, origin, values[1], _bytes_in(unit))

    return types.void(unit, types.int64, types.int64, types.int64), generate


@cached_jit(nogil=True)
def _term_at(tables: np.ndarray, along: int, i: int) -> int:
    return tables[along, 0, i & LOW_MASK] + tables[along, 1, i >> LOW_BITS]


@cached_jit(nogil=True)
def _box_widths(tables: np.ndarray, axes: np.ndarray, limit: int) -> np.ndarray:
    """Double the box along the axis that adds the nearest elements, for each side in turn."""
    rank = len(axes) // 5
    widths = np.empty(rank, np.int64)
    for n in range(rank):
        widths[n] = 1
    volume, for_storage = 1, False
    while volume < limit:
        best, nearest = -1, 0
        for n in range(rank):
            if widths[n] < axes[n]:
                distance = abs(axes[4 * rank + n]) * widths[n]
                if for_storage or distance == 0:
                    distance = abs(_term_at(tables, axes[rank + n], abs(axes[3 * rank + n]) * widths[n]))
                if best < 0 or distance < nearest:
                    best, nearest = n, distance
        if best < 0:
            break
        wider = min(2 * widths[best], axes[best])
        volume = volume // widths[best] * wider
        widths[best], for_storage = wider, not for_storage
    return widths


@cached_jit(nogil=True)
def _copy_boxes(
    unit: Any, storage: int, tables: np.ndarray, origin: int, axes: np.ndarray, plain: int, packing: bool
) -> None:
    size, rank = _size_of(unit), len(axes) // 5
    widths = _box_widths(tables, axes, _BOX_BYTES // size)
    shape, strides = axes[:rank], axes[4 * rank :]
    inner, widest = 0, 0
    for n in range(rank):
        widest = n if widths[n] >= widths[widest] else widest
    inner = widest
    for n in range(rank):
        if widths[n] >= _SHORTEST_ROW and abs(strides[n]) < abs(strides[inner]):
            inner = n
    places = np.empty((rank, widths[widest]), np.int64)
    state = np.empty((3, rank), np.int64)
    corner, counts, index = state[0], state[1], state[2]
    for n in range(rank):
        corner[n] = index[n] = 0
    changed, stride = 0, strides[inner]
    while changed >= 0:
        for n in range(changed, rank):
            counts[n] = min(widths[n], shape[n] - corner[n])
            along, start, step = axes[rank + n], axes[2 * rank + n], axes[3 * rank + n]
            for k in range(counts[n]):
                places[n, k] = _term_at(tables, along, start + (corner[n] + k) * step) * size if step else 0
        length, row = counts[inner], places[inner]
        whole = stride == size and row[length - 1] - row[0] == (length - 1) * size
        here, there = storage + origin * size, plain
        for n in range(rank):
            here += places[n, 0] if n != inner else 0
            there += corner[n] * strides[n]
        n = 0
        while n >= 0:
            if whole and packing:
                _move_bytes(unit, length, here + row[0], there)
            elif whole:
                _move_bytes(unit, length, there, here + row[0])
            elif packing:
                for k in range(length):
                    _move_bytes(unit, 1, here + row[k], there + k * stride)
            else:
                for k in range(length):
                    _move_bytes(unit, 1, there + k * stride, here + row[k])
            n = rank - 1
            while n >= 0:
                if n != inner:
                    old = index[n]
                    new = old + 1 if old + 1 < counts[n] else 0
                    here += places[n, new] - places[n, old]
                    there += (new - old) * strides[n]
                    index[n] = new
                    if new:
                        break
                n -= 1
        changed = rank - 1
        while changed >= 0:
            corner[changed] += widths[changed]
            if corner[changed] < shape[changed]:
                break
            corner[changed] = 0
            changed -= 1
