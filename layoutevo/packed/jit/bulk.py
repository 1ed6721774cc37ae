"""Whole-array steps on packed arrays in compiled code: plain stand-ins, assignment and ufunc outputs."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic
from numba.np import npyimpl
from numba.np.arrayobj import _empty_nd_impl
from numba.np.ufunc.dufunc import DUFunc, make_dufunc_kernel

from layoutevo.packed.jit.fields import loaded_record, opened
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import PackedType, RecordType, packed_in, plain_type
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue
from layoutevo.packed.jit.runs import copy_by_runs


def _is_contiguous(kind: PackedType) -> bool:
    known = kind.known
    return kind.ndim == 1 and known.unit[0] and kind.addressing.is_adjacent(known.along[0])


def _strided_type(kind: PackedType) -> types.Array:
    contiguous = "F" if kind.plain.layout == "F" else "C"
    return kind.plain.copy(layout=contiguous if _is_contiguous(kind) else "A")


def _type_for_c_order(kind: PackedType | RecordType) -> Any:
    if isinstance(kind, RecordType):
        return kind.plain
    can_share = kind.addressing.is_strided or _is_contiguous(kind)
    return _strided_type(kind) if can_share else kind.plain.copy(layout="C")


def _converter(result_type: Callable[[PackedType], Any], convert: Callable[[PackedValue, Any], Any]) -> Any:
    """An intrinsic that converts each packed array in its argument, those inside tuples too."""

    def converted(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if not packed_in(kind):
            return impl_ret_borrowed(context, builder, kind, value)
        if isinstance(kind, types.Optional):
            return converted(context, builder, kind.type, context.cast(builder, value, kind, kind.type))
        if isinstance(kind, types.BaseTuple):
            parts = zip(kind, cgutils.unpack_tuple(builder, value))
            items = [converted(context, builder, *part) for part in parts]
            return context.make_tuple(builder, plain_type(kind, result_type), items)
        if isinstance(kind, RecordType):
            return loaded_record(*opened(context, builder, kind, value))
        return convert(PackedValue(context, builder, kind, value), result_type(kind))

    @intrinsic
    def converter(typing_context: Any, kind: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return converted(context, builder, signature.args[0], args[0])

        return plain_type(kind, result_type)(kind), generate

    return converter


def _shared(array: PackedValue, plain: types.Array) -> Any:
    return impl_ret_borrowed(array.context, array.builder, plain, array.as_strided(plain))


def _shared_or_copied(array: PackedValue, plain: types.Array) -> Any:
    context, builder = array.context, array.builder
    if _is_contiguous(array.kind) or (plain.layout == "A" and array.kind.addressing.is_strided):
        return _shared(array, plain)
    dense = plain.copy(layout="F" if plain.layout == "F" else "C", readonly=False)
    values = _empty_nd_impl(context, builder, dense, array.shape)._getvalue()
    output = _operand(context, builder, dense, values)
    by_element = partial(each_element, [output], [array], lambda value: [value], dense.layout)
    copy_by_runs(array, output, by_element, storing=False)
    return values


def _outlined(array: PackedValue, plain: types.Array) -> Any:
    outline = array.plain_array(plain, array.data, [ZERO] * plain.ndim)
    return impl_ret_borrowed(array.context, array.builder, plain, outline)


strided_view = _converter(_strided_type, _shared)
"""For strided addressing: the same memory as a numba array, which visits its elements in C order."""
plain_stand_in = _converter(lambda kind: kind.plain, _shared_or_copied)
"""The values in an array of exactly the plain type. It is a copy unless the memory fits that type."""
in_c_order = _converter(_type_for_c_order, _shared_or_copied)
"""For code that reads in C order whatever the type: the same memory if it can be, or a copy in that order."""
plain_outline = _converter(lambda kind: kind.plain, _outlined)
"""Only the shape and the type, for the `_like` functions."""


def _operand(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """A number or an array of either kind, with `load_data` and, for an array, `shape` and `store_data`."""
    if isinstance(kind, types.Optional):
        return _operand(context, builder, kind.type, context.cast(builder, value, kind, kind.type))
    if isinstance(kind, PackedType):
        return PackedValue(context, builder, kind, value)
    if isinstance(kind, types.Record):
        return npyimpl._ScalarHelper(context, builder, value, kind)
    return npyimpl._prepare_argument(context, builder, value, kind)


def _element_type(operand: Any) -> Any:
    return operand.kind.dtype if isinstance(operand, PackedValue) else operand.base_type


def _is_alike(first: Any, second: Any) -> bool:
    return (first.dtype, first.ndim) == (second.dtype, second.ndim)


def each_element(outputs: Sequence[Any], inputs: Sequence[Any], compute: Any, order: str = "C") -> None:
    """Store `compute(*inputs)` in the outputs, element by element. Inputs are broadcast."""
    builder = outputs[0].builder
    with cgutils.loop_nest(builder, outputs[0].shape, I64, order) as index:
        values = []
        for operand in inputs:
            shape = getattr(operand, "shape", ())
            own = zip([*[ZERO] * len(shape), *index][len(index) :], shape)
            values.append(
                operand.load_data([builder.select(builder.icmp_signed(">", n, ONE), i, ZERO) for i, n in own])
            )
        for output, value in zip(outputs, compute(*values)):
            output.store_data(index, value)


@intrinsic
def assign_all(typing_context: Any, target: Any, source: Any) -> Any:
    """`target[...] = source`, for a number or an array that does not overlap the target."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        output, values = (_operand(context, builder, *pair) for pair in zip(signature.args, args))
        shape = getattr(values, "shape", ())
        wanted = [*[ONE] * len(shape), *output.shape][len(output.shape) :]
        fits = [
            builder.or_(builder.icmp_signed("==", given, ONE), builder.icmp_signed("==", given, needed))
            for given, needed in zip(shape, wanted)
        ]
        with cgutils.if_unlikely(builder, builder.not_(reduce(builder.and_, fits, cgutils.true_bit))):
            context.call_conv.return_user_exc(builder, ValueError, ("cannot assign slice of another shape",))
        kinds = _element_type(values), _element_type(output)
        by_element = partial(
            each_element, [output], [values], lambda one: [context.cast(builder, one, *kinds)]
        )
        if isinstance(target, PackedType) and isinstance(source, types.Array) and _is_alike(target, source):
            copy_by_runs(output, values, by_element, storing=True)
        else:
            by_element()
        return context.get_dummy_value()

    return types.none(target, source), generate


@intrinsic
def apply_ufunc(typing_context: Any, function: Any, operands: Any) -> Any:
    """A ufunc on a tuple of its inputs and outputs, straight through their layouts.

    Elements are visited in the order that numba takes for the plain arrays, which matters where they overlap.
    """
    ufunc = function.typing_key

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        given = [
            _operand(context, builder, *pair)
            for pair in zip(operands, cgutils.unpack_tuple(builder, args[1]))
        ]
        inputs, outputs = given[: ufunc.nin], given[ufunc.nin :]
        loop = npyimpl._ufunc_loop_sig([*map(_element_type, outputs)], [*map(_element_type, inputs)])
        kernel_of = make_dufunc_kernel if isinstance(ufunc, DUFunc) else npyimpl._ufunc_db_function
        kernel = kernel_of(ufunc)(context, builder, loop)
        layouts = [getattr(plain_type(kind), "layout", "") for kind in operands.types[: ufunc.nin]]
        each_element(
            outputs,
            inputs,
            lambda *values: npyimpl._unpack_output_values(ufunc, builder, kernel.generate(*values)),
            "F" if layouts.count("F") > layouts.count("C") else "C",
        )
        return context.get_dummy_value()

    return types.none(function, operands), generate
