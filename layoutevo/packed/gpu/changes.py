"""Storing only what has changed, since other streams may be writing to the rest of an array."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy

_WIDEST_WORD = 8


def store_changes(target: Any, before: Any, after: Any) -> None:
    """Give `target` each scalar whose bits differ between the others. All are CuPy arrays of one kind."""
    arrays = before, after, target
    axes = sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis]))
    for start, size, scalar in _runs_of_scalars(target.dtype):
        # A GPU reads only aligned words, so a scalar of a packed record may go in pieces.
        word = math.gcd(_WIDEST_WORD, scalar, *(n for a in arrays for n in (a.data.ptr + start, *a.strides)))
        shape = (*(target.shape[axis] for axis in axes), size // word)
        _kernel()(
            *(
                cupy().ndarray(shape, f"u{word}", a.data + start, (*(a.strides[axis] for axis in axes), word))
                for a in arrays
            )
        )


def store_changes_at(storage: Any, places: Any, before: Any, after: Any) -> None:
    """The same for whole elements, which lie at `places` in flat storage."""
    _placing_kernel()(places, before, after, storage)


def _runs_of_scalars(dtype: np.dtype, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """The first byte of each, its bytes, and those of a scalar. A complex number is two."""
    if dtype.fields:
        for field, offset, *_ in dtype.fields.values():
            yield from _runs_of_scalars(field, start + offset)
    else:
        yield start, dtype.itemsize, dtype.base.alignment


@cache
def _kernel() -> Any:
    return cupy().ElementwiseKernel(
        "T before, T after", "T target", "if (before != after) target = after", "le_store_changes"
    )


@cache
def _placing_kernel() -> Any:
    code = """
        bool is_changed = false;  // by its bits, since NaN differs from itself and 0 equals -0
        for (int n = 0; n < sizeof(T); n++)
            is_changed |= ((const char*)&before)[n] != ((const char*)&after)[n];
        if (is_changed) storage[place] = after;
    """
    return cupy().ElementwiseKernel(
        "int64 place, T before, T after", "raw T storage", code, "le_place_changes"
    )
