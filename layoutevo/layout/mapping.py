"""The `Layout` value and its arithmetic."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from layoutevo.errors import InputError
from layoutevo.layout import notation, words
from layoutevo.layout.carrying import DEFAULT_OVERHEAD, without_extents
from layoutevo.layout.groups import Group
from layoutevo.layout.scheme import Geometry, Padding, Scheme
from layoutevo.layout.shapes import MAX_ELEMENTS, Shape, ShapeLike, format_shape, index_bits, parse_shape
from layoutevo.layout.twists import Swizzle, Twist

_SMALLEST_MORTON = 4  # a complexity up to this is better described as one tile
_TWIST_COMPLEXITY = 3  # more than one cut of an index, and less than a tile
Run = tuple[int, int, int]


@dataclass(frozen=True, repr=False)
class Layout:
    """A one-to-one mapping from the indices of an array to offsets in its storage.

    The low index bits are interleaved inside a tile: `tile` names the axis of each, least
    significant first. Tiles lie on a grid whose axes are `order`, slowest first, and `pad[axis]`
    unused elements follow each run of tiles along that axis. With `cell`, the last axis stays whole
    and adjacent, and the other fields describe the remaining axes.

    A `twist` skews or swizzles one index first. `groups` say which fields of a record, or which separate
    arrays, lie together. Offsets and sizes count whole elements, so groups leave them as they are.

    >>> Layout.parse("1,1,2,0,0,1,2,0,2").offset(3, 5, 4)
    313
    """

    shape: Shape
    tile: tuple[int, ...]
    order: tuple[int, ...]
    pad: tuple[int, ...]
    cell: bool = False
    twist: Twist | None = None
    groups: tuple[Group, ...] = ()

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
        elif self.twist and not (len(pair := {self.twist.axis, self.twist.by}) == 2 and pair <= set(axes)):
            problem = f"its skew or xor must name two different axes of {axes}"
        elif isinstance(self.twist, Swizzle) and not (
            0 < self.twist.width <= index_bits(self.shape[self.twist.axis]) - self.twist.shift
        ):
            problem = f"its xor must flip at least one bit, and only bits that axis {self.twist.axis} has"
        elif len(names := [name for group in self.groups for name in group.names]) > len(set(names)):
            problem = "its groups may have each name only once"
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
        return self._text

    @cached_property
    def _text(self) -> str:
        return notation.write(self._fields)

    @property
    def _fields(self) -> notation.Fields:
        return notation.Fields(
            self.shape, self.tile, self.order, self.pad, self.cell, self.twist, self.groups
        )

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r}, shape={self.shape})"

    def _repr_html_(self) -> str:
        from layoutevo.layout.drawing import notebook_html

        return notebook_html(self.geometry, repr(self), self.describe())

    def describe(self) -> str:
        """The layout in words, with its cost in memory."""
        return f"{self.words}, {self.overhead:.2f}× memory"

    @property
    def words(self) -> str:
        simple = self.simplified()
        morton = Layout.parse("cell/morton" if simple.cell else "morton", self.shape)
        return words.describe(
            simple._fields, simple.complexity > _SMALLEST_MORTON and simple.runs == morton.runs
        )

    @property
    def cell_size(self) -> int:
        return self.shape[-1] if self.cell else 1

    @cached_property
    def geometry(self) -> Geometry:
        """Its arithmetic, at its own shape."""
        padding = tuple(map(Padding, self.pad))
        return Scheme(self.tile, self.order, padding, self.cell, (), self.twist, self.groups).bind(self.shape)

    @property
    def grid(self) -> Shape:
        """The number of tiles along each axis."""
        return self.geometry.grid

    @property
    def size(self) -> int:
        """The number of elements of storage."""
        return self.geometry.size

    @cached_property
    def scheme(self) -> Scheme:
        """The layout without its extents. At this shape it gives these offsets."""
        return without_extents(self.simplified().as_strides().geometry)

    def carried(self, shape: ShapeLike) -> Layout:
        """The same scheme at another shape: what `Result.pack` and the exports use there."""
        if (extents := self._same_rank(shape)) == self.shape:
            return self
        scheme, geometry = self.scheme, self.scheme.bind(extents)
        twist = scheme.twist
        if isinstance(twist, Swizzle):
            twist = replace(twist, slack=0) if twist.is_used(extents) else None
        tile = scheme.tile[: geometry.depth]
        layout = Layout(extents, tile, scheme.order, geometry.pad, scheme.cell, twist, scheme.groups)
        vars(layout)["scheme"] = scheme  # so that both shapes share compiled code
        return layout

    @property
    def overhead(self) -> float:
        """Storage as a multiple of the array's own size."""
        return self.size / math.prod(self.shape)

    @cached_property
    def weights(self) -> tuple[tuple[int, ...], ...]:
        """For each axis, what each bit of its index adds to the offset, after any twist."""
        weights: list[list[int]] = [[] for _ in self.shape]
        for place, axis in enumerate(self.tile):
            weights[axis].append(self.cell_size << place)
        for own, extent, step in zip(weights, self.shape, (*self.geometry.steps, 1)):
            own += [step << n for n in range(index_bits(extent) - len(own))]
        return tuple(map(tuple, weights))

    @cached_property
    def runs(self) -> tuple[tuple[Run, ...], ...]:
        """For each axis, the (shift, width, weight) of each group of index bits that stays together."""
        axes = []
        for weights in self.weights:
            starts = [n for n, weight in enumerate(weights) if n == 0 or weight != 2 * weights[n - 1]]
            ends = [*starts[1:], len(weights)]
            axes.append(tuple((start, end - start, weights[start]) for start, end in zip(starts, ends)))
        return tuple(axes)

    @cached_property
    def key(self) -> Hashable:
        """Equal for two layouts of one shape that put every element, and every field, in the same place."""
        return self.runs, self.twist, frozenset((frozenset(names), block) for names, block in self.groups)

    @property
    def strides(self) -> tuple[int, ...] | None:
        """Strides in elements, where strides alone can express the layout."""
        if self.twist or self.groups or any(len(runs) > 1 for runs in self.runs):
            return None
        return tuple(runs[0][2] if runs else 1 for runs in self.runs)

    @cached_property
    def complexity(self) -> int:
        """0 for an axis order, 1 for padding, and more with each cut in an index, a twist, and groups."""
        cuts = sum(max(len(runs) - 1, 0) for runs in self.runs)
        shared = sum(1 + 2 * bool(block) for names, block in self.groups if len(names) > 1)
        return 2 * cuts + any(self.pad) + _TWIST_COMPLEXITY * bool(self.twist) + bool(self.groups) + shared

    def offset(self, *index: int) -> int:
        """The position of an element in the storage. Negative indices count from the end."""
        if len(index) != len(self.shape) or any(not -n <= i < n for i, n in zip(index, self.shape)):
            raise IndexError(f"The index {index} is outside the shape {format_shape(self.shape)}.")
        return self.geometry.offset([operator.index(i) % extent for i, extent in zip(index, self.shape)])

    def pack(self, array: Any) -> Any:
        """A copy of a NumPy or CuPy array in this layout. Kernels index it as they did the original."""
        if tuple(getattr(array, "shape", ())) != self.shape:
            found = format_shape(array.shape) if hasattr(array, "shape") else f"a {type(array).__name__}"
            raise InputError(
                f"The layout is for arrays of shape {format_shape(self.shape)}, not {found}. "
                "Layout.resized(shape) carries it to another shape."
            )
        if hasattr(array, "__cuda_array_interface__") or getattr(array, "device", "cpu") != "cpu":
            from layoutevo.packed.gpu.packing import packed_on_device as packed_copy
        else:
            from layoutevo.packed.packing import packed_copy  # type: ignore[assignment]
        try:
            packed = packed_copy(self.scheme, array)
        except TypeError as error:
            raise InputError(str(error)) from None
        vars(packed)["layout"] = self  # as an attribute, it could be a field
        return packed

    def simplified(self) -> Layout:
        """The same offsets, with as small a tile as will give them."""
        return self._simpler or self

    @cached_property
    def _simpler(self) -> Layout | None:
        if self.tile:
            halved = self._halved()
            return halved.simplified() if halved.weights == self.weights else None
        if self.cell:
            return replace(self, order=(*self.order, len(self.order)), pad=(*self.pad, 0), cell=False)
        return None

    def capped(self, overhead: float) -> Layout:
        """The nearest layout within a storage limit: the tile shrinks, then padding and a swizzle go."""
        layout = self
        while layout.overhead > overhead and layout.tile:
            layout = layout._halved()
        if layout.overhead > overhead:
            layout = replace(layout, pad=(0,) * len(self.pad))
        return layout if layout.overhead <= overhead else replace(layout, twist=None)

    def resized(self, shape: ShapeLike) -> Layout:
        """Carry the layout to another shape of the same rank.

        Tile, axis order and padding stay. Tile bits that the new shape lacks are dropped, and so are
        the highest ones while storage exceeds both 1.25× and this layout's own overhead.
        """
        extents = self._same_rank(shape)
        if extents == self.shape:
            return self
        old = self.simplified()
        tile = [a for n, a in enumerate(old.tile) if old.tile[:n].count(a) < index_bits(extents[a])]
        twist = self.carried(extents).twist
        return replace(old, shape=extents, tile=tuple(tile), twist=twist).capped(
            max(self.overhead, DEFAULT_OVERHEAD)
        )

    def _same_rank(self, shape: ShapeLike) -> Shape:
        extents = self.shape if isinstance(shape, tuple) and shape == self.shape else parse_shape(shape)
        if len(extents) != len(self.shape):
            raise InputError(
                f"A layout for {format_shape(self.shape)} cannot serve {format_shape(extents)}. "
                f"Give a shape with {len(self.shape)} axes."
            )
        return extents

    def as_strides(self) -> Layout:
        """Where a tile does no more than round extents up, the same offsets by padding."""
        return self._as_strides or self

    @cached_property
    def _as_strides(self) -> Layout | None:
        if not self.tile or (strides := self.strides) is None:
            return None
        ends = [self.size if extent == 1 else stride for extent, stride in zip(self.shape, strides)]
        order = sorted(range(len(ends)), key=lambda axis: (-ends[axis], self.shape[axis] > 1))
        if ends[order[-1]] != 1:
            return None
        outer = dict(zip(order, [self.size, *(ends[axis] for axis in order)]))
        pad = tuple(outer[axis] - ends[axis] * extent for axis, extent in enumerate(self.shape))
        return Layout(self.shape, (), tuple(order), pad)

    def _halved(self) -> Layout:
        """Move the tile's highest bit to the grid, where its axis becomes the fastest."""
        axis = self.tile[-1]
        return replace(self, tile=self.tile[:-1], order=(*(a for a in self.order if a != axis), axis))


Plan = dict[str, Layout]
"""A layout for each of several arrays, by name. An array that is not named stays as given."""
