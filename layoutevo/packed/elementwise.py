"""Ufuncs and assignments without whole twins: straight on the storage, or else slab by slab."""

from typing import Any

import numpy as np

from layoutevo.layout.strides import fastest_first, reach_of
from layoutevo.packed.copies.slabs import SlabBuffer, is_large, plain_axes, plain_strides_of, slab_keys
from layoutevo.packed.methods import have_one_storage
from layoutevo.packed.ndarray_interface import is_ordinary_operand
from layoutevo.packed.stand_ins import StandIn, plain_values
from layoutevo.packed.whole_tiles import whole_tiles_of

_EXACT_UFUNCS = {
    *(np.add, np.subtract, np.negative, np.positive, np.floor, np.ceil, np.isnan, np.isinf, np.isfinite),
    *(np.less, np.less_equal, np.equal, np.not_equal, np.greater, np.greater_equal),
    *(
        np.logical_and,
        np.logical_or,
        np.logical_not,
        np.bitwise_and,
        np.bitwise_or,
        np.bitwise_xor,
        np.invert,
    ),
}
"""These have one right answer. Others may round differently in NumPy's loops for different strides."""
_EXACT_IF_REAL = {np.multiply, np.true_divide, np.sqrt, np.square, np.absolute}


def call_elementwise(ufunc: np.ufunc, inputs: tuple[Any, ...], out: Any) -> Any:
    """`ufunc(*inputs, out=out)`, or NotImplemented where only twins are sure to give NumPy's answer."""
    operands = inputs if out is None else (*inputs, out)
    if ufunc.signature or ufunc.nout != 1 or not all(map(is_ordinary_operand, operands)):
        return NotImplemented
    arrays = [one for one in operands if _is_array(one)]
    if not arrays or not all(_is_array(one) for one in operands if isinstance(one, StandIn) or one is out):
        return NotImplemented
    largest = max(arrays, key=lambda one: one.size) if out is None else out
    if not largest.size or (out is not None and not out.flags.writeable):
        return NotImplemented
    if not (is_large(largest) or out is not None) or not _is_rounded_alike(ufunc, inputs, arrays):
        return NotImplemented
    if out is not None and _call_in_place(ufunc, inputs, out):
        return out
    if not is_large(largest) or np.broadcast_shapes(*(one.shape for one in arrays)) != largest.shape:
        return NotImplemented
    # A call on no elements finds the result's type, and raises what the whole call would.
    nothing = [np.empty(0, one.dtype) if _is_array(one) else one for one in operands]
    dtype = ufunc(*nothing).dtype
    if dtype.kind not in "biufc":
        return NotImplemented
    if out is None:
        out = _new_result(arrays, dtype)
        if _call_in_place(ufunc, inputs, out):
            return out
    _call_by_slabs(ufunc, inputs, out)
    return out


def _is_array(value: Any) -> bool:
    return isinstance(value, StandIn | np.ndarray) and value.shape != ()


def _is_complex(value: Any) -> bool:
    return value.dtype.kind == "c" if hasattr(value, "dtype") else isinstance(value, complex)


def _dense_axis(array: Any, strides: tuple[int, ...]) -> int | None:
    """The axis along which the elements follow each other without a gap."""
    axes = fastest_first(array.shape, strides)
    return axes[0] if axes and strides[axes[0]] == array.itemsize else None


def _is_exact(function: Any, inputs: tuple[Any, ...]) -> bool:
    if function in _EXACT_IF_REAL:
        return not any(map(_is_complex, inputs))
    return function in _EXACT_UFUNCS or function is _copy_into


def _fastest_axis(array: Any, strides: tuple[int, ...]) -> int | None:
    return next(iter(fastest_first(array.shape, strides)), None)


def _is_rounded_alike(ufunc: np.ufunc, inputs: tuple[Any, ...], arrays: list[Any]) -> bool:
    """Whether strides do not matter to this call, or it gets NumPy's loop for adjacent elements."""
    if _is_exact(ufunc, inputs):
        return True
    forms = {(one.shape, _dense_axis(one, plain_strides_of(one))) for one in arrays}
    return len(forms) == 1 and forms.pop()[1] is not None


def _call_in_place(function: Any, inputs: tuple[Any, ...], out: Any) -> bool:
    """Call a ufunc on the storage itself, if NumPy can walk all of it along its memory. Else give False."""
    arrays = [one for one in (*inputs, out) if _is_array(one)]
    if all(not isinstance(one, StandIn) or one._in_place is not None for one in arrays):
        walked_axis = _fastest_axis if _is_exact(function, inputs) else _dense_axis
        forms = {(one.shape, walked_axis(one, one.strides)) for one in arrays if one.size >= out.size}
        if len(forms) > 1 or forms.pop()[1] is None:
            return False
        function(*map(_storage_of, inputs), out=_storage_of(out))
        return True
    if (target := whole_tiles_of(out)) is None:
        return False
    sources = []
    for one in inputs:
        if _is_array(one):
            tiles = (
                target if is_same_view(one, out) else None if may_overlap(one, out) else whole_tiles_of(one)
            )
            if tiles is None or tiles.pattern != target.pattern:
                return False
            one = tiles.values
        sources.append(one)
    function(*sources, out=target.values)
    for key in target.edges:
        function(*(one[key] if _is_array(one) else one for one in inputs), out=out[key])
    return True


def _storage_of(operand: Any) -> Any:
    if not isinstance(operand, StandIn):
        return operand
    return operand.storage if operand._in_place is None else operand._in_place  # type: ignore[attr-defined]


def _new_result(arrays: list[Any], dtype: np.dtype) -> np.ndarray:
    """An array in the memory order that NumPy chooses for a result of these."""
    models = [one._blank_twin() if isinstance(one, StandIn) else one for one in arrays]
    return np.nditer([*models, None], op_dtypes=[*(one.dtype for one in models), dtype]).operands[-1]


def may_overlap(first: Any, second: Any) -> bool:
    if isinstance(first, StandIn) and isinstance(second, StandIn) and not have_one_storage(first, second):
        return False
    return np.may_share_memory(_storage_of(first), _storage_of(second))


def is_same_view(first: Any, second: Any) -> bool:
    packed = isinstance(first, StandIn) and isinstance(second, StandIn)
    return first is second or (
        packed and first.dtype == second.dtype and first._footprint() == second._footprint()
    )


def _call_by_slabs(ufunc: np.ufunc, inputs: tuple[Any, ...], out: Any) -> None:
    def reader(operand: Any) -> Any:
        if not _is_array(operand):
            return operand.copy() if type(operand) is np.ndarray else operand
        if may_overlap(operand, out) and not is_same_view(operand, out):
            operand = operand._twin() if isinstance(operand, StandIn) else operand.copy("K")
        if operand.shape != out.shape:
            operand = np.broadcast_to(plain_values(operand), out.shape)
        return SlabBuffer(operand)

    readers = {id(one): reader(one) for one in inputs}
    writer = readers.get(id(out)) or SlabBuffer(out)
    itemsize = max(one.itemsize for one in (*inputs, out) if _is_array(one))
    for key in slab_keys(out.shape, plain_axes(out), itemsize):
        slabs = {n: one.read(key) if isinstance(one, SlabBuffer) else one for n, one in readers.items()}
        given, part = (slabs[id(one)] for one in inputs), out[key]
        if isinstance(part, StandIn):
            part._store(ufunc(*given, out=writer.blank(part)))
        else:
            ufunc(*given, out=part)


def assign_packed(target: Any, source: Any) -> bool:
    """`target[...] = source` for two packed arrays. False, with nothing done, where a twin serves as well."""
    if is_same_view(target, source):  # how `A[1:] += 1` ends
        return True
    if target.ndim == source.ndim == 1 and may_overlap(target, source):
        return _assign_as_numpy_does(target, source)
    if target.shape != source.shape:
        return False
    if _call_in_place(_copy_into, (source,), target):
        return True
    if is_large(target) and target.dtype == source.dtype and not may_overlap(target, source):
        buffer = SlabBuffer(source)
        for key in slab_keys(source.shape, plain_axes(source), source.itemsize):
            target[key]._store(buffer.read(key))
        return True
    return False


def _copy_into(source: Any, out: Any) -> None:
    out[...] = source


def _assign_as_numpy_does(target: Any, source: Any) -> bool:
    """Between overlapping arrays of one axis NumPy makes no copy, and may read what it has just written.

    So the outcome of `A[2, :] = A[:, 5]` depends on where the two lie in the plain array.
    """
    pair = target, source
    firsts = [one._plain_offset() for one in pair]
    if None in firsts or target.plain_strides == source.plain_strides or not (target.size and source.size):
        return False
    reaches = [reach_of(one.shape, one.plain_strides) for one in pair]
    lowest = min(first - before for first, (before, _) in zip(firsts, reaches))
    end = max(first + after + one.itemsize for one, first, (_, after) in zip(pair, firsts, reaches))
    memory = np.empty(end - lowest, np.uint8)
    written, read = (
        np.ndarray(one.shape, one.dtype, memory, first - lowest, one.plain_strides)
        for one, first in zip(pair, firsts)
    )
    source.unpack_into(read)
    written[...] = read
    target._store(written)
    return True
