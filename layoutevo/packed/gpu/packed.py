"""Packed arrays on a GPU, and their views."""

from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.layout.strides import Frame, Ints, reach_of
from layoutevo.packed.gpu.copying import copy_at, copy_whole
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.stand_ins import is_view_of, run_on_twins
from layoutevo.packed.indexing import plain_key, sliced_view
from layoutevo.packed.stand_ins import plain_values
from layoutevo.packed.tiled import GeometryArray

_PLACES_AT_ONCE = 1 << 22  # working them out takes a few temporaries, of 8 bytes for each


class DevicePacked(OnDevice, GeometryArray):  # type: ignore[misc]
    """An array on the GPU in any layout. It gives the answers of the CuPy array that was packed, or raises.

    `storage` is its flat CuPy array, `unpack()` a plain copy on the device, and `get()` one on the host.
    """

    def unpack_into(self, plain: Any) -> None:
        if plain.shape != self.shape:
            raise ValueError(f"Cannot unpack an array of shape {self.shape} into one of shape {plain.shape}.")
        if _is_copyable(plain, self.storage):
            self._copy(plain, packing=False)
        else:
            plain[...] = self.unpack()

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        if (view := sliced_view(self.window, key)) is None:
            return self.storage[self._places_at(plain_key(key))]
        return self.viewed(view) if view.shape else self.storage[self._terms.origin(view)]

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if isinstance(key, tuple) else (key,)
        if (view := sliced_view(self.window, key)) is None:
            self.storage[self._places_at(plain_key(key))] = plain_values(value)
        elif not view.shape:
            self.storage[self._terms.origin(view)] = plain_values(value)
        elif not (isinstance(value, DevicePacked) and value.storage is self.storage and value.window == view):
            self.viewed(view)._assign(value)  # `A[1:] += 1` ends with the view that it has just changed

    def _store(self, plain: Any) -> None:
        self._copy(plain if _is_copyable(plain, self.storage) else plain.copy(), packing=True)

    def _copy(self, plain: Any, *, packing: bool) -> None:
        if not self.size:
            return
        if not self.geometry.scheme.is_additive:
            rows = max(_PLACES_AT_ONCE * len(self) // self.size, 1)
            for part in (slice(start, start + rows) for start in range(0, len(self), rows)):
                copy_at([self._places_at(part)], self.storage, plain[part], packing=packing)
        elif self._is_whole():
            copy_whole(self.geometry, self.storage, plain, packing=packing)
        else:
            copy_at(self._axis_places, self.storage, plain, packing=packing)

    @cached_property
    def _axis_places(self) -> list[Any]:
        return [*map(self._uploaded, super()._axis_places)]

    @cached_property
    def _axis_indices(self) -> list[Any]:
        return [self._uploaded(i) if np.ndim(i) else i for i in super()._axis_indices]

    def _uploaded(self, spread: np.ndarray) -> Any:
        distinct = spread[tuple(slice(None if step else 1) for step in spread.strides)]
        return cupy().broadcast_to(cupy().asarray(distinct, np.int64), self.shape)

    def _places_at(self, key: Any) -> Any:
        if self.geometry.scheme.is_additive or not self.size:
            return super()._places_at(key)
        cp, index = cupy(), [i if np.isscalar(i) else i[key] for i in self._axis_indices]
        return cp.broadcast_to(cp.zeros((), np.int64), self.shape)[key] + self.geometry.offset(index)

    def _live_view(self, twin: Any, view: Any) -> Any:
        if view.ndim and view.dtype == twin.dtype:
            where = {"data": (view.data.ptr, False)}
            outline: Any = SimpleNamespace(__array_interface__=where, shape=view.shape, strides=view.strides)
            found = Frame(twin.data.ptr, twin.shape, twin.strides).locate(outline)
            if found and (inner := self._view_for(*found, view.shape)):
                return self.viewed(inner)
        return _scattered_view(self, twin, view)


class DeviceScattered(OnDevice):
    """The elements `storage[places]`: a view that no slice can describe, such as `ravel()`."""

    def __init__(self, storage: Any, places: Any) -> None:
        self.storage, self.places = storage, places

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return self.places.shape

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        return tuple(
            stride // self.places.itemsize * self.storage.strides[0] for stride in self.places.strides
        )

    def unpack_into(self, plain: Any) -> None:
        plain[...] = self.storage[self.places]

    def __getitem__(self, key: Any) -> Any:
        places = self.places[plain_key(key)]
        if not is_view_of(self.places, places):
            return self.storage[places]
        return DeviceScattered(self.storage, places) if places.ndim else self.storage[int(places)]

    def __setitem__(self, key: Any, value: Any) -> None:
        run_on_twins(cupy().ndarray.__setitem__, (self, key, value), {}, [self])

    def _store(self, plain: Any) -> None:
        copy_at([self.places], self.storage, plain, packing=True)

    def _places(self) -> tuple[Any, Any]:
        return self.storage, self.places

    def _live_view(self, twin: Any, view: Any) -> Any:
        return _scattered_view(self, twin, view)


def _is_copyable(plain: Any, storage: Any) -> bool:
    """Whether the copying kernels can take this array, which they read or write in whole elements."""
    return (
        isinstance(plain, cupy().ndarray)
        and plain.dtype == storage.dtype
        and plain.device == storage.device
        and not any(n % plain.itemsize for n in (plain.data.ptr, *plain.strides))
        and not is_view_of(storage, plain)
    )


def _scattered_view(array: OnDevice, twin: Any, view: Any) -> DeviceScattered:
    """The view of `array` that answers to any view of its twin, or to the real or imaginary parts of one."""
    cp, (storage, places) = cupy(), array._places()
    first, part = divmod(view.data.ptr - twin.data.ptr, twin.itemsize)
    if view.dtype != twin.dtype:
        if view.dtype != twin.real.dtype or any(stride % twin.itemsize for stride in view.strides):
            raise TypeError(f"A packed array of {twin.dtype} cannot be viewed as {view.dtype}. Unpack it.")
        storage = storage.imag if part else storage.real
    before, after = (reach // twin.itemsize for reach in reach_of(twin.shape, twin.strides))
    every_place = cp.empty(before + after + 1, np.int64)

    def places_for(window: Any, start: int) -> Any:
        strides = [stride // twin.itemsize * every_place.itemsize for stride in window.strides]
        return cp.ndarray(window.shape, np.int64, every_place[before + start :].data, strides)

    places_for(twin, 0)[...] = places
    return DeviceScattered(storage, places_for(view, first))
