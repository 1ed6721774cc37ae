"""Making packed arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutevo.runtime.packed import Packed
from layoutevo.runtime.scheme import Geometry, Scheme
from layoutevo.runtime.standin import StandIn, plain_values
from layoutevo.runtime.storage import aligned_empty, aligned_zeros, is_packable
from layoutevo.runtime.strided import Strided
from layoutevo.runtime.strides import Ints, dense_strides, overlaps_itself


def packed_copy(scheme: Scheme, array: Any) -> Packed:
    """Copy an array of any extents into new storage.

    The copy is read-only if the array is, or if its elements overlap: a write would no longer reach them all.
    """
    if isinstance(array, StandIn):
        plain, strides, writable = plain_values(array), array.plain_strides, array._is_writable()
    elif isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        raise TypeError(
            f"Cannot pack a {type(array).__name__}, which means more than its values. "
            "If only those count, pack np.asarray(array)."
        )
    else:
        plain = np.asarray(array)
        strides, writable = plain.strides, plain.flags.writeable
    if not is_packable(plain.dtype):
        raise TypeError(
            f"Cannot pack {plain.dtype}. Convert it to a native bool, integer, float or complex type."
        )
    if plain.ndim != scheme.rank:
        raise ValueError(
            f"The layout is for arrays of {scheme.rank} axes, and this one has shape {plain.shape}."
        )
    geometry = scheme.bind(plain.shape)
    allocate = aligned_empty if geometry.size == math.prod(plain.shape) else aligned_zeros
    storage = allocate(geometry.size, plain.dtype)
    _whole_of(geometry, storage, strides)._store(plain)
    storage.flags.writeable = writable and not overlaps_itself(plain.shape, strides, plain.itemsize)
    return _whole_of(geometry, storage, strides)


def packed_together(scheme: Scheme, arrays: Sequence[Any]) -> list[Packed]:
    """Copy arrays into storage that they share as the scheme's one group says, in this order."""
    return [packed_copy(scheme, array) for array in arrays]


def adopt(geometry: Geometry, storage: np.ndarray, plain_order: str) -> Packed:
    """The whole packed array around flat storage, standing in for a plain array in "C", "F" or "A" order."""
    if storage.shape != (geometry.size,) or not storage.flags.c_contiguous:
        raise ValueError(
            f"The storage must be {geometry.size} adjacent elements. Its shape is {storage.shape}."
        )
    axes = range(len(geometry.shape))
    spacing = storage.itemsize * (2 if plain_order == "A" else 1)
    strides = dense_strides(geometry.shape, spacing, axes[::-1] if plain_order == "F" else axes)
    return _whole_of(geometry, storage, strides)


def _whole_of(geometry: Geometry, storage: np.ndarray, plain_strides: Ints) -> Packed:
    return (Packed if geometry.scheme.tile else Strided).whole(geometry, storage, plain_strides)
