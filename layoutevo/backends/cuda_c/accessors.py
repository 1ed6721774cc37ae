"""How a kernel finds the elements of one argument: its accessor, and the numbers that this takes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutevo.device.methods import OnDevice
from layoutevo.device.packed import DevicePacked
from layoutevo.errors import InputError
from layoutevo.layout.source import cuda_integer
from layoutevo.runtime.expression import EXTENT, INDEX, evaluate, leaves, split_off_numbers
from layoutevo.runtime.scheme import Geometry
from layoutevo.runtime.strides import reach_of
from layoutevo.runtime.view import View

_DTYPES = {"int": np.int32, "unsigned": np.uint32, "long long": np.int64}


class Accessor(NamedTuple):
    """`offset` is over `rank` indices and so many `numbers`, which all have the type `integer`."""

    offset: Any
    rank: int
    numbers: int
    integer: str

    @classmethod
    def opaque(cls, rank: int) -> "Accessor":
        """For code that is only read. It uses each index, so that nothing inside one is optimised away."""
        return cls(sum(leaves(INDEX, rank)), rank, 0, "long long")


class Addressing(NamedTuple):
    accessor: Accessor
    numbers: tuple[np.integer, ...]


def addressing(array: Any, *, constant: bool) -> Addressing:
    """With `constant`, the extents are part of the code. Without, one accessor serves all extents."""
    if isinstance(array, DevicePacked):
        return _packed(array.geometry, array.window, constant)
    if isinstance(array, OnDevice):
        raise InputError(
            "A kernel cannot take this view of a packed array. It takes slices and transposes, or a copy."
        )
    if any(stride % array.itemsize for stride in array.strides):
        raise InputError("An array's strides are not whole elements. Pass cupy.ascontiguousarray(array).")
    return _plain(array.shape, tuple(stride // array.itemsize for stride in array.strides), constant)


@lru_cache(maxsize=1024)
def _plain(shape: tuple[int, ...], steps: tuple[int, ...], constant: bool) -> Addressing:
    known = [*(steps if constant else leaves(EXTENT, len(steps)))]
    for axis in [axis for axis, step in enumerate(steps) if step == 1][-1:]:
        known[axis] = 1
    offset = sum(i * step for i, step in zip(leaves(INDEX, len(shape)), known))
    before, after = reach_of(shape, steps)
    integer = cuda_integer(before + after + 1)
    return _with_numbers(offset, len(shape), steps, "long long" if before and integer != "int" else integer)


@lru_cache(maxsize=1024)
def _packed(geometry: Geometry, view: View, constant: bool) -> Addressing:
    rank, values = len(geometry.shape), (*geometry.shape, *view.start, *view.step)
    known = values if constant else leaves(EXTENT, len(values))
    index: Any = leaves(INDEX, len(view.shape))
    if view != View.whole(geometry.shape):
        starts, moves = known[rank : 2 * rank], [*zip(view.along, index, known[2 * rank :])]
        index = [
            start + sum(i * step for along, i, step in moves if along == axis)
            for axis, start in enumerate(starts)
        ]
    offset = geometry.scheme.bind(known[:rank]).offset(index)
    return _with_numbers(offset, len(view.shape), values, cuda_integer(geometry.size))


def _with_numbers(offset: Any, rank: int, values: Sequence[int], integer: str) -> Addressing:
    """`values` are those of the offset's EXTENT leaves, which also stand for strides and a view's slices."""
    offset, parts = split_off_numbers(offset)
    numbers = np.array(evaluate(parts, {EXTENT: values}), np.int64).astype(_DTYPES[integer])
    return Addressing(Accessor(offset, rank, len(parts), integer), tuple(numbers))
