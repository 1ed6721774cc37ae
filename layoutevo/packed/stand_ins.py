"""Running NumPy's own code for packed arrays, on stand-ins.

A stand-in is a plain copy with the strides of the array that was packed, and the stand-ins for views of one
array share memory as those views would. So NumPy cannot tell the difference: not in rounding, nor in the
order of a result, nor where operands overlap. Whatever it changes is packed again, and a view that it returns
becomes a view of the packed array. No stand-in outlives the call, since it would miss later writes.
"""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.strides import address_of
from layoutevo.packed.base import NoPlainMemory, PackedArray
from layoutevo.packed.store import Store
from layoutevo.packed.view import Frame


class Part(NamedTuple):
    """A view of a store's elements. `kind` is the class of its stand-in: an array, a recarray or a record."""

    store: Store
    frame: Frame
    dtype: np.dtype
    kind: type
    writable: bool

    def stand_in(self, memory: np.ndarray) -> Any:
        first, shape, strides = self.frame
        array = np.ndarray(shape, self.dtype, memory, first, strides)
        array.flags.writeable = self.writable
        return array[()] if issubclass(self.kind, np.void) else array.view(self.kind)

    def region(self) -> tuple[slice, ...]:
        return self.store.region_of(self.frame, self.dtype.itemsize)

    def values(self) -> Any:
        """A stand-in for reading, which the caller must not hand on."""
        memory = self.store.blank_memory()
        self.store.copy(self.store.elements_in(memory), self.region(), packing=False)
        return self.stand_in(memory)


def call_on_stand_ins(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, reads: bool = True
) -> Any:
    """Call a function with stand-ins for packed arrays, also for those in lists and tuples.

    Unless it `reads`, it uses no element, and the stand-ins are left blank.
    """
    stand_ins = _StandIns()
    result = stand_ins.call(function, args, kwargs, reads)
    memories = [weakref.ref(memory) for memory, _ in stand_ins.memories.values()]
    del stand_ins
    if any(memory() is not None for memory in memories):
        gc.collect()
    if any(memory() is not None for memory in memories):
        raise NoPlainMemory(
            "This would keep a view of a packed array in an object that needs plain memory. "
            "Give it the copy np.array(packed)."
        )
    return result


class _StandIns:
    """The stand-ins of one call."""

    def __init__(self) -> None:
        self.memories: dict[Store, tuple[np.ndarray, Any]] = {}  # each with one of the store's arrays
        self._pairs: dict[int, tuple[Any, Any]] = {}

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], reads: bool) -> Any:
        args, kwargs = [*map(self._put_in, args)], {name: self._put_in(one) for name, one in kwargs.items()}
        parts = [array._part for array, _ in self._pairs.values() if reads]
        regions = [(part, self._elements(part.store), part.region()) for part in parts]
        for part, elements, region in regions:
            part.store.copy(elements, region, packing=False)
        # Only what changes is stored, so another thread may write other elements meanwhile.
        watched = []
        for part, elements, region in regions:
            if part.writable:
                before = part.store.elements_in(part.store.blank_memory())
                before[region] = elements[region]
                watched.append((part.store, elements, region, before))
        try:
            return self._take_out(function(*args, **kwargs))
        finally:
            for store, elements, region, before in watched:
                store.copy(elements, region, packing=True, before=before)

    def _elements(self, store: Store) -> np.ndarray:
        return store.elements_in(self.memories[store][0])

    def _put_in(self, value: Any) -> Any:
        if not isinstance(value, PackedArray):
            return _for_each_item(self._put_in, value)
        if (part := getattr(value, "_part", None)) is None:
            raise TypeError("A packed array on the host cannot meet one on the GPU. Move one of them.")
        if part.store not in self.memories:
            self.memories[part.store] = part.store.blank_memory(), value
        if id(value) not in self._pairs:
            self._pairs[id(value)] = value, part.stand_in(self.memories[part.store][0])
        return self._pairs[id(value)][1]

    def _take_out(self, value: Any) -> Any:
        if type(value) not in (np.ndarray, np.recarray, np.void, np.record):
            return _for_each_item(self._take_out, value)
        for array, stand_in in self._pairs.values():
            if value is stand_in:
                return array
        plain = np.asarray(value)
        for store, (memory, array) in self.memories.items():
            if 0 <= (first := address_of(plain) - address_of(memory)) < memory.size:
                frame = Frame(first, plain.shape, plain.strides)
                return array._of(Part(store, frame, value.dtype, type(value), value.flags.writeable))
        return value


def _for_each_item(change: Callable[[Any], Any], value: Any) -> Any:
    """A list or tuple with `change` applied to the arrays, records, lists and tuples in it."""
    if not isinstance(value, list | tuple):
        return value
    kinds = PackedArray, np.ndarray, np.void, list, tuple
    items = [change(item) if isinstance(item, kinds) else item for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
