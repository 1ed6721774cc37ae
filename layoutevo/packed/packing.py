"""Making packed arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutevo.layout.scheme import Scheme
from layoutevo.packed.array import Packed
from layoutevo.packed.storage import aligned_zeros, is_packable, seated_together
from layoutevo.packed.store import Store


def packed_copy(scheme: Scheme, array: Any) -> Packed:
    """Copy an array of any extents into new storage."""
    plain = _values_to_pack(scheme, array)
    return Packed.whole(Store.holding(scheme.bind(plain.shape), plain), type(plain))


def packed_together(scheme: Scheme, arrays: Sequence[Any]) -> list[Packed]:
    """Copy arrays of scalars into storage that they share as the scheme's one group says, in this order."""
    sources = [_values_to_pack(scheme, array) for array in arrays]
    if any(plain.dtype.names for plain in sources):
        raise TypeError("Arrays of records cannot be merged with other arrays. Pack each by itself.")
    return [
        Packed.whole(Store.holding(geometry, plain, storage))
        for plain, (geometry, storage) in zip(sources, seated_together(scheme, sources, aligned_zeros))
    ]


def _values_to_pack(scheme: Scheme, array: Any) -> np.ndarray:
    if isinstance(array, Packed):
        array = array._part.values()
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap, np.recarray):
        raise TypeError(
            f"Cannot pack a {type(array).__name__}, which means more than its values. "
            "If only those count, pack np.asarray(array)."
        )
    plain = array if type(array) is np.recarray and array.dtype.names else np.asarray(array)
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
    return plain
