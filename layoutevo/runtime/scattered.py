"""Views that no slice can describe, such as `ravel()` of a tiled array or the real parts of a complex one.

A copy would miss later writes to its base. So such a view lists the place of each of its elements.
"""

from typing import Any

import numpy as np

from layoutevo.runtime.indexing import plain_key
from layoutevo.runtime.indirect import Indirect
from layoutevo.runtime.methods import ArrayMethods
from layoutevo.runtime.standin import check_unpack_target, plain_values
from layoutevo.runtime.strides import Ints, address_of


class Scattered(Indirect):
    """The elements `storage[places]`. The strides of `places` are in proportion to the plain view's."""

    def __init__(self, storage: Any, places: np.ndarray) -> None:
        self._elements, self.storage, self.places = storage, getattr(storage, "memory", storage), places

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return self.places.shape

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        return tuple(stride // self.places.itemsize * self.itemsize for stride in self.places.strides)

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
            return type(self)(self._elements, places)
        taken = self._elements.take(places)
        values = np.empty_like(places, self.dtype).view(type(taken))
        values[...] = taken
        return values

    def __setitem__(self, key: Any, value: Any) -> None:
        places = self.places[plain_key(key)]
        self._elements[places] = plain_values(value)


def scattered_view(array: ArrayMethods, twin: Any, view: np.ndarray) -> Scattered:
    """The view of `array` that answers to any view of its twin, also one of a smaller dtype."""
    if any(n % view.itemsize for n in (twin.itemsize, *view.strides, address_of(view) - address_of(twin))):
        raise TypeError(
            f"A packed array of {twin.dtype} cannot be viewed as {view.dtype}. Use array.unpack()."
        )
    memory, places = array._places()
    storage = memory.view(view.dtype)
    storage.flags.writeable = memory.flags.writeable and view.flags.writeable
    return Scattered(storage, places_of_view(places, twin, view))


def places_of_view(places: np.ndarray, twin: Any, view: np.ndarray) -> np.ndarray:
    """The places of a view's elements, given those of the twin that it is a view of."""
    parts = twin.itemsize // view.itemsize
    every_place = np.empty(twin.base.size * parts, np.intp)

    def places_for(window: np.ndarray, skipped: int = 0) -> np.ndarray:
        first = (address_of(window) - address_of(twin.base)) // view.itemsize + skipped
        strides = [stride // view.itemsize * every_place.itemsize for stride in window.strides]
        return np.ndarray(window.shape, np.intp, every_place, first * every_place.itemsize, strides)

    for part in range(parts):
        places_for(twin, part)[...] = places if parts == 1 else places * parts + part
    return places_for(view)
