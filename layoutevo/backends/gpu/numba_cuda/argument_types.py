"""The arguments of a numba.cuda kernel: their places, their types, and the parameters that they become."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from layoutevo.backends.gpu.accessors import strides_as_plain
from layoutevo.errors import InputError, brief
from layoutevo.layout.strides import order_of
from layoutevo.packed.base import PackedArray
from layoutevo.packed.containers import leaves_of, with_leaves
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import as_cupy

Passer = Callable[[Any], Sequence[Any]]
"""Gives the parameters for an argument."""
DATA_PARAMETER = 4
"""An array becomes two unused pointers, its size, its itemsize, this pointer, its shape and its strides."""


@cache
def numba_cuda() -> Any:
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 cannot compile without it, and NumPy 2.5 has none
        np.row_stack = np.vstack  # type: ignore[attr-defined]
    from numba import cuda

    if getattr(cuda, "implementation", "") != "NVIDIA":
        raise InputError("The numba.cuda that is built into numba is not supported. Install numba-cuda.")
    return cuda


@cache
def numba_part(name: str) -> Any:
    """A module of numba-cuda, such as `core.errors`."""
    numba_cuda()
    return import_module(f"numba.cuda.{name}")


def by_place(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """The arguments, with each tuple taken apart into places such as `pair[0]`."""
    return dict(leaves_of(dict(zip(names, values))))


def put_together(names: Iterable[str], like: Iterable[Any], places: Mapping[str, Any]) -> tuple[Any, ...]:
    """The reverse of `by_place`, for arguments that were `like` these. A place that is left out has None."""
    return tuple(with_leaves(dict(zip(names, like)), lambda place, _: places.get(place)).values())


def types_by_place(names: Iterable[str], kinds: Iterable[Any]) -> dict[str, Any]:
    """`by_place` for the types of the arguments."""
    found: dict[str, Any] = {}
    for name, kind in zip(names, kinds):
        if isinstance(kind, numba_part("types").BaseTuple):
            fields = [f"{name}.{field}" for field in getattr(kind, "fields", ())]
            found |= types_by_place(fields or [f"{name}[{n}]" for n in range(len(kind))], kind)
        else:
            found[name] = kind
    return found


def as_numba(value: Any) -> Any:
    """numba launches faster on its own arrays, and gets no fields with those of CuPy."""
    if not is_on_device(value):
        return value
    array = numba_cuda().as_cuda_array(value)
    array.dtype = value.dtype
    return array


def type_of(value: Any) -> Any:
    """What numba takes a value for. A packed array counts as the plain one that it stands for."""
    if isinstance(value, tuple):
        return numba_part("types").BaseTuple.from_types([*map(type_of, value)], type(value))
    if isinstance(value, np.ndarray) or is_on_device(value):
        order = order_of(value.shape, strides_as_plain(value), value.dtype.itemsize)
        return _array_type(value.dtype, value.dtype.isalignedstruct, len(value.shape), order)
    try:
        return numba_part("typing.typeof").typeof(value)
    except ValueError:
        raise InputError(
            f"A numba.cuda kernel cannot take {brief(value)}. Pass arrays and numbers."
        ) from None


@lru_cache(maxsize=256)
def _array_type(dtype: np.dtype, is_aligned: bool, rank: int, order: str) -> Any:
    """Two dtypes that differ only in being aligned are equal, so the cache must be told."""
    return numba_part("types").Array(numba_part("np.numpy_support").from_dtype(dtype), rank, order)


def with_any_strides(kind: Any) -> Any:
    """A type whose arrays are told their strides."""
    return _with_arrays(kind, lambda array: array.copy(layout="A"))


def with_aligned_records(kind: Any) -> Any:
    """numba reads a record byte by byte unless its dtype says that it is aligned, even where it is."""

    def aligned(array: Any) -> Any:
        if not isinstance(array.dtype, numba_part("types").Record):
            return array
        dtype = array.dtype.dtype
        candidate = np.dtype([(name, dtype[name]) for name in dtype.names], align=True)
        return _array_type(candidate, True, array.ndim, array.layout) if candidate == dtype else array

    return _with_arrays(kind, aligned)


def _with_arrays(kind: Any, change: Any) -> Any:
    types = numba_part("types")
    if isinstance(kind, types.BaseTuple):
        parts = [_with_arrays(part, change) for part in kind]
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))
    return change(kind) if isinstance(kind, types.Array) else kind


def parameter_count(place: str, kind: Any) -> int:
    types = numba_part("types")
    if isinstance(kind, types.Array):
        return DATA_PARAMETER + 1 + 2 * kind.ndim
    scalars = types.Number | types.Boolean | types.NPDatetime | types.NPTimedelta | types.EnumMember
    if not isinstance(kind, scalars | types.Record):
        raise InputError(f"The argument {place} is a {kind}, which cannot be tuned. Pass arrays and numbers.")
    return 2 if isinstance(kind, types.Complex) else 1


def array_passer(like: Any, first: int, strides: Sequence[int]) -> Passer:
    """For arrays of this shape and kind, whose element 0 is `first` bytes into their memory."""
    before, after = (
        (*map(np.int64, (0, 0, like.size, like.itemsize)),),
        (*map(np.int64, (*like.shape, *strides)),),
    )
    if isinstance(like, PackedArray):
        return lambda array: (*before, array.storage.data.ptr + first, *after)
    return lambda array: (*before, array.data.ptr + first, *after)


def scalar_passer(kind: Any) -> Passer:
    types = numba_part("types")
    if isinstance(kind, types.Record):
        return lambda value: [as_cupy(np.array([value]))]
    if isinstance(kind, types.EnumMember):
        inner = scalar_passer(kind.dtype)
        return lambda value: inner(value.value)
    if isinstance(kind, types.NPDatetime | types.NPTimedelta):
        return lambda value: [value.view(np.int64)]
    if isinstance(kind, types.Complex):
        real = np.dtype(str(kind.underlying_float)).type
        return lambda value: (real(value.real), real(value.imag))
    scalar = np.dtype(str(kind)).type
    return lambda value: [scalar(value)]
