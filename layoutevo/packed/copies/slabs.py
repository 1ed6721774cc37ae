"""Passing through a large packed array in slabs, which stay in the cache while NumPy works on them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from layoutevo.layout.strides import Ints, axes_of_copy, empty_with_strides
from layoutevo.packed.stand_ins import StandIn

SLAB_BYTES = 1 << 21
"""Small enough for a few to fit the caches, and large enough to outweigh the Python code around each."""


def slab_elements(itemsize: int) -> int:
    return max(SLAB_BYTES // itemsize, 2)


def is_large(array: Any, share: int = 1) -> bool:
    """Whether an array is more than this share of a slab."""
    return array.size * share > slab_elements(array.itemsize)


def plain_strides_of(array: Any) -> Ints:
    return array.plain_strides if isinstance(array, StandIn) else array.strides


def plain_axes(array: Any) -> list[int]:
    """The axes of a packed or plain array, in the plain array's order, slowest first."""
    return axes_of_copy(array.shape, plain_strides_of(array), array.itemsize, "K")


def even_slices(extent: int, most: int) -> list[slice]:
    """Slices of about `most` indices each. The last takes in a single index that would be left over."""
    starts = range(0, max(extent - 1, 1), most) if most > 1 else range(extent)
    return [slice(start, end) for start, end in zip(starts, [*starts[1:], extent])]


def slab_keys(shape: Ints, axes: Sequence[int], itemsize: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cut an array into slabs. They follow each other in the order of `axes`, slowest first."""
    cuts, room = [], slab_elements(itemsize)
    for axis in reversed(axes):
        # A power of two cuts through no tile.
        most = shape[axis] if shape[axis] <= room else 1 << room.bit_length() - 1
        cuts.append(even_slices(shape[axis], most))
        room = room // most if most == shape[axis] else 1
    for slices in itertools.product(*reversed(cuts)):
        yield tuple(slices[axes.index(axis)] for axis in range(len(shape)))


class SlabBuffer:
    """Holds one slab of an array at a time, as a twin."""

    def __init__(self, array: Any) -> None:
        self.array, self.memory = array, np.empty(0)

    def blank(self, part: StandIn) -> np.ndarray:
        if self.memory.shape != part.shape:
            self.memory = empty_with_strides(part.shape, part._twin_strides(), part.dtype)
        return self.memory

    def read(self, key: tuple[slice, ...]) -> np.ndarray:
        part = self.array[key]
        if not isinstance(part, StandIn):
            return part
        part.unpack_into(values := self.blank(part))
        return values


def flat_pieces(array: Any, lengths: Sequence[int]) -> Iterator[np.ndarray]:
    """The elements in C order, in pieces of the given lengths. Each piece is valid until the next."""
    keys = slab_keys(array.shape, range(array.ndim), array.itemsize)
    memory = np.empty(max(lengths) + 2 * slab_elements(array.itemsize), array.dtype)
    first = end = 0
    for length in lengths:
        if end - first < length:
            memory[: end - first], first, end = memory[first:end], 0, end - first
        while end - first < length:
            slab = array[next(keys)]
            slab.unpack_into(memory[end : end + slab.size].reshape(slab.shape))
            end += slab.size
        yield memory[first : first + length]
        first += length
