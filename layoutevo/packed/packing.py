"""Making packed arrays."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.groups import Group, Member, Seat, group_starts, seats_of
from layoutevo.layout.scheme import Geometry, Scheme
from layoutevo.layout.strides import Ints, dense_strides, overlaps_itself
from layoutevo.packed.record_arrays import whole_records
from layoutevo.packed.record_storage import record_bytes, seated
from layoutevo.packed.stand_ins import StandIn, plain_values
from layoutevo.packed.storage import aligned_empty, aligned_zeros, is_packable
from layoutevo.packed.strided import class_for
from layoutevo.packed.tiled import Packed


class _Source(NamedTuple):
    """The values to pack, and what the packed array is to say of itself."""

    plain: np.ndarray
    strides: Ints
    writable: bool


def packed_copy(scheme: Scheme, array: Any) -> Packed:
    """Copy an array of any extents into new storage.

    The copy is read-only if the array is, or if its elements overlap: a write would no longer reach them all.
    """
    source = _source_of(scheme, array)
    geometry, dtype = scheme.bind(source.plain.shape), source.plain.dtype
    if dtype.names:
        return _filled(geometry, aligned_zeros(record_bytes(geometry, dtype), np.uint8), source)
    allocate = aligned_empty if geometry.size == math.prod(geometry.shape) else aligned_zeros
    return _filled(geometry, allocate(geometry.size, dtype), source)


def packed_together(scheme: Scheme, arrays: Sequence[Any]) -> list[Packed]:
    """Copy arrays of scalars into storage that they share as the scheme's one group says, in this order.

    Those of another shape keep their lanes, and so their compiled code, in a storage for that shape.
    """
    sources = [_source_of(scheme, array) for array in arrays]
    if any(source.plain.dtype.names for source in sources):
        raise TypeError("Arrays of records cannot be merged with other arrays. Pack each by itself.")
    members = [Member(str(n), source.plain.dtype) for n, source in enumerate(sources)]
    group = Group(tuple(member.name for member in members), scheme.groups[0].block if scheme.groups else 0)
    seats = [*seats_of([group], members).values()]
    by_shape: dict[Ints, list[tuple[int, Seat]]] = defaultdict(list)
    for n, source in enumerate(sources):
        by_shape[source.plain.shape].append((n, seats[n]))
    packed: dict[int, Packed] = {}
    for shape, together in by_shape.items():
        geometry = scheme.bind(shape)
        memory = aligned_zeros(group_starts(seats, geometry.count)[-1], np.uint8)
        packed |= {n: _filled(*seated(memory, 0, geometry, seat), sources[n]) for n, seat in together}
    return [packed[n] for n in range(len(sources))]


def adopt(geometry: Geometry, storage: np.ndarray, plain_order: str, dtype: Any = None) -> Packed:
    """The whole packed array around flat storage, standing in for a plain array in "C", "F" or "A" order.

    For records, the storage is bytes and `dtype` is theirs.
    """
    dtype = storage.dtype if dtype is None else np.dtype(dtype)
    size, unit = (record_bytes(geometry, dtype), np.dtype("u1")) if dtype.names else (geometry.size, dtype)
    if (
        storage.shape != (size,)
        or storage.dtype != unit
        or storage.dtype.names
        or not storage.flags.c_contiguous
    ):
        raise ValueError(
            f"The storage must be {size} adjacent {unit}. It is {storage.shape} of {storage.dtype}."
        )
    axes = range(len(geometry.shape))
    spacing = dtype.itemsize * (2 if plain_order == "A" else 1)
    strides = dense_strides(geometry.shape, spacing, axes[::-1] if plain_order == "F" else axes)
    return _whole_of(
        geometry, storage, strides, dtype, np.recarray if dtype.type is np.record else np.ndarray
    )


def _source_of(scheme: Scheme, array: Any) -> _Source:
    if isinstance(array, StandIn):
        plain, strides, writable = plain_values(array), array.plain_strides, array._is_writable()
    elif isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap, np.recarray):
        raise TypeError(
            f"Cannot pack a {type(array).__name__}, which means more than its values. "
            "If only those count, pack np.asarray(array)."
        )
    else:
        plain = array if type(array) is np.recarray and array.dtype.names else np.asarray(array)
        strides, writable = plain.strides, plain.flags.writeable
    if plain.dtype.names and not is_packable(plain.dtype):
        raise TypeError(
            f"Cannot pack records of {plain.dtype}. Leave out fields that hold objects, are empty or overlap."
        )
    if not is_packable(plain.dtype):
        raise TypeError(
            f"Cannot pack {plain.dtype}. Convert it to a native bool, integer, float or complex type."
        )
    if plain.ndim != scheme.rank:
        raise ValueError(
            f"The layout is for arrays of {scheme.rank} axes, and this one has shape {plain.shape}."
        )
    return _Source(plain, strides, writable and not overlaps_itself(plain.shape, strides, plain.itemsize))


def _filled(geometry: Geometry, storage: np.ndarray, source: _Source) -> Packed:
    form = source.strides, source.plain.dtype, type(source.plain)
    packed = _whole_of(geometry, storage, *form)
    packed._store(source.plain)
    if source.writable:
        return packed
    storage.flags.writeable = False
    return _whole_of(geometry, storage, *form)


def _whole_of(
    geometry: Geometry, storage: np.ndarray, plain_strides: Ints, dtype: np.dtype, kind: type
) -> Packed:
    if dtype.names:
        return whole_records(geometry, storage, dtype, kind, plain_strides)
    return class_for(geometry.scheme).whole(geometry, storage, plain_strides)
