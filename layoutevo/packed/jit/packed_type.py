"""The numba type of a packed array and of its views.

It is deliberately no `types.Array`: numba's own array code would then apply, and read the storage as strides.
So an operation compiles only if one of these modules provides it.
"""

import hashlib
import pickle
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numba import types
from numba.core import cgutils, errors
from numba.core.typeconv import Conversion
from numba.extending import models, register_model

from layoutevo.layout.expression import INDEX, NUMBER, evaluate, in_order, leaves
from layoutevo.layout.groups import Member
from layoutevo.packed.jit.machine_code import emit


@dataclass(frozen=True)
class Addressing:
    """How a kernel reaches an element: by `offset`, over `rank` indices and `count` numbers.

    The numbers travel with the array, so all extents, and all tiles of one form, share compiled code.
    With a `skewed` axis, an element's indices stay as written until `PackedValue.pointer` takes them.
    """

    offset: Any
    rank: int
    count: int
    skewed: int | None = None

    @property
    def is_strided(self) -> bool:
        return all(part.is_leaf or part.operation in "+*" for part in in_order([self.offset]))

    @property
    def has_runs(self) -> bool:
        """Whether elements may be copied as bytes, and an offset grows with each index."""
        return type(self) is Addressing and not any(
            part.operation in "^%" for part in in_order([self.offset])
        )

    def is_adjacent(self, axis: int | None) -> bool:
        """Whether neighbours along an axis are known to be neighbours in memory."""
        if not self.is_strided or axis is None:
            return False
        index = [int(n == axis) for n in range(self.rank)]
        return evaluate([self.offset], {INDEX: index, NUMBER: leaves(NUMBER, self.count)}) == [1]

    def offset_of(self, builder: Any, array: Any, index: list[Any]) -> Any:
        return emit(builder, [self.offset], {INDEX: index, NUMBER: array.numbers})[0]

    def advanced(self, builder: Any, data: Any, offset: Any) -> Any:
        return builder.gep(data, [offset], inbounds=True)

    def of_field(self, member: Member) -> "Addressing":
        """For an array of records: the addressing of one field."""
        raise NotImplementedError

    def locate_field(self, records: Any, member: Member) -> tuple[Any, list[Any]]:
        """For an array of records: the bytes from its data to a field's, and the field's numbers."""
        raise NotImplementedError

    def check(self, array: Any, axis: int, index: Any) -> None:
        """Check an index into a view, if the kernel asks for that."""
        if array.context.enable_boundscheck:
            cgutils.do_boundscheck(array.context, array.builder, index, array.shape[axis], axis)

    def load(self, array: Any, index: list[Any]) -> Any:
        return array.context.unpack_value(array.builder, array.kind.dtype, array.pointer(index))

    def returned(self, array: Any, index: list[Any]) -> Any:
        """The value of a record that a kernel hands to Python."""
        return self.load(array, index)

    def store(self, array: Any, index: list[Any], value: Any) -> None:
        array.context.pack_value(array.builder, array.kind.dtype, value, array.pointer(index))

    def joined(self, other: "Addressing") -> "Addressing | None":
        """The addressing of a variable that holds either array, if there is one."""
        return self if self == other else None

    def receive(self) -> None:
        """Hear that an array is put into a variable of this addressing."""

    def refusal(self, operation: str) -> errors.TypingError:
        return errors.TypingError(
            f"{operation} is not supported on a packed array, where it could give another answer. "
            "Pass this array unpacked, or apply that to a copy."
        )


@dataclass(frozen=True)
class Known:
    """What the compiler knows of a packed array.

    `plain` is the type that the plain array would have here, which decides what each operation means. For
    each axis, `along` is the whole array's axis that it follows, or None if only known at run time, and
    `unit` says that its step is 1. Unless `shifted`, it starts at element 0. A `mixed` variable may hold a
    plain array.
    """

    addressing: Addressing
    plain: types.Array
    along: tuple[int | None, ...]
    unit: tuple[bool, ...]
    shifted: bool = False
    mixed: bool = False


class PackedType(types.IterableType):
    def __init__(self, known: Known) -> None:
        self.known, self.addressing, self.plain = known, known.addressing, known.plain
        self.dtype, self.ndim = known.plain.dtype, known.plain.ndim
        # numba names some symbols after a type, such as the destructor of a list, so no two may share a name.
        self.digest = hashlib.blake2s(f"{_REVIVAL_KEY}{known}".encode(), digest_size=8).hexdigest()
        super().__init__(f"packed {known.plain} {self.digest}")

    @classmethod
    def whole(cls, addressing: Addressing, plain: types.Array) -> "PackedType":
        return cls(Known(addressing, plain, tuple(range(plain.ndim)), (True,) * plain.ndim))

    def changed(self, **fields: Any) -> "PackedType":
        return PackedType(replace(self.known, **fields))

    @property
    def key(self) -> Known:
        return self.known

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return f"packed_{self.digest}", ()

    @property
    def element(self) -> Any:
        """The type that indexing gives."""
        return RecordType(self) if isinstance(self.dtype, types.Record) else self.dtype

    @property
    def iterator_type(self) -> "WalkType":
        return WalkType(self, ROWS)

    def unify(self, context: Any, other: Any) -> Any:
        plain = context.unify_pairs(self.plain, plain_type(other)) if is_array_type(other) else None
        if plain is None:
            return None
        if not isinstance(other, PackedType):
            mixed = self.changed(plain=plain, unit=(False,) * self.ndim, mixed=True)
            return None if isinstance(self.dtype, types.Record) else mixed
        if not (addressing := self.addressing.joined(other.addressing)):
            return None
        ours, theirs = self.known, other.known
        along = tuple(a if a == b else None for a, b in zip(ours.along, theirs.along))
        unit = tuple(a and b for a, b in zip(ours.unit, theirs.unit))
        return PackedType(
            Known(addressing, plain, along, unit, ours.shifted or theirs.shifted, ours.mixed or theirs.mixed)
        )

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return (
            Conversion.safe if isinstance(other, PackedType) and self.unify(context, other) == other else None
        )

    def can_convert_from(self, context: Any, other: Any) -> Any:
        fits = isinstance(other, types.Array) and self.unify(context, other) == self
        return Conversion.safe if fits else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reviver(), (pickle.dumps(self.known).hex(),)


class RecordType(types.Type):
    """One element of a packed array of records. Like numba's own records, it refers to the array's memory."""

    def __init__(self, array: PackedType) -> None:
        self.array, self.addressing = array, array.addressing
        self.plain = self.dtype = array.dtype
        super().__init__(f"record of {array}")

    @property
    def base(self) -> PackedType:
        """The whole array, through which records of views of any rank can be reached alike."""
        return PackedType.whole(self.addressing, self.array.plain.copy(ndim=self.addressing.rank, layout="A"))

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return "record", (self.array,)

    def unify(self, context: Any, other: Any) -> Any:
        if not isinstance(other, RecordType):
            return None
        array = context.unify_pairs(self.array, other.array) or context.unify_pairs(self.base, other.base)
        return array and RecordType(array)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(context, other) == other else None

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.array, "element")


ROWS, FLAT, ENUMERATED = "rows", "flat", "enumerated"
_PLAIN_WALKS = {ROWS: types.ArrayIterator, FLAT: types.NumpyFlatType, ENUMERATED: types.NumpyNdEnumerateType}


class WalkType(types.SimpleIteratorType):
    """An iterator over a packed array: its `ROWS`, its elements as `.flat`, or those `ENUMERATED`."""

    def __init__(self, array: PackedType, way: str) -> None:
        self.array, self.way = array, way
        item = array.element
        if way == ENUMERATED:
            item = types.Tuple((types.UniTuple(types.intp, array.ndim), item))
        elif way == ROWS and array.ndim > 1:
            plain, known = array.plain.iterator_type.yield_type, array.known
            item = array.changed(plain=plain, along=known.along[1:], unit=known.unit[1:], shifted=True)
        super().__init__(f"{way} of {array}", item)

    @property
    def key(self) -> tuple[PackedType, str]:
        return self.array, self.way

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return self.way, (self.array,)

    def unify(self, context: Any, other: Any) -> Any:
        array = None
        if isinstance(other, WalkType) and other.way == self.way:
            array = context.unify_pairs(self.array, other.array)
        elif isinstance(other, _PLAIN_WALKS[self.way]):  # a mixed variable is first typed as plain
            array = context.unify_pairs(self.array, other.array_type)
        return array and WalkType(array, self.way)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(context, other) == other else None


def is_array_type(kind: Any) -> bool:
    return isinstance(kind, PackedType | types.Array)


def packed_in(kind: Any) -> list[Any]:
    """The packed arrays, and records of them, that a type is, may be, or holds in tuples."""
    if isinstance(kind, types.BaseTuple | tuple | list):
        return [packed for part in kind for packed in packed_in(part)]
    if isinstance(kind, types.Optional):
        return packed_in(kind.type)
    return [kind] if isinstance(kind, PackedType | RecordType) else []


def plain_type(kind: Any, convert: Any = lambda packed: packed.plain) -> Any:
    """The type with the packed arrays of `packed_in` made plain."""
    if not packed_in(kind):
        return kind
    if isinstance(kind, types.Optional):
        return plain_type(kind.type, convert)
    if isinstance(kind, types.BaseTuple):
        parts = [plain_type(part, convert) for part in kind]
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))
    return convert(kind)


def run_time_fields(kind: PackedType) -> dict[str, list[int]]:
    """Which entries of each list are stored. The compiler knows the others."""
    known, axes = kind.known, range(kind.ndim)
    return {
        "numbers": [*range(kind.addressing.count)],
        "start": [*range(kind.addressing.rank)] * known.shifted,
        "along": [axis for axis in axes if known.along[axis] is None],
        "step": [axis for axis in axes if not known.unit[axis]],
        "shape": [*axes],
        "strides": [*axes] * known.mixed,
        "is_plain": [0] * known.mixed,
    }


@register_model(PackedType)
class PackedModel(models.StructModel):
    """`meminfo` keeps the storage and its Python object, `parent`, alive for as long as any copy exists."""

    def __init__(self, manager: Any, kind: PackedType) -> None:
        members = [("meminfo", types.MemInfoPointer(kind.dtype)), ("parent", types.pyobject)]
        members += [("data", types.CPointer(kind.dtype))]
        members += [(f"{name}{n}", types.intp) for name, used in run_time_fields(kind).items() for n in used]
        super().__init__(manager, kind, members)


@register_model(RecordType)
class RecordModel(models.StructModel):
    """It counts no references, which would cost more than the access. So it must not outlive the call."""

    def __init__(self, manager: Any, kind: RecordType) -> None:
        members = [("array", kind.array), ("index", types.UniTuple(types.intp, kind.array.ndim))]
        super().__init__(manager, kind, members)

    def traverse(self, builder: Any) -> list[Any]:
        return []

    def as_data(self, builder: Any, value: Any) -> Any:
        """A container would hold a copy of a plain record, and only a reference to this one."""
        raise self.fe_type.addressing.refusal("Keeping a record in a container")


@register_model(WalkType)
class WalkModel(models.StructModel):
    def __init__(self, manager: Any, kind: WalkType) -> None:
        members = [("array", kind.array), ("position", types.EphemeralPointer(types.intp))]
        super().__init__(manager, kind, members)


def _revival_key() -> str:
    """Names this very code, so that what numba cached for another version is never loaded."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return f"packed_{zlib.crc32(code):08x}"


_REVIVAL_KEY = _revival_key()
setattr(types.Opaque, _REVIVAL_KEY, lambda text: PackedType(pickle.loads(bytes.fromhex(text))))


class _Reviver:
    """Unpickles our types without importing anything.

    A `cache=True` kernel pickles the types of its arguments into one index file. If that named this module,
    even plain calls would fail once it is gone. Where it is not loaded, our types come back as opaque ones.
    """

    def __call__(self, text: str) -> Any:
        return getattr(types.Opaque, _REVIVAL_KEY)(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (types.Opaque, _REVIVAL_KEY, types.Opaque)
