"""One access as one 64-bit word: its coordinates, whether it stores, its array and its place in the code."""

from collections.abc import Iterator, Mapping

import numpy as np

from layoutevo.layout import Shape, index_bits

COORDINATE_BITS = 44
STORE = 1 << COORDINATE_BITS
ARRAY_SHIFT, ARRAYS = 45, 64
SITE_SHIFT, SITES = 51, 1024
PLACES = SITES * ARRAYS
"""A word's *place* is its site and its array together."""
FIELD_MARK = "/"
"""A trace has each field of a buffer of records as an array of its own, named `buffer/field`."""
CHUNK = 1 << 18
"""The words that a kernel records before Python takes them."""


def places_of(words: np.ndarray) -> np.ndarray:
    return words >> ARRAY_SHIFT


def shifts(shape: Shape) -> list[int]:
    """Where each axis's coordinate starts. The last axis is lowest."""
    return [sum(map(index_bits, shape[axis + 1 :])) for axis in range(len(shape))]


def indices_by_array(
    words: np.ndarray, shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, np.ndarray, list[np.ndarray]]]:
    """For each array in turn: its name, the places in the code that access it, and each axis's indices."""
    for number, (name, shape) in enumerate(shapes.items()):
        own = words[words >> ARRAY_SHIFT & ARRAYS - 1 == number]
        indices = [own >> at & (1 << index_bits(n)) - 1 for n, at in zip(shape, shifts(shape))]
        yield name, own >> SITE_SHIFT, indices
