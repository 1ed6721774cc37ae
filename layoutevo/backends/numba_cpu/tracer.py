"""Tracing a numba kernel: compiling it for recording arrays, and the runs that record them."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numba import typeof
from numba.np.numpy_support import as_dtype

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.numba_cpu.deadline import compiling_until
from layoutevo.backends.numba_cpu.recording import Mode, Recorder, Recording, RecordingPipeline, RecordingSite
from layoutevo.backends.numba_cpu.running import KernelThread
from layoutevo.backends.numba_cpu.survey import Failure, Selection, failure_of, plain_text, survey
from layoutevo.backends.numba_cpu.tape import Consumer, Tape
from layoutevo.errors import KernelError, out_of_range
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.packed.clones import Clones, full_arguments
from layoutevo.packed.containers import arrays_in, with_leaves
from layoutevo.program import Buffer, Place, Step
from layoutevo.program.obstacle import Obstacle
from layoutevo.trace.model import CpuTrace
from layoutevo.trace.sampling import Sampler
from layoutevo.trace.words import ARRAYS, CHUNK, FIELD_MARK

_MOST_ACCESSES_A_SECOND = 5e9
_BETWEEN_LOOKS = 1 << 26  # accesses between two looks at the clock


@dataclass
class _Allocation:
    """An allocation site of two or more axes. Its type is known once the call that allocates is typed."""

    line: str
    rank: int
    plain: Any = None


@dataclass(frozen=True)
class _Build:
    recorder: Recorder
    entry: Any
    clones: Clones  # they own the machine code
    seconds: float  # of compiling


class Tracer:
    """Finds out on construction which arrays of a call can be recorded, and so packed: see `selection`."""

    def __init__(self, step: Step, buffers: dict[str, Buffer], deadline: float = math.inf) -> None:
        self._step, self._deadline = step, deadline
        self._fields = {place: [f.name for f in buffers[name].fields] for place, name in step.arrays.items()}
        # A slot has a place, and is followed by one for each of its fields.
        self._owners = [place for place, fields in self._fields.items() for _ in (place, *fields)]
        self._slots = {place: 1 + self._owners.index(place) for place in step.arrays}
        self._tape = Tape(len(self._owners) + ARRAYS)
        self._shapes = {place: buffers[name].shape for place, name in step.arrays.items()}
        self._allocations: dict[str, _Allocation] = {}
        self._builds: dict[Any, _Build] = {}
        self._has_data = not step.value_independent
        self._given = step.values() if self._has_data else step.outline()
        if not self._has_data and (self._attempt(Selection()) or self._allocations):
            self._has_data, self._given = True, step.values()
        self.selection = survey(self._attempt, self._kinds)

    @property
    def ties(self) -> set[frozenset[str]]:
        found = {*self.selection.groups, *self._build(self.selection, self._mode).recorder.ties}
        return {places for places in found if len(places) > 1}

    @property
    def clones(self) -> Clones:
        return self._build(self.selection, self._mode).clones

    def allocated(self, limit: float) -> dict[str, Buffer]:
        """The arrays that the kernel allocates, by place. Finding their extents takes one run."""
        buffers = {}
        for place, site in self._allocations.items():
            if site.plain and place not in self.selection.fixed:
                self.count(limit)
                if all(shape := self._tape.extents(self._slots[place], site.rank)):
                    order = tuple(range(site.rank))[:: -1 if site.plain.layout == "F" else 1]
                    buffers[place] = Buffer(shape, as_dtype(site.plain.dtype).name, order, site=site.line)
        self._shapes |= {place: buffer.shape for place, buffer in buffers.items()}
        return buffers

    def count(self, limit: float) -> int:
        if "_total" not in vars(self):
            self._total = self._counted(limit)
        return self._total

    def _counted(self, limit: float) -> int:
        """Code that only counts is far faster. It is compiled once the run has taken as long as that will."""
        if self._has_data:
            return self._run(None, limit)
        start, gave_up = 0.0, False
        patience = min(self._build(self.selection, self._mode).seconds, limit / 4)

        def wants(position: int) -> tuple[int, int] | None:
            nonlocal start, gave_up
            start = start or time.monotonic()  # not before, since the first copies of a process may compile
            gave_up = time.monotonic() - start > patience
            return None if gave_up else (position + _BETWEEN_LOOKS, 1)

        total = self._run(Consumer(wants, lambda position, words: None), limit)
        return self._run(None, limit) if gave_up else total

    def record(self, names: Mapping[str, str], near: int, far: int, limit: float) -> CpuTrace:
        """Count the accesses, then run again to keep a sample. Cache sizes are in elements.

        `names` has the buffer at each place.
        """
        end, total = time.monotonic() + limit, self.count(limit / 2)
        if total > limit * _MOST_ACCESSES_A_SECOND:
            raise KernelError(
                f"The kernel {self._step.name} makes {total:.1e} accesses: too slow for the budget. "
                "Use a smaller shape, or raise --budget."
            )
        sampler = Sampler(total, near, far)
        if total:
            self._run(Consumer(sampler.wants, sampler.take), max(end - time.monotonic(), limit / 2))
        arrays = [
            FIELD_MARK.join(filter(None, (names[place], field))) for place, field, _ in self._recorded()
        ]
        return sampler.trace(
            tuple(arrays[:ARRAYS]), tuple(self._build(self.selection, self._mode).recorder.lines)
        )

    def stream(self, take: Callable[[np.ndarray], None]) -> int:
        """Hand over every access, a chunk at a time, and return their number."""
        return self._run(Consumer(lambda at: (at, CHUNK), lambda at, words: take(words)), math.inf)

    @property
    def _mode(self) -> Mode:
        return Mode.WITH_DATA if self._has_data else Mode.WITHOUT_DATA

    def _kinds(self) -> dict[str, Any]:
        arrays = {
            p: a for name, value in self._given.items() for p, a in arrays_in(value, name) if p in self._slots
        }
        by_importance = sorted(arrays, key=lambda place: (arrays[place].ndim < 2, -arrays[place].nbytes))
        allocated = {place: site.plain for place, site in self._allocations.items()}
        return {place: typeof(arrays[place]) for place in by_importance} | allocated

    def _attempt(self, selection: Selection) -> Failure | None:
        try:
            self._build(selection, self._mode)
        except _Refused as refused:
            return refused.failure
        return None

    def _build(self, selection: Selection, mode: Mode) -> _Build:
        key = frozenset(selection.fixed), frozenset(g for g in selection.groups if len(g) > 1), mode
        if key not in self._builds:
            recorder, start = Recorder(self._tape, mode), time.monotonic()
            sites = partial(self._site, recorder, selection, {})
            options = {"parallel": False, "nogil": True, "boundscheck": True}
            clones = Clones(self._step.kernel, sites, RecordingPipeline, **options)
            try:
                with compiling_until(self._deadline):
                    entry = clones.compile(self._arguments(self._given, recorder, selection)).entry_point
            except Exception as error:
                files = {function.py_func.__code__.co_filename for function in clones.functions}
                raise _Refused(self._step.name, error, failure_of(error, recorder.refusals, files)) from error
            self._builds[key] = _Build(recorder, entry, clones, time.monotonic() - start)
        return self._builds[key]

    def _site(
        self, recorder: Recorder, selection: Selection, made: dict[str, Any], place: str, line: str
    ) -> Any:
        if place not in made and place not in selection.fixed:
            made[place] = RecordingSite(recorder, selection.group_of(place), partial(self._slot, place, line))
        return made.get(place)

    def _slot(self, place: str, line: str, rank: int, plain: Any = None) -> int | None:
        """An allocation site's slot, unless this allocation is not to be recorded."""
        if place not in self._slots and 2 <= rank <= MAX_RANK and len(self._slots) < ARRAYS:
            self._owners.append(place)
            self._slots[place], self._allocations[place] = len(self._owners), _Allocation(line, rank)
        site = self._allocations.get(place)
        if site is None or site.rank != rank:
            return None
        site.plain = site.plain or plain
        return self._slots[place]

    def _arguments(self, given: dict[str, Any], recorder: Recorder, selection: Selection) -> list[Any]:
        def recording(place: str, array: Any) -> Any:
            if place not in self._step.arrays or place in selection.fixed:
                return array
            addressing = recorder.addressing(selection.group_of(place), array.ndim)
            return Recording(array, self._slots[place], addressing)

        values = with_leaves(given, recording)
        return full_arguments(self._step.kernel, values)

    def _recorded(self) -> list[tuple[str, str, int]]:
        """The place, field and slot of each array of the trace. Past the limit, fields count as the last."""
        used = self._build(self.selection, self._mode).recorder.fields
        whole = [(place, "", self._slots[place]) for place in self._shapes if not self._fields.get(place)]
        return whole + [
            (place, field, slot)
            for place, fields in self._fields.items()
            for slot, field in enumerate(fields, self._slots[place] + 1)
            if (place, field) in used
        ]

    def _run(self, consumer: Consumer | None, limit: float) -> int:
        for place, shape in self._shapes.items():
            self._tape.describe(self._slots[place], 0, shape)
        for number, (place, _, slot) in enumerate(self._recorded()):
            self._tape.describe(slot, min(number, ARRAYS - 1), self._shapes[place])
        build = self._build(self.selection, self._mode if consumer or self._has_data else Mode.COUNTING)
        given = copy_arguments(self._given, keep=() if self._has_data else self._step.arrays)
        args = self._arguments(given, build.recorder, self.selection)
        try:
            total = KernelThread().run(
                self._step.name, lambda: self._tape.play(lambda: build.entry(*args), consumer), limit
            )
        except BaseException as error:
            self._tape.cancelled = True
            if isinstance(error.__cause__, IndexError) and (fixed := [*self.selection.fixed]):
                raise KernelError(
                    f"{error} The index is into a local array, or into {', '.join(fixed)}."
                ) from error
            raise
        if fault := self._tape.fault:
            place = self._owners[fault[0] - 1]
            rank = self._allocations[place].rank if place in self._allocations else len(self._shapes[place])
            name = Place.of(place).variable
            raise out_of_range(self._step.name, name, self._tape.extents(fault[0], rank), *fault[1:])
        return total

    @cached_property
    def unreached(self) -> dict[str, Obstacle]:
        """The allocation sites that must stay as they are."""
        return {place: why for place, why in self.selection.fixed.items() if place in self._allocations}


class _Refused(KernelError):
    """It reaches the user only if the kernel does not compile for tracing even with no array recorded."""

    def __init__(self, name: str, error: Exception, failure: Failure) -> None:
        super().__init__(f"numba cannot compile {name} on one thread, to trace it.\n{plain_text(error)}")
        self.failure = failure
