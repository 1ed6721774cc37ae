"""Making packed arrays on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.errors import InputError
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.copying import ITEMS
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packed import DevicePacked, packed_in_geometry
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.packed.gpu.records import DeviceRecords
from layoutevo.packed.storage import is_packable, record_bytes, seated_together


def is_on_device(array: Any) -> bool:
    """Whether this is an array in a GPU's memory, packed or plain."""
    interface = "__cuda_array_interface__"  # a property, which is slow to work out
    return isinstance(array, OnDevice) or hasattr(type(array), interface) or hasattr(array, interface)


def packed_on_device(scheme: Scheme, array: Any) -> DevicePacked | DeviceRecords:
    """Copy an array of any extents into new storage, on the current device."""
    plain = _source(scheme, array)
    geometry = scheme.bind(plain.shape)
    if not plain.dtype.names:
        return packed_in_geometry(geometry, plain)
    storage = cupy().zeros(record_bytes(geometry, plain.dtype), np.uint8)
    packed = DeviceRecords(geometry, storage, plain.dtype, plain.strides)
    packed._store(plain)
    return packed


def merged_on_device(scheme: Scheme, arrays: Sequence[Any]) -> list[DevicePacked]:
    """Copy arrays of scalars into storage that they share as the scheme's one group says, in this order."""
    sources, packed = [_source(scheme, array) for array in arrays], []
    for plain, (geometry, storage) in zip(sources, seated_together(scheme, sources, cupy().zeros)):
        packed.append(DevicePacked.whole(geometry, storage, plain.strides))
        packed[-1]._store(plain)
    return packed


def _source(scheme: Scheme, array: Any) -> Any:
    plain = array._stand_in() if isinstance(array, OnDevice) else as_cupy(array)
    if not (is_packable(plain.dtype) if plain.dtype.names else plain.itemsize in ITEMS):
        raise InputError(
            f"Cannot pack {plain.dtype}. Use elements of 1, 2, 4, 8 or 16 bytes, or plain records."
        )
    if plain.ndim != scheme.rank:
        raise InputError(
            f"The layout is for arrays of {scheme.rank} axes, and this one has shape {plain.shape}."
        )
    return plain
