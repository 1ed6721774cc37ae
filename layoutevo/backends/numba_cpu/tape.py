"""What a traced kernel shares with Python: a count of its accesses, and a buffer for those that are wanted.

Each access counts down. Only when the count runs out is the access written to the buffer, and only
when the buffer is full does Python run. Skipping therefore costs about one instruction an access.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout import Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.trace import words

SKIP, LAST, FAULT_SLOT, FAULT_AXIS, FAULT_INDEX = range(5)
"""The entries of `Tape.state`. Python runs once the place `LAST` of the buffer is written."""
PREFIX, EXTENTS, SHIFTS = 0, 1, 1 + MAX_RANK
"""Where a row of `Tape.slots` has an array's part of a word, its extents, and the places of its indices."""
_NEVER = 1 << 62
_HEARTBEAT = 1 << 28  # a long skip is cut short this often, so that a cancelled run ends


class Stop(Exception):
    """Raised inside the kernel to leave it early."""


class Consumer(NamedTuple):
    """`wants(position)` gives the next position of interest and a length, or None. `take` gets the words."""

    wants: Callable[[int], tuple[int, int] | None]
    take: Callable[[int, np.ndarray], None]


class Addresses(NamedTuple):
    state: int
    slots: int
    buffer: int
    drain: int


class Tape:
    """Its addresses are baked into the code. Each recorded array has a slot; slot 0 stands for none."""

    def __init__(self, slots: int) -> None:
        self.state = np.zeros(FAULT_INDEX + 1, np.int64)
        self.slots = np.zeros((1 + slots, SHIFTS + MAX_RANK), np.int64)
        self.buffer = np.zeros(words.CHUNK, np.int64)
        self.cancelled = False
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int64)(self._drain)
        callback = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.addresses = Addresses(
            self.state.ctypes.data, self.slots.ctypes.data, self.buffer.ctypes.data, callback
        )

    def describe(self, slot: int, number: int, shape: Shape) -> None:
        """Say how the accesses of a slot become words: as those of the trace's array `number`."""
        self.slots[slot, PREFIX] = number << words.ARRAY_SHIFT
        self.slots[slot, EXTENTS:][: len(shape)] = shape
        self.slots[slot, SHIFTS:][: len(shape)] = words.shifts(shape)

    def extents(self, slot: int, rank: int) -> Shape:
        """For an allocation site, the largest that it has had."""
        return tuple(self.slots[slot, EXTENTS:][:rank].tolist())

    def play(self, call: Callable[[], Any], consumer: Consumer | None) -> int:
        """Run a kernel and return the number of accesses that it made before it ended or was left."""
        self._consumer = consumer
        self._error: Exception | None = None
        self.state[FAULT_SLOT] = 0
        if not self._seek(0):
            return 0
        try:
            call()
        except Stop:
            if self._error:
                raise self._error from None
            return self._start
        finally:
            self._consumer = None
        if consumer and self._is_wanted and self.state[SKIP] < 0:
            consumer.take(self._start, self.buffer[: -self.state[SKIP]])
        return self._start - int(self.state[SKIP])

    @property
    def fault(self) -> list[int] | None:
        """The slot, axis and index of an access that was out of range."""
        return self.state[FAULT_SLOT:].tolist() if self.state[FAULT_SLOT] else None

    def _seek(self, position: int) -> bool:
        wanted = self._consumer.wants(position) if self._consumer else (_NEVER, 1)
        if wanted is None:
            return False
        self._is_wanted = wanted[0] <= position + _HEARTBEAT
        self._start, self._length = wanted if self._is_wanted else (position + _HEARTBEAT, 1)
        self.state[LAST] = self._length - 1
        self.state[SKIP] = self._start - position
        return True

    def _drain(self) -> int:
        try:
            if self._consumer and self._is_wanted:
                self._consumer.take(self._start, self.buffer[: self._length])
            return self.cancelled or not self._seek(self._start + self._length)
        except Exception as error:  # ctypes would print it and carry on
            self._error = error
            return 1
