"""The whole tiles inside a view, on which NumPy can work where they lie if the order does not matter."""

from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.groups import Lane
from layoutevo.packed.copies.slabs import is_large


class WholeTiles(NamedTuple):
    """`values` holds the elements in the order of the storage.

    Views with the same `pattern` have each element at the same index of their `values`. The keys in `edges`
    select the rest of the view.
    """

    pattern: tuple[Any, ...]
    values: np.ndarray
    edges: list[tuple[slice, ...]]


def whole_tiles_of(array: Any) -> WholeTiles | None:
    """None if the array has no whole tile, skips elements, or is too small to be worth cutting up."""
    geometry = getattr(array, "geometry", None)
    if (
        geometry is None
        or not geometry.scheme.tile
        or geometry.scheme.twist
        or geometry.scheme.lane != Lane()
    ):
        return None
    start, alongs, steps, shape = array.window
    if len(shape) != len(start) or set(steps) != {1}:
        return None
    widths = [*(1 << bits for bits in geometry.bits), geometry.cell]
    first, counts = 0, {}
    inner: list[slice] = []
    edges: list[tuple[slice, ...]] = []
    for along, extent in zip(alongs, shape):
        width = max(widths[along], 1)
        head = -start[along] % width
        count = (extent - head) // width
        if count <= 0:
            return None
        end = head + count * width
        first += geometry.term(along, start[along] + head)
        counts[along] = count
        edges += [(*inner, slice(*ends)) for ends in ((0, head), (end, extent)) if ends[0] < ends[1]]
        inner.append(slice(head, end))
    if edges and not is_large(array):
        return None
    # Along the fastest axis of the grid, tiles follow each other without a gap.
    *slower, fastest = geometry.scheme.order
    extents = [*(counts[axis] for axis in slower), counts[fastest] * geometry.cell << geometry.depth]
    strides = [*(geometry.steps[axis] * array.itemsize for axis in slower), array.itemsize]
    values = np.ndarray(extents, array.dtype, array.storage, first * array.itemsize, strides)
    tiling = geometry.scheme.tile[: geometry.depth], geometry.scheme.order, geometry.cell
    return WholeTiles((tiling, alongs, shape, inner), values, edges)
