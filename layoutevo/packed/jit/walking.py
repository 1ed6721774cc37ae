"""Iterating over a packed array in a kernel: its rows, `.flat`, and `np.ndenumerate`."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, impl_ret_borrowed, iternext_impl, lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic
from numba.np.arrayobj import make_array_ndenumerate

from layoutevo.packed.jit.indexing import element_at, get_item
from layoutevo.packed.jit.machine_code import divide
from layoutevo.packed.jit.packed_type import ENUMERATED, FLAT, ROWS, PackedType, WalkType
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue


def start_walk(context: Any, builder: Any, kind: WalkType, array: Any) -> Any:
    walk = context.make_helper(builder, kind)
    walk.array, walk.position = array, cgutils.alloca_once_value(builder, ZERO)
    return impl_ret_borrowed(context, builder, kind, walk._getvalue())


@lower_builtin("getiter", PackedType)
def _start(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return start_walk(context, builder, signature.return_type, args[0])


@intrinsic
def enumerated(typing_context: Any, array: Any) -> Any:
    """`np.ndenumerate`."""
    present = array.type if isinstance(array, types.Optional) else array
    if isinstance(present, types.Array):  # a mixed variable is first typed as plain
        return types.NumpyNdEnumerateType(present)(present), make_array_ndenumerate
    return WalkType(present, ENUMERATED)(present), _start


def _walked(context: Any, builder: Any, kind: WalkType, value: Any) -> PackedValue:
    return PackedValue(context, builder, kind.array, context.make_helper(builder, kind, value).array)


def _unravelled(array: PackedValue, position: Any) -> list[Any]:
    """The index of an element, from its position in C order."""
    index = []
    for extent in array.shape[:0:-1]:
        position, i = divide(array.builder, position, extent)
        index.append(i)
    return [position, *index[::-1]]


@lower_builtin("iternext", WalkType)
@iternext_impl(RefType.NEW)
def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    (kind,) = signature.args
    array, counter = (
        _walked(context, builder, kind, args[0]),
        context.make_helper(builder, kind, args[0]).position,
    )
    position = builder.load(counter)
    more = builder.icmp_signed("<", position, array.shape[0] if kind.way == ROWS else array.size)
    result.set_valid(more)
    with builder.if_then(more):
        builder.store(builder.add(position, ONE), counter)
        if kind.way == ROWS:
            item = get_item(array, kind.yield_type, types.uintp, position)
        else:
            index = _unravelled(array, position)
            item = element_at(array, index)
            if kind.way == ENUMERATED:
                item = context.make_tuple(
                    builder, kind.yield_type, [cgutils.pack_array(builder, index), item]
                )
        result.yield_(item)


def _is_flat(kind: Any) -> bool:
    return isinstance(kind, WalkType) and kind.way == FLAT


@infer_global(len)
class _Length(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return types.intp(*args) if _is_flat(args[0]) or isinstance(args[0], PackedType) else None


@lower_builtin(len, PackedType)
@lower_builtin(len, WalkType)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    (kind,) = signature.args
    if _is_flat(kind):
        return _walked(context, builder, kind, args[0]).size
    return PackedValue(context, builder, kind, args[0]).shape[0]


@infer_global(operator.getitem)
class _GetFlat(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        kind, position = args
        fits = _is_flat(kind) and isinstance(position, types.Integer)
        return kind.array.element(kind, types.intp) if fits else None


@infer_global(operator.setitem)
class _SetFlat(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        kind, position, value = args
        fits = _is_flat(kind) and kind.array.plain.mutable and isinstance(position, types.Integer)
        fits = fits and self.context.can_convert(value, kind.array.dtype)
        return types.none(kind, types.intp, kind.array.dtype) if fits else None


@lower_builtin(operator.getitem, WalkType, types.Integer)
@lower_builtin(operator.setitem, WalkType, types.Integer, types.Any)
def _flat_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = _walked(context, builder, signature.args[0], args[0])
    index = _unravelled(array, args[1])
    for axis, i in enumerate(index):
        array.kind.addressing.check(array, axis, i)
    if len(args) == 2:
        return element_at(array, index)
    array.store_data(index, args[2])
    return context.get_dummy_value()
