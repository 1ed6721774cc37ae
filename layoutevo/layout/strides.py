"""Arithmetic on NumPy's strides, which are in bytes."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

Ints = tuple[int, ...]


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def fastest_first(shape: Ints, strides: Ints) -> list[int]:
    """The axes that lead to other memory, by the length of their strides."""
    moving = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1 and strides[axis]]
    return sorted(moving, key=lambda axis: abs(strides[axis]))


def dense_strides(shape: Ints, itemsize: int, axes: Sequence[int]) -> Ints:
    """The strides of an array without gaps whose `axes` are listed slowest first."""
    strides = [0] * len(shape)
    for axis in reversed(axes):
        strides[axis], itemsize = itemsize, itemsize * max(shape[axis], 1)
    return tuple(strides)


@lru_cache(maxsize=256)
def order_of(shape: Ints, strides: Ints, itemsize: int) -> str:
    """What numba would say of such an array: "C", "F" or "A"."""
    axes = range(len(shape))
    for order, slowest_first in (("C", axes), ("F", axes[::-1])):
        dense = dense_strides(shape, itemsize, slowest_first)
        if 0 in shape or all(shape[axis] == 1 or strides[axis] == dense[axis] for axis in axes):
            return order
    return "A"


def axes_of_copy(shape: Ints, strides: Ints, itemsize: int, order: str | None) -> list[int]:
    """The axes, slowest first, of the copy that NumPy makes for an `order` argument."""
    axes, wanted, given = list(range(len(shape))), (order or "K").upper(), order_of(shape, strides, itemsize)
    if wanted not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if wanted == "K" and given == "A":
        return sorted(axes, key=lambda axis: -abs(strides[axis]))
    return axes[::-1] if wanted == "F" or (wanted != "C" and given == "F") else axes


@lru_cache(maxsize=256)
def compact_strides(shape: Ints, strides: Ints, itemsize: int) -> Ints:
    """Strides that NumPy treats as it does the given ones, in little more memory than the elements take.

    NumPy's order of work, and with it its rounding, depends on the order and the signs of the strides, and
    on where there is a gap. Of a gap's length, only the remainder after whole elements counts.
    """
    compact = {}
    given_run = run = stride = itemsize
    for axis in fastest_first(shape, strides):
        # A gap is one more step of the axis before, as in a slice, or NumPy suspects an overlap and copies.
        spaced = run + stride + (abs(strides[axis]) - run - stride) % itemsize
        stride = run if abs(strides[axis]) == given_run else spaced
        compact[axis] = stride if strides[axis] > 0 else -stride
        given_run, run = abs(strides[axis]) * shape[axis], stride * shape[axis]
    # Even on an axis of one element, the sign decides whether `np.dot` copies its operand.
    single = {axis: -run if strides[axis] < 0 else run for axis, extent in enumerate(shape) if extent == 1}
    return tuple((compact | single).get(axis, 0) for axis in range(len(shape)))


def reach_of(shape: Ints, strides: Ints) -> tuple[int, int]:
    """How far the lowest element lies before the first one, and the highest after it."""
    before = after = 0
    for extent, stride in zip(shape, strides):
        if stride < 0:
            before -= (extent - 1) * stride
        else:
            after += (extent - 1) * stride
    return before, after


def overlaps_itself(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether two indices may name the same memory, as in a broadcast array or a sliding window."""
    span = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and stride < span:
            return 0 not in shape
        span += (extent - 1) * stride
    return False


def has_gaps(dtype: np.dtype) -> bool:
    """Whether a record has bytes that belong to no field."""
    return bool(dtype.names) and sum(dtype[name].itemsize for name in dtype.names or ()) < dtype.itemsize
