"""One access as one 64-bit word: its coordinates, whether it stores, its array and its place in the code."""

from collections.abc import Iterator, Sequence

import numpy as np

from layoutevo.layout import Shape, index_bits

COORDINATE_BITS = 44
STORE = 1 << COORDINATE_BITS
ARRAY_SHIFT, ARRAYS = 45, 64
SITE_SHIFT, SITES = 51, 1024


def shifts(shape: Shape) -> list[int]:
    """Where each axis's coordinate starts. The last axis is lowest."""
    return [sum(map(index_bits, shape[axis + 1 :])) for axis in range(len(shape))]


def indices_by_array(
    words: np.ndarray, shapes: Sequence[Shape]
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """For each array in turn: the places in the code of its accesses, and their indices on each axis."""
    for number, shape in enumerate(shapes):
        own = words[words >> ARRAY_SHIFT & ARRAYS - 1 == number]
        yield own >> SITE_SHIFT, [own >> at & (1 << index_bits(n)) - 1 for n, at in zip(shape, shifts(shape))]
