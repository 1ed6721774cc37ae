"""Plain arrays on a GPU, whoever made them and whatever they hold. CuPy alone cannot copy records."""

from functools import cache
from typing import Any

import numpy as np

from layoutevo.cuda.library import allocation_around, cupy
from layoutevo.layout.strides import dense_strides, reach_of
from layoutevo.packed.gpu.stand_ins import strided_empty

_POOL_ROUNDING = 512  # CuPy's pool hands out multiples of so many bytes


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


def is_whole_allocation(plain: Any) -> bool:
    """Whether a CuPy array is known to fill its allocation. Not every view shows its base."""
    memory, span = plain.data.mem, spanned_bytes(plain)
    if span.size != plain.nbytes or (plain.base is not None and plain.base.nbytes != plain.nbytes):
        return False
    if isinstance(memory, cupy().cuda.memory.PooledMemory):
        return memory.ptr == span.data.ptr and 0 <= memory.size - span.size < _POOL_ROUNDING
    return allocation_around(span.data.ptr) == (span.data.ptr, span.size)


def marked_as_packed(plain: Any) -> Any:
    """What `pack` gives for an array that is best as it is. Any kernel takes it, at no cost in a launch."""
    marked = _marked_type()(plain.shape, plain.dtype, plain.data, plain.strides)
    span = spanned_bytes(plain)
    marked.storage, marked.layout = span if plain.dtype.names else span.view(plain.dtype), None
    return marked


@cache
def _marked_type() -> type:
    class PackedAsGiven(cupy().ndarray):  # type: ignore[name-defined, misc]
        """A CuPy array with the methods that packed arrays add."""

        def unpack(self) -> Any:
            if self.dtype.names:
                return uploaded(downloaded(self).copy())
            return cupy().ndarray(self.shape, self.dtype, self.data, self.strides).copy()

        def copy(self, order: str = "C") -> Any:
            return marked_as_packed(copy_alike(self)) if self.dtype.names else super().copy(order)

        def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
            cupy().cuda.runtime.deviceSynchronize()
            values = downloaded(self).copy("A")
            if ary is not None:
                ary[...] = values
            return values if ary is None else ary

        def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
            self[...] = ary.unpack() if hasattr(ary, "unpack") else as_cupy(ary)
            cupy().cuda.runtime.deviceSynchronize()

    return PackedAsGiven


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
