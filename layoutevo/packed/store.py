"""The elements of a packed array, which all its views share."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.groups import fields_of, group_starts, is_scalar, seats_of
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import (
    Ints,
    address_of,
    compact_strides,
    dense_strides,
    fastest_first,
    has_gaps,
    overlaps_itself,
    reach_of,
)
from layoutevo.packed.copying import Piece, boxes_for
from layoutevo.packed.storage import aligned_empty, aligned_zeros, record_bytes, seated
from layoutevo.packed.view import Frame, View

_ALIGNMENT = 16
"""That of NumPy's memory, and the most that an element needs. NumPy sums unaligned elements in pieces."""
_MOST_UNUSED_BYTES = 1 << 30
"""A stand-in for a slice of a far larger array gets smaller gaps than that slice has."""


class Addressable(NamedTuple):
    """An array that a kernel can address: all the elements, or one field of them.

    `frame` is where it lies in a stand-in.
    """

    geometry: Geometry
    storage: np.ndarray
    dtype: np.dtype
    frame: Frame


class Store:
    """Elements of `dtype` that lie in `storage` as `geometry` says. For records, the storage is bytes.

    `frame` is where they lie in the memory of a stand-in: as they did in the plain array at `address`.
    """

    def __init__(
        self, geometry: Geometry, storage: Any, dtype: np.dtype, strides: Ints, address: int = 0
    ) -> None:
        self.geometry, self.storage, self.dtype, shape = geometry, storage, dtype, geometry.shape
        unused = sum(reach_of(shape, strides)) - math.prod(shape) * dtype.itemsize
        if unused > _MOST_UNUSED_BYTES or overlaps_itself(shape, strides, dtype.itemsize):
            strides = compact_strides(shape, strides, dtype.itemsize)
        before, after = reach_of(tuple(max(extent, 1) for extent in shape), strides)
        self.frame = Frame(before + (address - before) % _ALIGNMENT, shape, strides)
        self._length = self.frame.first + after + dtype.itemsize

    @classmethod
    def holding(cls, geometry: Geometry, plain: np.ndarray, storage: Any = None) -> "Store":
        """A copy of a plain array, in new storage unless some is given.

        It is read-only if the array is, or if its elements overlap: a write would no longer reach them all.
        """
        if storage is None and plain.dtype.names:
            storage = aligned_zeros(record_bytes(geometry, plain.dtype), np.uint8)
        elif storage is None:
            storage = (aligned_empty if geometry.size == plain.size else aligned_zeros)(
                geometry.size, plain.dtype
            )
        store = cls(geometry, storage, plain.dtype, plain.strides, address_of(plain))
        store.copy(plain, packing=True)
        if not plain.flags.writeable or overlaps_itself(plain.shape, plain.strides, plain.itemsize):
            storage.flags.writeable = False
        return store

    @cached_property
    def _pieces(self) -> tuple[Piece, ...]:
        if not self.dtype.names:
            return (Piece.in_lane(self.geometry.scheme.lane, self.dtype, 0, 0, self.dtype.itemsize),)
        return tuple(
            Piece.in_lane(seat.lane, seat.member.dtype, start + seat.start, offset, seat.member.nbytes)
            for seat, start, offset in self._seats()
        )

    @cached_property
    def addressables(self) -> dict[str | None, Addressable]:
        """That of all the elements under None, and that of each field of numbers under its name."""
        addressables: dict[str | None, Addressable] = {
            None: Addressable(self.geometry, self.storage, self.dtype, self.frame)
        }
        for seat, start, offset in self._seats() if self.dtype.names else ():
            name, dtype, shape = seat.member
            if is_scalar(self.dtype[name].base):
                frame = self.frame.extended(
                    shape, dense_strides(shape, dtype.itemsize, range(len(shape))), offset
                )
                addressables[name] = Addressable(
                    *seated(self.storage, start, self.geometry, seat), dtype, frame
                )
        return addressables

    def _seats(self) -> Iterator[tuple[Any, int, int]]:
        """For each field: its seat, the byte at which its group starts, and its offset in a plain record."""
        seats = seats_of(self.geometry.scheme.groups, fields_of(self.dtype))
        starts = group_starts([*seats.values()], self.geometry.count)
        for name, seat in seats.items():
            yield seat, starts[seat.group], self.dtype.fields[name][1]  # type: ignore[index]

    def copy(self, plain: np.ndarray, region: Any = None, *, packing: bool, before: Any = None) -> None:
        """`Boxes.copy`, with an array of our shape and dtype."""
        boxes = boxes_for(self.geometry, self._pieces, plain.strides)
        boxes.copy(self.storage, plain, region, packing=packing, before=before)

    def blank_memory(self) -> np.ndarray:
        """The bytes for stand-ins. The system gives memory only to the pages that are used."""
        return (np.zeros if has_gaps(self.dtype) else np.empty)(self._length, np.uint8)

    def elements_in(self, memory: np.ndarray) -> np.ndarray:
        """All our elements in a stand-in's memory, each as raw bytes."""
        first, shape, strides = self.frame
        return np.ndarray(shape, (np.void, self.dtype.itemsize), memory, first, strides)

    def region_of(self, part: Frame, itemsize: int) -> tuple[slice, ...]:
        """A region that can be copied, and that has every element which a view touches."""
        whole, part = self.frame.extended((self.dtype.itemsize,), (1,)), part.extended((itemsize,), (1,))
        ranges: Sequence[range] = [range(0)] * len(whole.shape)
        if 0 not in part.shape:
            ranges = view.ranges() if (view := whole.locate(part)) else _enclosing(whole, part)
        return boxes_for(self.geometry, self._pieces, self.frame.strides).around(ranges[:-1])

    def sliced(self, part: Frame, dtype: np.dtype) -> tuple[Addressable, View] | None:
        """A view as slices and a transpose of the whole array or of a field, if it is that."""
        for addressable in self.addressables.values() if part.shape else ():
            are_numbers = is_scalar(dtype) and not addressable.dtype.names
            if dtype == addressable.dtype or (are_numbers and dtype.itemsize == addressable.dtype.itemsize):
                view = View.whole(part.shape) if part == addressable.frame else addressable.frame.locate(part)
                if view and view.is_sliced:
                    storage = (
                        addressable.storage if dtype == addressable.dtype else addressable.storage.view(dtype)
                    )
                    return addressable._replace(storage=storage, dtype=dtype), view
        return None


def _enclosing(whole: Frame, part: Frame) -> list[range]:
    """The indices between a part's lowest byte and its highest, on the slowest axis. The others are whole."""
    ranges, (before, after) = [range(extent) for extent in whole.shape], reach_of(part.shape, part.strides)
    for axis in fastest_first(whole.shape, whole.strides)[-1:]:
        low, high = sorted(whole.index_at(part.first + distance)[axis] for distance in (-before, after))
        ranges[axis] = range(max(low, 0), min(high + 1, whole.shape[axis]))
    return ranges
