"""Private copies of a kernel's arguments, so that the caller's are never touched."""

import array
import copy
from bisect import bisect_right
from collections.abc import Collection, Hashable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from numba import typed, types
from numpy.lib.array_utils import byte_bounds

from layoutevo.errors import InputError
from layoutevo.packed import containers, objects
from layoutevo.packed.storage import aligned_zeros, copy_whole_elements

_PAGE = 4096
_MUTABLE = np.random.Generator | set | bytearray | array.array


def copy_arguments(values: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Copies with the originals' strides, flags, aliasing and place within a page.

    Packed arrays, which are copies already, and those at the places `keep` are passed on as they are.
    """
    found = [pair for name, value in values.items() for pair in containers.memory_in(value, name)]
    spans: list[list[int]] = []
    for low, high in sorted(byte_bounds(a) for place, a in found if _needs_copy(a) and place not in keep):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low, high])
    blocks = [(low, aligned_zeros(high - low + low % _PAGE, np.uint8)) for low, high in spans]
    copier = _Copier(blocks, keep)
    return {name: copier.copied(value, name) for name, value in values.items()}


def _needs_copy(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0


class _Copier:
    """`blocks` are new memory for each range of addresses that holds arrays, by its first address."""

    def __init__(self, blocks: list[tuple[int, np.ndarray]], keep: Collection[str]) -> None:
        self._blocks, self._keep = blocks, keep
        self._containers: dict[Hashable, Any] = {}

    def copied(self, value: Any, place: str) -> Any:
        if containers.is_array(value):
            return self._array(value) if _needs_copy(value) and place not in self._keep else value
        if isinstance(value, np.void):
            return self.copied(np.asarray(value), place)[()]
        if isinstance(value, tuple):
            return containers.container_like(value, self._items(value, place))
        if objects.is_opaque(value):
            if containers.identity(value) not in self._containers:
                self._containers[containers.identity(value)] = objects.copied(value, containers.blank_maker)
            return self._containers[containers.identity(value)]
        if containers.is_container(value):
            if containers.identity(value) not in self._containers:
                self._copy_container(value, place)
            return self._containers[containers.identity(value)]
        if isinstance(getattr(value, "_numba_type_", None), types.StructRef):
            raise InputError(f"{place} is a StructRef, which cannot be copied between runs. Pass its arrays.")
        is_typed_set = isinstance(value, getattr(typed, "Set", ()))
        return (
            value.copy() if is_typed_set else copy.deepcopy(value) if isinstance(value, _MUTABLE) else value
        )

    def _array(self, value: np.ndarray) -> np.ndarray:
        address = value.ctypes.data
        low, block = self._blocks[bisect_right(self._blocks, address, key=itemgetter(0)) - 1]
        view = np.ndarray(value.shape, value.dtype, block, address - low + low % _PAGE, value.strides)
        copy_whole_elements(view, value)
        view.flags.writeable = value.flags.writeable
        return view

    def _items(self, container: Any, place: str) -> list[Any]:
        return [self.copied(part, place + ending) for ending, part in containers.parts(container)]

    def _copy_container(self, value: Any, place: str) -> None:
        """The copy is known before its items are, since a jitclass may refer to itself."""
        duplicate = (
            value.copy() if hasattr(type(value), "__len__") and not containers.is_instance(value) else None
        )
        duplicate = containers.blank_instance(value._numba_type_) if duplicate is None else duplicate
        self._containers[containers.identity(value)] = duplicate
        if items := self._items(value, place):
            containers.refill(duplicate, value, items)
