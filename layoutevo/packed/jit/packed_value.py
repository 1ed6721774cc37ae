"""A packed array inside compiled code: its elements, its views, and its conversions."""

import copy
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin, lower_cast
from numba.cpython.slicing import fix_index
from numba.np.arrayobj import populate_array

from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import PackedType, RecordType, WalkType, plain_type, run_time_fields

ZERO, ONE = I64(0), I64(1)


class PackedValue:
    """The LLVM values of one packed array, or of a view as `View` describes it.

    A mixed one that `is_plain` has `strides` in bytes and steps of 0; otherwise its strides are 0.
    """

    def __init__(self, context: Any, builder: Any, kind: PackedType, value: Any = None) -> None:
        self.context, self.builder, self.kind = context, builder, kind
        self.numbers, self.start = [ZERO] * kind.addressing.count, [ZERO] * kind.addressing.rank
        self.along = [I64(axis or 0) for axis in kind.known.along]
        self.step, self.shape, self.strides = [ONE] * kind.ndim, [ZERO] * kind.ndim, [ZERO] * kind.ndim
        self.is_plain = [ZERO]
        fields = cgutils.create_struct_proxy(kind)(context, builder, value=value)
        self.meminfo, self.parent, self.data = fields.meminfo, fields.parent, fields.data
        for name, stored in run_time_fields(kind).items() if value is not None else ():
            for n in stored:
                getattr(self, name)[n] = getattr(fields, f"{name}{n}")

    def value(self, kind: PackedType | None = None) -> Any:
        """The struct for this type, or for a more general one. It holds no new reference."""
        kind = kind or self.kind
        fields = cgutils.create_struct_proxy(kind)(self.context, self.builder)
        fields.meminfo, fields.parent, fields.data = self.meminfo, self.parent, self.data
        for name, stored in run_time_fields(kind).items():
            for n in stored:
                setattr(fields, f"{name}{n}", getattr(self, name)[n])
        return fields._getvalue()

    @property
    def size(self) -> Any:
        return reduce(self.builder.mul, self.shape)

    @property
    def itemsize(self) -> Any:
        return I64(self.context.get_abi_sizeof(self.context.get_data_type(self.kind.dtype)))

    def whole_index(self, index: Sequence[Any], start: Sequence[Any] | None = None) -> list[Any]:
        """An index into the view as one into the whole array."""
        builder, whole = self.builder, [*(start or self.start)]
        for i, known, along, step in zip(index, self.kind.known.along, self.along, self.step):
            distance = builder.mul(i, step, flags=["nsw"])
            for axis in range(len(whole)) if known is None else [known]:
                share = builder.select(builder.icmp_signed("==", along, I64(axis)), distance, ZERO)
                whole[axis] = builder.add(whole[axis], share, flags=["nsw"])
        return whole

    def pointer(self, index: Sequence[Any]) -> Any:
        known, skewed = self.kind.known, self.kind.addressing.skewed
        if skewed is None:
            return self._pointer(index)
        # Along a diagonal the skewed index is constant, and its remainder leaves the loop. The compiler sees
        # that only in the indices as written, so those that count from the end take a path of their own.
        # On the skewed axis of a whole array, the remainder takes care of them.
        checked = [
            i for i, along in zip(index, known.along) if along != skewed or known.shifted or known.mixed
        ]
        builder, place = self.builder, cgutils.alloca_once_value(self.builder, self._pointer(index))
        with cgutils.if_unlikely(builder, builder.icmp_signed("<", reduce(builder.or_, checked, ZERO), ZERO)):
            builder.store(self._pointer([*map(partial(fix_index, builder), index, self.shape)]), place)
        return builder.load(place)

    def _pointer(self, index: Sequence[Any]) -> Any:
        offset = self.kind.addressing.offset_of(self.builder, self, self.whole_index(index))
        return self.kind.addressing.advanced(self.builder, self._moved(index), offset)

    def load_data(self, index: Sequence[Any]) -> Any:
        return self.kind.addressing.load(self, [*index])

    def store_data(self, index: Sequence[Any], value: Any) -> None:
        self.kind.addressing.store(self, [*index], value)

    def viewed(self, kind: PackedType, first: Sequence[Any], axes: Sequence[tuple[Any, Any, Any]]) -> Any:
        """A view that starts at our index `first`. `axes` gives each axis's (our axis, step, extent)."""
        view, builder = copy.copy(self), self.builder
        view.kind, view.start, view.data = kind, self.whole_index(first), self._moved(first)
        view.along = [self.pick(self.along, axis) for axis, _, _ in axes]
        view.step = [builder.mul(self.pick(self.step, axis), step) for axis, step, _ in axes]
        view.strides = [builder.mul(self.pick(self.strides, axis), step) for axis, step, _ in axes]
        view.shape = [extent for _, _, extent in axes]
        return view

    def pick(self, values: Sequence[Any], axis: Any) -> Any:
        """The value for an axis that may be known only at run time."""
        if isinstance(axis, int):
            return values[axis]
        chosen = values[0]
        for n, value in enumerate(values):
            chosen = self.builder.select(self.builder.icmp_signed("==", axis, I64(n)), value, chosen)
        return chosen

    def as_strided(self, plain: types.Array) -> Any:
        """The same elements as a numba array, for strided addressing. It holds no new reference."""
        strides, nowhere = [], [ZERO] * len(self.start)
        for axis, stride in enumerate(self.strides):
            unit = self.whole_index([I64(int(n == axis)) for n in range(self.kind.ndim)], nowhere)
            elements = self.kind.addressing.offset_of(self.builder, self, unit)
            strides.append(self.builder.add(stride, self.builder.mul(elements, self.itemsize)))
        return self.plain_array(plain, self.pointer([ZERO] * self.kind.ndim), strides)

    def plain_array(self, plain: types.Array, data: Any, strides: Sequence[Any], parent: Any = None) -> Any:
        array = self.context.make_array(plain)(self.context, self.builder)
        populate_array(array, data, self.shape, [*strides], self.itemsize, self.meminfo, parent)
        return array._getvalue()

    def _moved(self, index: Sequence[Any]) -> Any:
        if not self.kind.known.mixed:
            return self.data
        distance = reduce(self.builder.add, map(self.builder.mul, index, self.strides))
        return cgutils.pointer_add(self.builder, self.data, distance)


@lower_cast(PackedType, PackedType)
def _generalise(context: Any, builder: Any, source: PackedType, target: PackedType, value: Any) -> Any:
    target.addressing.receive()
    return PackedValue(context, builder, source, value).value(target)


@lower_cast(RecordType, RecordType)
def _generalise_record(context: Any, builder: Any, source: RecordType, target: RecordType, value: Any) -> Any:
    if source.array.can_convert_to(context.typing_context, target.array):
        return _generalise_array(context, builder, source, target, value)
    old, new = context.make_helper(builder, source, value), context.make_helper(builder, target)
    view, base = (
        PackedValue(context, builder, source.array, old.array),
        PackedValue(context, builder, source.base),
    )
    base.meminfo, base.parent, base.data, base.numbers = view.meminfo, view.parent, view.data, view.numbers
    index = map(partial(fix_index, builder), cgutils.unpack_tuple(builder, old.index), view.shape)
    new.array = context.cast(builder, base.value(), source.base, target.array)
    new.index = cgutils.pack_array(builder, view.whole_index([*index]))
    return new._getvalue()


@lower_cast(WalkType, WalkType)
def _generalise_array(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    old, new = context.make_helper(builder, source, value), context.make_helper(builder, target)
    new[0], new[1] = context.cast(builder, old.array, source.array, target.array), old[1]
    return new._getvalue()


@lower_cast(PackedType, types.Array)
def _refuse_plain(context: Any, builder: Any, source: PackedType, target: types.Array, value: Any) -> Any:
    raise source.addressing.refusal(f"Conversion to {target}")


@lower_cast(types.Array, PackedType)
def _hold_plain(context: Any, builder: Any, source: types.Array, target: PackedType, value: Any) -> Any:
    if not target.can_convert_from(context.typing_context, source):
        raise target.addressing.refusal("Putting a plain array in its place")
    array, held = context.make_array(source)(context, builder, value), PackedValue(context, builder, target)
    held.meminfo, held.parent, held.data, held.is_plain = array.meminfo, array.parent, array.data, [ONE]
    held.shape, held.strides = (cgutils.unpack_tuple(builder, part) for part in (array.shape, array.strides))
    held.step = [ZERO] * target.ndim
    return held.value()


@lower_builtin(operator.is_, PackedType, PackedType)
@lower_builtin(operator.is_, PackedType, types.Array)
@lower_builtin(operator.is_, types.Array, PackedType)
def _is_same(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """As for plain arrays in numba: the same type, and the same elements in the same arrangement."""
    if plain_type(signature.args[0]) != plain_type(signature.args[1]):
        return cgutils.false_bit
    marks = []
    for kind, value in zip(signature.args, args):
        first = [ZERO] * kind.ndim
        if isinstance(kind, PackedType):
            array = PackedValue(context, builder, kind, value)
            shape, pointer = array.shape, array.pointer
        else:
            array = context.make_array(kind)(context, builder, value)
            shape = cgutils.unpack_tuple(builder, array.shape)
            pointer = partial(cgutils.get_item_pointer, context, builder, kind, array)
        neighbours = [[*first[:axis], ONE, *first[axis + 1 :]] for axis in range(kind.ndim)]
        marks.append([*shape, *(builder.ptrtoint(pointer(index), I64) for index in [first, *neighbours])])
    return reduce(builder.and_, (builder.icmp_signed("==", *pair) for pair in zip(*marks)))
