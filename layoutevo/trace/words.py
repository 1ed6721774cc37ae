"""One access as one 64-bit word: its coordinates, whether it stores, its array and its place in the code."""

from layoutevo.layout import Shape, index_bits

COORDINATE_BITS = 44
STORE = 1 << COORDINATE_BITS
ARRAY_SHIFT, ARRAYS = 45, 64
SITE_SHIFT, SITES = 51, 1024


def shifts(shape: Shape) -> list[int]:
    """Where each axis's coordinate starts. The last axis is lowest."""
    return [sum(map(index_bits, shape[axis + 1 :])) for axis in range(len(shape))]
