"""A tape as a kernel: its operations are done again, on its sources in other layouts, and timed."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from time import perf_counter
from typing import Any

import numpy as np

from layoutevo.backends.numpy.arrays import is_array, is_on_gpu, wait_for_the_gpu, with_strides
from layoutevo.backends.numpy.tape import Entry, Tape, changed
from layoutevo.handover.source import Span
from layoutevo.packed.clones import Clones
from layoutevo.program.obstacle import Obstacle
from layoutevo.trace.operations import NumpyTrace, Operation, Part

_COLD_SHARE = 0.002  # of the time; a colder statement is replayed only for what a hot one takes from it


def operations_of(tape: Tape, entries: Sequence[Entry], restoring: Collection[Span] = ()) -> list[Operation]:
    """Each counts for its part of all the runs of its statement."""
    recorded, seconds = Counter((one.tally, one.span) for one in entries), defaultdict[str, float](float)
    for tally in tape.tallies():
        seconds[tally.line] += tally.seconds
    return [
        replace(
            one.operation,
            count=one.turns * one.tally.count / recorded[one.tally, one.span],
            share=round(min(seconds[one.tally.line] / tape.seconds, 1), 4),
            restores=one.span in restoring,
        )
        for one in entries
    ]


def trace_of(tape: Tape, operations: Sequence[Operation], buffers: Mapping[str, str]) -> NumpyTrace:
    """`buffers` has the program's name for each buffer of the tape that it has."""
    slots = {buffers[name]: slot for name, slot in tape.buffers.items() if name in buffers}
    stored = tuple(one._replace(buffer=buffers.get(one.buffer, "")) for one in tape.stored)
    return NumpyTrace(
        (*slots,),
        0,
        (),
        (),
        np.zeros(0, np.int64),
        slots=(*slots.values(),),
        stored=stored,
        operations=(*operations,),
    )


@dataclass(eq=False)
class Replay:
    """It stands for a script's NumPy lines, and for the kernels that it calls between them.

    By buffer, `fixed` says why no patch can change it, and `copies` how often a patch would copy it.
    A patch would give copies in C order to the operations at the spans in `restoring`.
    `rounding` is the same for a patch that may round otherwise, if that differs.
    One that is `on_gpu` has CuPy's lines in place of NumPy's.
    """

    name: str
    tape: Tape
    fixed: dict[str, Obstacle] = field(default_factory=dict)
    copies: dict[str, float] = field(default_factory=dict)
    restoring: Collection[Span] = ()
    rounding: "Replay | None" = None
    on_gpu: bool = False

    def __post_init__(self) -> None:
        self.__name__ = self.name

    @cached_property
    def entries(self) -> list[Entry]:
        kept, needed = [], set[int | None]()
        for one in (one for one in reversed(self.tape.entries) if one.on_gpu == self.on_gpu):
            is_hot = one.tally.seconds >= _COLD_SHARE * self.tape.seconds
            if is_hot or one.span in self.restoring or one.rounds or one.operation.result in needed:
                kept.append(one)
                needed.update(part.slot for part in one.operation.operands)
        return kept[::-1]

    @cached_property
    def operations(self) -> list[Operation]:
        return operations_of(self.tape, self.entries, self.restoring)

    @cached_property
    def arguments(self) -> dict[str, np.ndarray]:
        """The sources that are used. Those without names are no buffers."""
        used = {part.slot for one in self.operations for part in one.operands}
        return {
            name: self.tape.sources[slot].values for name, slot in self.tape.buffers.items() if slot in used
        }

    def play(self, arguments: Mapping[str, np.ndarray], rounded: list[Any] | None = None) -> list[float]:
        """The seconds of each operation. The results that may round otherwise are added to `rounded`.

        Arrays are freed when the program would free them. Stores that were not recorded can change the
        length of a selection, so an operation may fail. It then takes forever, as do those that need it.
        """
        arrays = {slot: one.values for slot, one in self.tape.sources.items()}
        arrays |= {slot: arguments[name] for name, slot in self.tape.buffers.items() if name in arguments}
        last_uses = {part.slot: n for n, one in enumerate(self.operations) for part in one.operands}
        times = [math.inf] * len(self.entries)
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for n, (entry, operation) in enumerate(zip(self.entries, self.operations)):
                try:
                    times[n], result = self._timed(entry, operation, arrays)
                except (LookupError, ValueError, TypeError, ArithmeticError):
                    continue
                if operation.result in last_uses:
                    arrays[operation.result] = result
                if rounded is not None and entry.rounds:
                    rounded.append(result.get() if is_on_gpu(result) else np.array(result))
                del result
                for part in (part for part in operation.operands if last_uses[part.slot] == n):
                    arrays.pop(part.slot, None)
        return times

    def _timed(self, entry: Entry, operation: Operation, arrays: Mapping[int, Any]) -> tuple[float, Any]:
        """A kernel gets the values that it had, since it may take its indices from them."""

        def view(part: Any) -> Any:
            if not isinstance(part, Part):
                return part.copy() if is_array(part) else part
            whole, shape = wholes[part.slot], self.tape.stored[part.slot].shape
            if part[1:] == ((0,) * len(shape), (*range(len(shape)),), (1,) * len(shape), shape):
                return whole
            if whole.shape != shape:
                raise ValueError
            return with_strides(
                whole[tuple(slice(i, None) for i in part.start)], part.shape, part.strides(whole.strides)
            )

        start, wholes = self._now(), {part.slot: arrays[part.slot] for part in operation.operands}
        for slot, whole in wholes.items() if operation.restores else ():
            wholes[slot] = whole if whole.strides == self.tape.stored[slot].strides else whole.copy()
        restoring = self._now() - start
        for part, values in zip(operation.operands, entry.contents):
            view(part)[...] = values
        args, kwargs = changed(entry.args, view), changed(entry.kwargs, view)
        function = self._clone_of(entry.function) if entry.contents and not self.on_gpu else entry.function
        start = self._now()
        result = function(*args, **kwargs)
        return self._now() - start + restoring, result

    def _now(self) -> float:
        if self.on_gpu:
            wait_for_the_gpu()
        return perf_counter()

    @cached_property
    def _clone_of(self) -> Any:
        """The user's own kernel would write what it compiles to its cache."""
        return cache(lambda kernel: Clones(kernel).root)
