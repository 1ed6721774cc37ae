"""A layout as a plain array in C order: the axes of that array, and an element's subscripts in it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from layoutevo.layout import Layout
from layoutevo.layout.twists import Skew, Swizzle, Twist

_MOST_TILE_BITS = 12  # a larger tile gains nothing more, and would waste memory at other extents
_MOST_RUNS_AS_AXES = 3  # a tile that is cut into more runs of bits becomes one axis


@dataclass(frozen=True)
class Storage:
    """`order` has the axes of the grid of tiles, slowest first, and `spare` the unused tiles along each axis.

    `tile` names the axis of each bit of a place in a tile, lowest first. A `cell` keeps the last axis whole.
    Unlike a scheme, it has the same constants at all extents, as an author would write them.

    >>> storage = Storage.of(Layout.parse("1,1,0,0,0/C", (100, 100)))
    >>> storage.extents(["m", "n"]), storage.subscripts(["i", "j"])
    (['(m + 7) // 8', '(n + 3) // 4', '8', '4'], ['i >> 3', 'j >> 2', 'i & 7', 'j & 3'])
    """

    order: tuple[int, ...]
    spare: tuple[int, ...]
    tile: tuple[int, ...] = ()
    cell: bool = False
    twist: Twist | None = None

    @classmethod
    def of(cls, layout: Layout) -> "Storage":
        """Padding is rounded up to whole rows or tiles."""
        layout = layout.simplified().as_strides()
        spare = [-(-pad // step) for pad, step in zip(layout.pad, layout.geometry.steps)]
        spare[layout.order[0]] = 0
        return cls(layout.order, tuple(spare), layout.tile[:_MOST_TILE_BITS], layout.cell, layout.twist)

    @property
    def rank(self) -> int:
        """Of the array that it stands for."""
        return len(self.order) + self.cell

    @property
    def is_strided(self) -> bool:
        return not self.tile and not self.twist

    @property
    def is_dense(self) -> bool:
        """Whether it only permutes the axes. Otherwise the array's shape has to travel beside it."""
        return self.is_strided and not any(self.spare)

    @property
    def is_c_order(self) -> bool:
        return self.is_dense and [*self.order] == sorted(self.order)

    @property
    def is_f_order(self) -> bool:
        return self.is_dense and not self.is_c_order and [*self.order] == sorted(self.order, reverse=True)

    @property
    def is_skewed(self) -> bool:
        return isinstance(self.twist, Skew)

    @property
    def word(self) -> str:
        if self.twist:
            return "skewed" if self.is_skewed else "swizzled"
        return "tiled" if self.tile else "transposed" if self.is_dense else "padded"

    @property
    def unpadded(self) -> "Storage":
        return replace(self, spare=(0,) * len(self.spare))

    def extents(self, shape: Sequence[str]) -> list[str]:
        """Its own shape, for an array of these extents."""
        grid = []
        for axis in self.order:
            side, is_changed = 1 << self.tile.count(axis), self.spare[axis] or not self.is_strided
            extent = grouped(shape[axis]) if is_changed else shape[axis]
            if isinstance(self.twist, Swizzle) and axis == self.twist.axis:
                flipped = 1 << self.twist.shift + self.twist.width
                extent = f"({extent} + {flipped - 1}) // {flipped} * {flipped}"
            tiles = f"({extent} + {side - 1}) // {side}" if side > 1 else extent
            grid.append(tiles + f" + {self.spare[axis]}" * bool(self.spare[axis]))
        widths = [width for _, _, width in self._runs]
        sides = widths[::-1] if len(widths) <= _MOST_RUNS_AS_AXES else [sum(widths)]
        return [*grid, *(str(1 << width) for width in sides), *shape[len(self.order) :]]

    def twisted(self, index: Sequence[str], shape: Sequence[str]) -> tuple[str, str] | None:
        """The name of the index that changes before `subscripts`, and its new value."""
        match self.twist:
            case Skew(axis=axis, by=by, sign=sign):
                return index[axis], f"({index[axis]} {'+' if sign > 0 else '-'} {index[by]}) % {shape[axis]}"
            case Swizzle(axis=axis, by=by, shift=shift, width=width):
                flips = _shifted(f"({index[by]} & {(1 << width) - 1})", shift)
                return index[axis], f"{index[axis]} ^ {flips}"
        return None

    def subscripts(self, index: Sequence[str]) -> list[str]:
        """For the names of indices that are not negative, after any twist."""
        bits = [self.tile.count(axis) for axis in self.order]
        grid = [index[axis] + f" >> {count}" * bool(count) for axis, count in zip(self.order, bits)]
        if len(self._runs) <= _MOST_RUNS_AS_AXES:
            within = [
                f"{_shifted(index[axis], -first)} & {(1 << width) - 1}"
                for axis, first, width in self._runs[::-1]
            ]
        else:
            terms, place = [], 0
            for axis, first, width in self._runs:
                terms.append(_shifted(f"({index[axis]} & {(1 << width) - 1 << first})", place - first))
                place += width
            within = [" | ".join(terms)]
        return [*grid, *within, *index[len(self.order) :]]

    @property
    def _runs(self) -> list[tuple[int, int, int]]:
        """The axis, the first bit and the width of each run of one index's bits in a tile, lowest first."""
        runs: list[tuple[int, int, int]] = []
        for axis, bits in groupby(self.tile):
            runs.append((axis, sum(width for other, _, width in runs if other == axis), len([*bits])))
        return runs

    def view(self, packed: str) -> str:
        """Strided storage as an array with the original axes and extents."""
        cuts = [f":-{self.spare[axis]}" if self.spare[axis] else ":" for axis in self.order]
        back = [self.order.index(axis) for axis in range(self.rank)]
        return packed + f"[{', '.join(cuts)}]" * any(self.spare) + transposition(back)


def _shifted(value: str, bits: int) -> str:
    return f"({value} {'<<' if bits > 0 else '>>'} {abs(bits)})" if bits else value


def transposition(order: Sequence[int]) -> str:
    axes = sorted(order)
    return "" if [*order] == axes else ".T" if [*order] == axes[::-1] else f".transpose({tuple(order)})"


def as_tuple(parts: Sequence[str]) -> str:
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


def grouped(expression: str) -> str:
    """As the operand of any operator."""
    return expression if re.fullmatch(r"[\w.\[\]]+", expression) else f"({expression})"
