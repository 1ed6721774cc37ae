"""The bytes of packed records, which can be indexed like a flat array by the places of the elements."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.layout.groups import Seat, fields_of, group_starts, seats_of
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import has_gaps
from layoutevo.packed.copies.pieces import Piece
from layoutevo.packed.stand_ins import plain_within


def record_bytes(geometry: Geometry, dtype: np.dtype) -> int:
    """The size of the storage for an array of records."""
    return group_starts([*seats_of(geometry.scheme.groups, fields_of(dtype)).values()], geometry.count)[-1]


def seated(memory: np.ndarray, start: int, geometry: Geometry, seat: Seat) -> tuple[Geometry, np.ndarray]:
    """The geometry and the storage of one member of a group that begins at the byte `start`."""
    member = geometry.scheme.in_lane(seat.lane).bind((*geometry.shape, *seat.member.shape))
    first, dtype = start + seat.start, seat.member.dtype
    return member, memory[first : first + member.size * dtype.itemsize].view(dtype)


@dataclass(frozen=True, eq=False)
class RecordStorage:
    """`count` elements of `dtype`, whose `pieces` lie in `memory`.

    They are records, some of their fields, or one field that holds no plain numbers. `members` has the
    geometry and the storage of each field with a lane. `kind` is the class of the plain arrays.
    """

    memory: np.ndarray
    count: int
    dtype: Any
    pieces: tuple[Piece, ...]
    kind: type = np.ndarray
    members: dict[str, tuple[Geometry, np.ndarray]] = field(default_factory=dict)
    is_complete: bool = False

    @classmethod
    def of(cls, geometry: Geometry, memory: np.ndarray, dtype: Any, kind: type) -> "RecordStorage":
        seats = seats_of(geometry.scheme.groups, fields_of(dtype))
        starts, pieces, members = group_starts([*seats.values()], geometry.count), [], {}
        for name, seat in seats.items():
            start, member = starts[seat.group], seat.member
            members[name] = seated(memory, start, geometry, seat)
            where = start + seat.start, dtype.fields[name][1], member.nbytes
            pieces.append(Piece.in_lane(seat.lane, member.dtype.itemsize, *where))
        return cls(memory, geometry.count, dtype, tuple(pieces), kind, members, is_complete=True)

    @property
    def flags(self) -> Any:
        return self.memory.flags

    def field_at(self, key: str) -> tuple[str, np.dtype, int]:
        """The name, the dtype and the offset of the field with this name or title."""
        if key not in (fields := self.dtype.fields or {}):
            raise ValueError(f"no field of name {key}")
        name = (
            key
            if key in self.members
            else next(one for one in self.dtype.names if fields[one] == fields[key])
        )
        return name, fields[key][0], fields[key][1]

    def part(self, name: str) -> "RecordStorage":
        """One field alone."""
        _, dtype, offset = self.field_at(name)
        if dtype.shape:
            raise TypeError(f"The field {name} is a subarray of {dtype.base}. Take it from array.unpack().")
        kind = self.kind if dtype.names else np.ndarray
        dtype = np.dtype((self.dtype.type, dtype)) if dtype.names and kind is np.recarray else dtype
        pieces = tuple(piece._replace(offset=piece.offset - offset) for piece in self._pieces_of(name))
        return RecordStorage(self.memory, self.count, dtype, pieces, kind)

    def selection(self, names: list[str]) -> "RecordStorage":
        """Some fields, at their old offsets."""
        dtype = self.blank(0)[names].dtype
        pieces = tuple(piece for name in names for piece in self._pieces_of(name))
        return replace(self, dtype=dtype, pieces=pieces, is_complete=False)

    def read_only(self) -> "RecordStorage":
        members = {
            name: (geometry, _read_only(storage)) for name, (geometry, storage) in self.members.items()
        }
        return replace(self, memory=_read_only(self.memory), members=members)

    def _pieces_of(self, name: str) -> list[Piece]:
        _, dtype, offset = self.field_at(name)
        piece = next(one for one in self.pieces if one.offset <= offset < one.offset + one.length)
        return [
            piece._replace(start=piece.start + offset - piece.offset, offset=offset, length=dtype.itemsize)
        ]

    def blank(self, shape: Any) -> np.ndarray:
        return (np.zeros if has_gaps(self.dtype) else np.empty)(shape, self.dtype).view(self.kind)

    @cached_property
    def _blocks(self) -> list[tuple[Piece, np.dtype, np.ndarray]]:
        """Each piece, a dtype that shows it in a plain element, and its bytes by block and place."""
        blocks = []
        for piece in self.pieces:
            raw, shape = f"V{piece.length}", (-(-self.count >> piece.block), 1 << piece.block)
            lens: Any = {"names": ["piece"], "formats": [raw], "offsets": [piece.offset]}
            start = piece.start if self.count else 0
            stored = np.ndarray(shape, raw, self.memory, start, (piece.period, piece.width))
            blocks.append((piece, np.dtype(lens | {"itemsize": self.dtype.itemsize}), stored))
        return blocks

    def take(self, places: Any) -> Any:
        values = self.blank(np.shape(places))
        for piece, lens, stored in self._blocks:
            np.asarray(values).view(lens)["piece"] = stored[divmod(places, 1 << piece.block)]
        return values

    def __getitem__(self, place: int) -> Any:
        """A copy of one element."""
        return self.take(place)[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        """The key is a place, an array of places, or a place and an Ellipsis."""
        if not self.flags.writeable:
            raise ValueError("assignment destination is read-only")
        places, *rest = key if isinstance(key, tuple) else (key,)
        values = np.asarray(self.blank(np.shape(places)))
        values[... if rest or values.ndim else ()] = plain_within(value)
        for piece, lens, stored in self._blocks:
            stored[divmod(places, 1 << piece.block)] = values.view(lens)["piece"]


def _read_only(storage: np.ndarray) -> np.ndarray:
    view = storage.view()
    view.flags.writeable = False
    return view
