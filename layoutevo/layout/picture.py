"""What a picture of a layout shows, as plain data for the terminal and for images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from layoutevo.layout.notation import printable
from layoutevo.layout.shapes import has_components
from layoutevo.runtime.groups import Member, Seat, fields_of, seats_of
from layoutevo.runtime.scheme import Geometry
from layoutevo.runtime.twists import Swizzle, Twist

_CORNER_ROWS = 16
_TWIST_ROWS, _TWIST_COLUMNS = 8, 16
_FIRST_LINES = 6  # shared among the groups, so that the pattern of a lone group is seen to repeat
_MOST_LINES = 24  # which still fit a screen


@dataclass(frozen=True)
class Corner:
    """The first elements of an array. Other axes than `axes` are at index 0.

    `lines` numbers the cache lines in view in memory order, and `places` the elements within each line.
    """

    axes: tuple[int, ...]
    lines: np.ndarray
    places: np.ndarray
    contents: str


@dataclass(frozen=True)
class Moves:
    """Where a twist moves indices on its axis, in runs of `run` elements. Rows are indices on `by`."""

    twist: Twist
    run: int
    targets: np.ndarray

    @property
    def caption(self) -> str:
        what = f"run of {self.run} elements" if self.run > 1 else "index"
        form = "swizzle" if isinstance(self.twist, Swizzle) else "skew"
        return f"Where the {form} moves each {what} on axis {self.twist.axis}"


class Piece(NamedTuple):
    """Adjacent elements of a field or an array. They take the bytes from `start` to `end` of a cache line."""

    name: str
    member: int
    first: int
    last: int
    start: int
    end: int

    @property
    def elements(self) -> str:
        return f"{self.first}-{self.last}" if self.last > self.first else str(self.first)


class Line(NamedTuple):
    """A cache line, by its number within its group."""

    group: int
    number: int
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Strip:
    """Cache lines of `width` bytes from the start of each group. `omitted` more did not fit."""

    width: int
    lines: tuple[Line, ...]
    omitted: int

    @property
    def caption(self) -> str:
        text = f"Cache lines of {self.width} bytes; numbers count elements in memory order"
        return text + f" ({self.omitted} more left out)" * bool(self.omitted)


class Picture(NamedTuple):
    """A layout with groups has a strip, and one with a twist has moves. A strip alone shows a single axis."""

    strip: Strip | None
    moves: Moves | None
    corner: Corner | None


def picture_of(
    geometry: Geometry, itemsize: int, line: int, columns: int, fields: np.dtype | None = None
) -> Picture:
    """`fields` gives the types of what the groups name. Without it, each takes `itemsize` bytes."""
    groups, twist = geometry.scheme.groups, geometry.scheme.twist
    alike = [Member(name, np.dtype(f"V{itemsize}")) for group in groups for name in group.names]
    members = fields_of(fields) if fields is not None and groups else alike
    seats = [*seats_of(groups, members or [Member("", np.dtype(f"V{itemsize}"))]).values()]
    first = min(seats, key=lambda seat: (seat.group, seat.start))
    return Picture(
        _strip(seats, geometry.count, line) if groups else None,
        _moves(twist, geometry) if twist else None,
        None if groups and len(geometry.shape) == 1 else _corner(geometry, first, line, columns),
    )


def _address(seat: Seat, element: np.ndarray | int) -> np.ndarray:
    """In bytes from the start of the group."""
    return seat.start + seat.lane.place(element) * seat.member.dtype.itemsize


def _corner(geometry: Geometry, seat: Seat, line: int, columns: int) -> Corner:
    """On the two axes whose neighbours lie closest."""
    shape = geometry.shape

    def distance(axis: int) -> float:
        return geometry.untwisted_term(axis, 1) if shape[axis] > 1 else math.inf

    axes = tuple(sorted(sorted(range(len(shape) - has_components(shape)), key=distance)[:2]))
    extents = [min(shape[axis], most) for axis, most in zip(axes, (_CORNER_ROWS, columns)[-len(axes) :])]
    index = dict(zip(axes, np.indices(extents)))
    offsets = np.atleast_2d(geometry.offset([index.get(axis, 0) for axis in range(len(shape))]))
    lines = _address(seat, offsets) // line
    places = sum(_address(seat, offsets - back) // line == lines for back in range(1, line + 1))
    name, per_line = printable(seat.member.name), max(line // seat.member.nbytes, 1)
    contents = f"that hold {name}" if name else f"of {per_line} element{'s' * (per_line > 1)}"
    return Corner(
        axes, np.unique(lines, return_inverse=True)[1].reshape(lines.shape), np.asarray(places), contents
    )


def _moves(twist: Twist, geometry: Geometry) -> Moves:
    shape, run = geometry.shape, 1 << twist.shift if isinstance(twist, Swizzle) else 1
    along = np.arange(0, min(shape[twist.axis], _TWIST_COLUMNS * run), run)
    index = {twist.axis: along, twist.by: np.arange(min(shape[twist.by], _TWIST_ROWS))[:, None]}
    return Moves(twist, run, twist.changed([index.get(axis, 0) for axis in range(len(shape))], shape) // run)


def _strip(seats: Sequence[Seat], count: int, width: int) -> Strip:
    """A group's first lines, those in which each member begins, and that in which the second block does."""
    groups = sorted({seat.group for seat in seats})
    wanted = {(group, number) for group in groups for number in range(max(_FIRST_LINES // len(groups), 1))}
    for seat in seats:
        wanted.add((seat.group, seat.start // width))
        if seat.start == 0 and seat.lane.block:
            wanted.add((seat.group, int(_address(seat, 1 << seat.lane.block)) // width))
    lines = [
        Line(group, number, _pieces(seats, group, number * width, width, count))
        for group, number in sorted(wanted)[:_MOST_LINES]
    ]
    return Strip(width, tuple(line for line in lines if line.pieces), len(wanted) - len(lines))


def _pieces(seats: Sequence[Seat], group: int, start: int, width: int, count: int) -> tuple[Piece, ...]:
    """What lies in the `width` bytes from `start`."""
    found = []
    for member, seat in enumerate(seats):
        if seat.group == group:
            size = seat.member.nbytes
            begins = _address(seat, np.arange(min(count, (start + width) // size + 1))) - start
            inside = np.flatnonzero((begins + size > 0) & (begins < width)).tolist()
            found += [(max(int(begins[n]), 0), min(int(begins[n]) + size, width), member, n) for n in inside]
    runs = [[*run] for _, run in groupby(sorted(found), key=lambda one: one[2])]
    return tuple(
        Piece(printable(seats[member].member.name), member, first, last, begin, end)
        for (begin, _, member, first), (_, end, _, last) in ((run[0], run[-1]) for run in runs)
    )
