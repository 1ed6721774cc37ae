"""Measuring one call of a numba kernel as it is given, and copies of it with other options."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numba
import numpy as np
from numba import types

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import Alternative, Inspector, Trial
from layoutevo.backends.numba_cpu.calibrate import pace_of
from layoutevo.backends.numba_cpu.probing import advice
from layoutevo.backends.numba_cpu.probing.hotspots import hotspots_of
from layoutevo.backends.numba_cpu.probing.probe import Probe, Readings
from layoutevo.backends.numba_cpu.running import KernelThread, reseed
from layoutevo.diagnosis import Hindrance, Hotspot, Pace
from layoutevo.machine import Machine
from layoutevo.packed.clones import Clones, full_arguments
from layoutevo.packed.objects import as_records
from layoutevo.packed.storage import copy_whole_elements
from layoutevo.program import Step

_PLAIN_SHARE = 0.25  # of the time for measuring goes into the unchanged code, which gives the seconds
_MANY_FAULTS = 1000


class _Arguments:
    """Copies that are as they were given before each call, since a kernel may take its work from them."""

    def __init__(self, kernel: Any, given: Mapping[str, Any]) -> None:
        self._kernel, self._given = kernel, given
        self.values: dict[str, Any] = {}

    def fresh(self) -> list[Any]:
        if self.values and self._changed is not None:
            for ours, theirs in self._changed:
                copy_whole_elements(ours, theirs)
        else:
            self.values = copy_arguments(self._given)
            self._args = full_arguments(self._kernel, self.values)
        return self._args

    @cached_property
    def _changed(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """The arrays that the first call changed, with their originals. None if it may have changed more."""
        pairs = zip(_flat((*self.values.values(),)), _flat((*self._given.values(),)))
        copies = [(ours, theirs) for ours, theirs in pairs if ours is not theirs]
        if not all(isinstance(ours, np.ndarray) for ours, _ in copies):
            return None
        return [pair for pair in copies if pair[0].flags.writeable and not np.array_equal(*pair)]


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, tuple) else [value]


class _Repeatable(Trial):
    def __init__(self, entry: Callable[..., Any], copies: _Arguments, run: Any, is_parallel: bool) -> None:
        self._entry, self._copies, self._run, self._is_parallel = entry, copies, run, is_parallel

    def call(self) -> float:
        self.returned, args = None, self._copies.fresh()
        self.arguments = self._copies.values
        reseed()
        busy, start = time.thread_time(), time.perf_counter()
        self.returned = self._entry(*args)
        seconds = time.perf_counter() - start
        return (
            seconds if self._is_parallel else min(seconds, time.thread_time() - busy)
        )  # others may take turns

    def supervised(self, work: Callable[[], Any]) -> Any:
        return self._run(work)


class NumbaInspector(Inspector):
    """`compiled` is the result of compiling the `clones`, with their line tables."""

    def __init__(self, step: Step, clones: Clones, compiled: Any, limit: float) -> None:
        self._step, self._clones, self._compiled, self._limit = step, clones, compiled, limit
        self._thread, self.is_parallel = KernelThread(), clones.uses("parallel")
        self.compiling = advice.compiling_seconds(compiled)

    @cached_property
    def _arguments(self) -> _Arguments:
        return _Arguments(self._step.kernel, self._step.values())

    @cached_property
    def given(self) -> Trial:  # type: ignore[override]
        return self._trial(self._compiled.entry_point)

    def _trial(self, entry: Callable[..., Any], arguments: _Arguments | None = None) -> Trial:
        def run(work: Callable[[], Any]) -> Any:
            return self._thread.run(self._step.name, work, self._limit, parallel=self.is_parallel)

        return _Repeatable(entry, arguments or self._arguments, run, self.is_parallel)

    def hotspots(
        self, carried: Collection[tuple[str, str]], arrays: Mapping[str, Collection[str]], seconds: float
    ) -> tuple[dict[str, float], list[Hotspot]]:
        probe = Probe(self._compiled)
        each, readings = self.given.supervised(lambda: self._measured(probe, seconds))
        unknown = {
            line
            for name, kind in zip(self._step.parameters, self._compiled.signature.args)
            if isinstance(kind, types.Array) and kind.layout == "A"
            for line in arrays.get(self._step.arrays.get(name, ""), ())
        }
        return hotspots_of(probe, readings, each, self._step.weight, carried, unknown)

    def _measured(self, probe: Probe, seconds: float) -> tuple[float, Readings]:
        """A call that takes all the time there is runs only with the probe."""
        if self.is_parallel:  # several threads would fight for the probe's counters
            numba.set_num_threads(1)
        times: list[float] = []

        def repeat(trial: Trial, span: float) -> int:
            end, before = time.monotonic() + span, len(times)
            while len(times) == before or time.monotonic() < end:
                times.append(trial.call())
            trial.returned = None
            return len(times) - before

        probed = self._trial(probe.call)
        readings = probe.read(lambda: repeat(probed, 0))
        if times[0] < seconds:  # the first call met cold caches, and memory that malloc had yet to get
            repeat(self.given, _PLAIN_SHARE * seconds)
            plain = times[1:]
            readings = probe.read(lambda: repeat(probed, (1 - _PLAIN_SHARE) * seconds))
            return float(np.quantile(plain, 0.25)), readings
        if sum(readings.faults.values()) > _MANY_FAULTS:  # a hypervisor may have had to fetch those pages
            readings = probe.read(lambda: repeat(probed, 0))
        return times[-1], readings

    def pace(self, machine: Machine, levels: Collection[str]) -> Pace:
        return pace_of(machine, frozenset(levels))

    def alternatives(self, hindrances: Collection[Hindrance]) -> Iterator[Alternative]:
        def compiled(values: Mapping[str, Any], **options: Any) -> Any:
            clones = Clones(self._step.kernel, nogil=True, **options)
            self._kept.append(clones)  # they own the machine code
            return clones.compile(full_arguments(self._step.kernel, values)).entry_point

        def with_options(options: dict[str, Any]) -> Callable[[], Trial]:
            return lambda: self._trial(compiled(values, **options))

        def with_records(name: str) -> Callable[[], Trial]:
            def trial() -> Trial:
                changed = values | {name: as_records(values[name])}
                return self._trial(compiled(changed), _Arguments(self._step.kernel, changed))

            return trial

        values, self._kept = self._step.values(), list[Clones]()
        for one, options in advice.options_for(self._step.kernel, hindrances):
            yield Alternative(one, with_options(options))
        for one, name in advice.lists_of_objects(self._step.kernel, values):
            yield Alternative(one, with_records(name))
