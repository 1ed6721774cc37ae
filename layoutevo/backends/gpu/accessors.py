"""How a kernel finds the elements of one argument: its accessor, and the numbers that this takes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import SharedArray
from layoutevo.backends.gpu.ptx.mapping import Move
from layoutevo.errors import InputError
from layoutevo.layout.expression import EXTENT, INDEX, Expression, evaluate, leaves, split_off_numbers
from layoutevo.layout.groups import byte_of, fields_of, group_starts, seats_of
from layoutevo.layout.scheme import Geometry, Scheme
from layoutevo.layout.strides import dense_strides, reach_of
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packed import DevicePacked
from layoutevo.packed.gpu.records import DeviceRecords
from layoutevo.packed.storage import record_bytes
from layoutevo.packed.view import View

_SKEW_HEADROOM = 3  # before it wraps, a skewed index can reach this many times the size
_DTYPES = {"int": np.int32, "unsigned": np.uint32, "long long": np.int64}


class Accessor(NamedTuple):
    """`offsets` are over `rank` indices and so many `numbers`, which all have the type `integer`.

    There is one, in elements. For packed `records`, there is one for each field, in bytes.
    The accessor of an array with `flat_shape` takes one number, which counts the elements in C order.
    """

    offsets: tuple[Any, ...]
    rank: int
    numbers: int
    integer: str
    records: np.dtype | None = None
    flat_shape: tuple[int, ...] = ()

    @classmethod
    def opaque(cls, array: Any, as_fields: bool) -> "Accessor":
        """For code that is only read. It uses each index, so that nothing inside one is optimised away."""
        names = array.dtype.names if as_fields else None
        offsets = (sum(leaves(INDEX, array.ndim)),) * len(names or [None])
        return cls(offsets, array.ndim, 0, "long long", array.dtype if names else None)


class Addressed(NamedTuple):
    accessor: Accessor
    numbers: tuple[np.integer, ...]


def addressing(array: Any, *, constant: bool) -> Addressed:
    """With `constant`, the extents are part of the code. Without, one accessor serves all extents."""
    if isinstance(array, DevicePacked):
        return _packed(array.geometry, array.window, constant)
    if isinstance(array, DeviceRecords):
        return _records(array.geometry, array.dtype, constant)
    if isinstance(array, OnDevice):
        raise InputError(
            "A kernel cannot take this view of a packed array. It takes slices and transposes, or a copy."
        )
    return plain_addressing(array, constant=constant)


def plain_addressing(array: Any, *, constant: bool) -> Addressed:
    """For a packed array, that of the plain one that it stands for."""
    strides = strides_as_plain(array)
    if any(stride % array.itemsize for stride in strides):
        raise InputError("An array's strides are not whole elements. Pass cupy.ascontiguousarray(array).")
    return _plain(array.shape, tuple(stride // array.itemsize for stride in strides), constant)


def strides_as_plain(array: Any) -> tuple[int, ...]:
    return array.plain_strides if isinstance(array, OnDevice) else array.strides


def as_dense(array: Any) -> SeenArray | None:
    """How a kernel that has only its pointer sees an array, unless the plain one has gaps."""
    seen = SeenArray(array.shape, strides_as_plain(array), array.itemsize)
    dense = dense_strides(array.shape, array.itemsize, seen.axes)
    return seen if all(dense[axis] == seen.strides[axis] for axis in seen.axes) else None


def move_of(array: Any, seen: SeenArray) -> Move:
    """From how a kernel sees a packed array to where its elements lie."""
    accessor = addressing(array, constant=True).accessor
    return Move(seen, accessor.offsets, array.storage.nbytes, accessor.integer != "int")


def shared_move(array: SharedArray, scheme: Scheme) -> Move:
    geometry, rank = scheme.bind(array.shape), len(array.shape)
    return Move(array.seen, (geometry.offset(leaves(INDEX, rank)),), geometry.size * array.itemsize)


def cuda_integer(size: int, twisted: bool = False) -> str:
    """The narrowest type that holds every offset below `size`. Signed lets the compiler fold more."""
    size *= _SKEW_HEADROOM if twisted else 1
    return "int" if size <= 1 << 31 else "unsigned" if size <= 1 << 32 else "long long"


@lru_cache(maxsize=1024)
def _plain(shape: tuple[int, ...], steps: tuple[int, ...], constant: bool) -> Addressed:
    known = [*(steps if constant else leaves(EXTENT, len(steps)))]
    for axis in [axis for axis, step in enumerate(steps) if step == 1][-1:]:
        known[axis] = 1
    offset = sum(i * step for i, step in zip(leaves(INDEX, len(shape)), known))
    before, after = reach_of(shape, steps)
    integer = cuda_integer(before + after + 1)
    return _with_numbers([offset], len(shape), steps, "long long" if before and integer != "int" else integer)


@lru_cache(maxsize=1024)
def _packed(geometry: Geometry, view: View, constant: bool) -> Addressed:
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
    return _with_numbers(
        [offset], len(view.shape), values, cuda_integer(geometry.size, bool(geometry.scheme.twist))
    )


@lru_cache(maxsize=1024)
def _records(geometry: Geometry, dtype: np.dtype, constant: bool) -> Addressed:
    rank, scheme = len(geometry.shape), geometry.scheme
    known = geometry if constant else scheme.bind(leaves(EXTENT, rank))
    element, seats = known.offset(leaves(INDEX, rank)), [*seats_of(scheme.groups, fields_of(dtype)).values()]
    starts = group_starts(seats, known.count)
    offsets = [byte_of(seat, starts[seat.group], element) for seat in seats]
    integer = cuda_integer(record_bytes(geometry, dtype), bool(scheme.twist))
    accessor, numbers = _with_numbers(offsets, rank, geometry.shape, integer)
    return Addressed(accessor._replace(records=dtype), numbers)


def _with_numbers(offsets: Sequence[Any], rank: int, values: Sequence[int], integer: str) -> Addressed:
    """`values` are those of the offsets' EXTENT leaves, which also stand for strides and a view's slices."""
    # As the operands of one expression, the offsets share their numbers. The index keeps it from being one.
    together, parts = split_off_numbers(Expression("all", *offsets, Expression(INDEX, 0)))
    numbers = np.array(evaluate(parts, {EXTENT: values}), np.int64).astype(_DTYPES[integer])
    return Addressed(Accessor(together.operands[:-1], rank, len(parts), integer), tuple(numbers))
