"""Elements and slices of a packed array in a kernel. Both go straight through the layout."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_builtin
from numba.core.typing.arraydecl import get_array_index_type
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython import slicing
from numba.np.arrayobj import fix_integer_index, normalize_indices

from layoutevo.packed.jit.fields import record_at
from layoutevo.packed.jit.packed_type import PackedType, packed_in, plain_type
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue

_BASIC_INDEX = types.Integer | types.SliceType | types.EllipsisType | types.NoneType


def _index_parts(index: Any) -> list[Any]:
    """An array of integers with no axes counts as one integer."""
    parts = [*index] if isinstance(index, types.BaseTuple) else [index]
    return [part.dtype if isinstance(part, types.Array) and not part.ndim else part for part in parts]


def is_basic(index: Any) -> bool:
    """Whether an index gives an element or a view, as against a mask or an array of indices."""
    return all(isinstance(part, _BASIC_INDEX) for part in _index_parts(index))


def changes_axes(index: Any) -> bool:
    """Whether the axes that it selects may differ from the array's own."""
    return not all(isinstance(part, types.SliceType | types.EllipsisType) for part in _index_parts(index))


def _by_axis(kind: PackedType, index: Any) -> list[tuple[int | None, int | None]]:
    """(axis, position in the index) in the order of the result.

    A new axis lacks one, a whole axis the other.
    """
    parts, pairs = _index_parts(index), list[tuple[int | None, int | None]]()
    skipped = kind.ndim - sum(isinstance(part, types.Integer | types.SliceType) for part in parts)
    axes = iter(range(kind.ndim))
    for position, part in enumerate(parts):
        if isinstance(part, types.EllipsisType):
            pairs += [(next(axes), None) for _ in range(skipped)]
        else:
            pairs.append((None if isinstance(part, types.NoneType) else next(axes), position))
    return [*pairs, *((axis, None) for axis in axes)]


def indexed_type(kind: PackedType, index: Any) -> Any:
    """The type of `array[index]` for a basic index."""
    plain = get_array_index_type(kind.plain, index).result
    if not isinstance(plain, types.Array):
        return kind.element
    parts, along, unit = _index_parts(index), [], []
    for axis, position in _by_axis(kind, index):
        part = None if position is None else parts[position]
        if not isinstance(part, types.Integer):
            along.append(kind.known.along[axis or 0])
            unit.append(axis is not None and kind.known.unit[axis] and not getattr(part, "has_step", False))
    return kind.changed(plain=plain, along=tuple(along), unit=tuple(unit), shifted=True)


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        kind, index = args
        if isinstance(kind, PackedType) and is_basic(index):
            return indexed_type(kind, index)(kind, get_array_index_type(kind.plain, index).index)
        return None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    """Types every assignment as the plain one is typed. All but those of one element are then rewritten."""

    def generic(self, args: Any, kws: Any) -> Any:
        if not packed_in(args) or not isinstance(args[0], PackedType | types.Array):
            return None
        plain = self.context.resolve_setitem(*map(plain_type, args))
        return plain and types.none(*(old if packed_in(old) else new for old, new in zip(args, plain.args)))


def select(array: PackedValue, index_type: Any, index: Any) -> tuple[list[Any], list[tuple[Any, Any, Any]]]:
    """The first element that a basic index selects, and the axes of the view, if it is one."""
    context, builder = array.context, array.builder
    is_tuple = isinstance(index_type, types.BaseTuple)
    given = (index_type, cgutils.unpack_tuple(builder, index)) if is_tuple else ([index_type], [index])
    parts, values = normalize_indices(context, builder, *given)
    first, axes = [], []
    for axis, position in _by_axis(array.kind, index_type):
        if axis is None:
            axes.append((0, ZERO, ONE))
        elif position is None:
            first.append(ZERO)
            axes.append((axis, ONE, array.shape[axis]))
        elif isinstance(parts[position], types.SliceType):
            bounds = context.make_helper(builder, parts[position], value=values[position])
            slicing.guard_invalid_slice(context, builder, parts[position], bounds)
            slicing.fix_slice(builder, bounds, array.shape[axis])
            first.append(bounds.start)
            axes.append((axis, bounds.step, slicing.get_slice_length(builder, bounds)))
        elif _wraps_later(array, index_type):
            first.append(context.cast(builder, values[position], parts[position], types.intp))
        else:
            first.append(
                fix_integer_index(context, builder, parts[position], values[position], array.shape[axis])
            )
            array.kind.addressing.check(array, axis, first[-1])
    return first, axes


def _wraps_later(array: PackedValue, index: Any) -> bool:
    is_number = indexed_type(array.kind, index) == array.kind.dtype
    return is_number and array.kind.addressing.skewed is not None and not array.context.enable_boundscheck


def element_at(array: PackedValue, index: list[Any]) -> Any:
    return record_at(array, index) if isinstance(array.kind.dtype, types.Record) else array.load_data(index)


def get_item(array: PackedValue, result: Any, index_type: Any, index: Any) -> Any:
    first, axes = select(array, index_type, index)
    if not isinstance(result, PackedType):
        return element_at(array, first)
    return impl_ret_borrowed(array.context, array.builder, result, array.viewed(result, first, axes).value())


@lower_builtin(operator.getitem, PackedType, types.Integer)
@lower_builtin(operator.getitem, PackedType, types.SliceType)
@lower_builtin(operator.getitem, PackedType, types.EllipsisType)
@lower_builtin(operator.getitem, PackedType, types.NoneType)
@lower_builtin(operator.getitem, PackedType, types.BaseTuple)
@lower_builtin(operator.getitem, PackedType, types.Array)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = PackedValue(context, builder, signature.args[0], args[0])
    return get_item(array, signature.return_type, signature.args[1], args[1])


@lower_builtin(operator.setitem, PackedType, types.Any, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, index, value = signature.args
    if not is_basic(index) or isinstance(indexed_type(kind, index), PackedType):
        raise kind.addressing.refusal("This assignment")
    array = PackedValue(context, builder, kind, args[0])
    array.store_data(select(array, index, args[1])[0], context.cast(builder, args[2], value, kind.dtype))
    return context.get_dummy_value()
