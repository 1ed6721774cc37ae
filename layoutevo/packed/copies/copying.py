"""Copying between a view of a packed array and a plain array, for every layout with one compiled routine.

Elements that are adjacent on both sides move together, as one unit. The view is cut into boxes that span
what is nearest on either side, so that both use whole cache lines.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from layoutevo.layout.strides import Ints, address_of
from layoutevo.packed.copies.boxes import LARGEST_UNIT_BYTES, LINE_BYTES, WINDOW, BoxPlan, copy_boxes
from layoutevo.packed.copies.terms import Terms
from layoutevo.packed.view import View

_BOX_BYTES = 1 << 18
"""A box stays in the second cache while it is copied."""
_TURNING_BOX_BYTES = 1 << 14
"""Rows that cross the storage's own take little of each line, which then has to stay in the first cache."""
FEWEST_UNITS = 8
"""A shorter row costs more in the upkeep of its loop than it gains."""
_FEWEST_FOR_UNITS = 4096
"""Fewer elements are copied in less time than it takes to cut off the ragged ends of their rows."""


def copy_elements(storage: np.ndarray, terms: Terms, view: View, plain: np.ndarray, *, packing: bool) -> None:
    """Copy from `plain` into a view of `storage` if `packing`, or else the other way.

    The caller vouches for equal shapes and dtypes, a writable target, and no overlap.
    """
    if not plain.size:
        return
    size, strides = plain.itemsize, plain.strides
    fills = packing and not any(strides) and plain.size >= _FEWEST_FOR_UNITS
    if fills:
        plain = np.full(LARGEST_UNIT_BYTES // size, plain.flat[0])
    here, there = address_of(storage) + terms.origin(view) * size, address_of(plain)
    dense = [fills or stride == size for stride in strides]
    for axis, skipped, run, shape in parts_in_units(terms, view, dense, size):
        starts = np.array([view.start[along] for along in view.along], np.int64)
        starts[axis] += skipped
        plan = _box_plan(terms, shape, view.along, view.step, strides, axis, run, size)
        copy_boxes(here, terms.tables, starts, there + skipped * strides[axis], *plan, packing)


def parts_in_units(
    terms: Terms, view: View, dense: list[bool], itemsize: int
) -> Iterator[tuple[int, int, int, Ints]]:
    """A view cut into whole units, and single elements before and after them.

    For each part: the axis of the cut, the elements before it there, those in a unit, and its shape in units.
    """
    axis, run = _adjacent_run(terms, view, dense, itemsize)
    head = -view.start[view.along[axis]] % run
    count, tail = divmod(view.shape[axis] - head, run)
    for skipped, units, width in ((0, head, 1), (head, count, run), (head + count * run, tail, 1)):
        if units:
            yield axis, skipped, width, (*view.shape[:axis], units, *view.shape[axis + 1 :])


def _adjacent_run(terms: Terms, view: View, dense: list[bool], itemsize: int) -> tuple[int, int]:
    """An axis, and how many of its elements make a unit. The plain array has no gaps on the `dense` axes."""
    if math.prod(view.shape) >= _FEWEST_FOR_UNITS:
        for axis, (along, step, extent) in enumerate(zip(view.along, view.step, view.shape)):
            run = terms.run(along, LARGEST_UNIT_BYTES // itemsize) if dense[axis] and step == 1 else 1
            if run > 1 and (extent >= run * FEWEST_UNITS or view.start[along] % run == extent % run == 0):
                return axis, run
    return 0, 1


@lru_cache(maxsize=256)
def _box_plan(
    terms: Terms, shape: Ints, along: Ints, step: Ints, strides: Ints, run_axis: int, run: int, itemsize: int
) -> BoxPlan:
    """`shape` counts units, which are `run` elements along `run_axis`."""
    axes, unit = range(len(shape)), run * itemsize
    steps, distances = (
        [n * run if axis == run_axis else n for axis, n in enumerate(old)] for old in (step, strides)
    )

    def in_storage(axis: int, units: int) -> int:
        return abs(terms.term(along[axis], abs(steps[axis]) * units)) * itemsize

    def in_plain(axis: int, units: int) -> int:
        return abs(distances[axis]) * units or in_storage(axis, units)

    def box_of(size: int) -> tuple[list[int], int]:
        """The widths of a box, and the axis of its rows."""
        widths = grown_box(shape, min(size // unit, WINDOW), (in_storage, in_plain))
        long_axes = [axis for axis in axes if widths[axis] >= min(FEWEST_UNITS, max(widths))]
        return widths, min(long_axes, key=lambda axis: (abs(distances[axis]), -widths[axis]))

    widths, inner = box_of(_BOX_BYTES)
    across = min((axis for axis in axes if shape[axis] > 1), key=lambda n: in_storage(n, 1), default=inner)
    if 2 * unit >= LINE_BYTES and widths[across] >= FEWEST_UNITS:
        inner = across  # such units can move in any order, and the storage's is the easiest to foresee
    # Where the sides run along different axes, the lines of a row can all fall into one set of the cache.
    # Such a box passes through a buffer, whose rows are a line longer than they need to be.
    length = widths[across] * unit
    buffered = (
        across != inner and length >= LINE_BYTES and in_storage(across, widths[across] - 1) == length - unit
    )
    if across != inner and not buffered:
        widths, inner = box_of(_TURNING_BOX_BYTES)
    buffer_strides, buffer_bytes = [unit] * len(shape), length + LINE_BYTES
    for axis in sorted(set(axes) - {across}, key=lambda axis: abs(distances[axis])):
        buffer_strides[axis], buffer_bytes = buffer_bytes, buffer_bytes * widths[axis]
    columns = np.array((shape, along, steps, distances, widths, buffer_strides), np.int64)
    return BoxPlan(columns, itemsize, unit, inner, across, buffer_bytes * buffered)


def grown_box(shape: Ints, most: int, sides: Sequence[Callable[[int, int], int]]) -> list[int]:
    """Double a box along the axis that adds the nearest units, for each side in turn.

    A side gives the distance to the unit at some index of an axis.
    """
    widths = [1] * len(shape)
    for distance in itertools.cycle(sides):
        open_axes = [(distance(axis, n), axis) for axis, n in enumerate(widths) if n < shape[axis]]
        if not open_axes or 2 * math.prod(widths) > most:
            break
        _, axis = min(open_axes)
        widths[axis] = min(2 * widths[axis], shape[axis])
    return widths
