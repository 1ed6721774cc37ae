"""The layouts that a search may choose from, and the well-known ones that it starts with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from layoutevo.layout import Layout, Plan, Shape, index_bits
from layoutevo.layout.shapes import has_components
from layoutevo.layout.sharing import parse_for_cells, shared_plan

Chromosome = tuple[Layout, ...]
"""One layout for each slot of a space."""


@dataclass(frozen=True)
class Slot:
    """Arrays that share one layout. `line` is a cache line in elements.

    `reserve` is the axis and the number of its bits that must be the lowest of the offset.
    """

    names: tuple[str, ...]
    given: Layout
    line: int
    strided_only: bool = False
    reserve: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.given.shape


def all_bits(layout: Layout) -> list[int]:
    """The tile's bits, then the grid's: the pure chromosome that orders elements in the same way."""
    grid = [[axis] * (index_bits(layout.shape[axis]) - layout.tile.count(axis)) for axis in layout.order]
    return [*layout.tile, *(axis for bits in reversed(grid) for axis in bits)]


def padded(layout: Layout, line: int) -> Layout:
    """Pad each long run of tiles to an odd number of cache lines, so that it visits every set."""
    pad, step = [0] * len(layout.order), layout.cell_size << len(layout.tile)
    for axis in layout.order[:0:-1]:
        step *= layout.grid[axis]
        if step >= 4 * line:
            pad[axis] = (line - step) % (2 * line) or 2 * line
        step += pad[axis]
    return replace(layout, pad=tuple(pad))


@dataclass(frozen=True)
class Space:
    """With `shared`, the space is the paper's: its one slot is a pure chromosome for all those arrays."""

    slots: tuple[Slot, ...]
    max_overhead: float
    shared: dict[str, Shape] = field(default_factory=dict)

    def plan(self, chromosome: Chromosome) -> Plan:
        if self.shared:
            return shared_plan(str(chromosome[0]), self.shared)
        return {name: layout for slot, layout in zip(self.slots, chromosome) for name in slot.names}

    def repaired(self, slot: Slot, layout: Layout) -> Layout:
        """The nearest layout that the space allows."""
        if slot.strided_only:
            layout = replace(layout, tile=())
        if slot.reserve and not self._reserves(slot, layout):
            layout = self._with_reserve(slot, layout)
        if self.shared:
            return replace(Layout.ordered(slot.shape, range(len(slot.shape))), tile=tuple(all_bits(layout)))
        layout = replace(
            layout, pad=tuple(0 if a == layout.order[0] else p for a, p in enumerate(layout.pad))
        )
        return layout.capped(self.max_overhead).simplified()

    def allows(self, plan: Plan) -> bool:
        chosen = [(slot, plan[name]) for slot in self.slots for name in slot.names if name in plan]
        return all(
            layout.overhead <= self.max_overhead and self._reserves(slot, layout) for slot, layout in chosen
        )

    def chromosome(self, layouts: Sequence[Layout]) -> Chromosome:
        return tuple(map(self.repaired, self.slots, layouts))

    @property
    def given(self) -> Chromosome:
        return self.chromosome([slot.given for slot in self.slots])

    def orders(self, slot: Slot) -> list[Layout]:
        """Every axis order of up to three axes, with components first or last; rotations beyond that."""
        rank = len(slot.shape) - has_components(slot.shape)
        axes = tuple(range(rank))
        orders = [*permutations(axes)] if rank <= 3 else [axes[::-1], *(axes[n:] + axes[:n] for n in axes)]
        if rank < len(slot.shape):
            orders = [(*order, rank) for order in orders] + [(rank, *order) for order in orders]
        return [Layout.ordered(slot.shape, order) for order in orders]

    def tilings(self, slot: Slot) -> list[Layout]:
        """Morton order, and plain tiles from a line to a page in size."""
        morton = parse_for_cells("morton", slot.shape)
        line = index_bits(slot.line)
        depths = (line, line + 2, line + 4, line + 6)
        tiles = [replace(morton, tile=tuple(sorted(morton.tile[:depth], reverse=True))) for depth in depths]
        return [morton, *tiles, *(padded(tiling, slot.line) for tiling in tiles)]

    def baselines(self) -> tuple[Plan, Plan]:
        """Padded rows and plain Morton order. They may lie outside the space."""
        slots = self.slots
        if self.shared:
            rows = {name: Layout.ordered(shape, range(len(shape))) for name, shape in self.shared.items()}
            slots = tuple(replace(slots[0], names=(name,), given=layout) for name, layout in rows.items())
        return (
            {name: padded(slot.given, slot.line) for slot in slots for name in slot.names},
            {
                name: parse_for_cells("morton", s.shape)
                for s in slots
                for name in s.names
                if not s.strided_only
            },
        )

    @staticmethod
    def _reserves(slot: Slot, layout: Layout) -> bool:
        if not slot.reserve:
            return True
        axis, bits = slot.reserve
        return all(weight == 1 << n for n, weight in enumerate(layout.weights[axis][:bits]))

    @staticmethod
    def _with_reserve(slot: Slot, layout: Layout) -> Layout:
        axis, bits = slot.reserve
        if layout.cell or slot.strided_only:
            return Layout.ordered(slot.shape, (*(a for a in slot.given.order if a != axis), axis))
        rest = [a for n, a in enumerate(layout.tile) if a != axis or layout.tile[:n].count(a) >= bits]
        return replace(layout, tile=(axis,) * min(bits, index_bits(slot.shape[axis])) + tuple(rest))
