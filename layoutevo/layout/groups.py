"""Fields of a record, or separate arrays, that lie together in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_LINE_BYTES = 64
_GAP_BYTES = 9 * _LINE_BYTES
"""Between groups, so that those of a power-of-two size do not start in the same cache set."""
_SCALAR_CODES = "?bBhHiIlLqQfdFD"


class Group(NamedTuple):
    """Members that take turns in memory, each with 2**block elements. A block of 0 makes them a record."""

    names: tuple[str, ...]
    block: int = 0


class Lane(NamedTuple):
    """How one member's elements are spread through its group. Distances are in its own scalars.

    The group takes `spacing` for each element. An element is a subarray of shape `inner`.
    """

    spacing: int = 1
    block: int = 0
    inner: tuple[int, ...] = ()

    def place(self, element: Any, index: Sequence[Any] = ()) -> Any:
        """Of an element's scalar at `index` in the subarray, from the member's first."""
        within = sum(i * math.prod(self.inner[axis + 1 :]) for axis, i in enumerate(index))
        in_block = (element & (1 << self.block) - 1) * math.prod(self.inner) if self.block else 0
        return (element >> self.block) * (self.spacing << self.block) + in_block + within

    def reach(self, count: Any) -> Any:
        """From the first scalar of `count` elements to the end of their last block."""
        blocks = count + ((1 << self.block) - 1) >> self.block
        unused = self.spacing - math.prod(self.inner) << self.block
        return blocks * (self.spacing << self.block) - (count > 0) * unused


class Member(NamedTuple):
    """A field or an array, whose elements are subarrays of `shape` with scalars of `dtype`."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class Seat(NamedTuple):
    """A member's first scalar is `start` bytes into the group with this number."""

    member: Member
    group: int
    start: int
    lane: Lane


def is_scalar(dtype: np.dtype) -> bool:
    """Whether numba has scalars of this type: native bool, integer, float or complex."""
    return dtype.isnative and dtype.char in _SCALAR_CODES


def fields_of(record: np.dtype) -> tuple[Member, ...]:
    """A field of any other type, such as text or a nested record, is kept as its bytes."""
    kinds = [(name, record[name]) for name in record.names or ()]
    return tuple(
        Member(name, kind.base, kind.shape)
        if is_scalar(kind.base)
        else Member(name, np.dtype("u1"), (kind.itemsize,))
        for name, kind in kinds
    )


def seats_of(groups: Sequence[Group], members: Sequence[Member]) -> dict[str, Seat]:
    """Members that no group names form one more, and names that no member has are passed over.

    Within a group the widest scalars come first, so that each is aligned with no gap before it.
    """
    named = {name for group in groups for name in group.names}
    lists = [([m for m in members if m.name in group.names], group.block) for group in groups]
    lists.append(([member for member in members if member.name not in named], 0))
    seats = {}
    for number, (together, block) in enumerate(pair for pair in lists if pair[0]):
        together.sort(key=lambda member: -member.dtype.itemsize)
        widest, start, block = together[0].dtype.itemsize, 0, block if len(together) > 1 else 0
        spacing = -(-sum(member.nbytes for member in together) // widest) * widest
        for member in together:
            lane = Lane(spacing // member.dtype.itemsize, block, member.shape)
            seats[member.name] = Seat(member, number, start << block, lane)
            start += member.nbytes
    return {member.name: seats[member.name] for member in members}


def group_starts(seats: Sequence[Seat], count: Any) -> list[Any]:
    """The byte at which each group starts, at `count` elements a member, and then the end of the last."""
    firsts = sorted((seat for seat in seats if seat.start == 0), key=lambda seat: seat.group)
    starts: list[Any] = [0]
    for n, seat in enumerate({seat.group: seat for seat in firsts}.values(), 1):
        blocks = count + ((1 << seat.lane.block) - 1) >> seat.lane.block
        end = starts[-1] + blocks * (seat.lane.spacing * seat.member.dtype.itemsize << seat.lane.block)
        starts.append(end if n > firsts[-1].group else end + (_GAP_BYTES + _LINE_BYTES - 1) & -_LINE_BYTES)
    return starts


def byte_of(seat: Seat, group_start: Any, element: Any) -> Any:
    """Where a member's part of the element at this place begins, in the storage."""
    return seat.lane.place(element) * seat.member.dtype.itemsize + (group_start + seat.start)
