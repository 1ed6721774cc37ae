"""What a picture of a layout shows, as plain data for the terminal and for images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from layoutevo.layout.groups import Lane, Member, Seat, fields_of, seats_of
from layoutevo.layout.notation import printable
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.twists import Swizzle, Twist

_CORNER_ROWS = 16
_PLANES, _PLANE_ROWS, _PLANE_COLUMNS = 4, 8, 16  # of an array with three axes or more
_TWIST_ROWS, _TWIST_COLUMNS = 8, 16
_FIRST_LINES = 6  # shared among the groups, so that the pattern of a lone group is seen to repeat
_MOST_LINES = 24  # which still fit a screen


@dataclass(frozen=True)
class Corner:
    """The first elements of an array. Other axes than `axes` are at index 0.

    `lines` numbers the cache lines in view in memory order, and `places` the elements within each line.
    Both go by plane, row and column. `distances` says how far the next element is on each axis.
    """

    axes: tuple[int, ...]
    lines: np.ndarray
    places: np.ndarray
    contents: str
    distances: str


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
    geometry: Geometry,
    itemsize: int,
    line: int,
    columns: int,
    fields: np.dtype | None = None,
    axes: tuple[int, ...] = (),
) -> Picture:
    """`fields` gives the types of a record's fields, or of what the groups name. Without it, each of those
    takes `itemsize` bytes. `axes` are those to show, if not `shown_axes`.
    """
    groups, twist = geometry.scheme.groups, geometry.scheme.twist
    alike = [Member(name, np.dtype(f"V{itemsize}")) for group in groups for name in group.names]
    members = fields_of(fields) if fields is not None and groups else alike
    seats = [*seats_of(groups, members or [Member("", np.dtype(f"V{itemsize}"))]).values()]
    if is_record := not groups and fields is not None and len(fields.names or ()) > 1:
        seats = _seats_as_declared(fields)  # type: ignore[arg-type]
    first, has_strip = min(seats, key=lambda seat: (seat.group, seat.start)), bool(groups) or is_record
    has_corner = not has_strip or len(geometry.shape) > 1
    return Picture(
        _strip(seats, geometry.count, line) if has_strip else None,
        _moves(twist, geometry) if twist else None,
        _corner(geometry, first, line, columns, axes or shown_axes(geometry)) if has_corner else None,
    )


def shown_axes(geometry: Geometry) -> tuple[int, ...]:
    """In their own order, so that another order in memory looks different. Of many, the three closest."""
    shape = geometry.shape

    def distance(axis: int) -> float:
        return geometry.untwisted_term(axis, 1) if shape[axis] > 1 else math.inf

    return tuple(sorted(sorted(range(len(shape)), key=distance)[:3]))


def _seats_as_declared(record: np.dtype) -> list[Seat]:
    """Each field counts as its bytes, since it may lie anywhere."""
    sizes = {name: (record[name].itemsize,) for name in record.names or ()}
    return [
        Seat(Member(name, np.dtype("u1"), size), 0, record.fields[name][1], Lane(record.itemsize, 0, size))  # type: ignore[index]
        for name, size in sizes.items()
    ]


def _address(seat: Seat, element: np.ndarray | int) -> np.ndarray:
    """In bytes from the start of the group."""
    return seat.start + seat.lane.place(element) * seat.member.dtype.itemsize


def _corner(geometry: Geometry, seat: Seat, line: int, columns: int, axes: tuple[int, ...]) -> Corner:
    shape = geometry.shape
    limits = (_PLANES, _PLANE_ROWS, _PLANE_COLUMNS) if len(axes) > 2 else (_CORNER_ROWS, columns)
    extents = [min(shape[axis], most) for axis, most in zip(axes, limits[-len(axes) :])]
    index = dict(zip(axes, np.indices(extents)))
    offsets = geometry.offset([index.get(axis, 0) for axis in range(len(shape))])
    offsets = np.reshape(offsets, [1, 1, *extents][-3:])
    nexts = {
        axis: geometry.offset(np.eye(len(shape), dtype=int)[axis])
        for axis in range(len(shape))
        if shape[axis] > 1
    }
    steps = [f"{_address(seat, place) - seat.start:,} on axis {axis}" for axis, place in nexts.items()]
    lines = _address(seat, offsets) // line
    places = sum(_address(seat, offsets - back) // line == lines for back in range(1, line + 1))
    name, per_line = printable(seat.member.name), max(line // seat.member.nbytes, 1)
    contents = f"that hold {name}" if name else f"of {per_line} element{'s' * (per_line > 1)}"
    numbers = np.unique(lines, return_inverse=True)[1].reshape(lines.shape)
    return Corner(
        axes, numbers, np.asarray(places), contents, f"Bytes to the next element: {'; '.join(steps)}"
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
