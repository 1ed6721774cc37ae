"""The memory that a packed array lies in."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from layoutevo.layout.groups import Group, Member, Seat, fields_of, group_starts, is_scalar, seats_of
from layoutevo.layout.scheme import Geometry, Scheme

PAGE_BYTES = 4096
_MARGIN_PARTS = 16
"""The margin on each side is this part of the storage: a few rows of all but the smallest arrays."""


def is_packable(dtype: np.dtype) -> bool:
    """Whether this is a scalar of numba's, or a record whose fields lie apart and hold no objects."""
    if not dtype.names:
        return is_scalar(dtype)
    spans = sorted((dtype.fields[name][1], dtype[name].itemsize) for name in dtype.names)  # type: ignore[index]
    are_apart = all(offset + size <= following for (offset, size), (following, _) in pairwise(spans))
    return are_apart and all(size for _, size in spans) and not dtype.hasobject


def record_bytes(geometry: Geometry, dtype: np.dtype) -> int:
    """The size of the storage for an array of records."""
    return group_starts([*seats_of(geometry.scheme.groups, fields_of(dtype)).values()], geometry.count)[-1]


def seated(memory: np.ndarray, start: int, geometry: Geometry, seat: Seat) -> tuple[Geometry, np.ndarray]:
    """The geometry and the storage of one member of a group that begins at the byte `start`."""
    member = geometry.scheme.in_lane(seat.lane).bind((*geometry.shape, *seat.member.shape))
    first, dtype = start + seat.start, seat.member.dtype
    return member, memory[first : first + member.size * dtype.itemsize].view(dtype)


def seated_together(
    scheme: Scheme, arrays: Sequence[Any], zeros: Callable[[int, Any], Any]
) -> Iterator[tuple[Geometry, Any]]:
    """The geometry and the storage of each array of scalars, as members of the scheme's group in this order.

    Those of another shape keep their lanes, and so their compiled code, in a storage for that shape.
    """
    members = [Member(str(n), array.dtype) for n, array in enumerate(arrays)]
    group = Group(tuple(member.name for member in members), scheme.groups[0].block if scheme.groups else 0)
    seats, memories = [*seats_of([group], members).values()], {}
    for array, seat in zip(arrays, seats):
        geometry = scheme.bind(array.shape)
        if array.shape not in memories:
            memories[array.shape] = zeros(group_starts(seats, geometry.count)[-1], np.uint8)
        yield seated(memories[array.shape], 0, geometry, seat)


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


def copy_whole_elements(target: np.ndarray, source: np.ndarray) -> None:
    """Between arrays of one dtype. Records go whole, since NumPy would make a pass for each field."""
    if source.dtype.names and not source.dtype.hasobject:
        whole = np.dtype((np.void, source.itemsize))
        target, source = target.view(whole), np.asarray(source).view(whole)
    target[...] = source
