"""Packed arrays on a GPU, and their views."""

from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy, refuse_capture
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import Ints, reach_of
from layoutevo.layout.twists import Swizzle
from layoutevo.packed.gpu.copying import Twisted, copy_at, copy_whole
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.stand_ins import is_view_of, plain_values, run_on_stand_ins
from layoutevo.packed.view import Frame, View, sliced_view


class DevicePacked(OnDevice):
    """An array on the GPU in any layout. It gives the answers of the CuPy array that was packed, or raises.

    `storage` is its flat CuPy array, `unpack()` a plain copy on the device, and `get()` one on the host.
    `window` says which view of the geometry's array it is, and `whole_strides` are those of the plain array.
    """

    def __init__(self, geometry: Geometry, storage: Any, view: View, whole_strides: Ints) -> None:
        self.geometry, self.storage, self.window, self.whole_strides = geometry, storage, view, whole_strides
        self.shape = view.shape
        self.plain_strides = tuple(whole_strides[along] * step for along, step in zip(view.along, view.step))

    @classmethod
    def whole(cls, geometry: Geometry, storage: Any, plain_strides: Ints) -> "DevicePacked":
        return cls(geometry, storage, View.whole(geometry.shape), plain_strides)

    def viewed(self, view: View) -> "DevicePacked":
        """Another view of the geometry's array, on the same storage."""
        return DevicePacked(self.geometry, self.storage, view, self.whole_strides)

    def _is_whole(self) -> bool:
        return self.window == View.whole(self.geometry.shape)

    def _in_our_layout(self, plain: Any) -> Any:
        if not self._is_whole() or plain.shape != self.shape:
            return plain
        return packed_in_geometry(self.geometry, plain, self.layout)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole():
            return super().__reduce_ex__(protocol)
        return packed_in_geometry, (self.geometry, self._plain_copy("A"), self.layout)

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
            return self.storage[self._places_at(plain_values(key))]
        return self.viewed(view) if view.shape else self.storage[self.geometry.offset(view.start)]

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if isinstance(key, tuple) else (key,)
        if (view := sliced_view(self.window, key)) is None:
            self.storage[self._places_at(plain_values(key))] = plain_values(value)
        elif not view.shape:
            self.storage[self.geometry.offset(view.start)] = plain_values(value)
        elif not (isinstance(value, DevicePacked) and value.storage is self.storage and value.window == view):
            self.viewed(view)._assign(value)  # `A[1:] += 1` ends with the view that it has just changed

    def _store(self, plain: Any) -> None:
        self._copy(plain if _is_copyable(plain, self.storage) else plain.copy(), packing=True)

    def _copy(self, plain: Any, *, packing: bool) -> None:
        refuse_capture()
        if not self.size:
            return
        if not self.geometry.scheme.is_additive:
            shares, twisted = self._twisted_places
            copy_at(shares, self.storage, plain, packing=packing, twisted=twisted)
        elif self._is_whole():
            copy_whole(self.geometry, self.storage, plain, packing=packing)
        else:
            copy_at(self._axis_places, self.storage, plain, packing=packing)

    @cached_property
    def _axis_indices(self) -> list[Any]:
        """Every element's index on each axis of the geometry: a broadcast array, or the one that all have."""
        return [self._uploaded(i) if np.ndim(i) else i for i in self._indices_on_host()]

    @cached_property
    def _axis_places(self) -> list[Any]:
        """Broadcast arrays whose sum is every element's place, in a scheme that `is_additive`."""
        return self._shares([self.geometry.term(axis, i) for axis, i in enumerate(self._indices_on_host())])

    @cached_property
    def _twisted_places(self) -> tuple[list[Any], Twisted]:
        """The same for any other scheme. Without a twist, no axis is the twisted one."""
        geometry, index = self.geometry, self._indices_on_host()
        twist, lane = geometry.scheme.twist, geometry.scheme.lane
        rank = len(geometry.bits) + geometry.scheme.cell  # any further axes are a subarray's
        own, move, span, terms = 0, 0, 1, 0
        if twist:
            own, index[twist.axis], span = index[twist.axis], 0, twist.span(geometry.shape)
            move = twist.changed(index, geometry.shape)
            terms = geometry.untwisted_term(twist.axis, np.arange(span))
        shares = self._shares([geometry.untwisted_term(axis, i) for axis, i in enumerate(index[:rank])])
        return shares, Twisted(
            own=self._uploaded(own),
            move=self._uploaded(move),
            inner=self._uploaded(lane.place(0, index[rank:])),
            terms=cupy().asarray(terms + np.zeros(span, np.int64)),
            flips=int(isinstance(twist, Swizzle)),
            span=span,
            block=lane.block,
            between=lane.place(1 << lane.block),
            within=lane.place(1),
        )

    def _shares(self, terms: list[Any]) -> list[Any]:
        first, *others = [term for term in terms if np.ndim(term)] or [0]
        return [*map(self._uploaded, [first + sum(term for term in terms if not np.ndim(term)), *others])]

    def _indices_on_host(self) -> list[Any]:
        indices: list[Any] = [*self.window.start]
        for i, along, step in zip(np.indices(self.shape, sparse=True), self.window.along, self.window.step):
            if step:
                indices[along] = indices[along] + i * step
        return indices

    def _uploaded(self, values: Any) -> Any:
        return cupy().broadcast_to(cupy().asarray(values, np.int64), self.shape)

    def _places_at(self, key: Any) -> Any:
        refuse_capture()
        if self.geometry.scheme.is_additive and self.size:
            first, *others = (share[key] for share in self._axis_places)
            return sum(others, first)
        zeros = self._uploaded(0)[key]
        if not self.size:
            return zeros
        return zeros + self.geometry.offset([i if np.isscalar(i) else i[key] for i in self._axis_indices])

    def _places(self) -> tuple[Any, Any]:
        return self.storage, self._places_at(...)

    def _live_view(self, stand_in: Any, view: Any) -> Any:
        """The view of this array that answers to a view of its stand-in."""
        whole, part = (Frame(one.data.ptr, one.shape, one.strides) for one in (stand_in, view))
        inner = whole.locate(part) if view.ndim and view.dtype == stand_in.dtype else None
        if not inner or not inner.is_sliced:
            return _scattered_view(self, stand_in, view)
        along = tuple(self.window.along[axis] for axis in inner.along)
        step = tuple(self.window.step[axis] * step for axis, step in zip(inner.along, inner.step))
        return self.viewed(View(tuple(self.window.index_of(inner.start)), along, step, inner.shape))


def packed_in_geometry(geometry: Geometry, plain: Any, layout: Any = None) -> DevicePacked:
    storage = (cupy().zeros if geometry.size > plain.size else cupy().empty)(geometry.size, plain.dtype)
    packed = DevicePacked.whole(geometry, storage, plain.strides)
    packed.layout = layout
    packed._store(plain)
    return packed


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
        places = self.places[plain_values(key)]
        if not is_view_of(self.places, places):
            return self.storage[places]
        return DeviceScattered(self.storage, places) if places.ndim else self.storage[int(places)]

    def __setitem__(self, key: Any, value: Any) -> None:
        run_on_stand_ins(cupy().ndarray.__setitem__, (self, key, value), {}, [self])

    def _store(self, plain: Any) -> None:
        copy_at([self.places], self.storage, plain, packing=True)

    def _places(self) -> tuple[Any, Any]:
        return self.storage, self.places

    def _live_view(self, stand_in: Any, view: Any) -> Any:
        return _scattered_view(self, stand_in, view)


class DeviceFlat(DeviceScattered):
    """A flat buffer, which lies as the array `unraveled` does. Only indexing it works out its places."""

    def __init__(self, unraveled: DevicePacked) -> None:
        self.unraveled, self.storage, self.layout = unraveled, unraveled.storage, unraveled.layout

    @cached_property
    def places(self) -> Any:  # type: ignore[override]
        return self.unraveled._places_at(...).reshape(-1)

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return (self.unraveled.size,)

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        return (self.itemsize,)

    def unpack_into(self, plain: Any) -> None:
        plain[...] = self.unraveled.unpack().reshape(-1)

    def _store(self, plain: Any) -> None:
        self.unraveled._store(plain.reshape(self.unraveled.shape))

    def _in_our_layout(self, plain: Any) -> Any:
        if plain.shape != self.shape:
            return plain
        return DeviceFlat(self.unraveled._in_our_layout(plain.reshape(self.unraveled.shape)))


def _is_copyable(plain: Any, storage: Any) -> bool:
    """Whether the copying kernels can take this array, which they read or write in whole elements."""
    return (
        isinstance(plain, cupy().ndarray)
        and plain.dtype == storage.dtype
        and plain.device == storage.device
        and not any(n % plain.itemsize for n in (plain.data.ptr, *plain.strides))
        and not is_view_of(storage, plain)
    )


def _scattered_view(array: OnDevice, stand_in: Any, view: Any) -> DeviceScattered:
    """The view of `array` that answers to any view of its stand-in, or to the real or imaginary parts."""
    refuse_capture()
    cp, (storage, places) = cupy(), array._places()
    first, part = divmod(view.data.ptr - stand_in.data.ptr, stand_in.itemsize)
    if view.dtype != stand_in.dtype:
        if view.dtype != stand_in.real.dtype or any(stride % stand_in.itemsize for stride in view.strides):
            raise TypeError(
                f"A packed array of {stand_in.dtype} cannot be viewed as {view.dtype}. Unpack it."
            )
        storage = storage.imag if part else storage.real
    before, after = (reach // stand_in.itemsize for reach in reach_of(stand_in.shape, stand_in.strides))
    every_place = cp.empty(before + after + 1, np.int64)

    def places_for(window: Any, start: int) -> Any:
        strides = [stride // stand_in.itemsize * every_place.itemsize for stride in window.strides]
        return cp.ndarray(window.shape, np.int64, every_place[before + start :].data, strides)

    places_for(stand_in, 0)[...] = places
    return DeviceScattered(storage, places_for(view, first))
