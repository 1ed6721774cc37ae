"""A packed array of records in a kernel. Each field is a packed array of its own, in its lane."""

import operator
from dataclasses import dataclass
from typing import Any

from numba import from_dtype, types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_builtin, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import box
from numba.np.numpy_support import as_dtype

from layoutevo.layout.expression import INDEX, leaves
from layoutevo.layout.groups import Member, Seat, fields_of, is_scalar
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import Addressing, PackedType, RecordType
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue


@dataclass(frozen=True)
class InGroups(Addressing):
    """`offset` is an element's place. The last `groups` numbers are the bytes at which the groups start."""

    seats: tuple[Seat, ...] = ()
    groups: int = 0

    @property
    def is_strided(self) -> bool:
        return False

    def of_field(self, member: Member) -> Addressing:
        inner = leaves(INDEX, self.rank + len(member.shape))[self.rank :]
        offset = self._seat(member).lane.place(self.offset, inner)
        return Addressing(offset, self.rank + len(inner), self.count - self.groups, self.skewed)

    def locate_field(self, records: PackedValue, member: Member) -> tuple[Any, list[Any]]:
        seat, shared = self._seat(member), self.count - self.groups
        start = records.builder.add(records.numbers[shared + seat.group], I64(seat.start))
        return start, records.numbers[:shared]

    def load(self, array: PackedValue, index: list[Any]) -> Any:
        return loaded_record(array, index)

    def store(self, array: PackedValue, index: list[Any], value: Any) -> None:
        copy_record(array, index, value, storing=True)

    def _seat(self, member: Member) -> Seat:
        return next(seat for seat in self.seats if seat.member == member)


def _members(kind: PackedType) -> dict[str, Member]:
    return {member.name: member for member in fields_of(as_dtype(kind.dtype))}


def has_field(kind: Any, name: Any) -> bool:
    return isinstance(getattr(kind, "dtype", None), types.Record) and name in kind.dtype.fields


def _member_type(kind: PackedType, member: Member) -> PackedType:
    known, inner = kind.known, len(member.shape)
    return kind.changed(
        addressing=kind.addressing.of_field(member),
        plain=kind.plain.copy(dtype=from_dtype(member.dtype), ndim=kind.ndim + inner, layout="A"),
        along=(*known.along, *range(kind.addressing.rank, kind.addressing.rank + inner)),
        unit=(*known.unit, *[True] * inner),
    )


def field_type(kind: PackedType, name: str) -> PackedType:
    """The type of `records[name]`."""
    if not is_scalar(as_dtype(kind.dtype)[name].base):
        raise kind.addressing.refusal(f"The field {name}, which holds no plain numbers,")
    return _member_type(kind, _members(kind)[name])


def field_of(records: PackedValue, name: str) -> PackedValue:
    member = _members(records.kind)[name]
    field = PackedValue(records.context, records.builder, _member_type(records.kind, member))
    start, field.numbers = records.kind.addressing.locate_field(records, member)
    field.data = cgutils.pointer_add(records.builder, records.data, start, field.data.type)
    field.meminfo, field.parent = records.meminfo, records.parent
    field.start[: len(records.start)], field.along[: records.kind.ndim] = records.start, records.along
    field.step[: records.kind.ndim], field.shape = records.step, [*records.shape, *map(I64, member.shape)]
    return field


def copy_record(records: PackedValue, index: list[Any], plain: Any, *, storing: bool) -> None:
    """Move one element to or from the plain record at an address."""
    context, builder = records.context, records.builder
    for name, member in _members(records.kind).items():
        field = field_of(records, name)
        first = cgutils.pointer_add(builder, plain, I64(records.kind.dtype.offset(name)), field.data.type)
        with cgutils.loop_nest(builder, [*map(I64, member.shape)], I64) as inner:
            position = ZERO
            for i, extent in zip(inner, member.shape):
                position = builder.add(builder.mul(position, I64(extent)), i)
            place = builder.gep(first, [position])
            if storing:
                field.store_data([*index, *inner], context.unpack_value(builder, field.kind.dtype, place, 1))
            else:
                context.pack_value(builder, field.kind.dtype, field.load_data([*index, *inner]), place, 1)


def blank_record(records: PackedValue) -> Any:
    return cgutils.alloca_once(records.builder, records.context.get_data_type(records.kind.dtype), zfill=True)


def loaded_record(records: PackedValue, index: list[Any]) -> Any:
    """A plain copy of one element, which lasts until this code runs again."""
    plain = blank_record(records)
    copy_record(records, index, plain, storing=False)
    return plain


def record_at(records: PackedValue, index: list[Any]) -> Any:
    """`records[index]`, which refers to the element as numba's own records do."""
    record = records.context.make_helper(records.builder, RecordType(records.kind))
    record.array, record.index = records.value(), cgutils.pack_array(records.builder, index)
    return record._getvalue()


def opened(context: Any, builder: Any, kind: RecordType, value: Any) -> tuple[PackedValue, list[Any]]:
    record = context.make_helper(builder, kind, value)
    return PackedValue(context, builder, kind.array, record.array), cgutils.unpack_tuple(
        builder, record.index
    )


def _value_type(kind: RecordType, name: str) -> Any:
    """The type of `record[name]`: a number, or a view of a subarray."""
    field, outer = field_type(kind.array, name), kind.array.ndim
    if field.ndim == outer:
        return field.dtype
    plain, known = field.plain.copy(ndim=field.ndim - outer, layout="C"), field.known
    return field.changed(plain=plain, along=known.along[outer:], unit=known.unit[outer:], shifted=True)


def field_named(kind: Any, key: Any) -> str | None:
    """The field that a literal stands for. A single record also takes a field's position."""
    name = getattr(key, "literal_value", None)
    if isinstance(kind, RecordType) and isinstance(key, types.IntegerLiteral):
        name = dict(enumerate(kind.dtype.fields)).get(key.literal_value)
    return name if isinstance(kind, RecordType | PackedType) and has_field(kind, name) else None


@infer_getattr
class _RecordFields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, kind: RecordType, name: str) -> Any:
        return _value_type(kind, name) if has_field(kind, name) else None


@infer_global(operator.getitem)
class _GetField(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        name = field_named(*args)
        return name and (_value_type if isinstance(args[0], RecordType) else field_type)(args[0], name)(*args)


@infer_global(operator.setitem)
class _SetField(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        return types.none(*args) if isinstance(args[0], RecordType) and field_named(*args[:2]) else None


@lower_getattr_generic(RecordType)
def _read(context: Any, builder: Any, kind: RecordType, value: Any, name: str) -> Any:
    records, index = opened(context, builder, kind, value)
    field, result = field_of(records, name), _value_type(kind, name)
    if not isinstance(result, PackedType):
        return field.load_data(index)
    axes = [(axis, ONE, field.shape[axis]) for axis in range(len(index), field.kind.ndim)]
    view = field.viewed(result, [*index, *[ZERO] * result.ndim], axes)
    return impl_ret_borrowed(context, builder, result, view.value())


@lower_setattr_generic(RecordType)
def _write(context: Any, builder: Any, signature: Any, args: Any, name: str) -> Any:
    kind, given = signature.args
    if not kind.array.plain.mutable:
        raise kind.addressing.refusal("Writing to a record of a read-only array")
    records, index = opened(context, builder, kind, args[0])
    field_of(records, name).store_data(index, context.cast(builder, args[1], given, _value_type(kind, name)))
    return context.get_dummy_value()


@lower_builtin(operator.getitem, RecordType, types.StringLiteral)
@lower_builtin(operator.getitem, RecordType, types.IntegerLiteral)
@lower_builtin(operator.getitem, PackedType, types.StringLiteral)
def _read_by_key(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, name = signature.args[0], field_named(*signature.args)
    if isinstance(kind, RecordType):
        return _read(context, builder, kind, args[0], name)
    return field_view(PackedValue(context, builder, kind, args[0]), str(name))


def field_view(records: PackedValue, name: str) -> Any:
    field = field_of(records, name)
    return impl_ret_borrowed(records.context, records.builder, field.kind, field.value())


@lower_builtin(operator.setitem, RecordType, types.StringLiteral, types.Any)
@lower_builtin(operator.setitem, RecordType, types.IntegerLiteral, types.Any)
def _write_by_key(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, key, given = signature.args
    return _write(context, builder, types.none(kind, given), (args[0], args[2]), field_named(kind, key))


@box(RecordType)
def _box_record(kind: RecordType, value: Any, c: Any) -> Any:
    """numba hands Python a copy of a plain record, too."""
    return c.box(kind.plain, kind.addressing.returned(*opened(c.context, c.builder, kind, value)))
