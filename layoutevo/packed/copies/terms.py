"""The offsets of a packed array, as tables."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from layoutevo.layout.scheme import Geometry
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.packed.copies.boxes import LOW_BITS, LOW_MASK
from layoutevo.packed.view import View

_LONGEST_LIST = 1 << 14
"""A list of Python numbers takes 40 bytes for each, which is little up to this length."""


class Terms:
    """Each axis's share of the offset, as tables.

    A term is a sum over the bits of its index, so it is `low[i & LOW_MASK] + high[i >> LOW_BITS]`.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.whole_view = View.whole(geometry.shape)
        self._tabulate(geometry.shape, geometry.term)

    def _tabulate(self, shape: Sequence[int], term: Callable[[int, Any], Any]) -> None:
        indices = [(np.arange(min(n, LOW_MASK + 1)), np.arange(0, n, LOW_MASK + 1)) for n in shape]
        tables = [[term(axis, part) for part in parts] for axis, parts in enumerate(indices)]
        self.lists = [(low.tolist(), high.tolist()) for low, high in tables]
        self.tables = np.zeros((len(shape), 2, max(len(t) for pair in tables for t in pair)), np.int64)
        for axis, (low, high) in enumerate(tables):
            self.tables[axis, 0, : len(low)], self.tables[axis, 1, : len(high)] = low, high

    @cached_property
    def full_lists(self) -> list[list[int]] | None:
        """Every term of every axis, unless that would be many."""
        shape = self.whole_view.shape
        if max(shape) > _LONGEST_LIST:
            return None
        return [[a + b for b in high for a in low][:n] for (low, high), n in zip(self.lists, shape)]

    def term(self, axis: int, i: int) -> int:
        low, high = self.lists[axis]
        return low[i & LOW_MASK] + high[i >> LOW_BITS]

    def place(self, index: Sequence[int]) -> int:
        place = 0
        for axis, i in enumerate(index):
            place += self.term(axis, i)
        return place

    def origin(self, view: View) -> int:
        """The share of the axes that a view, which is not empty, holds at one index."""
        index = list(view.start)
        for along, step in zip(view.along, view.step):
            if step:
                index[along] = 0
        return self.place(index)

    def run(self, axis: int, most: int) -> int:
        """The largest power of two, up to `most`, at whose multiples as many adjacent elements begin."""
        low, run = self.lists[axis][0], 1
        while run < most and run < len(low) and low[run] == run:
            run *= 2
        return run


class ElementTerms(Terms):
    """For any scheme. The terms are those of an element's place, after a twist and before a lane."""

    full_lists = None

    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.whole_view = geometry, View.whole(geometry.shape)
        self._outer = outer = len(geometry.shape) - len(geometry.scheme.lane.inner)
        spans = (*geometry.spans, *geometry.shape[len(geometry.spans) :])
        self._tabulate(spans, lambda axis, i: geometry.untwisted_term(axis, i) if axis < outer else i * 0)

    def place(self, index: Sequence[int]) -> int:
        scheme, outer = self.geometry.scheme, [*index[: self._outer]]
        if scheme.twist:
            outer[scheme.twist.axis] = scheme.twist.changed(index, self.geometry.shape)
        return scheme.lane.place(super().place(outer), index[self._outer :])

    def run(self, axis: int, most: int) -> int:
        scheme = self.geometry.scheme
        if scheme.twist and axis in (scheme.twist.axis, scheme.twist.by):
            is_flipped = isinstance(scheme.twist, Swizzle) and axis == scheme.twist.axis
            most = min(most, 1 << scheme.twist.shift if is_flipped else 1)  # type: ignore[attr-defined]
        if scheme.lane.spacing > 1:
            most = min(most, self._run_in_block(axis) if scheme.lane.place(1) == 1 else 1)
        return super().run(axis, most)

    def _run_in_block(self, axis: int) -> int:
        """A run must not pass the end of a block, wherever the other axes make it begin."""
        low, high = self.lists[axis]
        run = math.gcd(super().run(axis, 1 << self.geometry.scheme.lane.block), *high)
        return math.gcd(run, *low[::run], int(np.gcd.reduce(np.delete(self.tables, axis, 0), None)))

    def within(self, index: Sequence[int]) -> int:
        """The share of a subarray's axes."""
        return self.geometry.scheme.lane.place(0, index[self._outer :])

    @cached_property
    def twisting(self) -> tuple[int, int, np.ndarray, int]:
        """The twisted axis or -1, the axis it goes by, what each index there makes of index 0, and a wrap.

        A skew adds that change to any other index, modulo the wrap. A swizzle has none, and flips bits.
        """
        shape, twist = self.geometry.shape, self.geometry.scheme.twist
        if not twist:
            return -1, -1, np.zeros(1, np.int64), 0
        index = [np.arange(extent) if axis == twist.by else 0 for axis, extent in enumerate(shape)]
        wrap = shape[twist.axis] if isinstance(twist, Skew) else 0
        return twist.axis, twist.by, twist.changed(index, shape), wrap


@lru_cache(maxsize=256)
def terms_of(geometry: Geometry) -> Terms:
    return Terms(geometry) if geometry.scheme.is_additive else element_terms_of(geometry)


@lru_cache(maxsize=256)
def element_terms_of(geometry: Geometry) -> ElementTerms:
    return ElementTerms(geometry)
