"""The numba array type that records the index stream.

Each access counts down. Only when the count runs out is the access written to a buffer, and only
when the buffer is full does Python run. Skipping therefore costs about one instruction an access.
"""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype
from numba.core import cgutils
from numba.extending import register_model

from layoutevo.arrays.mapped import I64, MappedModel, MappedType
from layoutevo.trace import words

CHUNK = 1 << 18
_SKIP, _ARRAY, _AXIS, _INDEX = range(4)
_NEVER = 1 << 62
_HEARTBEAT = 1 << 28


class Stop(Exception):
    """Raised inside the kernel to leave it early."""


class Consumer(NamedTuple):
    """`wants(position)` gives the next position of interest, or None; `take` gets the words from there."""

    wants: Callable[[int], int | None]
    take: Callable[[int, np.ndarray], None]


class Tape:
    """The state that one compiled kernel shares with Python. Its addresses are baked into the code."""

    def __init__(self) -> None:
        self.state = np.zeros(8, np.int64)
        self.buffer = np.zeros(CHUNK, np.int64)
        self.cancelled = False
        self.sites = itertools.count()
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int64)(self._drain)
        callback = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.addresses = (self.state.ctypes.data, self.buffer.ctypes.data, callback)

    def play(self, call: Callable[[], Any], consumer: Consumer | None) -> int:
        """Run a kernel and return the number of accesses that it made before it ended or was left."""
        self._consumer = consumer
        self._error: Exception | None = None
        self.state[_ARRAY] = -1
        self._seek(0)
        try:
            call()
        except Stop:
            if self._error:
                raise self._error from None
            return self._start
        finally:
            self._consumer = None  # numba keeps types, and so this tape, for ever
        if consumer and self.state[_SKIP] < 0:
            consumer.take(self._start, self.buffer[: -self.state[_SKIP]])
        return self._start - int(self.state[_SKIP])

    @property
    def fault(self) -> tuple[int, int, int] | None:
        """The array, axis and index of an access that was out of range."""
        return None if self.state[_ARRAY] < 0 else tuple(self.state[_ARRAY : _INDEX + 1].tolist())

    def _seek(self, position: int) -> bool:
        wanted = self._consumer.wants(position) if self._consumer else _NEVER
        if wanted is None:
            return False
        # A long skip is cut short now and then, so that a cancelled run ends.
        self._start = min(wanted, position + _HEARTBEAT)
        self.state[_SKIP] = self._start - position
        return True

    def _drain(self) -> int:
        try:
            if self._consumer:
                self._consumer.take(self._start, self.buffer)
            return self.cancelled or not self._seek(self._start + CHUNK)
        except Exception as error:  # ctypes would print it and carry on
            self._error = error
            return 1


class RecordingSpec(NamedTuple):
    """With no `strides` there is no data, and every load gives 1. With `counts_only`, nothing is kept."""

    dtype: Any
    shape: tuple[int, ...]
    writable: bool
    strides: tuple[int, ...] | None
    counts_only: bool
    group: int  # arrays that the kernel swaps or selects between must have the same type
    tape: Tape


class Recording:
    """Stands in for an array in a traced kernel."""

    def __init__(
        self, array: np.ndarray, number: int, group: int, tape: Tape, hollow: bool, counts_only: bool
    ) -> None:
        self.array = array
        # The array's number travels in the pointer's top byte, since a group shares one type.
        self.address = array.ctypes.data | number << 56
        strides, writable = None if hollow else array.strides, hollow or array.flags.writeable
        spec = from_dtype(array.dtype), array.shape, writable, strides, counts_only, group, tape
        self._numba_type_ = RecordingType(RecordingSpec(*spec))


class RecordingType(MappedType):
    def load(self, context: Any, builder: Any, array: Any, index: list[Any]) -> Any:
        self._record(context, builder, array, index, 0)
        if self.spec.strides is None:
            return context.get_constant_generic(builder, self.dtype, 1)
        return super().load(context, builder, array, index)

    def store(self, context: Any, builder: Any, array: Any, index: list[Any], value: Any) -> None:
        self._record(context, builder, array, index, words.STORE)
        if self.spec.strides is not None:
            super().store(context, builder, array, index, value)

    def pointer(self, context: Any, builder: Any, array: Any, index: list[Any]) -> Any:
        address = builder.and_(builder.ptrtoint(array.data, I64), I64((1 << 56) - 1))
        for i, stride in zip(index, self.spec.strides):
            address = builder.add(address, builder.mul(i, I64(stride)))
        return builder.inttoptr(address, array.data.type)

    def _slot(self, builder: Any, slot: int) -> Any:
        return builder.inttoptr(I64(self.spec.tape.addresses[0] + 8 * slot), I64.as_pointer())

    def _record(self, context: Any, builder: Any, array: Any, index: list[Any], flag: int) -> None:
        number = builder.lshr(builder.ptrtoint(array.data, I64), I64(56))
        if self.spec.strides is not None:
            self._check(context, builder, number, index)
        # The count is stored after the branch, so the compiler can carry it round a loop in a register.
        skip = cgutils.alloca_once(builder, I64)
        builder.store(builder.sub(builder.load(self._slot(builder, _SKIP)), I64(1)), skip)
        if not self.spec.counts_only:
            with cgutils.if_unlikely(builder, builder.icmp_signed("<", builder.load(skip), I64(0))):
                if self.spec.strides is None:
                    self._check(context, builder, number, index)
                self._write(context, builder, builder.shl(number, I64(words.ARRAY_SHIFT)), index, flag, skip)
        builder.store(builder.load(skip), self._slot(builder, _SKIP))

    def _write(self, context: Any, builder: Any, word: Any, index: list[Any], flag: int, skip: Any) -> None:
        _, buffer, callback = self.spec.tape.addresses
        word = builder.or_(word, I64(next(self.spec.tape.sites) % words.SITES << words.SITE_SHIFT | flag))
        for i, shift in zip(index, words.shifts(self.spec.shape)):
            word = builder.or_(word, builder.shl(i, I64(shift)))
        # While recording, the count runs on below zero, and so gives the place in the buffer.
        place = builder.not_(builder.load(skip))
        builder.store(word, builder.gep(builder.inttoptr(I64(buffer), I64.as_pointer()), [place]))
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", place, I64(CHUNK - 1))):
            drain = builder.inttoptr(I64(callback), ir.FunctionType(I64, []).as_pointer())
            with builder.if_then(builder.icmp_signed("!=", builder.call(drain, []), I64(0))):
                context.call_conv.return_user_exc(builder, Stop, ())
            builder.store(builder.load(self._slot(builder, _SKIP)), skip)

    def _check(self, context: Any, builder: Any, number: Any, index: list[Any]) -> None:
        for axis, (i, extent) in enumerate(zip(index, self.spec.shape)):
            with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", i, I64(extent))):
                written = builder.select(builder.icmp_signed("<", i, I64(0)), builder.sub(i, I64(extent)), i)
                for slot, value in ((_ARRAY, number), (_AXIS, I64(axis)), (_INDEX, written)):
                    builder.store(value, self._slot(builder, slot))
                context.call_conv.return_user_exc(builder, Stop, ())


register_model(RecordingType)(MappedModel)
