"""An array in a tiled or twisted layout, and its slices and transposes."""

import operator
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import Frame, Ints
from layoutevo.packed.argument import KernelArgument
from layoutevo.packed.copies.copying import copy_elements
from layoutevo.packed.copies.pieces import Piece, copy_pieces
from layoutevo.packed.copies.skewing import copy_skewed
from layoutevo.packed.copies.terms import ElementTerms, Terms, terms_of
from layoutevo.packed.copies.threads import copy_in_parts
from layoutevo.packed.elementwise import assign_packed
from layoutevo.packed.indexing import assignable_values, in_plain_order, plain_key, sliced_view
from layoutevo.packed.ndarray_interface import Indirect
from layoutevo.packed.picking import Picking
from layoutevo.packed.scattered import Scattered, scattered_view
from layoutevo.packed.shortcuts import Shortcuts
from layoutevo.packed.stand_ins import StandIn, call_on_twins, check_unpack_target, plain_values
from layoutevo.packed.view import View


class GeometryArray(Indirect):
    """A view of an array that lies in `storage` as its `geometry` says.

    `window` says which view it is, and `whole_strides` are those of the plain array. All bulk access passes
    through `unpack_into` and `_store`.
    """

    _field_start: int | None = None
    """For a field, its offset in a plain record. It is a view of the records, even with every element."""

    def __init__(
        self, geometry: Geometry, storage: Any, view: View, whole_strides: Ints, terms: Terms | None = None
    ) -> None:
        self.geometry, self.storage, self.window, self.whole_strides = geometry, storage, view, whole_strides
        self._terms, self._elements = terms or terms_of(geometry), storage

    @classmethod
    def whole(cls, geometry: Geometry, storage: Any, plain_strides: Ints) -> Self:
        return cls(geometry, storage, View.whole(geometry.shape), plain_strides)

    def viewed(self, view: View) -> Self:
        """Another view of the geometry's array, on the same storage."""
        other = type(self)(self.geometry, self._elements, view, self.whole_strides, self._terms)
        other._field_start = self._field_start
        return other

    @property
    def shape(self) -> Ints:  # type: ignore[override]
        return self.window.shape

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        return tuple(
            self.whole_strides[along] * step for along, step in zip(self.window.along, self.window.step)
        )

    def transpose(self, *axes: Any) -> Self:
        # The extents of this empty array are the numbers of its axes, so NumPy checks and orders them for us.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        along, step, shape = (tuple(field[axis] for axis in order) for field in self.window[1:])
        return self.viewed(View(self.window.start, along, step, shape))

    def unpack_into(self, plain: Any) -> None:
        check_unpack_target(self, plain)
        if (
            plain.dtype != self.dtype
            or type(plain) is not np.ndarray
            or np.may_share_memory(plain, self.storage)
        ):
            plain[...] = self.unpack()
        else:
            self._copy(plain, packing=False)

    def _store(self, plain: Any) -> None:
        self._copy(plain, packing=True)

    def _copy(self, plain: Any, *, packing: bool) -> None:
        twist = self.geometry.scheme.twist
        copy_in_parts(partial(self._copy_part, packing=packing), self.window, plain, twist and twist.axis)

    def _copy_part(self, view: View, plain: Any, *, packing: bool) -> None:
        if not isinstance(self._terms, ElementTerms):
            copy_elements(self.storage, self._terms, view, plain, packing=packing)
        elif not copy_skewed(self.storage, self.geometry, view, plain, packing=packing):
            copy_pieces(self.storage, self._terms, view, self._pieces, plain, packing=packing)

    @property
    def _pieces(self) -> tuple[Piece, ...]:
        return (Piece.in_lane(self.geometry.scheme.lane, self.itemsize, 0, 0, self.itemsize),)

    def _is_whole(self) -> bool:
        return self.window == self._terms.whole_view and self._field_start is None

    def _around(self, storage: Any, plain_strides: Ints) -> Self:
        return type(self)(self.geometry, storage, self.window, plain_strides, self._terms)

    def _footprint(self) -> tuple[Hashable, Sequence[Any]]:
        return (id(self.storage), self.window.start), list(zip(*self.window[1:]))

    def _plain_offset(self) -> int:
        return sum(map(operator.mul, self.window.start, self.whole_strides), self._field_start or 0)

    def _misalignment(self) -> int:
        return self._plain_offset() % self.dtype.alignment

    def _live_view(self, twin: np.ndarray, view: np.ndarray) -> Any:
        found = Frame.of(twin).locate(view) if view.ndim and view.itemsize == twin.itemsize else None
        if found is None or (inner := self._view_for(*found, view.shape)) is None:
            return scattered_view(self, twin, view)
        storage = self.storage
        if view.dtype != storage.dtype or view.flags.writeable != storage.flags.writeable:
            storage = storage.view(view.dtype)
            storage.flags.writeable = self._is_writable() and view.flags.writeable
        other = type(self)(self.geometry, storage, inner, self.whole_strides, self._terms)
        other._field_start = self._field_start
        return other

    def _view_for(self, first: Ints, moves: list[Ints], shape: Ints) -> View | None:
        """The view for what `Frame.locate` found, if each of its axes follows one of ours."""
        start, axes = list(self.window.start), []
        for along, step, i in zip(self.window.along, self.window.step, first):
            start[along] += step * i
        for move, extent in zip(moves, shape):
            courses = [
                (along, step * n) for along, step, n in zip(self.window.along, self.window.step, move) if n
            ]
            if len(courses) != (extent > 1):
                return None
            axes.append(courses[0] if courses else (0, 0))
        moving = [along for along, step in axes if step]
        return View(tuple(start), *zip(*axes), shape) if len(set(moving)) == len(moving) else None  # type: ignore

    def _element_place(self, key: tuple[Any, ...]) -> int | None:
        """The place in the storage, if the key is an integer within bounds for each axis."""
        start, alongs, steps, shape = self.window
        if len(key) != len(shape):
            return None
        index = list(start)
        for i, along, step, extent in zip(key, alongs, steps, shape):
            if type(i) is not int:
                if not isinstance(i, np.integer):
                    return None
                i = int(i)
            if not -extent <= i < extent:
                return None
            index[along] += i % extent * step
        return self._terms.place(index)

    @cached_property
    def _axis_places(self) -> list[np.ndarray]:
        """For each axis, its share of every element's place, as a broadcast array of this shape."""
        if not self.size:
            return [np.empty(self.shape, np.intp)]
        shares = []
        for axis, (along, step, extent) in enumerate(zip(*self.window[1:])):
            indices = self.window.start[along] + step * np.arange(extent)
            share = self.geometry.term(along, indices) if step else indices * 0
            share = share + self._terms.origin(self.window) if axis == 0 else share
            shares.append(self._spread(share, axis))
        return shares

    @cached_property
    def _axis_indices(self) -> list[Any]:
        """Every element's index on each axis of the geometry: a broadcast array, or the one that all have."""
        indices: list[Any] = list(self.window.start)
        for axis, (along, step, extent) in enumerate(zip(*self.window[1:])):
            if step:
                indices[along] = self.window.start[along] + step * np.arange(extent)
                indices[along] = self._spread(indices[along], axis)
        return indices

    def _spread(self, values: np.ndarray, axis: int) -> np.ndarray:
        strides = [values.itemsize * (other == axis) for other in range(self.ndim)]
        return np.ndarray(self.shape, values.dtype, values, 0, strides)

    def _places_at(self, key: Any) -> np.ndarray:
        if self.size and not self.geometry.scheme.is_additive:
            first = self._spread(np.zeros(self.shape[0], np.intp), 0)[key]
            return first + self.geometry.offset([i[key] if np.ndim(i) else i for i in self._axis_indices])
        first, *others = (share[key] for share in self._axis_places)
        return sum(others, first)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return self.storage, self._places_at(...)

    def _is_whole_mask(self, key: tuple[Any, ...]) -> bool:
        """Such a key takes time for every element, and then a twin is faster than finding their places."""
        return (
            len(key) == 1
            and getattr(key[0], "dtype", None) == np.dtype(bool)
            and np.shape(key[0]) == self.shape
        )

    def __getitem__(self, key: Any) -> Any:
        key = key if type(key) is tuple else tuple(key) if isinstance(key, tuple) else (key,)
        if (place := self._element_place(key)) is not None:
            return self._elements[place]
        view = sliced_view(self.window, key)
        if view is not None and view.shape:
            return self.viewed(view)
        if view is not None and any(part is Ellipsis for part in key):
            return self._scattered(np.array(self._terms.origin(view)))
        key = plain_key(key)
        return in_plain_order(self._gather(key), self.shape, self.plain_strides, key)

    def _scattered(self, places: np.ndarray) -> Any:
        return Scattered(self.storage, places)

    def _gather(self, key: tuple[Any, ...]) -> Any:
        return self._twin()[key] if self._is_whole_mask(key) else self._elements.take(self._places_at(key))

    def _scatter(self, key: tuple[Any, ...], values: Any) -> None:
        if self._is_whole_mask(key):
            call_on_twins(np.ndarray.__setitem__, (self, key, values), {}, [self])
        else:
            self._elements[self._places_at(key)] = values

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if type(key) is tuple else tuple(key) if isinstance(key, tuple) else (key,)
        if (place := self._element_place(key)) is not None:
            self._elements[place] = value
            return
        if not self._is_writable():
            raise ValueError("assignment destination is read-only")
        view = sliced_view(self.window, key)
        if view is not None and view.shape:
            self.viewed(view)._assign(value)
        elif view is not None:
            element = (self._terms.origin(view), *(part for part in key if part is Ellipsis))
            self._elements[element] = plain_values(value)
        else:
            self._scatter(plain_key(key), plain_values(value))

    def _assign(self, value: Any) -> None:
        values = assignable_values(plain_values(value), self.shape, self.dtype)
        self._store(values.copy() if np.may_share_memory(values, self.storage) else values)


class Packed(KernelArgument, Shortcuts, Picking, GeometryArray):  # type: ignore[misc]
    """An array that no strides describe. It gives the answers of the plain array that was packed, or raises.

    `np.asarray` gives a read-only copy of it, and `unpack` a writable one.
    """

    @cached_property
    def _whole_lists(self) -> Sequence[list[int]]:
        """For a whole array, every term of every axis. As lists, they check and wrap an index themselves."""
        return (self.window == self._terms.whole_view and self._terms.full_lists) or ()

    def _element_place(self, key: tuple[Any, ...]) -> int | None:
        # A Python loop over the elements of a matrix is common enough to be spared the loop over its axes.
        if len(key) == 2 and type(key[0]) is type(key[1]) is int and len(lists := self._whole_lists) == 2:
            try:
                return lists[0][key[0]] + lists[1][key[1]]
            except IndexError:
                return None
        return super()._element_place(key)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "at" or inputs[0] is not self or not self._is_writable():
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        _, key, *operands = inputs
        return ufunc.at(self.storage, self._places_at(plain_key(key)), *map(plain_values, operands))

    def _assign(self, value: Any) -> None:
        if not (isinstance(value, StandIn) and assign_packed(self, value)):
            super()._assign(value)
