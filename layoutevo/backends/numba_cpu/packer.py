"""Packing NumPy arrays for a call, and giving the caller plain ones back."""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from layoutevo.backends.wrapping import Copies, Packer
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.array import Packed
from layoutevo.packed.containers import (
    container_like,
    contents,
    identity,
    is_array,
    is_container,
    is_empty_of_packed,
    parts,
    refill,
)
from layoutevo.packed.packing import packed_copy, packed_together
from layoutevo.packed.storage import PAGE_BYTES, aligned_zeros, copy_whole_elements, is_packable
from layoutevo.packed.view import View
from layoutevo.program.spans import Span, spans_of


class CpuPacker(Packer):
    def __init__(self) -> None:
        self._plain_copies: WeakValueDictionary[int, Any] = WeakValueDictionary()  # they count as packed

    def is_plain(self, value: Any) -> bool:
        if not isinstance(value, np.ndarray):
            return False
        while getattr(value, "base", None) is not None:
            value = value.base
        return id(value) not in self._plain_copies

    def spans(self, value: Any) -> Sequence[Span]:
        """A single record, such as `P[3]`, refers to the memory of `P`, as a view does."""
        return spans_of(np.asarray(value)) if isinstance(value, np.ndarray | np.void) else ()

    def needs_packing(self, array: Any, scheme: Scheme) -> bool:
        if type(array) not in (np.ndarray, np.memmap, np.recarray) or array.ndim != scheme.rank:
            return False
        # A single row is in every order. It is packed all the same, so that it needs no other compiled code.
        if scheme.is_axis_order and min(array.shape) > 1 and array.transpose(scheme.order).flags.c_contiguous:
            return False
        return is_packable(array.dtype)

    def packed(self, scheme: Scheme | None, array: Any) -> Any:
        return packed_copy(scheme, array) if scheme else self._with_its_strides(array)

    def merged(self, scheme: Scheme, arrays: Sequence[Any]) -> Sequence[Any]:
        return packed_together(scheme, arrays)

    def _with_its_strides(self, array: np.ndarray) -> np.ndarray:
        """A plain copy that a kernel cannot tell from the original."""
        low, high = byte_bounds(array)
        memory = aligned_zeros(high - low + PAGE_BYTES, np.uint8)
        start = low % PAGE_BYTES + array.ctypes.data - low
        copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
        copy_whole_elements(copy, array)
        copy.flags.writeable = array.flags.writeable
        self._plain_copies[id(memory.base)] = memory.base
        return copy


PACKER = CpuPacker()


class Unpacker:
    """Puts what a kernel leaves in terms of the caller's own arrays and containers, and of new plain ones."""

    def __init__(self, copies: Copies | None = None) -> None:
        self._copies = copies = copies or Copies()
        self._plain: dict[Hashable, Any] = {id(new): old for _, old, new in copies.arrays}
        self._plain |= {identity(new): old for old, new in copies.containers}

    def refill_containers(self) -> None:
        for old, new in self._copies.containers:
            if not isinstance(old, tuple):
                refill(old, new, [*map(self.plain, contents(new))])

    def plain(self, value: Any) -> Any:
        if is_array(value):
            return self._plain_array(value) if isinstance(value, Packed) else value
        if not is_container(value):
            return value
        if identity(value) in self._plain:
            return self._plain[identity(value)]
        items = [self.plain(part) for _, part in parts(value)]
        if all(new is old for new, (_, old) in zip(items, parts(value))) and not is_empty_of_packed(value):
            return value
        return container_like(value, items)

    def _plain_array(self, array: Any) -> Any:
        whole, view, field = getattr(array, "_kernel_source", (array, None, None))
        is_allocated = "_kernel_memory" in vars(whole)
        key = ("allocated", whole._kernel_memory) if is_allocated else id(whole)
        if is_allocated and key not in self._plain:
            self._plain[key] = np.empty(whole.shape, whole.dtype, "F" if whole.plain_order == "F" else "C")
            whole.unpack_into(self._plain[key])
        if key not in self._plain:
            return array
        plain = self._plain[key][field] if field else self._plain[key]
        return plain_view(plain, view) if view else plain


def plain_view(whole: np.ndarray, view: View) -> np.ndarray:
    strides = [whole.strides[axis] * step for axis, step in zip(view.along, view.step)]
    return as_strided(whole[tuple(slice(start, None) for start in view.start)], view.shape, strides)
