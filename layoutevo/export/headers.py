"""The exports for C, C++ and CUDA."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from layoutevo.backends.gpu.accessors import cuda_integer
from layoutevo.export.contents import TEMPLATES, ExportedArray, exported_arrays, header_lines
from layoutevo.export.text import identifier, identifiers
from layoutevo.layout.expression import (
    EXTENT,
    INDEX,
    NUMBER,
    Expression,
    in_order,
    leaves,
    split_off_numbers,
)
from layoutevo.layout.groups import Seat, byte_of, group_starts, seats_of
from layoutevo.layout.scheme import Geometry, Padding
from layoutevo.layout.source import Code, Language, Names
from layoutevo.program.buffer import Buffer, members_of
from layoutevo.result.record import Record

_C_TYPES = {
    "bool": "unsigned char",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}
_FIELD_TYPES = {"int64": "long long", "uint64": "unsigned long long"}  # NVRTC has no stdint.h
_DEPOSIT = "_pdep_u64"


class _Field(NamedTuple):
    """`offset` is in a plain record. `byte` is the text of its place in the storage, for the element `at`."""

    id: str
    item: str
    offset: int
    length: int
    byte: str
    tuned_byte: str


@dataclass(frozen=True)
class _Arithmetic:
    """One array's functions. A list of bodies has one with shifts, then any with bit deposit.

    `seats` are those of its fields, or of itself and the arrays that it is merged with.
    """

    array: ExportedArray
    buffer: Buffer
    seats: dict[str, Seat]
    cuda: bool

    @property
    def item(self) -> str:
        return "void" if self.buffer.fields else _c_type(self.array.dtype)

    @property
    def merged(self) -> bool:
        return not self.buffer.fields and len(self.seats) > 1

    @property
    def unit(self) -> str:
        """What sizes count."""
        return "bytes" if self.buffer.fields else "elements"

    @property
    def tuned_size(self) -> int:
        return self._size(self._tuned) if self.buffer.fields or self.merged else self.array.layout.size

    @property
    def wide(self) -> str:
        """The type of extents and sizes."""
        return "long long" if self.cuda else "size_t"

    @property
    def tuned_integer(self) -> str:
        """The type of indices and offsets at the tuned shape."""
        twisted = bool(self.array.layout.twist)
        return cuda_integer(self.tuned_size, twisted) if self.cuda else self.wide

    @property
    def any_integer(self) -> str:
        """The type of indices and offsets at any extents."""
        return "LAYOUTEVO_INDEX" if self.cuda else self.wide

    @property
    def rising(self) -> bool:
        """Whether the last element lies last."""
        return not self.array.layout.twist

    @property
    def always_strided(self) -> bool:
        return self.array.layout.scheme.is_strided and not self.merged

    @property
    def always_exhaustive(self) -> bool:
        return self.always_strided and set(self.array.layout.scheme.padding) == {Padding()}

    @cached_property
    def numbers(self) -> dict[Expression, str]:
        """Those of both formulas, so that files compiled with and without deposit can share a geometry."""
        numbers = [n for kind in self._kinds for n in self._formula(kind)[1]]
        return {number: f"c{n}" for n, number in enumerate(dict.fromkeys(numbers))}

    @property
    def starts(self) -> list[str]:
        """The names of the bytes at which each group of fields begins, from the second on."""
        return [f"start{n}" for n in range(1, len(self._starts(self._any)) - 1)]

    @property
    def binding(self) -> Code:
        """The size of the storage, each of the `starts`, and then each number."""
        values = [self._size(self._any), *self._starts(self._any)[1:-1], *self.numbers]
        return Language(self.wide).code(values, {EXTENT: self.array.extents})

    @property
    def fields(self) -> list[_Field]:
        (element,), ids, fields = leaves(INDEX, 1), identifiers(self.seats), []
        starts = (0, *leaves(NUMBER, len(self.starts))), self._starts(self._tuned)
        names = {INDEX: ["at"], NUMBER: [f"g.{start}" for start in self.starts]}
        for field in self.buffer.fields:
            seat = self.seats[field.name]
            places = [byte_of(seat, start[seat.group], element) for start in starts]
            texts = [Language(self.wide).code([place], names).values[0] for place in places]
            fields.append(
                _Field(
                    ids[field.name],
                    _FIELD_TYPES.get(field.dtype) or _c_type(field.dtype),
                    field.offset,
                    seat.member.nbytes,
                    *texts,
                )
            )
        return fields

    @property
    def tuned_offsets(self) -> list[list[str]]:
        offset = self._offset(self.array.layout.geometry, with_deposit=False)
        return _distinct([self._body(self.tuned_integer, kind, offset, {}) for kind in self._kinds])

    @property
    def any_offsets(self) -> list[list[str]]:
        bodies = []
        for kind in self._kinds:
            offset, numbers = self._formula(kind)
            names = {NUMBER: [f"g.{self.numbers[number]}" for number in numbers]}
            bodies.append(
                ([] if numbers else ["(void)g;"]) + self._body(self.any_integer, kind, offset, names)
            )
        return _distinct(bodies)

    @cached_property
    def _any(self) -> Geometry:
        return self.array.layout.scheme.bind(leaves(EXTENT, len(self.array.indices)))

    @property
    def _tuned(self) -> Geometry:
        return self.array.layout.scheme.bind(self.array.layout.shape)

    def _starts(self, geometry: Geometry) -> list[Any]:
        return group_starts([*self.seats.values()], geometry.count)

    def _size(self, geometry: Geometry) -> Any:
        """Merged arrays count their common storage, each in its own elements."""
        if self.buffer.fields:
            return self._starts(geometry)[-1]
        lane = self.seats[self.array.name].lane
        return (geometry.count + ((1 << lane.block) - 1) >> lane.block) * (lane.spacing << lane.block)

    def _offset(self, geometry: Geometry, with_deposit: bool) -> Any:
        element = geometry.offset(leaves(INDEX, len(self.array.indices)), with_deposit)
        if not self.merged:
            return element
        seat = self.seats[self.array.name]
        return seat.lane.place(element) + seat.start // seat.member.dtype.itemsize

    def _formula(self, with_deposit: bool) -> tuple[Any, tuple[Expression, ...]]:
        return split_off_numbers(self._offset(self._any, with_deposit))

    @property
    def _kinds(self) -> tuple[bool, ...]:
        """Without bit deposit and with it. A GPU has none."""
        return (False,) if self.cuda else (False, True)

    def _body(self, integer: str, with_deposit: bool, offset: Any, names: Names) -> list[str]:
        indices, parts = self.array.indices, set(in_order([offset]))
        unused = [f"(void){i};" for i, leaf in zip(indices, leaves(INDEX, len(indices))) if leaf not in parts]
        language = Language(integer, _DEPOSIT if with_deposit else None)
        return unused + language.body(offset, {INDEX: indices, **names})


def _distinct(bodies: Sequence[list[str]]) -> list[list[str]]:
    return [bodies[0], *(body for body in bodies[1:] if _DEPOSIT in "".join(body))]


def _c_type(dtype: str) -> str:
    return _C_TYPES.get(dtype, f"{dtype}_t")


def header_file(result: Record, language: str) -> str:
    header, prefix, arrays = header_lines(result), identifier(result.name), {}
    for array in exported_arrays(result):
        seats = seats_of(array.layout.groups, members_of(array.name, array.layout, result.arrays))
        arrays[f"{prefix}_{array.id}"] = _Arithmetic(
            array, result.arrays[array.name], seats, language == "cuda"
        )
    return TEMPLATES.get_template(f"{language}.j2").render(
        header=header,
        guard=f"LAYOUTEVO_{language.upper()}_{hashlib.sha256(str(header).encode()).hexdigest()[:8].upper()}",
        arrays=arrays,
    )
