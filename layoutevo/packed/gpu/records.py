"""Arrays of records on a GPU. CuPy can hold them, but not compute with them, so all here goes by fields."""

from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.layout.groups import Member, fields_of, group_starts, seats_of
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import Ints, dense_strides
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packed import DevicePacked
from layoutevo.packed.gpu.plain import downloaded
from layoutevo.packed.storage import seated


class DeviceRecords(OnDevice):
    """Packed records. `storage` is their bytes, and `records["x"]` is a packed view of one field."""

    def __init__(self, geometry: Geometry, storage: Any, dtype: np.dtype, plain_strides: Ints) -> None:
        self.geometry, self.storage, self._dtype = geometry, storage, dtype
        self.shape, self.plain_strides = geometry.shape, plain_strides
        self._seats = seats_of(geometry.scheme.groups, fields_of(dtype))
        self._starts = group_starts([*self._seats.values()], geometry.count)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._dtype

    def __getitem__(self, name: Any) -> DevicePacked:
        if not isinstance(name, str):
            raise TypeError('Packed records on a GPU are indexed by a field first, as in P["x"][3:].')
        if self.dtype[name].base != self._seats[name].member.dtype:
            raise TypeError(f"The field {name} holds no plain numbers. Take it from array.get().")
        return self._field(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        self[name][...] = value

    def copy(self, order: str | None = "C") -> "DeviceRecords":
        strides = self._copy_strides(order or "C")
        copy = DeviceRecords(self.geometry, self.storage.copy(), self.dtype, strides)
        copy.layout = self.layout
        return copy

    def get(self) -> np.ndarray:  # type: ignore[override]
        return downloaded(self.unpack())

    def __repr__(self) -> str:
        return repr(self.get())

    def __str__(self) -> str:
        return str(self.get())

    def unpack_into(self, plain: Any) -> None:
        if (plain.shape, plain.dtype) != (self.shape, self.dtype):
            raise ValueError(f"Cannot unpack these records into an array of {plain.shape} {plain.dtype}.")
        for name, seat in self._seats.items():
            if (target := _field_in(plain, seat.member)) is not None:
                self._field(name).unpack_into(target)
            else:
                target = _bytes_in(plain, seat.member)
                target[...] = self._field(name).unpack().ravel().view(np.uint8).reshape(target.shape)

    def _store(self, plain: Any) -> None:
        for name, seat in self._seats.items():
            if (source := _field_in(plain, seat.member)) is None:
                source = _bytes_in(plain, seat.member).copy().view(seat.member.dtype)[..., 0]
            self._field(name)._store(source)

    def _field(self, name: str) -> DevicePacked:
        seat = self._seats[name]
        geometry, storage = seated(self.storage, self._starts[seat.group], self.geometry, seat)
        return DevicePacked.whole(geometry, storage, (*self.plain_strides, *_inner_strides(seat.member)))


def _inner_strides(member: Member) -> Ints:
    return dense_strides(member.shape, member.dtype.itemsize, range(len(member.shape)))


def _field_in(plain: Any, member: Member) -> Any:
    """A view of one field of plain records, or None if it is not aligned, which a GPU cannot read."""
    start = plain.data + plain.dtype.fields[member.name][1]
    if any(n % member.dtype.itemsize for n in (start.ptr, *plain.strides)):
        return None
    shape, strides = (*plain.shape, *member.shape), (*plain.strides, *_inner_strides(member))
    return cupy().ndarray(shape, member.dtype, start, strides)


def _bytes_in(plain: Any, member: Member) -> Any:
    """A view of one field, with a last axis over the bytes of each scalar."""
    shape = (*plain.shape, *member.shape, member.dtype.itemsize)
    start = plain.data + plain.dtype.fields[member.name][1]
    return cupy().ndarray(shape, np.uint8, start, (*plain.strides, *_inner_strides(member), 1))
