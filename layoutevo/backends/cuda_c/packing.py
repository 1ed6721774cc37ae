"""Packing and unpacking CuPy arrays on the device."""

from functools import lru_cache
from typing import Any

import numpy as np

from layoutevo.arrays.boxes import plan_boxes, stride_weights
from layoutevo.backends.cuda_c.runtime import compile_module, cupy
from layoutevo.backends.cuda_c.source import read_source
from layoutevo.errors import InputError
from layoutevo.layout import Layout

_ITEMS = {1: "char", 2: "short", 4: "int", 8: "int2", 16: "double2"}
_BOX_BITS = 11
_MOST_BLOCKS = 4096


class DevicePacked:
    """An array on the GPU in a layout. `storage` is the flat CuPy array that a kernel receives."""

    def __init__(self, layout: Layout, storage: Any) -> None:
        self.layout, self.storage = layout, storage
        self.shape, self.ndim, self.dtype = layout.shape, len(layout.shape), storage.dtype

    def unpack(self) -> Any:
        """The values as a CuPy array in C order."""
        values = cupy().empty(self.shape, self.dtype)
        _copy(self.layout, values, self.storage, packing=False)
        return values

    def get(self) -> np.ndarray:
        return self.unpack().get()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.get(), dtype)

    def __repr__(self) -> str:
        return f"DevicePacked({self.layout!r}, dtype={self.dtype})"


def pack_on_device(layout: Layout, array: Any) -> DevicePacked:
    cp = cupy()
    array = array.unpack() if isinstance(array, DevicePacked) else cp.asarray(array)
    if array.itemsize not in _ITEMS:
        raise InputError(f"Cannot pack {array.dtype}. Use elements of 1, 2, 4, 8 or 16 bytes.")
    storage = (cp.zeros if layout.size > array.size else cp.empty)(layout.size, array.dtype)
    _copy(layout, array, storage, packing=True)
    return DevicePacked(layout, storage)


def copy_source(itemsize: int, rank: int, wide: bool) -> str:
    macros = {
        "ITEM": _ITEMS[itemsize],
        "INDEX": "long long" if wide else "int",
        "RANK": rank,
        "EACH": 1 << _BOX_BITS - 8,
    }
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + read_source("pack")


@lru_cache(maxsize=64)
def _launcher(layout: Layout, strides: tuple[int, ...], itemsize: int, packing: bool, device: int) -> Any:
    sides = (stride_weights(layout.shape, [stride // itemsize for stride in strides]), layout.weights)
    boxes = plan_boxes(layout.shape, sides[not packing], sides[packing], _BOX_BITS)
    source = copy_source(itemsize, len(layout.shape), bool(abs(boxes.offsets).max() >> 31))
    count = int(boxes.counts.prod())
    tables = [cupy().asarray(table, np.int64) for table in boxes[:-1]]
    sizes = np.int32(boxes.guard), np.int32(len(boxes.slots)), np.int64(len(boxes.limits)), np.uint32(count)
    return (
        compile_module(source, ("copy_boxes",)).get_function("copy_boxes"),
        min(count, _MOST_BLOCKS),
        (*tables, *sizes),
    )


def _copy(layout: Layout, plain: Any, storage: Any, packing: bool) -> None:
    function, blocks, rest = _launcher(layout, plain.strides, plain.itemsize, packing, plain.device.id)
    function((blocks,), (256,), (*((plain, storage) if packing else (storage, plain)), *rest))
