"""Packing NumPy arrays into a layout, and getting their values back."""

from typing import Any

import numpy as np
from numba import uint64
from numpy.lib.stride_tricks import as_strided

from layoutevo.arrays.boxes import Weights, plan_boxes, stride_weights
from layoutevo.arrays.mapped import Mapped, aligned_zeros
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Shape
from layoutevo.runtime.compiling import cached_jit

_BOX_BITS, _ROW = 13, 32
_BY_SIZE = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}


class Packed(Mapped):
    """An array in an interleaved layout. `np.asarray` gives its values in C order."""

    def __init__(self, layout: Layout, storage: np.ndarray) -> None:
        super().__init__(storage, layout.shape, layout.runs)
        self.layout = layout

    def unpack(self) -> np.ndarray:
        return np.asarray(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An interleaved array cannot be viewed as an ndarray without a copy.")
        values = np.empty(self.shape, self.dtype)
        _copy(self.shape, self.storage, self.layout.weights, values, _weights(values))
        return values if dtype is None else values.astype(dtype, copy=False)

    def __getitem__(self, index: tuple[int, ...]) -> Any:
        return self.storage[self._offset(index)]

    def __setitem__(self, index: tuple[int, ...], value: Any) -> None:
        self.storage[self._offset(index)] = value

    def _offset(self, index: Any) -> int:
        whole = isinstance(index, tuple) and all(isinstance(i, int | np.integer) for i in index)
        if not whole:
            raise TypeError("Outside a kernel, give an integer for every axis, or use np.asarray(packed).")
        return self.layout.offset(*index)

    def __repr__(self) -> str:
        return f"Packed({self.layout!r}, dtype={self.dtype})"


def is_packable(dtype: np.dtype) -> bool:
    """Whether numba has scalars of this type: native bool, integer, float or complex."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQfdFD"


def pack(layout: Layout, array: Any) -> Packed | np.ndarray:
    """Copy `array` into new storage. A layout that is only strides gives a plain `ndarray` view."""
    array = np.asarray(array)
    if not is_packable(array.dtype):
        raise InputError(f"Cannot pack {array.dtype}. Convert it to a bool, integer, float or complex type.")
    if not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        array = array.copy()
    storage = aligned_zeros(layout.size, array.dtype)
    _copy(layout.shape, array, _weights(array), storage, layout.weights)
    storage.flags.writeable = array.flags.writeable
    if layout.strides is None:
        return Packed(layout, storage)
    return as_strided(storage, layout.shape, [stride * array.itemsize for stride in layout.strides])


def _weights(array: np.ndarray) -> Weights:
    return stride_weights(array.shape, [stride // array.itemsize for stride in array.strides])


def _copy(shape: Shape, source: np.ndarray, ours: Weights, target: np.ndarray, theirs: Weights) -> None:
    boxes = plan_boxes(shape, ours, theirs, _BOX_BITS)
    first, unsigned = source[(slice(0, 1),) * source.ndim], _BY_SIZE[source.itemsize]
    first = first.reshape(1).view(unsigned)
    first.flags.writeable = False
    _copy_boxes(first, target.reshape(-1).view(unsigned), *boxes)


@cached_jit(nogil=True)
def _copy_boxes(
    source: np.ndarray,
    target: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    corners: np.ndarray,
    limits: np.ndarray,
    offsets: np.ndarray,
    coordinates: np.ndarray,
    slots: np.ndarray,
    guard: int,
) -> None:
    # `source` is only the first element. Unsigned indices keep numba from wrapping negative
    # offsets, which reversed views have.
    size, reads, writes = len(slots), offsets[0], offsets[1]
    row = min(size, _ROW)
    # Offsets are sums over bits, so each row of a box is the first row, moved.
    adjacent = np.arange(row) if row == _ROW else np.full(row, -1)
    in_a_line = np.all(reads[:row] == adjacent), np.all(writes[:row] == adjacent)
    direct = in_a_line[0] and in_a_line[1] and np.all(slots[:row] == adjacent)
    places = slots + slots // 512 * 16  # gaps keep a stride through the buffer from meeting one cache set
    buffer = np.empty(size + size // 32, target.dtype)
    for box in range(counts.prod()):
        origin, goal, limit, rest = 0, 0, 0, box
        for axis in range(len(counts) - 1, -1, -1):
            entry = starts[axis] + rest % counts[axis]
            rest //= counts[axis]
            origin += corners[0, entry]
            goal += corners[1, entry]
            limit += limits[entry]
        for n in range(0, 0 if direct else size, row):
            room, here, there = limit - coordinates[0, n], origin + reads[n], n + n // 512 * 16
            if in_a_line[0] and (room - coordinates[0, row - 1]) & guard == guard:
                for k in range(_ROW):  # a fixed count becomes a few vector moves
                    buffer[uint64(there + k)] = source[uint64(here + k)]
            elif room & guard == guard:
                for k in range(row):
                    if (room - coordinates[0, k]) & guard == guard:
                        buffer[uint64(there + k)] = source[uint64(here + reads[k])]
        for n in range(0, size, row):
            room, there = limit - coordinates[1, n], goal + writes[n]
            here = origin + reads[slots[n]] if direct else places[n]
            if (room - coordinates[1, row - 1]) & guard != guard or not in_a_line[1]:
                for k in range(row if room & guard == guard else 0):
                    if (room - coordinates[1, k]) & guard == guard:
                        at = uint64(here + places[k])
                        target[uint64(there + writes[k])] = source[at] if direct else buffer[at]
            elif direct:
                for k in range(_ROW):
                    target[uint64(there + k)] = source[uint64(here + k)]
            else:
                for k in range(_ROW):
                    target[uint64(there + k)] = buffer[uint64(here + places[k])]
