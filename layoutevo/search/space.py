"""The layouts that a search may choose from, and the well-known ones that it starts with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import permutations
from typing import ClassVar

from layoutevo.candidate import FIELDS_APART, FIELDS_TOGETHER, MORTON, PADDED, SHARED_MEMORY, SKEWED
from layoutevo.layout import Layout, Plan, Shape, index_bits
from layoutevo.layout.grouping import merged_with, parted_from
from layoutevo.layout.shapes import has_components, is_flat
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.search.forms import Forms, skewed

Chromosome = tuple[Layout, ...]
"""One layout for each slot of a space."""

_REMEMBERED_REPAIRS = 1024  # for each slot; many times a population
_SHORTEST_PADDED_LINES = 4  # a shorter row shares its sets with its neighbours anyway
_MOST_PERMUTED_AXES = 3  # four have 24 orders, too many to try for each array
_TILE_BITS_OVER_A_LINE = (0, 2, 4, 6)  # tiles from one cache line to one page


@dataclass(frozen=True)
class Slot:
    """Buffers that share one scheme. `given` is the first one's layout, and `line` a cache line in elements.

    `reserve` is the axis and the number of its bits that must be the lowest of the offset. The simulation
    cannot judge an `untraced` slot. `shapes` has those of its buffers whose shape is not the first one's.
    An array in a GPU's shared memory has only the `cures` for its bank conflicts to choose from.
    """

    names: tuple[str, ...]
    given: Layout
    line: int
    strided_only: bool = False
    reserve: tuple[int, ...] = ()
    untraced: bool = False
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    forms: Forms = field(default_factory=Forms)
    cures: tuple[Layout, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.given.shape

    def plan(self, layout: Layout) -> Plan:
        return {name: layout.carried(self.shapes.get(name, self.shape)) for name in self.names}

    def has_reserve(self, layout: Layout) -> bool:
        if not self.reserve:
            return True
        axis, bits = self.reserve
        return all(weight == 1 << n for n, weight in enumerate(layout.weights[axis][:bits]))

    def with_reserve(self, layout: Layout) -> Layout:
        if self.has_reserve(layout):
            return layout
        axis, bits = self.reserve
        if layout.cell or self.strided_only:
            return Layout.ordered(self.shape, (*(a for a in self.given.order if a != axis), axis))
        rest = [a for n, a in enumerate(layout.tile) if a != axis or layout.tile[:n].count(a) >= bits]
        return replace(layout, tile=(axis,) * min(bits, index_bits(self.shape[axis])) + tuple(rest))


def all_bits(layout: Layout) -> list[int]:
    """The tile's bits, then the grid's: the pure chromosome that orders elements in the same way."""
    grid = [[axis] * (index_bits(layout.shape[axis]) - layout.tile.count(axis)) for axis in layout.order]
    return [*layout.tile, *(axis for bits in reversed(grid) for axis in bits)]


def padded(layout: Layout, line: int) -> Layout:
    """Pad each long row of tiles to an odd number of cache lines, so that it visits every set."""
    pad, step = [0] * len(layout.order), layout.cell_size << len(layout.tile)
    for axis in layout.order[:0:-1]:
        step *= layout.grid[axis]
        if step >= _SHORTEST_PADDED_LINES * line:
            pad[axis] = (line - step) % (2 * line) or 2 * line
        step += pad[axis]
    return replace(layout, pad=tuple(pad))


@dataclass(frozen=True)
class Space:
    """Each slot may have a tile, an axis order, padding and `Forms`. Merged slots have one layout."""

    slots: tuple[Slot, ...]
    max_overhead: float

    is_pure: ClassVar[bool] = False
    """Whether a layout is nothing but an order of all index bits, and so has nothing to simplify."""

    @property
    def names(self) -> list[str]:
        return [name for slot in self.slots for name in slot.names]

    def plan(self, chromosome: Chromosome) -> Plan:
        plans = [slot.plan(layout) for slot, layout in zip(self.slots, chromosome)]
        return {name: layout for plan in plans for name, layout in plan.items()}

    def chromosome(self, layouts: Sequence[Layout], first: int = 0) -> Chromosome:
        """The nearest to these layouts that the space allows. In a dispute, the `first` has its way."""
        return self._agreed([repair(layout) for repair, layout in zip(self._repairs, layouts)], first)

    def chromosome_of(self, plan: Plan) -> Chromosome:
        """The inverse of `plan`. A slot that the plan leaves out is as given."""
        return tuple(plan.get(slot.names[0], slot.given) for slot in self.slots)

    def nearest(self, plan: Plan) -> Plan:
        """The most similar plan that the space allows."""
        return self.plan(self.chromosome(self.chromosome_of(plan)))

    def changed(self, chromosome: Chromosome, n: int, layout: Layout) -> Chromosome:
        return self._agreed([*chromosome[:n], self._repairs[n](layout), *chromosome[n + 1 :]], n)

    @cached_property
    def _repairs(self) -> list[Callable[[Layout], Layout]]:
        """`repaired` for each slot. A child so shares its parent's layouts, and what those have cached."""
        return [lru_cache(_REMEMBERED_REPAIRS)(partial(self.repaired, slot)) for slot in self.slots]

    def _agreed(self, layouts: list[Layout], first: int) -> Chromosome:
        """Each slot in turn gives its layout to those that it wants to merge with, if they are still free."""
        free = dict(enumerate(self.slots))
        for n in sorted(free, key=lambda n: n != first):
            slot, layout = free.pop(n, None), layouts[n]
            if not (slot and slot.forms.kin and layout.groups):
                continue
            names, block = layout.groups[0]
            kin = [member.name for member in slot.forms.kin]
            others = [m for m, other in free.items() if set(other.names) & set(names) & set(kin)]
            members = {name for m in (n, *others) for name in self.slots[m].names}
            merged = tuple(name for name in kin if name in members)
            if layout.groups != ((merged, block),) or len(merged) < 2:
                layout = merged_with(layout, merged, block)
            if slot.forms.overhead(layout) > self.max_overhead:
                layout, others = replace(layout, groups=()), []
            for m in (n, *others):
                layouts[m] = layout
                free.pop(m, None)
        return tuple(layouts)

    def without(self, plan: Plan, names: Sequence[str]) -> Plan:
        """The plan with these buffers as they were given."""
        merged = {name for slot in self.slots if slot.forms.kin for name in slot.names}
        return {
            name: parted_from(layout, names) if name in merged and layout.groups else layout
            for name, layout in plan.items()
            if name not in names
        }

    def without_extras(self, chromosome: Chromosome) -> Chromosome:
        """With nothing merged, and no twist but the skews that straighten a diagonal."""
        return self.chromosome(
            [
                replace(
                    layout,
                    twist=layout.twist if layout.twist in slot.forms.skews else None,
                    groups=layout.groups if slot.forms.fields else (),
                )
                for slot, layout in zip(self.slots, chromosome)
            ]
        )

    def with_groups_alone(self, chromosome: Chromosome) -> Chromosome:
        """With the elements of each array that has groups in the order that they were given."""
        return self.chromosome(
            [
                replace(slot.given, groups=layout.groups) if layout.groups else layout
                for slot, layout in zip(self.slots, chromosome)
            ]
        )

    def with_fields_apart(self, chromosome: Chromosome) -> Chromosome:
        return self.chromosome(
            [
                replace(layout, groups=slot.forms.apart) if layout.groups and slot.forms.used else layout
                for slot, layout in zip(self.slots, chromosome)
            ]
        )

    @property
    def given(self) -> Chromosome:
        return self.chromosome([slot.given for slot in self.slots])

    def repaired(self, slot: Slot, layout: Layout) -> Layout:
        """The nearest layout that the space allows."""
        if slot.cures:
            alike = (
                one
                for one in slot.cures
                if (any(one.pad), not one.twist) == (any(layout.pad), not layout.twist)
            )
            return next(alike, slot.given)
        forms = slot.forms
        groups = layout.groups if forms.fields or forms.kin else ()
        if is_flat(slot.shape):
            layout = slot.given
        elif layout.twist and not forms.twists:
            layout = replace(layout, twist=None)
        layout = slot.with_reserve(replace(layout, tile=()) if slot.strided_only else layout)
        inner_pad = tuple(0 if axis == layout.order[0] else pad for axis, pad in enumerate(layout.pad))
        if (inner_pad, groups) != (layout.pad, layout.groups):
            layout = replace(layout, pad=inner_pad, groups=groups)
        layout = layout.capped(self.max_overhead).simplified()
        if forms.fields and layout.key != slot.given.key:
            return forms.with_valid_fields(
                replace(layout, groups=groups or forms.together), self.max_overhead
            )
        return layout

    def allows(self, plan: Plan) -> bool:
        chosen = [
            (slot, plan[name]) for slot in self.slots if not slot.cures for name in slot.names if name in plan
        ]
        return all(
            slot.forms.overhead(layout) <= self.max_overhead
            and slot.has_reserve(layout)
            and not (slot.strided_only and layout.strides is None)
            for slot, layout in chosen
        )

    def mutations(self, slot: Slot) -> dict[str, int]:
        """How often each kind of change in `operators.py` and `form_operators.py` is made."""
        if slot.cures:
            return {"twist": 1, "pad": 1}
        if slot.strided_only:
            return {"reorder": 1, "pad": 1}
        forms: dict[str, int] = {"twist": 3 if slot.forms.skews else 1} if slot.forms.twists else {}
        forms |= {"move field": 8, "join groups": 3, "resize blocks": 3} if slot.forms.used else {}
        forms |= {"merge": 2, "resize blocks": 1} if slot.forms.kin else {}
        if is_flat(slot.shape):
            return forms
        bits = {"move bit": 6, "move bits": 3, "swap bits": 3, "invert": 1}
        rest = {"resize tile": 3, "reorder": 2, "pad": 3, "transpose": 1}
        return bits | rest | {"regroup": int(has_components(slot.shape))} | forms

    def orders(self, slot: Slot) -> list[Layout]:
        """Every axis order of up to three axes, with components first or last; rotations beyond that."""
        rank = len(slot.shape) - has_components(slot.shape)
        axes = tuple(range(rank))
        rotations = [axes[::-1], *(axes[n:] + axes[:n] for n in axes)]
        orders = [*permutations(axes)] if rank <= _MOST_PERMUTED_AXES else rotations
        if rank < len(slot.shape):
            orders = [(*order, rank) for order in orders] + [(rank, *order) for order in orders]
        return [Layout.ordered(slot.shape, order) for order in orders]

    def strides(self, slot: Slot) -> list[Layout]:
        """The axis orders, without padding and with it."""
        return [*slot.cures] or [
            *self.orders(slot),
            *(padded(order, slot.line) for order in self.orders(slot)),
        ]

    def tilings(self, slot: Slot) -> list[Layout]:
        """Morton order, and plain tiles from a line to a page in size."""
        morton = parse_for_cells("morton", slot.shape)
        depths = [index_bits(slot.line) + bits for bits in _TILE_BITS_OVER_A_LINE]
        tiles = [replace(morton, tile=tuple(sorted(morton.tile[:depth], reverse=True))) for depth in depths]
        return [morton, *tiles, *(padded(tiling, slot.line) for tiling in tiles)]

    def baselines(self) -> dict[str, Plan]:
        """The well-known plans, by label. They may lie outside the space."""
        rows: Plan = {}
        morton: Plan = {}
        apart: Plan = {}
        together: Plan = {}
        diagonals: Plan = {}
        cured: Plan = {}
        for slot in self.slots:
            if slot.forms.used:
                apart |= slot.plan(self.repaired(slot, replace(slot.given, groups=slot.forms.apart)))
                together |= slot.plan(replace(slot.given, groups=slot.forms.together))
            if slot.forms.skews:
                diagonals |= slot.plan(self.repaired(slot, skewed(slot.given, slot.forms.skews[0])))
            cured |= slot.plan(slot.cures[0]) if slot.cures else {}
            if is_flat(slot.shape) or slot.forms.fields or slot.cures:
                continue
            rows |= slot.plan(padded(slot.given, slot.line))
            morton |= {} if slot.strided_only else slot.plan(parse_for_cells("morton", slot.shape))
        forms = {FIELDS_APART: apart, SKEWED: diagonals, FIELDS_TOGETHER: together, SHARED_MEMORY: cured}
        return {PADDED: rows, MORTON: morton} | {label: plan for label, plan in forms.items() if plan}
