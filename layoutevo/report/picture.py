"""The corner of an array that a picture of a layout shows, with each element's cache line."""

from dataclasses import dataclass

import numpy as np

from layoutevo.layout import Layout
from layoutevo.layout.sharing import cell_shape

SIDE = 16


@dataclass(frozen=True)
class Corner:
    """`lines` numbers the cache lines in view in memory order. Other axes than `axes` are at index 0."""

    axes: tuple[int, ...]
    offsets: np.ndarray
    lines: np.ndarray
    per_line: int


def corner(layout: Layout, itemsize: int = 4, line: int = 64, columns: int = SIDE) -> Corner:
    """Up to 16 rows, on the two axes whose neighbours lie closest."""
    spatial = range(len(cell_shape(layout.shape)))
    axes = tuple(sorted(sorted(spatial, key=lambda axis: (*layout.weights[axis], np.inf)[0])[:2]))

    def terms(axis: int, count: int) -> list[int]:
        unit = np.eye(len(layout.shape), dtype=int)[axis]
        return [layout.offset(*unit * i) for i in range(min(layout.shape[axis], count))]

    offsets = np.add.outer(terms(axes[0], SIDE) if len(axes) > 1 else [0], terms(axes[-1], columns))
    per_line = max(line // itemsize, 1)
    lines = np.unique(offsets // per_line, return_inverse=True)[1].reshape(offsets.shape)
    return Corner(axes, offsets, lines, per_line)
