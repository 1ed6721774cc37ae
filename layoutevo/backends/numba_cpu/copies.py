"""Private copies of a kernel's arguments, so that the caller's are never touched."""

import array
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numba import typed
from numpy.lib.array_utils import byte_bounds

from layoutevo.errors import InputError
from layoutevo.runtime.storage import aligned_zeros

_PAGE = 4096
_MUTABLE = np.random.Generator | np.void | set | bytearray | array.array


def arrays_in(value: Any) -> Iterator[np.ndarray]:
    """Every array in a value, those inside containers too."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple | list | typed.List | typed.Dict):
        for item in value.values() if isinstance(value, typed.Dict) else value:
            yield from arrays_in(item)


def overlapping(args: Sequence[Any]) -> set[int]:
    """The positions of the arrays that may share memory with another argument."""
    found = [(n, a) for n, value in enumerate(args) for a in arrays_in(value)]
    return {n for n, a in found if any(n != m and np.may_share_memory(a, b) for m, b in found)}


def copy_arguments(args: Sequence[Any]) -> list[Any]:
    """Copies with the originals' strides, flags, aliasing and place within a page."""
    spans: list[list[int]] = []
    for low, high in sorted(byte_bounds(a) for a in arrays_in(tuple(args)) if a.size):
        if spans and low < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], high)
        else:
            spans.append([low - low % _PAGE, high])
    blocks = [(low, high, aligned_zeros(high - low, np.uint8)) for low, high in spans]

    def twin(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size:
            address = value.ctypes.data
            low, _, block = next(entry for entry in blocks if entry[0] <= address < entry[1])
            view = np.ndarray(value.shape, value.dtype, block, address - low, value.strides)
            view[...] = value
            view.flags.writeable = value.flags.writeable
            return view
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(twin, value))
        if isinstance(value, list | typed.List):
            return type(value)([twin(item) for item in value]) if len(value) else value.copy()
        if isinstance(value, typed.Dict):
            entries = value.copy()
            entries.update({key: twin(item) for key, item in value.items()})
            return entries
        if hasattr(getattr(value, "_numba_type_", None), "class_type"):
            raise InputError("A jitclass argument cannot be copied between runs. Pass its arrays instead.")
        return copy.deepcopy(value) if isinstance(value, _MUTABLE) else value

    return [twin(value) for value in args]
