"""Plain arrays on a GPU, whoever made them and whatever they hold. CuPy alone cannot copy records."""

from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.layout.strides import dense_strides, reach_of
from layoutevo.packed.gpu.stand_ins import strided_empty


def as_cupy(array: Any) -> Any:
    """A CuPy array over the memory of any device array, or a copy of a NumPy one."""
    cp = cupy()
    if isinstance(array, cp.ndarray):
        return array
    if not getattr(getattr(array, "dtype", None), "names", None):
        return cp.asarray(array, order="K")
    if isinstance(array, np.ndarray):
        return uploaded(array if array.flags.forc else array.copy(order="K"))
    interface, shape = array.__cuda_array_interface__, array.shape
    strides = interface.get("strides") or dense_strides(shape, array.dtype.itemsize, range(len(shape)))
    memory = cp.cuda.UnownedMemory(interface["data"][0], array.nbytes, array)
    return cp.ndarray(shape, array.dtype, cp.cuda.MemoryPointer(memory, 0), strides)


def spanned_bytes(plain: Any) -> Any:
    """The memory of a CuPy array from its lowest element to its highest, with any gaps."""
    before, after = reach_of(plain.shape, plain.strides)
    return cupy().ndarray((before + after + plain.itemsize) * bool(plain.size), np.uint8, plain.data - before)


def copy_alike(plain: Any) -> Any:
    """A copy of a CuPy array with the same strides."""
    copy = strided_empty(plain.shape, plain.strides, plain.dtype)
    spanned_bytes(copy)[...] = spanned_bytes(plain)
    return copy


def uploaded(records: np.ndarray) -> Any:
    """A CuPy copy of NumPy records without gaps, with the same strides."""
    axes = sorted(range(records.ndim), key=lambda axis: -records.strides[axis])
    memory = cupy().asarray(records.transpose(axes).reshape(-1).view(np.uint8))
    return cupy().ndarray(records.shape, records.dtype, memory.data, records.strides)


def downloaded(records: Any) -> np.ndarray:
    """The reverse of `uploaded`."""
    before = reach_of(records.shape, records.strides)[0]
    return np.ndarray(records.shape, records.dtype, spanned_bytes(records).get(), before, records.strides)
