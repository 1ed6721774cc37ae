"""What groups of fields or of arrays cost in memory, and plans that merge arrays."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from layoutevo.layout.groups import Group, Member, seats_of
from layoutevo.layout.mapping import Layout


def grouped_overhead(layout: Layout, members: Sequence[Member], given_bytes: int) -> float:
    """Storage as a multiple of what the members took, at `given_bytes` for one element of them all."""
    firsts = [seat for seat in seats_of(layout.groups, members).values() if seat.start == 0]
    stored = sum(
        (-(-layout.size >> lane.block) << lane.block) * lane.spacing * member.dtype.itemsize
        for member, _, _, lane in firsts
    )
    return stored / (given_bytes * math.prod(layout.shape))


def merged_with(layout: Layout, names: Sequence[str], block: int) -> Layout:
    """The layout for each of these arrays, in one storage. A single array has nothing to share."""
    return replace(layout, groups=(Group(tuple(names), block),) if len(names) > 1 else ())


def parted_from(layout: Layout, names: Collection[str]) -> Layout:
    """A merged array's layout once these others have left."""
    ((members, block),) = layout.groups
    return merged_with(layout, [name for name in members if name not in names], block)
