"""The `Layout` value and its arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from layoutevo.errors import InputError
from layoutevo.layout import notation, words
from layoutevo.layout.shapes import MAX_ELEMENTS, Shape, ShapeLike, format_shape, index_bits, parse_shape

DEFAULT_OVERHEAD = 1.25
Run = tuple[int, int, int]


@dataclass(frozen=True, repr=False)
class Layout:
    """A one-to-one mapping from the indices of an array to offsets in its storage.

    The low index bits are interleaved inside a tile: `tile` names the axis of each, least
    significant first. Tiles lie on a grid whose axes are `order`, slowest first, and `pad[axis]`
    unused elements follow each run of tiles along that axis. With `cell`, the last axis stays whole
    and adjacent, and the other fields describe the remaining axes.

    >>> Layout.parse("1,1,2,0,0,1,2,0,2").offset(3, 5, 4)
    313
    """

    shape: Shape
    tile: tuple[int, ...]
    order: tuple[int, ...]
    pad: tuple[int, ...]
    cell: bool = False

    def __post_init__(self) -> None:
        axes = list(range(len(self.shape) - self.cell))
        if sorted(self.order) != axes or not axes:
            problem = f"its axis order must name each of the axes {axes} once"
        elif len(self.pad) != len(axes) or min(self.pad) < 0:
            problem = f"its padding must be one number, or one for each of the {len(axes)} axes"
        elif not set(self.tile) <= set(axes):
            problem = f"its tile may name only the axes {axes}"
        elif any(self.tile.count(axis) > index_bits(self.shape[axis]) for axis in axes):
            problem = "its tile has more bits of an axis than that axis has; use a smaller tile"
        elif self.size > MAX_ELEMENTS << 4:
            problem = "its storage would pass 2^40 elements; use less padding"
        else:
            return
        raise InputError(f"The layout does not fit the shape {format_shape(self.shape)}: {problem}.")

    @classmethod
    def parse(cls, text: str, shape: ShapeLike | None = None) -> Layout:
        """Read the text form. A bare chromosome needs no shape: its bits give one."""
        return cls(*notation.read(text, None if shape is None else parse_shape(shape)))

    @classmethod
    def ordered(cls, shape: Shape, order: Sequence[int]) -> Layout:
        """The dense layout with these axes, slowest first."""
        return cls(shape, (), tuple(order), (0,) * len(shape))

    def __str__(self) -> str:
        return notation.write(notation.Fields(self.shape, self.tile, self.order, self.pad, self.cell))

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r}, shape={self.shape})"

    def _repr_html_(self) -> str:
        from layoutevo.report.notebook import layout_html

        return layout_html(self)

    def describe(self) -> str:
        """The layout in words, with its cost in memory."""
        return f"{words.describe(self.simplified())}, {self.overhead:.2f}× memory"

    @property
    def cell_size(self) -> int:
        return self.shape[-1] if self.cell else 1

    @cached_property
    def grid(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(-(-self.shape[axis] >> self.tile.count(axis)) for axis in range(len(self.order)))

    @cached_property
    def _steps(self) -> dict[int, int]:
        """The distance between neighbouring tiles on each axis; under -1, the whole storage."""
        steps, step = {}, self.cell_size << len(self.tile)
        for axis in reversed(self.order):
            steps[axis] = step
            step = step * self.grid[axis] + self.pad[axis]
        return steps | {-1: step}

    @property
    def size(self) -> int:
        """The number of elements of storage."""
        return self._steps[-1]

    @property
    def overhead(self) -> float:
        """Storage as a multiple of the array's own size."""
        return self.size / math.prod(self.shape)

    @cached_property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, what each bit of its index adds to the offset."""
        weights = []
        for axis, extent in enumerate(self.shape):
            low = [self.cell_size << place for place, owner in enumerate(self.tile) if owner == axis]
            step = self._steps.get(axis, 1)
            weights.append((*low, *(step << n for n in range(index_bits(extent) - len(low)))))
        return tuple(weights)

    @cached_property
    def runs(self) -> tuple[tuple[Run, ...], ...]:
        """For each axis, the (shift, width, weight) of each group of index bits that stays together.

        Two layouts of one shape give the same offsets exactly when their runs are equal.
        """
        axes = []
        for weights in self.weights:
            starts = [n for n, weight in enumerate(weights) if n == 0 or weight != 2 * weights[n - 1]]
            ends = [*starts[1:], len(weights)]
            axes.append(tuple((start, end - start, weights[start]) for start, end in zip(starts, ends)))
        return tuple(axes)

    @property
    def strides(self) -> tuple[int, ...] | None:
        """Strides in elements, where strides alone can express the layout."""
        if any(len(runs) > 1 for runs in self.runs):
            return None
        return tuple(runs[0][2] if runs else 1 for runs in self.runs)

    @property
    def complexity(self) -> int:
        """0 for an axis order, 1 for padding, and more with each cut that tiles make in an index."""
        return 2 * sum(max(len(runs) - 1, 0) for runs in self.runs) + any(self.pad)

    def offset(self, *index: int) -> int:
        """The position of an element in the storage. Negative indices count from the end."""
        if len(index) != len(self.shape) or any(not -n <= i < n for i, n in zip(index, self.shape)):
            raise IndexError(f"The index {index} is outside the shape {format_shape(self.shape)}.")
        return sum(
            (operator.index(i) % extent >> shift) % (1 << width) * weight
            for i, extent, runs in zip(index, self.shape, self.runs)
            for shift, width, weight in runs
        )

    def pack(self, array: Any) -> Any:
        """A copy of a NumPy or CuPy array in this layout. Kernels index it as they did the original."""
        if tuple(getattr(array, "shape", ())) != self.shape:
            found = format_shape(array.shape) if hasattr(array, "shape") else f"a {type(array).__name__}"
            raise InputError(
                f"The layout is for arrays of shape {format_shape(self.shape)}, not {found}. "
                "Layout.resized(shape) carries it to another shape."
            )
        if hasattr(array, "device") and array.device != "cpu":
            from layoutevo.backends.cuda_c.packing import pack_on_device

            return pack_on_device(self, array)
        from layoutevo.arrays.packing import pack

        return pack(self, array)

    def simplified(self) -> Layout:
        """The same offsets, with as small a tile as will give them."""
        simple = self
        while simple.tile and simple._halved().runs == self.runs:
            simple = simple._halved()
        if simple.cell and not simple.tile:
            return Layout(self.shape, (), (*simple.order, len(simple.order)), (*simple.pad, 0))
        return simple

    def capped(self, overhead: float) -> Layout:
        """The nearest layout within a storage limit: the tile shrinks, and then the padding goes."""
        layout = self
        while layout.overhead > overhead and layout.tile:
            layout = layout._halved()
        return layout if layout.overhead <= overhead else replace(layout, pad=(0,) * len(self.pad))

    def resized(self, shape: ShapeLike) -> Layout:
        """Carry the layout to another shape of the same rank.

        Tile, axis order and padding stay. Tile bits that the new shape lacks are dropped, and so are
        the highest ones while storage exceeds both 1.25× and this layout's own overhead.
        """
        extents = parse_shape(shape)
        if len(extents) != len(self.shape):
            raise InputError(
                f"A layout for {format_shape(self.shape)} cannot serve {format_shape(extents)}. "
                f"Give a shape with {len(self.shape)} axes."
            )
        if extents == self.shape:
            return self
        old = self.simplified()
        tile = [a for n, a in enumerate(old.tile) if old.tile[:n].count(a) < index_bits(extents[a])]
        return replace(old, shape=extents, tile=tuple(tile)).capped(max(self.overhead, DEFAULT_OVERHEAD))

    def _halved(self) -> Layout:
        """Move the tile's highest bit to the grid, where its axis becomes the fastest."""
        axis = self.tile[-1]
        return replace(self, tile=self.tile[:-1], order=(*(a for a in self.order if a != axis), axis))


Plan = dict[str, Layout]
"""A layout for each of several arrays, by name. An array that is not named stays as given."""
