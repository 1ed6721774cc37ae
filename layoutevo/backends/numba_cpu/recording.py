"""Arrays that record their index stream.

They have the packed type with an addressing of their own. So a kernel can be traced exactly where it can be
packed, and the trace has the very accesses that it will make, those of slices and whole-array operations too.
"""

import uuid
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from llvmlite import ir as llvm
from numba import typeof, types
from numba.core import cgutils, errors, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering
from numba.np.numpy_support import as_dtype

from layoutevo.backends.numba_cpu import tape as on_tape
from layoutevo.backends.numba_cpu.tape import Stop, Tape
from layoutevo.layout.expression import INDEX, NUMBER, leaves
from layoutevo.layout.groups import Member
from layoutevo.packed.allocation import Site
from layoutevo.packed.argument import kernel_words
from layoutevo.packed.jit.fields import blank_record, copy_record, loaded_record, opened, record_at
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import Addressing, PackedType, RecordType
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue
from layoutevo.packed.view import View
from layoutevo.trace import words

_SLOT, _SITE = -2, -1
"""The last two numbers of a recording array. Those before are its strides, in bytes."""
_SIZES = ("shape", "size", "ndim", "dtype")


class Mode(Enum):
    WITH_DATA = auto()
    WITHOUT_DATA = auto()  # every load gives 1
    COUNTING = auto()  # without data, and nothing is kept: the compiler reduces most loops to a sum


@dataclass(eq=False)
class Recorder:
    """One compilation for tracing, and what it finds out.

    `ties` are the places whose arrays meet in one variable. `lines` has the source line of each site, and
    `fields` the place and name of each field that the kernel uses.
    """

    tape: Tape
    mode: Mode
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    refusals: list[tuple[frozenset[str], str]] = field(default_factory=list)
    ties: set[frozenset[str]] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    fields: set[tuple[str, str]] = field(default_factory=set)

    def __post_init__(self) -> None:
        _RECORDERS[self.key] = self

    def addressing(self, places: frozenset[str], rank: int) -> "Recorded":
        return Recorded(_by_strides(rank), rank, rank + 2, None, self.key, places, rank)


def _by_strides(rank: int) -> Any:
    return sum(i * stride for i, stride in zip(leaves(INDEX, rank), leaves(NUMBER, rank)))


# numba keeps types for ever, and pickles some. So a type holds only a key.
_RECORDERS: WeakValueDictionary[str, Recorder] = WeakValueDictionary()


@dataclass(frozen=True)
class Recorded(Addressing):
    """`places` are those of the arrays that a variable of this type may hold.

    Only the first `recorded` indices go into a word. The others are those of a field's subarray.
    """

    key: str = ""
    places: frozenset[str] = frozenset()
    recorded: int = 0

    @property
    def recorder(self) -> Recorder:
        return _RECORDERS[self.key]

    @property
    def is_strided(self) -> bool:
        return False  # numba's own array code would not record

    def joined(self, other: Addressing) -> Addressing | None:
        if not isinstance(other, Recorded) or replace(other, places=self.places) != self:
            return None
        return replace(self, places=self.places | other.places)

    def advanced(self, builder: Any, data: Any, offset: Any) -> Any:
        return cgutils.pointer_add(builder, data, offset)

    def of_field(self, member: Member) -> "Recorded":
        rank = self.rank + len(member.shape)
        return replace(self, offset=_by_strides(rank), rank=rank, count=rank + 2)

    def locate_field(self, records: PackedValue, member: Member) -> tuple[Any, list[Any]]:
        """The slots of the fields follow that of their array."""
        self.recorder.fields.update((place, member.name) for place in self.places)
        record, inner = records.kind.dtype, np.empty(member.shape, member.dtype).strides
        slot = records.builder.add(
            records.numbers[_SLOT], I64(1 + [*(as_dtype(record).names or ())].index(member.name))
        )
        numbers = [*records.numbers[:_SLOT], *map(I64, inner), slot, records.numbers[_SITE]]
        return I64(record.offset(member.name)), numbers

    def receive(self) -> None:
        self.recorder.ties.add(self.places)

    def refusal(self, operation: str) -> errors.TypingError:
        self.recorder.refusals.append((self.places, operation))
        return super().refusal(operation)

    def check(self, array: PackedValue, axis: int, index: Any) -> None:
        if self.recorder.mode is Mode.WITH_DATA:
            self._check(array, axis, index, array.shape[axis])

    def load(self, array: PackedValue, index: list[Any]) -> Any:
        if isinstance(array.kind.dtype, types.Record):
            return loaded_record(array, index)
        self._count(array, index, 0)
        if self.recorder.mode is Mode.WITH_DATA:
            return super().load(array, index)
        return array.context.get_constant_generic(array.builder, array.kind.dtype, 1)

    def returned(self, array: PackedValue, index: list[Any]) -> Any:
        """Nobody looks at it, and a load could not record once the kernel has ended."""
        return blank_record(array)

    def store(self, array: PackedValue, index: list[Any], value: Any) -> None:
        if isinstance(array.kind.dtype, types.Record):
            return copy_record(array, index, value, storing=True)
        self._count(array, index, words.STORE)
        return super().store(array, index, value) if self.recorder.mode is Mode.WITH_DATA else None

    def state(self, builder: Any, entry: int) -> Any:
        return builder.inttoptr(I64(self.recorder.tape.addresses.state + 8 * entry), I64.as_pointer())

    def slot_entry(self, array: PackedValue, entry: int) -> Any:
        tape, builder = self.recorder.tape, array.builder
        place = builder.add(builder.mul(array.numbers[_SLOT], I64(tape.slots.shape[1])), I64(entry))
        return builder.gep(builder.inttoptr(I64(tape.addresses.slots), I64.as_pointer()), [place])

    def _count(self, array: PackedValue, index: list[Any], flag: int) -> None:
        builder, counter = array.builder, self.state(array.builder, on_tape.SKIP)
        with builder.if_then(builder.icmp_signed("==", array.is_plain[0], ZERO)):
            # The count is stored after the branch, so the compiler can carry it round a loop in a register.
            skip = cgutils.alloca_once(builder, I64)
            builder.store(builder.sub(builder.load(counter), ONE), skip)
            if self.recorder.mode is not Mode.COUNTING:
                with cgutils.if_unlikely(builder, builder.icmp_signed("<", builder.load(skip), ZERO)):
                    self._write(array, self._word(array, index, flag), skip)
            builder.store(builder.load(skip), counter)

    def _word(self, array: PackedValue, index: list[Any], flag: int) -> Any:
        builder = array.builder
        word = builder.or_(builder.shl(array.numbers[_SITE], I64(words.SITE_SHIFT)), I64(flag))
        word = builder.or_(word, builder.load(self.slot_entry(array, on_tape.PREFIX)))
        for axis, i in enumerate(array.whole_index(index)[: self.recorded]):
            if self.recorder.mode is not Mode.WITH_DATA:
                self._check(array, axis, i, builder.load(self.slot_entry(array, on_tape.EXTENTS + axis)))
            word = builder.or_(
                word, builder.shl(i, builder.load(self.slot_entry(array, on_tape.SHIFTS + axis)))
            )
        return word

    def _write(self, array: PackedValue, word: Any, skip: Any) -> None:
        builder, addresses = array.builder, self.recorder.tape.addresses
        # While recording, the count runs on below zero, and so gives the place in the buffer.
        place = builder.not_(builder.load(skip))
        builder.store(word, builder.gep(builder.inttoptr(I64(addresses.buffer), I64.as_pointer()), [place]))
        last = builder.load(self.state(builder, on_tape.LAST))
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", place, last)):
            drain = builder.inttoptr(I64(addresses.drain), llvm.FunctionType(I64, []).as_pointer())
            with builder.if_then(builder.icmp_signed("!=", builder.call(drain, []), ZERO)):
                array.context.call_conv.return_user_exc(builder, Stop, ())
            builder.store(builder.load(self.state(builder, on_tape.SKIP)), skip)

    def _check(self, array: PackedValue, axis: int, index: Any, extent: Any) -> None:
        builder = array.builder
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, extent)):
            with builder.if_then(builder.icmp_signed("!=", array.is_plain[0], ZERO)):
                array.context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))
            written = builder.select(builder.icmp_signed("<", index, ZERO), builder.sub(index, extent), index)
            along = array.along[axis] if self.recorder.mode is Mode.WITH_DATA else I64(axis)
            for entry, value in enumerate([array.numbers[_SLOT], along, written], on_tape.FAULT_SLOT):
                builder.store(value, self.state(builder, entry))
            array.context.call_conv.return_user_exc(builder, Stop, ())


class Recording:
    """Stands in for an argument. Without data, `array` is only an outline, of a dense array in C order."""

    def __init__(self, array: np.ndarray, slot: int, addressing: Recorded) -> None:
        self._array, plain = array, typeof(array)
        if array.size > 1 and not any(array.strides) and addressing.recorder.mode is not Mode.WITH_DATA:
            plain = plain.copy(layout="C", readonly=False)
        self._numba_type_ = PackedType.whole(addressing, plain)
        numbers = [*array.strides, slot, 0]
        self._kernel_words = kernel_words(array.ctypes.data, numbers, View.whole(array.shape))

    def _from_kernel(self, *view: Any) -> "Recording":
        return self


class RecordingSite(Site):
    """Allocates in C order, and notes the largest extents. It takes the rank that it meets first."""

    def __init__(self, recorder: Recorder, places: frozenset[str], slot_for: Any) -> None:
        self._recorder, self._places, self._slot_for = recorder, places, slot_for

    def takes(self, rank: int) -> bool:
        return self._slot_for(rank) is not None

    def addressing(self, plain: types.Array) -> Addressing:
        self._slot_for(plain.ndim, plain)
        return self._recorder.addressing(self._places, plain.ndim)

    def bind(self, array: PackedValue) -> Any:
        builder, size = array.builder, ONE
        array.numbers[_SLOT] = I64(self._slot_for(array.kind.ndim))
        for axis, extent in reversed([*enumerate(array.shape)]):
            array.numbers[axis], size = builder.mul(size, array.itemsize), builder.mul(size, extent)
            entry = array.kind.addressing.slot_entry(array, on_tape.EXTENTS + axis)  # type: ignore[attr-defined]
            largest = builder.load(entry)
            builder.store(builder.select(builder.icmp_signed(">", extent, largest), extent, largest), entry)
        return size if self._recorder.mode is Mode.WITH_DATA else ZERO

    def adopted(self, memory: Any, plain: types.Array, *view: Any) -> None:
        """Nobody looks at what a traced kernel returns."""


class _MarkingLower(Lower):
    """Gives each use of a recording array a site of its own. Whatever the use calls passes that on."""

    def lower_inst(self, statement: Any) -> None:
        operation = getattr(statement, "value", None)
        is_size = isinstance(operation, ir.Expr) and operation.op == "getattr" and operation.attr in _SIZES
        stores = isinstance(statement, ir.SetItem | ir.StaticSetItem | ir.SetAttr)
        self._accesses = stores or (isinstance(operation, ir.Expr) and not is_size)
        super().lower_inst(statement)

    def loadvar(self, name: str) -> Any:
        value, kind = super().loadvar(name), self.typeof(name)
        if not isinstance(getattr(kind, "addressing", None), Recorded) or not self._accesses:
            return value
        if isinstance(kind, RecordType):
            array, index = opened(self.context, self.builder, kind, value)
            return record_at(self._marked(array), index)
        return self._marked(PackedValue(self.context, self.builder, kind, value)).value()

    def _marked(self, array: PackedValue) -> PackedValue:
        lines = array.kind.addressing.recorder.lines  # type: ignore[attr-defined]
        array.numbers[_SITE] = I64(len(lines) % words.SITES)
        lines.append(f"{self.loc.filename}:{self.loc.line}")
        return array


@register_pass(mutates_CFG=True, analysis_only=False)
class _MarkingLowering(NativeLowering):
    _name = "layoutevo_marking_lowering"
    lowering_class = _MarkingLower


class RecordingPipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_MarkingLowering if one is NativeLowering else one, text) for one, text in manager.passes
        ]
        manager.finalize()
        return [manager]
