"""Packing NumPy arrays into a layout, and getting their values back."""

from typing import Any

import numpy as np
from numba import njit, uint64
from numpy.lib.stride_tricks import as_strided

from layoutevo.arrays.boxes import Weights, plan_boxes, stride_weights
from layoutevo.arrays.mapped import Mapped, aligned_empty
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Shape

_BOX_BITS = 12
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
    storage = aligned_empty(layout.size, array.dtype)
    if layout.size > array.size:
        storage.fill(0)
    _copy(layout.shape, array, _weights(array), storage, layout.weights)
    storage.flags.writeable = array.flags.writeable
    if layout.strides is None:
        return Packed(layout, storage)
    return as_strided(storage, layout.shape, [stride * array.itemsize for stride in layout.strides])


def _weights(array: np.ndarray) -> Weights:
    return stride_weights(array.shape, [stride // array.itemsize for stride in array.strides])


def _copy(shape: Shape, source: np.ndarray, ours: Weights, target: np.ndarray, theirs: Weights) -> None:
    boxes = plan_boxes(shape, ours, theirs, _BOX_BITS)
    # Elements that are adjacent on both sides move together, a whole run at a time.
    together = (boxes.offsets == np.arange(len(boxes.slots))).all(axis=0) & (boxes.slots == boxes.offsets[0])
    run = 1 << int(np.append(together, False).argmin()).bit_length() - 1
    first, unsigned = source[(slice(0, 1),) * source.ndim], _BY_SIZE[source.itemsize]
    first = first.reshape(1).view(unsigned)
    first.flags.writeable = False
    _copy_boxes(first, target.reshape(-1).view(unsigned), run, *boxes)


@njit(nogil=True, cache=True)
def _copy_boxes(
    source: np.ndarray,
    target: np.ndarray,
    run: int,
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
    size = len(slots)
    buffer = np.empty(size, target.dtype)
    reads, writes = offsets[0], offsets[1]
    for box in range(counts.prod()):
        origin, goal, limit, rest = 0, 0, 0, box
        for axis in range(len(counts) - 1, -1, -1):
            entry = starts[axis] + rest % counts[axis]
            rest //= counts[axis]
            origin += corners[0, entry]
            goal += corners[1, entry]
            limit += limits[entry]
        if (limit - coordinates[0, size - 1]) & guard != guard:
            for n in range(size):
                if (limit - coordinates[1, n]) & guard == guard:
                    target[uint64(goal + writes[n])] = source[uint64(origin + reads[uint64(slots[n])])]
        elif run >= 8:
            for n in range(0, size, run):
                here, there = origin + reads[uint64(slots[n])], goal + writes[n]
                for k in range(run):
                    target[uint64(there + k)] = source[uint64(here + k)]
        else:
            for n in range(size):
                buffer[n] = source[uint64(origin + reads[n])]
            for n in range(size):
                target[uint64(goal + writes[n])] = buffer[uint64(slots[n])]
