"""A layout without extents, and the one definition of an element's offset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from layoutevo.layout.expression import EXTENT, INDEX, deposit, leaves, split_off_numbers
from layoutevo.layout.groups import Group, Lane
from layoutevo.layout.twists import SLACK_UNIT, Twist, rounds_within

LANE_BITS = 5
"""A *lane tile* has 32 neighbours along one axis, which is enough for a loop over them to use vectors."""


class Padding(NamedTuple):
    """The rule for the unused elements after a run along an axis.

    At least `least` are added, and then as many as bring the length to `residue` modulo `modulus`, which is a
    power of two. An odd number of cache lines is one such rule. A run that this would lengthen to `slack`
    or more, in `SLACK_UNIT`s of its length, gets none.
    """

    least: int = 0
    modulus: int = 1
    residue: int = 0
    slack: int = 0

    def after(self, length: Any) -> Any:
        amount = self.least + (self.residue - self.least - length & self.modulus - 1)
        return amount * ((length + amount) * SLACK_UNIT < length * self.slack) if self.slack else amount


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

    A `twist` changes one index first. `groups` say which fields of a record, or which separate arrays, lie
    together; they all have this order of elements. Packing gives each a scheme of its own, with a `lane`.
    """

    tile: tuple[int, ...]
    order: tuple[int, ...]
    padding: tuple[Padding, ...]
    cell: bool = False
    slack: tuple[int, ...] = ()
    twist: Twist | None = None
    groups: tuple[Group, ...] = ()
    lane: Lane = Lane()  # noqa: RUF009

    @property
    def rank(self) -> int:
        return len(self.order) + self.cell + len(self.lane.inner)

    @property
    def is_additive(self) -> bool:
        """Whether an offset is a sum of one term for each axis."""
        return not self.twist and not self.lane.block

    @property
    def is_strided(self) -> bool:
        return self.is_additive and not self.tile

    @property
    def is_lane_tile(self) -> bool:
        return len(self.tile) == LANE_BITS and len({*self.tile}) == 1

    @cached_property
    def is_axis_order(self) -> bool:
        """Whether it only permutes the axes."""
        return self.is_strided and not self.groups and not self.cell and set(self.padding) == {Padding()}

    def in_lane(self, lane: Lane) -> "Scheme":
        return replace(self, groups=(), lane=lane)

    def bind(self, extents: Sequence[Any]) -> "Geometry":
        """The extents are whole numbers or expressions."""
        spans = [*extents[: len(self.order)]]
        if self.twist:
            spans[self.twist.axis] = self.twist.span(extents)
        bits: list[Any] = [0] * len(spans)
        kept: Any = 1
        for place, axis in enumerate(self.tile):
            if self.slack:
                kept = kept & rounds_within(spans[axis], self.tile[: place + 1].count(axis), self.slack[axis])
            bits[axis] = bits[axis] + kept
        cell = extents[len(spans)] if self.cell else 1
        grid = [span + ((1 << count) - 1) >> count for span, count in zip(spans, bits)]
        steps, pad, length = [0] * len(bits), [0] * len(bits), cell << sum(bits)
        for axis in reversed(self.order):
            steps[axis], length = length, length * grid[axis]
            pad[axis] = self.padding[axis].after(length)
            length = length + pad[axis]
        per_axis = map(tuple, (spans, bits, grid, steps, pad))
        return Geometry(self, tuple(extents), cell, length, *per_axis)  # type: ignore[arg-type]

    @lru_cache(maxsize=256)  # noqa: B019
    def formula(self, with_deposit: bool) -> Formula:
        """The offset at extents that are known only at run time, for a processor with bit deposit or not."""
        geometry = self.bind(leaves(EXTENT, self.rank))
        offset, numbers = split_off_numbers(geometry.offset(leaves(INDEX, self.rank), with_deposit))
        return Formula(offset, numbers, geometry.size)


@dataclass(frozen=True)
class Geometry:
    """A scheme at some extents. Distances are in elements.

    `cell` is the number of values in a cell, and `count` that of the places for elements. For each axis: its
    `span` after a twist, the `bits` of its index inside a tile, the tiles on the `grid`, the `steps` between
    them, and the `pad` after a run.
    """

    scheme: Scheme
    shape: tuple[Any, ...]
    cell: Any
    count: Any
    spans: tuple[Any, ...]
    bits: tuple[Any, ...]
    grid: tuple[Any, ...]
    steps: tuple[Any, ...]
    pad: tuple[Any, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """A GPU launch looks it up. It has only numbers in it, and so is the same in every process."""
        return hash((self.shape, self.count, self.steps, self.scheme.tile))

    @cached_property
    def size(self) -> Any:
        """Of the storage. In a lane, other members have their places within it."""
        return self.scheme.lane.reach(self.count)

    @cached_property
    def depth(self) -> Any:
        """The number of bits of the tile that are in use."""
        return sum(self.bits)

    @cached_property
    def narrowest_scheme(self) -> Scheme:
        """A whole lane tile is worth code of its own, since only constant masks let a loop use vectors."""
        is_whole = self.scheme.is_lane_tile and self.depth == LANE_BITS
        return replace(self.scheme, slack=()) if is_whole else self.scheme

    def offset(self, index: Sequence[Any], with_deposit: bool = False) -> Any:
        """The place of an element in the storage. Indices may be numbers, arrays or expressions."""
        outer, twist = [*index[: len(self.bits) + self.scheme.cell]], self.scheme.twist
        if twist:
            outer[twist.axis] = twist.changed(index, self.shape)
        element = sum(self.untwisted_term(axis, i, with_deposit) for axis, i in enumerate(outer))
        return self.scheme.lane.place(element, index[len(outer) :])

    def term(self, axis: int, i: Any) -> Any:
        """One axis's share of the offset, in a scheme that `is_additive`."""
        assert self.scheme.is_additive
        return self.offset([i if n == axis else 0 for n in range(len(self.shape))])

    def untwisted_term(self, axis: int, i: Any, with_deposit: bool = False) -> Any:
        """An axis's share of an element's place. Only `with_deposit` may a mask depend on the extents."""
        if axis == len(self.bits):
            return i
        places = sum(1 << place for place, owner in enumerate(self.scheme.tile) if owner == axis)
        if not places:
            return i * self.steps[axis]
        if with_deposit and self.scheme.is_lane_tile and not self.scheme.slack:
            return (i & places) * self.cell + (i >> LANE_BITS) * self.steps[axis]
        between = 0 if self.grid[axis] == 1 else (i >> self.bits[axis]) * self.steps[axis]
        if not with_deposit and not isinstance(self.depth, int):
            return deposit(i & (1 << self.bits[axis]) - 1, places) * self.cell + between
        in_use = (1 << self.depth) - 1 & places
        if axis == self.scheme.order[-1] and self.grid[axis] != 1:
            # Its tiles lie side by side, so the higher bits simply follow the tile's.
            return deposit(i, in_use + (-1 << self.depth)) * self.cell
        return deposit(i, in_use) * self.cell + between
