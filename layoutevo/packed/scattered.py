"""Views that no slice can describe, such as `ravel()` of a tiled array or the real parts of a complex one.

A copy would miss later writes to its base. So such a view lists the place of each of its elements.
"""

import math
from typing import Any

import numpy as np

from layoutevo.layout.strides import Ints, address_of
from layoutevo.packed.indexing import plain_key
from layoutevo.packed.methods import ArrayMethods
from layoutevo.packed.ndarray_interface import Indirect
from layoutevo.packed.stand_ins import check_unpack_target, plain_values

_NO_VIEW = "A packed array of {} cannot be viewed as {}. Use array.unpack()."


class Scattered(Indirect):
    """The elements `storage[places]`.

    `places` lies in memory as the plain view does, with one number for `unit` bytes. The first plain element
    is aligned like the address `first`.
    """

    def __init__(self, storage: Any, places: np.ndarray, unit: int = 0, first: int = 0) -> None:
        self.storage, self.places, self._elements = getattr(storage, "memory", storage), places, storage
        self._unit, self._first = unit or storage.dtype.itemsize, first

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return self.places.shape

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        return tuple(stride // self.places.itemsize * self._unit for stride in self.places.strides)

    def _misalignment(self) -> int:
        return self._first % self.dtype.alignment

    def unpack_into(self, plain: np.ndarray) -> None:
        check_unpack_target(self, plain)
        plain[...] = self._elements.take(self.places)

    def _store(self, plain: np.ndarray) -> None:
        self._elements[self.places] = plain

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return self.storage, self.places

    def _live_view(self, twin: np.ndarray, view: np.ndarray) -> Any:
        return scattered_view(self, twin, view)

    def __getitem__(self, key: Any) -> Any:
        places = self.places[plain_key(key)]
        if not isinstance(places, np.ndarray):
            return self._elements[places]
        if np.may_share_memory(places, self.places):
            skipped = (address_of(places) - address_of(self.places)) // places.itemsize * self._unit
            return type(self)(self._elements, places, self._unit, self._first + skipped)
        taken = self._elements.take(places)
        values = np.empty_like(places, self.dtype).view(type(taken))
        values[...] = taken
        return values

    def __setitem__(self, key: Any, value: Any) -> None:
        places = self.places[plain_key(key)]
        self._elements[places] = plain_values(value)


def scattered_view(array: ArrayMethods, twin: Any, view: np.ndarray) -> Scattered:
    """The view of `array` that answers to any view of its twin, also one of a smaller dtype."""
    if twin.itemsize % view.itemsize:
        raise TypeError(_NO_VIEW.format(twin.dtype, view.dtype))
    memory, places = array._places()
    storage = memory.view(view.dtype)
    storage.flags.writeable = memory.flags.writeable and view.flags.writeable
    return Scattered(storage, *places_of_view(places, twin, view))


def places_of_view(places: np.ndarray, twin: Any, view: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The `places`, `unit` and `first` of a view, given the places of the twin that it is a view of."""
    parts, skipped = twin.itemsize // view.itemsize, address_of(twin) - address_of(twin.base)
    unit = math.gcd(view.itemsize, skipped, *twin.strides)
    if any(n % unit for n in (*view.strides, address_of(view) - address_of(twin))):
        raise TypeError(_NO_VIEW.format(twin.dtype, view.dtype))
    every_place = np.full(twin.base.nbytes // unit, -1, np.intp)

    def places_for(window: np.ndarray, part: int = 0) -> np.ndarray:
        first = (address_of(window) - address_of(twin.base) + part * view.itemsize) // unit
        strides = [stride // unit * every_place.itemsize for stride in window.strides]
        return np.ndarray(window.shape, np.intp, every_place, first * every_place.itemsize, strides)

    for part in range(parts):
        places_for(twin, part)[...] = places if parts == 1 else places * parts + part
    if (found := places_for(view)).min() < 0:
        raise TypeError(_NO_VIEW.format(twin.dtype, view.dtype))
    return found, unit, address_of(view)
