"""A trace of NumPy code: its whole-array operations. NumPy's walk of each follows from the layouts."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from layoutevo.trace.model import CpuTrace

Ints = tuple[int, ...]


class Stored(NamedTuple):
    """An array with memory of its own, as it was seen. It is the `buffer`, or was computed from that."""

    shape: Ints
    strides: Ints
    itemsize: int
    buffer: str = ""


class Part(NamedTuple):
    """A view of the stored array number `slot`, which begins at that array's element `start`.

    Axis `n` of the view has `shape[n]` elements, which lie `step[n]` apart on the stored axis `along[n]`.
    """

    slot: int
    start: Ints
    along: Ints
    step: Ints
    shape: Ints

    def strides(self, stored: Ints) -> Ints:
        return tuple(stored[axis] * step for axis, step in zip(self.along, self.step))


class Way(Enum):
    """How an operation walks its operands."""

    BY_MEMORY = auto()  # all together, in their order in memory, which the result takes too
    BY_INDEX = auto()  # each in C order
    BY_COMPONENT = auto()  # each in C order, once for every index of its last axis
    UNSEEN = auto()  # in a kernel


@dataclass(frozen=True)
class Operation:
    """It is done `count` times, on a `line` that takes a `share` of the measured time.

    `result` is the slot that it fills. `reduced` has the axes that it adds up or selects along.
    The `small` arrays among its operands never change, but they too can cut its inner loop short.
    One that `restores` is given copies in C order, so that it rounds as it did.
    """

    way: Way
    operands: tuple[Part, ...]
    result: int | None
    line: str
    reduced: Ints = ()
    small: tuple[Stored, ...] = ()
    count: float = 1.0
    share: float = 0.0
    restores: bool = False


@dataclass(frozen=True)
class NumpyTrace(CpuTrace):
    """It has no words, since those would differ from plan to plan. `arrays` names the buffers in `slots`."""

    slots: Ints = ()
    stored: tuple[Stored, ...] = ()
    operations: tuple[Operation, ...] = ()
