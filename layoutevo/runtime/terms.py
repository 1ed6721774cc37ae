"""The offsets of a packed array, as tables."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from layoutevo.runtime.boxes import LOW_BITS, LOW_MASK
from layoutevo.runtime.scheme import Geometry
from layoutevo.runtime.view import View

_LONGEST_LIST = 1 << 14
"""A list of Python numbers takes 40 bytes for each, which is little up to this length."""


class Terms:
    """Each axis's share of the offset, as tables.

    A term is a sum over the bits of its index, so it is `low[i & LOW_MASK] + high[i >> LOW_BITS]`.
    """

    def __init__(self, geometry: Geometry) -> None:
        shape, term = geometry.shape, geometry.term
        indices = [(np.arange(min(n, LOW_MASK + 1)), np.arange(0, n, LOW_MASK + 1)) for n in shape]
        tables = [[term(axis, part) for part in parts] for axis, parts in enumerate(indices)]
        self.whole_view = View.whole(shape)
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


@lru_cache(maxsize=64)
def terms_of(geometry: Geometry) -> Terms:
    return Terms(geometry)
