"""The choices beyond index bits: groups of fields, merged arrays, skews and swizzles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from layoutevo.layout import Layout, index_bits
from layoutevo.layout.grouping import grouped_overhead
from layoutevo.layout.groups import Group, Member
from layoutevo.layout.shapes import has_components
from layoutevo.layout.twists import Skew, Swizzle

Partition = tuple[tuple[str, ...], ...]

_SEED_BLOCKS = (0, 3)  # whole records, and blocks of eight: a vector or a GPU's sector of float32
_SWIZZLE_BITS = 6  # a first cache has 64 sets


@dataclass(frozen=True)
class Forms:
    """What a slot may take beyond an order of its elements, and what the trace suggests.

    A record of `record_bytes` has `fields`, of which kernels touch those `used`. An array of scalars may be
    merged with any of its `kin`, which has the slot's own buffers too. Each of `clusters` divides the used
    fields, or the kin, into those that are accessed together. `skews` straighten the walked diagonals.
    """

    twists: bool = False
    skews: tuple[Skew, ...] = ()
    fields: tuple[Member, ...] = ()
    record_bytes: int = 0
    used: tuple[str, ...] = ()
    kin: tuple[Member, ...] = ()
    clusters: tuple[Partition, ...] = ()

    @property
    def apart(self) -> tuple[Group, ...]:
        """Each used field by itself. The rest stay together."""
        return tuple(Group((name,)) for name in self.used)

    @property
    def together(self) -> tuple[Group, ...]:
        return (Group(tuple(field.name for field in self.fields)),)

    def overhead(self, layout: Layout) -> float:
        """The layout's, with what alignment and blocks add in its groups."""
        if not layout.groups:
            return layout.overhead
        if self.fields:
            return grouped_overhead(layout, self.fields, self.record_bytes)
        members = [member for member in self.kin if member.name in layout.groups[0].names]
        if not members:
            return layout.overhead
        return grouped_overhead(layout, members, sum(member.nbytes for member in members))

    def with_valid_fields(self, layout: Layout, cap: float) -> Layout:
        """In one spelling, and split further where alignment would pass the cap."""
        singles = tuple(Group((field.name,)) for field in self.fields)
        options = [replace(layout, groups=one) for one in (self._spelled(layout.groups), self.apart) if one]
        return next((one for one in options if self.overhead(one) <= cap), replace(layout, groups=singles))

    def _spelled(self, groups: Iterable[Group]) -> tuple[Group, ...]:
        """Names and groups in the order of the record. Only a group of several has blocks."""
        names = [field.name for field in self.fields]
        kept = [([name for name in names if name in group.names], group.block) for group in groups]
        spelled = [Group(tuple(own), block if len(own) > 1 else 0) for own, block in kept if own]
        return tuple(sorted(spelled, key=lambda group: names.index(group.names[0])))

    def groupings(self, name: str) -> list[tuple[Group, ...]]:
        """The groups that a search starts with, for the buffer of this name."""
        if self.fields:
            partitions = [*self.clusters, (self.used,)]
        else:
            partitions = [(names,) for one in self.clusters for names in one if name in names and names[1:]]
        blocked = [
            tuple(Group(names, block) for names in one) for one in partitions for block in _SEED_BLOCKS
        ]
        return [self.apart] * bool(self.fields) + blocked


def skewed(layout: Layout, skew: Skew) -> Layout:
    """The dense layout in which each diagonal is a row."""
    rest = [axis for axis in range(len(layout.shape)) if axis not in (skew.axis, skew.by)]
    components = (
        [len(layout.shape) - 1] if has_components(layout.shape) and len(layout.shape) - 1 in rest else []
    )
    order = (*(axis for axis in rest if axis not in components), skew.axis, skew.by, *components)
    return replace(Layout.ordered(layout.shape, order), twist=skew, groups=layout.groups)


def swizzled(layout: Layout, line: int) -> list[Layout]:
    """In place of padding: whole lines change places within a row, by the index of a slower axis."""
    axis, shift = layout.order[-1], index_bits(max(line // layout.cell_size, 1))
    widths = {
        by: min(index_bits(layout.shape[axis]) - shift, index_bits(layout.shape[by]), _SWIZZLE_BITS)
        for by in layout.order[:-1]
    }
    return [
        replace(layout, pad=(0,) * len(layout.pad), twist=Swizzle(axis, by, shift, width))
        for by, width in widths.items()
        if width > 0
    ]
