"""A plan for copying between two layouts, box by box, with both sides read in their own order.

A box spans the index bits that are cheapest on either side. It is gathered into a small buffer in
the source's order and scattered in the target's, so neither side meets a long stride.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

Weights = Sequence[Sequence[int]]
"""For each axis, what each bit of its index adds to the offset."""


class Boxes(NamedTuple):
    """Arrays with a leading axis of 2 hold the source's values, then the target's.

    Coordinates inside a box are packed into one integer with a guard bit above each. An element is
    inside the array when `(limit - coordinates) & guard == guard`.
    """

    counts: np.ndarray  # boxes along each axis
    starts: np.ndarray  # where each axis begins in `corners` and `limits`
    corners: np.ndarray  # the term that a box's place on an axis adds to its offset
    limits: np.ndarray  # the term that it adds to the packed limit
    offsets: np.ndarray  # of each element from the box's corner, in that side's order
    coordinates: np.ndarray  # of each element, in that side's order
    slots: np.ndarray  # for each element in the target's order, its place in the source's
    guard: int


def _subset_sums(weights: Sequence[int]) -> np.ndarray:
    """Entry n is the sum of the weights that the bits of n pick."""
    sums = np.zeros(1 << len(weights), np.int64)
    for n, weight in enumerate(weights):
        np.add(sums[: 1 << n], weight, out=sums[1 << n : 2 << n])
    return sums


def weights_of(shape: Sequence[int], term: Callable[[int, int], int]) -> Weights:
    """`term(axis, i)` is the share of one index in the offset."""
    return [
        [term(axis, 1 << n) for n in range((extent - 1).bit_length())] for axis, extent in enumerate(shape)
    ]


def plan_boxes(shape: Sequence[int], source: Weights, target: Weights, box_bits: int) -> Boxes:
    sides = (source, target)
    bits = [(axis, n) for axis, weights in enumerate(source) for n in range(len(weights))]
    ranked = [sorted(bits, key=lambda bit: abs(side[bit[0]][bit[1]])) for side in sides]
    box = [*dict.fromkeys(bit for pair in zip_longest(*ranked) for bit in pair)][:box_bits]
    widths = [sum(axis == a for a, _ in box) for axis in range(len(shape))]
    fields = [sum(widths[:axis]) + axis for axis in range(len(shape))]
    orders = [[bit for bit in order if bit in box] for order in ranked]
    counts = [-(-extent >> width) for extent, width in zip(shape, widths)]
    limits = [
        (np.minimum(extent - (np.arange(count) << width), 1 << width) - 1 + (1 << width)) << field
        for extent, count, width, field in zip(shape, counts, widths, fields)
    ]
    corners = [
        np.concatenate(
            [_subset_sums(axis[width:])[:count] for axis, width, count in zip(side, widths, counts)]
        )
        for side in sides
    ]
    return Boxes(
        counts=np.array(counts),
        starts=np.cumsum([0, *counts[:-1]]),
        corners=np.array(corners),
        limits=np.concatenate(limits),
        offsets=np.array(
            [_subset_sums([side[a][n] for a, n in order]) for side, order in zip(sides, orders)]
        ),
        coordinates=np.array([_subset_sums([1 << fields[a] + n for a, n in order]) for order in orders]),
        slots=_subset_sums([1 << orders[0].index(bit) for bit in orders[1]]),
        guard=sum(1 << field + width for field, width in zip(fields, widths)),
    )
