"""A layout without extents, and the one definition of an element's offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from layoutevo.runtime.expression import EXTENT, INDEX, deposit, leaves, split_off_numbers

SLACK_UNIT = 256
"""`Scheme.slack` counts in these parts of an extent."""


class Padding(NamedTuple):
    """The rule for the unused elements after a run along an axis.

    At least `least` are added, and then as many as bring the length to `residue` modulo `modulus`, which is a
    power of two. An odd number of cache lines is one such rule. A run under `shortest` gets none.
    """

    least: int = 0
    modulus: int = 1
    residue: int = 0
    shortest: int = 0

    def after(self, length: Any) -> Any:
        amount = self.least + (self.residue - self.least - length & self.modulus - 1)
        return amount * (length > self.shortest - 1) if self.shortest else amount


class Formula(NamedTuple):
    """`offset` is over indices and numbers. `numbers` and `size` are over the extents."""

    offset: Any
    numbers: tuple[Any, ...]
    size: Any


@dataclass(frozen=True)
class Scheme:
    """How to lay out an array of any extents.

    The low index bits are interleaved inside a tile: `tile` names the axis of each, least significant first.
    Tiles lie on a grid whose axes are `order`, slowest first, with `padding[axis]` after each run of them.
    With `cell`, the last axis stays whole and adjacent, and the other fields describe the remaining axes.

    The tile ends before the first bit that would round an extent up to `slack[axis]`, so that no shape wastes
    much memory. With no `slack`, it is always whole.
    """

    tile: tuple[int, ...]
    order: tuple[int, ...]
    padding: tuple[Padding, ...]
    cell: bool = False
    slack: tuple[int, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.order) + self.cell

    def bind(self, extents: Sequence[Any]) -> "Geometry":
        """The extents are whole numbers or expressions."""
        bits: list[Any] = [0] * len(self.order)
        kept: Any = 1
        for place, axis in enumerate(self.tile):
            if self.slack:
                width = self.tile[: place + 1].count(axis)
                rounded = extents[axis] + ((1 << width) - 1) & -1 << width
                kept = kept & (rounded * SLACK_UNIT < extents[axis] * self.slack[axis]) * 1
            bits[axis] = bits[axis] + kept
        cell = extents[-1] if self.cell else 1
        grid = [extents[axis] + ((1 << count) - 1) >> count for axis, count in enumerate(bits)]
        steps, pad, length = [0] * len(bits), [0] * len(bits), cell << sum(bits)
        for axis in reversed(self.order):
            steps[axis], length = length, length * grid[axis]
            pad[axis] = self.padding[axis].after(length)
            length = length + pad[axis]
        return Geometry(
            self, tuple(extents), cell, tuple(bits), tuple(grid), tuple(steps), tuple(pad), length
        )

    @lru_cache(maxsize=256)  # noqa: B019
    def formula(self, with_deposit: bool) -> Formula:
        """The offset at extents that are known only at run time, for a processor with bit deposit or not."""
        geometry = self.bind(leaves(EXTENT, self.rank))
        offset, numbers = split_off_numbers(geometry.offset(leaves(INDEX, self.rank), with_deposit))
        return Formula(offset, numbers, geometry.size)


@dataclass(frozen=True)
class Geometry:
    """A scheme at some extents. Distances are in elements.

    For each axis: the `bits` of its index inside a tile, the tiles on the `grid`, the `steps` between them,
    and the `pad` after a run. `cell` is the number of values in a cell, and `size` that of the storage.
    """

    scheme: Scheme
    shape: tuple[Any, ...]
    cell: Any
    bits: tuple[Any, ...]
    grid: tuple[Any, ...]
    steps: tuple[Any, ...]
    pad: tuple[Any, ...]
    size: Any

    @cached_property
    def depth(self) -> Any:
        """The number of bits of the tile that are in use."""
        return sum(self.bits)

    def offset(self, index: Sequence[Any], with_deposit: bool = False) -> Any:
        """The place of an element in the storage. Indices may be numbers, arrays or expressions."""
        return sum(self.term(axis, i, with_deposit) for axis, i in enumerate(index))

    def term(self, axis: int, i: Any, with_deposit: bool = False) -> Any:
        """One axis's share of the offset. Only `with_deposit` may a deposit's mask depend on the extents."""
        if axis == len(self.bits):
            return i
        places = sum(1 << place for place, owner in enumerate(self.scheme.tile) if owner == axis)
        if not places:
            return i * self.steps[axis]
        between = 0 if self.grid[axis] == 1 else (i >> self.bits[axis]) * self.steps[axis]
        if not with_deposit and not isinstance(self.depth, int):
            return deposit(i & (1 << self.bits[axis]) - 1, places) * self.cell + between
        in_use = (1 << self.depth) - 1 & places
        if axis == self.scheme.order[-1] and self.grid[axis] != 1:
            # Its tiles lie side by side, so the higher bits simply follow the tile's.
            return deposit(i, in_use + (-1 << self.depth)) * self.cell
        return deposit(i, in_use) * self.cell + between
