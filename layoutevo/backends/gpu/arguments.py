"""Packing the arguments of one launch. They are CuPy arrays, packed ones and scalars, by place."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from layoutevo.errors import InputError
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import address_of, overlaps_itself, reach_of
from layoutevo.packed.base import PackedArray
from layoutevo.packed.gpu.packing import is_on_device, merged_on_device, packed_on_device
from layoutevo.packed.gpu.plain import as_cupy

T = TypeVar("T")


def is_in_shared_memory(place: str) -> bool:
    """Such a place is `kernel:variable`."""
    return ":" in place


def by_memory(by_place: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """The entries of the arguments, and those of the arrays in shared memory."""
    shared = {place: one for place, one in by_place.items() if is_in_shared_memory(place)}
    return {place: one for place, one in by_place.items() if place not in shared}, shared


def packable(places: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    """Not so an array that is packed already, or shares memory with another or among its own elements."""
    arrays = {name: array for name, value in values.items() if (array := _plain_memory(value)) is not None}
    spans, chosen = {name: _span_of(array) for name, array in arrays.items() if array.size}, []
    for name in places:
        if name not in arrays:
            raise InputError(f"The argument {name} is {type(values[name]).__name__}. Pass a CuPy array.")
        array = arrays[name]
        if isinstance(values[name], PackedArray) or not array.size:
            continue
        low, high = spans[name]
        shared = any(start < high and low < end for other, (start, end) in spans.items() if other != name)
        if not shared and not overlaps_itself(array.shape, array.strides, array.itemsize):
            chosen.append(name)
    return chosen


def packed_copies(schemes: Mapping[str, Scheme], values: Mapping[str, Any]) -> dict[str, Any]:
    """Merged arrays take their seats in the order of the arguments."""
    packed, merged = {}, defaultdict(list)
    for name in [name for name in values if name in schemes]:
        if schemes[name].groups and not values[name].dtype.names:
            merged[schemes[name]].append(name)
        else:
            packed[name] = packed_on_device(schemes[name], values[name])
    for scheme, names in merged.items():
        packed |= zip(names, merged_on_device(scheme, [values[name] for name in names]))
    return packed


def copies_for_a_launch(schemes: Mapping[str, Scheme], values: Mapping[str, Any]) -> dict[str, Any]:
    """Packed copies of the plain arrays that can have one, and do not lie as their scheme says already."""
    plain = [name for name in schemes if not isinstance(values[name], PackedArray)]
    needed = [name for name in plain and packable(plain, values) if not lies_so(values[name], schemes[name])]
    return packed_copies({name: schemes[name] for name in needed}, values)


def lies_so(array: Any, scheme: Scheme) -> bool:
    if not scheme.is_strided or scheme.groups or array.ndim != scheme.rank:
        return False
    geometry = scheme.bind(array.shape)
    return array.strides == tuple(geometry.term(axis, 1) * array.itemsize for axis in range(array.ndim))


def _plain_memory(value: Any) -> Any:
    """The NumPy or CuPy array in which a value lies, or None if it is no array."""
    if isinstance(value, PackedArray):
        return value.storage  # type: ignore[attr-defined]
    return value if isinstance(value, np.ndarray) else as_cupy(value) if is_on_device(value) else None


def _span_of(array: Any) -> tuple[int, int]:
    first = address_of(array) if isinstance(array, np.ndarray) else array.data.ptr
    before, after = reach_of(array.shape, array.strides)
    return first - before, first + after + array.itemsize


def fingerprint(value: Any) -> Hashable:
    """Equal for arguments that a compiled kernel treats alike, wherever they lie and whatever they hold."""
    if isinstance(value, PackedArray):
        return (
            getattr(value, "geometry", None),
            getattr(value, "window", None),
            value.dtype,
            value.plain_strides,
        )
    if isinstance(value, tuple):
        return type(value), *map(fingerprint, value)
    if not getattr(value, "shape", ()):
        return (type(value), getattr(value, "dtype", None))  # type: ignore[return-value]
    return value.shape, value.strides, value.dtype, bool(value.dtype.isalignedstruct)
