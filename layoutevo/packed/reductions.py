"""The commonest reductions without a whole twin. They give NumPy's bits, or NotImplemented."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from layoutevo.packed.copies.slabs import (
    SlabBuffer,
    even_slices,
    flat_pieces,
    is_large,
    plain_axes,
    slab_elements,
    slab_keys,
)
from layoutevo.packed.whole_tiles import whole_tiles_of

QUICK_REDUCTIONS = ("sum", "mean", "max", "min", "any", "all", "argmax", "argmin")
_PAIRWISE_BLOCK, _PAIRWISE_UNROLL = 128, 8
"""NumPy sums up to a block directly. It halves anything longer, at a multiple of its unrolling."""
_PIECES_IN_SLAB = 4
"""What is left of a slab after its last whole piece is copied once more, so pieces are a small part of it."""


def reduce_quickly(name: str, array: Any, axis: Any) -> Any:
    """`array.name(axis)`, for a name in `QUICK_REDUCTIONS`."""
    if not array.size or array.dtype.kind not in "biuf" or array.dtype == np.float16:
        return NotImplemented
    is_float = array.dtype.kind == "f"
    if axis is None and (name in ("any", "all") or (name in ("sum", "max", "min") and not is_float)):
        return _in_any_order(array, getattr(np.ndarray, name))
    if axis is None and name in ("max", "min"):
        return _extreme_float(array, name)
    if not is_large(array):
        return NotImplemented
    if axis is None and name in ("argmax", "argmin"):
        return _place_of_extreme(array, name)
    if array.plain_order == "A" or array._misalignment():
        return NotImplemented
    if axis is None:
        total = _pairwise_sum(array.transpose(plain_axes(array))) if is_float else NotImplemented
        count = array.size
    elif type(axis) is int and -array.ndim <= axis < array.ndim and min(array.shape) > 1 < array.ndim:
        total = _along_axis(array, "sum" if name == "mean" and is_float else name, axis % array.ndim)
        count = array.shape[axis]
    else:
        return NotImplemented
    if name == "mean" and is_float and total is not NotImplemented:
        return (total / np.intp(count)).astype(array.dtype)
    return total


def _in_any_order(array: Any, reduce: Callable[[np.ndarray], Any]) -> Any:
    """A reduction whose result does not depend on the order of the elements."""

    def join(results: list[Any]) -> Any:
        return reduce(np.array(results))

    if array._in_place is not None:
        return reduce(array._in_place)
    if tiles := whole_tiles_of(array):
        return join([reduce(tiles.values), *(reduce(array[key].unpack()) for key in tiles.edges)])
    buffer = SlabBuffer(array)
    keys = slab_keys(array.shape, plain_axes(array), array.itemsize)
    return join([reduce(buffer.read(key)) for key in keys])


def _extreme_float(array: Any, name: str) -> Any:
    """The order decides only which NaN is found, and which of 0.0 and -0.0."""
    extreme = _in_any_order(array, getattr(np.ndarray, name))
    if extreme == 0:
        # As an integer, -0.0 is the least of all.
        integers = np.iinfo(f"i{array.itemsize}")
        least = _in_any_order(array, lambda part: part.view(integers.dtype).min())
        return NotImplemented if least == integers.min else extreme
    return NotImplemented if np.isnan(extreme) else extreme


def _place_of_extreme(array: Any, name: str) -> Any:
    places, values, skipped = [], [], 0
    lengths = [part.stop - part.start for part in even_slices(array.size, _piece_elements(array))]
    for piece in flat_pieces(array, lengths):
        place = getattr(piece, name)()
        places.append(skipped + place)
        values.append(piece[place])
        skipped += len(piece)
    return places[getattr(np.array(values), name)()]


def _piece_elements(array: Any) -> int:
    return max(slab_elements(array.itemsize) // _PIECES_IN_SLAB, _PAIRWISE_BLOCK)


def _by_halves(length: int, longest: int, sum_of_piece: Callable[[int], Any]) -> Any:
    if length <= longest:
        return sum_of_piece(length)
    half = length // 2 // _PAIRWISE_UNROLL * _PAIRWISE_UNROLL
    return _by_halves(half, longest, sum_of_piece) + _by_halves(length - half, longest, sum_of_piece)


def _sum_in_pieces(size: int, longest: int, pieces_of: Callable[[list[int]], Iterator[np.ndarray]]) -> Any:
    pieces = pieces_of(_by_halves(size, longest, lambda length: [length]))
    return _by_halves(size, longest, lambda _: next(pieces).sum())


@cache
def _numpy_sums_by_halves(buffer_size: int) -> bool:
    """NumPy does not promise its order of summation, so we try it: on more than its buffer holds."""
    values = np.random.default_rng(0).standard_normal((8, 4 * buffer_size + 77), np.float32)
    return all(
        row.sum()
        == _sum_in_pieces(len(row), _PAIRWISE_BLOCK, lambda lengths: iter(np.split(row, np.cumsum(lengths))))  # noqa: B023
        for row in values
    )


def _pairwise_sum(array: Any) -> Any:
    """The sum of an array whose plain form is in C order."""
    if not _numpy_sums_by_halves(np.getbufsize()):
        return NotImplemented
    total = _sum_in_pieces(array.size, _piece_elements(array), lambda lengths: flat_pieces(array, lengths))
    return NotImplemented if np.isnan(total) else total  # which of two NaNs survives is the compiler's choice


def _along_axis(array: Any, name: str, axis: int) -> Any:
    """A reduction along one axis of an array whose plain form is in C or F order."""
    axes = plain_axes(array)
    slowest, buffer = axes[0], SlabBuffer(array)
    rows = max(slab_elements(array.itemsize) * array.shape[slowest] // array.size, 2)
    cuts = even_slices(array.shape[slowest], 1 << rows.bit_length() - 1)
    if axis != slowest:
        if name in ("argmax", "argmin") and slowest != 0:
            return NotImplemented  # their results are always in C order
        parts = [getattr(buffer.read((slice(None),) * slowest + (cut,)), name)(axis) for cut in cuts]
        return np.concatenate(parts, slowest - (axis < slowest))
    if name not in ("sum", "max", "min") or (name == "sum" and array.dtype.kind != "f"):
        return NotImplemented
    # NumPy takes in one row after the other, so the result so far can be the first row of the next slab.
    ordered = array.transpose(axes)
    memory = np.empty((rows + 2, *ordered.shape[1:]), array.dtype)
    for cut in cuts:
        end = 1 + cut.stop - cut.start
        ordered[cut].unpack_into(memory[1:end])
        memory[0] = result = getattr(memory[(cut.start == 0) : end], name)(0)
    return result if slowest == 0 else result.T
