"""From the words of a trace to addresses.

An offset is a sum over the bits of the coordinates, so four table look-ups of 11 bits each map any
word under any layout, with no compilation.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.fitness.replay import SMALL_PAGE_BITS
from layoutevo.layout import Plan
from layoutevo.program import Buffer
from layoutevo.trace.words import COORDINATE_BITS

TABLE_BITS = 11
_RUN_BITS = 15  # even small pages get their frames in runs
_HUGE_PAGES_FROM = 4 << 20
_ARRAY_SPACING = 1 << 44


class Placement(NamedTuple):
    """For each array: its address tables and element size, and log2 of its contiguous stretches and pages.

    Each stretch goes to a pseudo-random place, as the operating system would put it. With 0,
    addresses are used as they are.
    """

    tables: np.ndarray
    sizes: np.ndarray
    stretches: np.ndarray
    pages: np.ndarray


def place(names: Sequence[str], arrays: Mapping[str, Buffer], plan: Plan, page: int | None) -> Placement:
    """Place arrays as the allocator does or, with no `page`, as the paper does."""
    tables = np.zeros((len(names), COORDINATE_BITS // TABLE_BITS, 1 << TABLE_BITS), np.int64)
    pages = np.full(len(names), SMALL_PAGE_BITS)
    for n, name in enumerate(names):
        array = arrays[name]
        layout = plan.get(name, array.layout)
        weights = [weight * array.itemsize for axis in reversed(layout.weights) for weight in axis]
        for part, table in enumerate(tables[n]):
            # Entry n is the sum of the weights that the bits of n pick.
            for bit, weight in enumerate(weights[part * TABLE_BITS : (part + 1) * TABLE_BITS]):
                np.add(table[: 1 << bit], weight, out=table[1 << bit : 2 << bit])
        if page is None:
            tables[n, 0] += n * (2**32 - 1)
        else:
            # Packed storage starts on a page. An array as given starts where it really does.
            tables[n, 0] += n * _ARRAY_SPACING + (0 if name in plan else array.start)
            if layout.size * array.itemsize >= _HUGE_PAGES_FROM:
                pages[n] = page.bit_length() - 1
    sizes = np.array([arrays[name].itemsize for name in names], np.int64)
    return Placement(tables.ravel(), sizes, np.maximum(pages, _RUN_BITS) * (page is not None), pages)
