"""What a kernel calls in place of a NumPy operation that reads or writes part of a packed array."""

from itertools import product
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic, overload, register_jitable

from layoutevo.packed.jit.bulk import assign_all, plain_stand_in
from layoutevo.packed.jit.indexing import is_basic
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue


@register_jitable
def _positions(shape: tuple[int, ...], index: Any) -> np.ndarray:
    """The place in C order of each element that an index picks. numba's own indexing works it out."""
    still = shape
    for axis in range(len(shape)):
        still = tuple_setitem(still, axis, 0)
    for axis in range(len(shape)):
        counts = np.arange(shape[axis])
        picked = np.lib.stride_tricks.as_strided(counts, shape, tuple_setitem(still, axis, counts.itemsize))[
            index
        ]
        if axis == 0:
            positions = picked
        else:
            for n in range(picked.size):
                positions.flat[n] = positions.flat[n] * shape[axis] + picked.flat[n]
    return positions


@register_jitable
def get_picked(array: Any, index: Any) -> np.ndarray:
    """`array[index]` for a mask or arrays of indices."""
    positions = _positions(array.shape, index)
    values = np.empty(positions.shape, array.dtype)
    for n in range(positions.size):
        values.flat[n] = plain_stand_in(array.flat[positions.flat[n]])
    return values


def set_part(array: Any, index: Any, value: Any) -> None:
    """`array[index] = value` for more than one element. A packed `value` has been copied out already."""
    raise NotImplementedError("This runs only inside a kernel.")


@overload(set_part, strict=False)
def _set_part(array: Any, index: Any, value: Any) -> Any:
    if isinstance(array, types.Optional) or isinstance(value, types.Optional):
        return None  # numba then asks again, for what they hold
    is_sequence = isinstance(value, types.Sequence) and not isinstance(value, types.Array)
    may_overlap = isinstance(value, types.Array) and (isinstance(array, types.Array) or array.known.mixed)

    def listed(array: Any, index: Any, value: Any) -> None:
        if len(value) != len(array[index]):  # unlike an array, it is not broadcast
            raise ValueError("cannot assign slice from input of different size")
        set_part(array, index, np.array([item for item in value]))  # noqa: C416

    def sliced(array: Any, index: Any, value: Any) -> None:
        assign_all(array[index], value)

    def copied(array: Any, index: Any, value: Any) -> None:
        assign_all(array[index], value.copy())

    def picked(array: Any, index: Any, value: Any) -> None:
        positions = _positions(array.shape, index)
        values = np.empty(positions.shape, array.dtype)
        assign_all(values, value)
        for n in range(positions.size):
            array.flat[positions.flat[n]] = values.flat[n]

    return listed if is_sequence else picked if not is_basic(index) else copied if may_overlap else sliced


@register_jitable
def fill_packed(array: Any, value: Any) -> None:
    array[:] = plain_stand_in(value)


@intrinsic
def _permuted(typing_context: Any, array: Any, axes: Any) -> Any:
    nothing_known = {"along": (None,) * array.ndim, "unit": (all(array.known.unit),) * array.ndim}
    result = array.changed(plain=array.plain.copy(layout="A"), **nothing_known)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = PackedValue(context, builder, array, args[0])
        order = [
            (axis, ONE, whole.pick(whole.shape, axis)) for axis in cgutils.unpack_tuple(builder, args[1])
        ]
        view = whole.viewed(result, [ZERO] * array.ndim, order)
        return impl_ret_borrowed(context, builder, result, view.value())

    return result(array, types.UniTuple(types.intp, array.ndim)), generate


def transposed(array: Any, *axes: Any) -> Any:
    raise NotImplementedError("This runs only inside a kernel.")


@overload(transposed, strict=False)
def _transposed(array: Any, *axes: Any) -> Any:
    if isinstance(array, types.Optional):
        return None
    if not axes or isinstance(axes[0], types.NoneType):
        return lambda array, *axes: array.T
    if isinstance(
        array, types.Array
    ):  # a variable is typed as plain until a packed array is seen to reach it
        return lambda array, *axes: array.transpose(*axes)
    if isinstance(axes[0], types.Integer):
        return lambda array, *axes: _checked_transpose(array, axes)
    return lambda array, *axes: _checked_transpose(array, axes[0])


@register_jitable
def _checked_transpose(array: Any, axes: tuple[int, ...]) -> Any:
    order, seen = array.shape, 0
    for n in range(min(len(axes), array.ndim)):
        order = tuple_setitem(order, n, axes[n] + array.ndim * (axes[n] < 0))
        seen |= 1 << order[n] if 0 <= order[n] < array.ndim else 0
    if seen != (1 << array.ndim) - 1 or len(axes) != array.ndim:
        raise ValueError("The axes of a transpose must name each axis once.")
    return _permuted(array, order)


@register_jitable
def unchanged(array: Any) -> Any:
    return array


@register_jitable
def flipped_up_down(array: Any) -> Any:
    return array[::-1]


@register_jitable
def flipped_left_right(array: Any) -> Any:
    return array[:, ::-1]


@intrinsic
def span_of_storage(typing_context: Any, kind: Any) -> Any:
    """For the guard of rewritten loops. It starts with the storage, so that all views of one overlap."""
    if kind.known.mixed:
        raise kind.addressing.refusal("Running in lanes")
    result = types.Tuple((types.intp, types.intp, types.boolean))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = PackedValue(context, builder, kind, args[0])
        low = high = builder.ptrtoint(array.data, ONE.type)
        for corner in product(*((ZERO, builder.sub(extent, ONE)) for extent in array.shape)):
            address = builder.ptrtoint(array.pointer(corner), ONE.type)
            high = builder.select(builder.icmp_signed(">", address, high), address, high)
        return context.make_tuple(builder, result, [low, builder.add(high, array.itemsize), cgutils.true_bit])

    return result(kind), generate
