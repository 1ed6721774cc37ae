"""The memory that a packed array lies in."""

from typing import Any

import numpy as np

PAGE_BYTES = 4096
_MARGIN_PARTS = 16
"""The margin on each side is this part of the storage: a few rows of all but the smallest arrays."""


def is_packable(dtype: np.dtype) -> bool:
    """Whether numba has scalars of this type: native bool, integer, float or complex."""
    return dtype.isnative and dtype.char in "?bBhHiIlLqQfdFD"


def aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """Storage that starts on a page, so that tiles start on cache lines, with unused room on both sides.

    A vectorised loop first checks that its arrays do not overlap, by bounds that can reach a few rows past
    their ends. An array right next to another would send it to its scalar form.
    """
    return _aligned(np.zeros, size, dtype)


def aligned_empty(size: int, dtype: Any) -> np.ndarray:
    """`aligned_zeros` for a caller that writes every element."""
    return _aligned(np.empty, size, dtype)


def _aligned(allocate: Any, size: int, dtype: Any) -> np.ndarray:
    length = size * np.dtype(dtype).itemsize
    margin = length // _MARGIN_PARTS
    raw = allocate(length + 2 * margin + PAGE_BYTES, np.uint8)
    start = margin + -(raw.ctypes.data + margin) % PAGE_BYTES
    return raw[start : start + length].view(dtype)
