"""Packed arrays of records, in which each field lies in a lane of its group."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.layout.groups import is_scalar
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import Frame, Ints, compact_strides, dense_strides, empty_with_strides
from layoutevo.packed.copies.pieces import Piece, copy_pieces
from layoutevo.packed.copies.terms import element_terms_of
from layoutevo.packed.indexing import assignable_values
from layoutevo.packed.ndarray_interface import Indirect
from layoutevo.packed.record import PackedRecord
from layoutevo.packed.record_storage import RecordStorage
from layoutevo.packed.scattered import Scattered, places_of_view
from layoutevo.packed.stand_ins import check_unpack_target, frozen_twin, plain_within
from layoutevo.packed.storage import aligned_empty, aligned_zeros
from layoutevo.packed.strided import class_for
from layoutevo.packed.tiled import Packed
from layoutevo.packed.view import View


class ByFields(Indirect):
    """What arrays over a `RecordStorage` have in common. They are indexed by fields too."""

    _elements: Any

    def _over(self, elements: RecordStorage) -> Any:
        """This view of other fields, or of the same ones with other flags."""
        raise NotImplementedError

    def field(self, name: str) -> Any:
        """A field that has a lane. One that holds no plain numbers comes as bytes, along one more axis."""
        raise NotImplementedError

    def _field_strides(self, strides: Ints, name: str) -> Ints:
        geometry, storage = self._elements.members[name]
        inner = geometry.scheme.lane.inner
        return *strides, *dense_strides(inner, storage.itemsize, range(len(inner)))

    @cached_property
    def _named_views(self) -> dict[str, Any]:
        return {}

    def _by_fields(self, key: Any) -> Any:
        """What a name or a list of names selects. None for any other key."""
        if isinstance(key, str) and self.dtype.names:
            if key not in self._named_views:
                name, dtype, _ = self._elements.field_at(key)
                has_lane = name in self._elements.members and is_scalar(dtype.base)
                self._named_views[key] = (
                    self.field(name) if has_lane else self._over(self._elements.part(name))
                )
            return self._named_views[key]
        if isinstance(key, list) and key and self.dtype.names and all(isinstance(one, str) for one in key):
            return self._over(self._elements.selection(key))
        return None

    def __getitem__(self, key: Any) -> Any:
        if (fields := self._by_fields(key)) is not None:
            return fields
        index = key if isinstance(key, tuple) else (key,)
        if self.dtype.names and self._element_place(index) is not None:  # type: ignore[attr-defined]
            return PackedRecord(self, tuple(map(int, index)))
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (fields := self._by_fields(key)) is None:
            super().__setitem__(key, plain_within(value))
        else:
            fields[...] = value

    def _has_attribute_for(self, name: str) -> bool:
        elements = self.__dict__.get("_elements")
        return elements is not None and elements.kind is np.recarray and name in (elements.dtype.fields or ())

    def __getattr__(self, name: str) -> Any:
        if self._has_attribute_for(name) and not hasattr(np.recarray, name):
            return self[name]
        raise AttributeError(f"A packed array of records has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        is_layout = name == "layout" and (value is None or hasattr(value, "scheme"))
        if self._has_attribute_for(name) and not is_layout:
            self[name] = value
        elif name in ("layout", "flat") or name.startswith("_") or "_elements" not in self.__dict__:
            super().__setattr__(name, value)
        else:
            raise AttributeError(f"A packed array of records has no attribute {name!r} that can be set.")

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._elements.dtype

    @property
    def xp(self) -> Any:  # type: ignore[override]
        """This is a likely name for a field, too."""
        return self["xp"] if self._has_attribute_for("xp") else np

    def _blank(self, shape: Sequence[int]) -> np.ndarray:
        return self._elements.blank(shape)

    def tolist(self) -> Any:
        """Subarrays come as read-only copies."""
        return frozen_twin(self._twin()).tolist()

    def _blank_twin(self) -> Any:
        return empty_with_strides(
            self.shape, self._twin_strides(), self.dtype, self._elements.kind, self._misalignment()
        )

    def _footprint(self) -> tuple[Hashable, Sequence[Any]]:
        first, courses = super()._footprint()
        return (first, self._elements.pieces), courses

    def _live_view(self, twin: np.ndarray, view: np.ndarray) -> Any:
        if view.dtype != twin.dtype:
            raise TypeError(
                f"Packed records cannot be viewed as {view.dtype}. Index a field, or unpack them."
            )
        elements = self._elements if view.flags.writeable else self._elements.read_only()
        return self._live_view_over(replace(elements, dtype=view.dtype, kind=type(view)), twin, view)

    def _live_view_over(self, elements: RecordStorage, twin: np.ndarray, view: np.ndarray) -> Any:
        return ScatteredRecords(elements, *places_of_view(self._places()[1], twin, view))

    def _scalar_arrays(self) -> list[Any]:
        if not self._elements.members:
            raise TypeError("Cannot tell what memory a packed field of this type shares. Ask of its array.")
        return [self.field(name) for name in self.dtype.names or ()]


class PackedRecords(ByFields, Packed):
    """An array of records in any layout. It gives the answers of the plain array that was packed, or raises.

    `storage` is the bytes of all groups. The bytes of a record that belong to no field are not kept.
    """

    def __init__(
        self, geometry: Geometry, elements: Any, view: View, whole_strides: Ints, terms: Any = None
    ) -> None:
        super().__init__(geometry, elements, view, whole_strides, terms or element_terms_of(geometry))
        self.__dict__["storage"] = elements.memory

    @property
    def _numba_type_(self) -> Any:
        if not self._elements.is_complete:
            raise TypeError(
                "A kernel cannot take these fields apart from their packed array. Pass all of it."
            )
        return super()._numba_type_

    def field(self, name: str) -> Any:
        geometry, storage = self._elements.members[name]
        inner, rank = View.whole(geometry.scheme.lane.inner), len(self.geometry.shape)
        inner = inner._replace(along=tuple(rank + axis for axis in inner.along))
        view = View(*(ours + more for ours, more in zip(self.window, inner)))
        field = class_for(geometry.scheme)(
            geometry, storage, view, self._field_strides(self.whole_strides, name)
        )
        field._field_start = self._elements.field_at(name)[2]
        return field

    def _over(self, elements: RecordStorage) -> Any:
        return PackedRecords(self.geometry, elements, self.window, self.whole_strides, self._terms)

    def _live_view_over(self, elements: RecordStorage, twin: np.ndarray, view: np.ndarray) -> Any:
        found = Frame.of(twin).locate(view) if view.ndim else None
        if found is None or (inner := self._view_for(*found, view.shape)) is None:
            return super()._live_view_over(elements, twin, view)
        return self._over(elements).viewed(inner)

    def _scattered(self, places: np.ndarray) -> Any:
        return ScatteredRecords(self._elements, places)

    def unpack_into(self, plain: Any) -> None:
        check_unpack_target(self, plain)
        is_direct = type(plain) in (np.ndarray, np.recarray, np.memmap) and plain.dtype == self.dtype
        if is_direct and not np.may_share_memory(plain, self.storage):
            self._copy(plain, packing=False)
        else:
            plain[...] = self.unpack()

    @property
    def _pieces(self) -> tuple[Piece, ...]:
        return self._elements.pieces

    def _copy_part(self, view: View, plain: Any, *, packing: bool) -> None:
        terms = element_terms_of(self.geometry)
        copy_pieces(self.storage, terms, view, self._pieces, plain, packing=packing)

    def _assign(self, value: Any) -> None:
        self._store(assignable_values(value, self.shape, self.dtype))

    def _is_whole(self) -> bool:
        return super()._is_whole() and self._elements.is_complete

    def _can_hold(self, dtype: np.dtype) -> bool:
        return dtype == self.dtype

    def _around(self, storage: Any, plain_strides: Ints) -> Any:
        return whole_records(self.geometry, storage, self.dtype, self._elements.kind, plain_strides)

    def _zeroed_sibling(self, dtype: np.dtype, order: str | None) -> Any:
        return self._sibling(aligned_zeros(self.storage.size, np.uint8), order, self.dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole():
            return super().__reduce_ex__(protocol)
        form = self.dtype, self._elements.kind, self._copy_strides("A", self.itemsize)
        return _unpickled_records, (self.geometry, self.storage, self.layout, *form)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return Indirect.__array_ufunc__(self, ufunc, method, *inputs, **kwargs)


class ScatteredRecords(ByFields, Scattered):
    """A view of packed records that no slice can describe."""

    def _over(self, elements: RecordStorage) -> Any:
        return ScatteredRecords(elements, *_spaced(self.places, self.plain_strides, elements.dtype.itemsize))

    def field(self, name: str) -> Any:
        geometry, storage = self._elements.members[name]
        lane, strides = geometry.scheme.lane, self._field_strides(self.plain_strides, name)
        places = lane.place(self.places[..., *[None] * len(lane.inner)], np.indices(lane.inner, sparse=True))
        first = self._first + self._elements.field_at(name)[2]
        return Scattered(storage, *_spaced(np.asarray(places), strides, storage.itemsize), first)

    def _element_place(self, key: tuple[Any, ...]) -> int | None:
        is_index = len(key) == self.ndim and all(type(i) is int or isinstance(i, np.integer) for i in key)
        return int(self.places[key]) if is_index else None


def _spaced(places: np.ndarray, plain_strides: Ints, itemsize: int) -> tuple[np.ndarray, int]:
    """A copy with the gaps that a field has in plain records, and its `unit`."""
    strides = compact_strides(places.shape, plain_strides, itemsize)
    unit = math.gcd(itemsize, *strides)
    spaced = empty_with_strides(places.shape, tuple(n // unit * places.itemsize for n in strides), np.intp)
    spaced[...] = places
    return spaced, unit


def whole_records(geometry: Geometry, memory: np.ndarray, dtype: Any, kind: type, plain_strides: Ints) -> Any:
    """The whole array around its bytes. `kind` is `np.ndarray` or `np.recarray`."""
    return PackedRecords.whole(geometry, RecordStorage.of(geometry, memory, dtype, kind), plain_strides)


def _unpickled_records(geometry: Geometry, values: np.ndarray, layout: Any, *form: Any) -> Any:
    memory = aligned_empty(values.size, np.uint8)
    memory[...] = values
    array = whole_records(geometry, memory, *form)
    array.layout = layout
    return array
