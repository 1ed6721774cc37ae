"""Making packed arrays on a GPU."""

from typing import Any

from layoutevo.device.copying import ITEMS
from layoutevo.device.library import cupy
from layoutevo.device.methods import OnDevice
from layoutevo.device.packed import DevicePacked
from layoutevo.errors import InputError
from layoutevo.runtime.scheme import Scheme


def is_on_device(array: Any) -> bool:
    """Whether this is an array in a GPU's memory, packed or plain."""
    return isinstance(array, OnDevice) or hasattr(array, "__cuda_array_interface__")


def pack(scheme: Scheme, array: Any) -> DevicePacked:
    """Copy an array of any extents into new storage, on the current device."""
    plain = array._twin() if isinstance(array, OnDevice) else cupy().asarray(array)
    if plain.itemsize not in ITEMS:
        raise InputError(f"Cannot pack {plain.dtype}. Use elements of 1, 2, 4, 8 or 16 bytes.")
    if plain.ndim != scheme.rank:
        raise InputError(
            f"The layout is for arrays of {scheme.rank} axes, and this one has shape {plain.shape}."
        )
    geometry = scheme.bind(plain.shape)
    storage = DevicePacked._new_storage(geometry.size, plain.dtype, zeroed=geometry.size > plain.size)
    packed = DevicePacked.whole(geometry, storage, plain.strides)
    packed._store(plain)
    return packed
