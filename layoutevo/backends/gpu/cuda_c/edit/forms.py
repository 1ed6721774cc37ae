"""How an array lies in one flat storage, as lines that are both C and Python."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from layoutevo.handover.storage import Storage, grouped, transposition
from layoutevo.layout.expression import EXTENT, INDEX, leaves
from layoutevo.layout.groups import Group, fields_of, seats_of
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.source import EXTENT_NAMES, INDEX_NAMES, PYTHON
from layoutevo.layout.twists import Skew

_LONGEST_FORMULA = 90  # characters on a line
_GROUP_ROUNDING = 64  # in records, so that each group of fields starts on a sector of the cache


class FieldPlace(NamedTuple):
    """For each record, the earlier groups take `before` bytes and the field's own takes `width`.

    Its fields take turns by `block` records, and those before it have `start` bytes of each record.
    """

    before: int
    width: int
    start: int
    block: int
    size: int

    def byte(self, place: str, count: str) -> str:
        """Of the record at a place, in a storage for `count` records."""
        terms = [(count, self.before), (place, self.width), ("", self.start)]
        if self.block > 1:
            terms[1:] = [
                (f"{place} / {self.block}", self.width * self.block),
                ("", self.start * self.block),
                (f"{place} % {self.block}", self.size),
            ]
        return " + ".join(_times(name, factor) for name, factor in terms if factor)


@dataclass(frozen=True)
class Form:
    """`members` arrays take turns in the storage, each with `block` elements. `records` lie in `groups`.

    `given` has the axes of the plain array, slowest first. With a `scheme`, places come from the very
    arithmetic that was tuned, which reads worse than that of the `storage`.
    """

    storage: Storage
    given: tuple[int, ...]
    members: int = 1
    block: int = 1
    records: np.dtype | None = None
    groups: tuple[Group, ...] = ()
    scheme: Scheme | None = None

    @property
    def indices(self) -> tuple[str, ...]:
        return INDEX_NAMES[: self.storage.rank]

    @property
    def extents(self) -> tuple[str, ...]:
        return EXTENT_NAMES[: self.storage.rank]

    @property
    def kind(self) -> str:
        """A word for it, where several arrays have it."""
        storage = self.storage
        twisted = "skewed" if isinstance(storage.twist, Skew) else "swizzled"
        kinds: dict[str, object] = {
            "merged": self.members > 1,
            "records": self.records is not None,
            twisted: storage.twist,
        }
        kinds |= {"tiled": storage.tile, "padded": any(storage.spare), "plain": storage.order == self.given}
        return next((kind for kind, applies in kinds.items() if applies), "transposed")

    @property
    def words(self) -> str:
        """As in "A in 8x4 tiles", after the names of its arrays."""
        storage, order = self.storage, ", ".join(map(str, self.storage.order))
        sides = "x".join(
            str(1 << (self.scheme or storage).tile.count(axis)) for axis in range(len(storage.order))
        )
        parts = {
            "side by side": self.members > 1,
            "split by fields": self.groups,
            "skewed" if isinstance(storage.twist, Skew) else "swizzled": storage.twist,
            f"in {sides} tiles": storage.tile,
            f"in the axis order {order}": not storage.tile and storage.order != self.given,
            "with padding": any(storage.spare),
        }
        return ", ".join(text for text, applies in parts.items() if applies) or "packed"

    @property
    def only_permutes(self) -> bool:
        return self.storage.is_dense and self.members == 1 and self.records is None

    @property
    def transposition(self) -> str:
        return transposition(self.storage.order)

    def formula(self, declare: str = "") -> list[str]:
        """The lines that return an element's place. `declare` comes before a new variable."""
        lines, place = self._as_tuned(self.scheme) if self.scheme else self._as_stored()
        lines = [declare * (line.partition(" ")[0] not in self.indices) + line for line in lines]
        if self.block > 1:
            lines.append(f"{declare}place = {place}")
            place = f"place // {self.block} * {self.block * self.members} + place % {self.block}"
        elif self.members > 1:
            place = f"{grouped(place)} * {self.members}"
        return [_wrapped(line) for line in (*lines, f"return {place}")]

    def _as_stored(self) -> tuple[list[str], str]:
        """Unless a tile mixes many bits, a sum of terms by index, which a compiler moves out of loops."""
        lines, storage = list[str](), self.storage
        if twisted := storage.twisted(self.indices, self.extents):
            lines.append(" = ".join(twisted))
        if isinstance(twist := storage.twist, Skew) and twist.sign < 0:  # C's remainder can be negative
            own, other, extent = self.indices[twist.axis], self.indices[twist.by], self.extents[twist.axis]
            lines = [f"{own} = ({own} + {extent} - {other} % {extent}) % {extent}"]
        indices, extents = storage.subscripts(self.indices), storage.extents(self.extents)
        if mixed := [axis for axis, index in enumerate(indices) if " | " in index]:
            tile = _nested(indices[: mixed[0]], extents)
            lines += [f"tile = {tile}", f"in_tile = {indices[mixed[0]]}"]
            place = _nested(["tile", "in_tile", *indices[mixed[0] + 1 :]], extents[mixed[0] - 1 :])
        else:
            terms = [_product([index, *extents[axis + 1 :]]) for axis, index in enumerate(indices)]
            terms.reverse()
            place = " + ".join(sorted(terms, key=lambda term: term.lstrip("(")[0]))
        return lines, place

    def _as_tuned(self, scheme: Scheme) -> tuple[list[str], str]:
        rank = self.storage.rank
        offset = scheme.bind(leaves(EXTENT, rank)).offset(leaves(INDEX, rank))
        lines, (place,) = PYTHON.code([offset], {INDEX: self.indices, EXTENT: self.extents})
        return lines, place

    @property
    def count(self) -> str:
        """The places in the storage. Merged arrays have this many each."""
        extents = self.storage.extents(self.extents)
        count = _product(extents)
        if self.scheme:
            size = self.scheme.bind(leaves(EXTENT, self.storage.rank)).size
            (count,) = PYTHON.code([size], {EXTENT: self.extents}).values
            count = grouped(count) if self.members > 1 else count
        unit = max([self.block, *(max(one.block, _GROUP_ROUNDING) for one in self.fields.values())])
        return count if unit == 1 else f"({count} + {unit - 1}) // {unit} * {unit}"

    def indices_of(self, number: str) -> list[str]:
        """Of the element with this number in the plain array's memory."""
        found = {}
        for n, axis in enumerate(self.given):
            faster = [self.extents[one] for one in self.given[n + 1 :]]
            found[axis] = (
                number
                + f" / {grouped(' * '.join(faster))}" * bool(faster)
                + f" % {self.extents[axis]}" * bool(n)
            )
        return [found[axis] for axis in sorted(found)]

    @property
    def fields(self) -> dict[str, FieldPlace]:
        """In the order in which they lie."""
        seats = seats_of(self.groups, fields_of(self.records)).values() if self.records is not None else ()
        widths = {seat.group: seat.lane.spacing * seat.member.dtype.itemsize for seat in seats}
        return {
            seat.member.name: FieldPlace(
                sum(width for group, width in widths.items() if group < seat.group),
                widths[seat.group],
                seat.start >> seat.lane.block,
                1 << seat.lane.block,
                seat.member.nbytes,
            )
            for seat in sorted(seats, key=lambda seat: (seat.group, seat.start))
        }

    @property
    def record_bytes(self) -> int:
        return max(one.before + one.width for one in self.fields.values())


def _times(name: str, factor: int) -> str:
    return str(factor) if not name else name if factor == 1 else f"{name} * {factor}"


def _nested(indices: Sequence[str], extents: Sequence[str]) -> str:
    place = indices[0]
    for index, extent in zip(indices[1:], extents[1:]):
        place = f"{grouped(place)} * {grouped(extent)} + {grouped(index)}"
    return place


def _product(factors: Sequence[str]) -> str:
    """With its numbers multiplied out."""
    number = math.prod(int(one) for one in factors if one.isdigit())
    return _times(" * ".join(grouped(one) for one in factors if not one.isdigit()), number)


def _wrapped(statement: str) -> str:
    """A long sum gets parentheses, and is broken before its operators."""
    if len(statement) <= _LONGEST_FORMULA:
        return statement
    start, _, value = statement.partition("= " if "= " in statement else " ")
    lines = [""]
    for term in re.split(r"(?= [+|] [(a-z])", value):
        is_full = len(lines[-1] + term) > _LONGEST_FORMULA and lines[-1]
        lines[-1:] = [lines[-1], term.lstrip()] if is_full else [lines[-1] + term]
    return "\n        ".join([f"{start}{'= ' if start.endswith(' ') else ' '}(", *lines]) + "\n    )"
