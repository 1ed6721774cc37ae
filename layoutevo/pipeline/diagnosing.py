"""Measuring what limits each hot line on this machine, and trying the changes that are only advised."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layoutevo.backends.interface import Alternative, Inspector, Runner
from layoutevo.backends.memory import COPIES_TO_TIME
from layoutevo.backends.registry import backend_named
from layoutevo.capturing.calls import Captured
from layoutevo.diagnosis import Advice, Change, Compiling, Diagnosis, Hotspot, Limit, Pace, Renumbering
from layoutevo.errors import KernelError
from layoutevo.machine import Machine
from layoutevo.measure.check import identical
from layoutevo.measure.comparison import compare
from layoutevo.measure.statistics import LEAST_PAIRS
from layoutevo.program import Program, Step
from layoutevo.simulate.cpu.renumbering import renumbering_for
from layoutevo.simulate.cpu.simulator import CpuSimulator
from layoutevo.simulate.explanation import Explanation, LineCounts
from layoutevo.trace.carried import carried_lines

_MOST_ACCESSES = 2e10  # in one call, which would then take many seconds
_OVERLAPPED = 4  # misses that a core waits for at once, where no prefetcher helps
_WORTH_ADVICE = 0.15  # a loop's share of the time
_CURABLE = (Limit.SCALAR, Limit.CHAIN, Limit.MEMORY)  # the last may be a mistake, which a gain would show
_COMPARING = 0.25  # seconds for each piece of advice, or what three pairs take
_WORTH_A_CACHE, _WORTH_A_LINE = 0.15, 0.02  # compiling's share of a program's time, and a kernel's of that
_PROBING = 0.3  # of the time for compiling a kernel: what it takes to make machine code of it again


class Allowance(NamedTuple):
    """Seconds: for `sampling` the calls, and in `all`. Nothing is begun that would not fit.

    `calls` is what one of each call takes, if that is known.
    """

    sampling: float
    all: float
    calls: float = 0.0


FOR_EXPLAIN, AFTER_KEEP = Allowance(0.3, 60.0), Allowance(0.1, 1.0)
_LONGEST_ADVISED_CALL = 0.4  # seconds; a comparison takes eight calls


def diagnose(
    runner: Runner,
    simulators: Sequence[CpuSimulator],
    counted: Sequence[Explanation],
    allowance: Allowance,
    start: float,
) -> Diagnosis | None:
    """`counted` has each call's counts. The allowance counts from the `start`."""
    end, steps = start + allowance.all, runner.program.steps
    machine = simulators[0].machine
    is_too_large = COPIES_TO_TIME * runner.program.nbytes > runner.free_bytes()
    if is_too_large or any(one.accesses > _MOST_ACCESSES for one in simulators):
        return None
    inspectors = [*filter(None, map(runner.inspector, steps))]
    needed = allowance.calls + _PROBING * sum(one.compiling for one in inspectors)
    if len(inspectors) < len(steps) or needed > allowance.all:
        return None
    seconds, by_step = Counter[str](), []
    for step, inspector, simulator, counts in zip(steps, inspectors, simulators, counted):
        arrays = defaultdict(list)
        for row in counts.lines:
            arrays[row.array].append(row.line)
        lines, found = inspector.hotspots(
            carried_lines(simulator.trace), arrays, allowance.sampling / len(steps) ** 0.5
        )
        seconds.update(lines)
        by_step.append([_with_traffic(one, step, counts.lines, machine) for one in found])
    hotspots = sorted((one for own in by_step for one in own), key=lambda one: -one.seconds)
    if not hotspots:
        return None
    pace = inspectors[0].pace(machine, {level for one in hotspots for level in one.traffic})
    advice = [
        one
        for step, inspector, own in zip(steps, inspectors, by_step)
        for one in _advice(step, inspector, own, sum(seconds.values()), pace, end)
    ]
    is_parallel = any(one.is_parallel for one in inspectors)
    return Diagnosis(dict(seconds), tuple(hotspots), pace, tuple(advice), is_parallel)


def renumberings(
    runner: Runner, simulators: Sequence[CpuSimulator], counted: Sequence[Explanation]
) -> Iterator[Renumbering]:
    for step, simulator, counts in zip(runner.program.steps, simulators, counted):
        if not step.value_independent and any(
            not walk.is_regular for row in counts.lines for walk in row.walks
        ):
            found = runner.backend.arrays(runner.inputs(step))
            arrays = {name: found[place][0] for place, name in step.arrays.items() if place in found}
            if one := renumbering_for(counts.lines, arrays, step.buffers, simulator.machine):
                yield one


def _with_traffic(hotspot: Hotspot, step: Step, rows: Sequence[LineCounts], machine: Machine) -> Hotspot:
    """Calls are measured back to back, so a cache that holds all of their arrays fetches next to nothing."""
    rows = [row.times(step.weight) for row in rows if row.line in hotspot.lines]
    size, caches = sum(one.nbytes for one in step.buffers.values()), machine.caches
    traffic, stalls = dict[str, float](), sum(row.page_misses for row in rows) * machine.tlb_latency
    for cache, wait in zip(caches, [*(one.latency for one in caches[1:]), machine.memory_latency]):
        missed = [(row.conflicts if size <= cache.size else row.misses).get(cache.name, 0) for row in rows]
        stalls += wait * sum(count for count, row in zip(missed, rows) if not row.is_streamed(cache.line))
        traffic |= {cache.name: sum(missed) * cache.line} if sum(missed) else {}
    return replace(hotspot, traffic=traffic, stalls=stalls / _OVERLAPPED)


def _advice(
    step: Step, inspector: Inspector, hotspots: Sequence[Hotspot], whole: float, pace: Pace, end: float
) -> list[Advice]:
    """What gains. Failing that, what did not or could not be tried, where the compiled code is the limit."""
    hot = [one for one in hotspots if one.seconds >= _WORTH_ADVICE * whole and one.limit(pace) in _CURABLE]
    call, found = sum(one.seconds for one in hotspots) / step.weight, []
    for alternative in inspector.alternatives({kind for one in hot for kind in one.loop.hindrances}):
        needed = inspector.compiling + (2 * LEAST_PAIRS + 2) * call
        has_time = call < _LONGEST_ADVISED_CALL and time.monotonic() + needed < end
        advice = _tried(inspector, alternative, end) if has_time else alternative.advice
        found.append(replace(advice, affects=tuple(line for one in hotspots for line in one.lines)))
    is_code = any(one.limit(pace) != Limit.MEMORY for one in hot)
    return [one for one in found if one.gains] or [
        one for one in found if is_code or one.change == Change.RECORDS
    ]


def _tried(inspector: Inspector, alternative: Alternative, end: float) -> Advice:
    given, advice = inspector.given, alternative.advice

    def outcome() -> Advice:
        is_exact = None
        if advice.change != Change.RECORDS:
            given.call()
            expected = {name: np.array(value) for name, value in given.outputs().items()}
            changed.call()
            found = changed.outputs()
            is_exact = expected.keys() == found.keys() and all(
                identical(expected[n], found[n]) for n in found
            )
        comparison = compare(given.call, changed.call, deadline=min(time.monotonic() + _COMPARING, end))
        return replace(advice, speedup=comparison.speedup, is_exact=is_exact)

    try:
        changed = alternative.trial()
    except Exception:  # numba raises anything for a kernel that does not suit the change
        return advice
    try:
        return given.supervised(outcome)
    except KernelError:
        return advice


def compiling_of(captured: Captured, program: Program) -> Compiling | None:
    """If it is worth a word. A kernel that another one calls may have been compiled in that one's time."""
    whole = captured.seconds - captured.copying
    if captured.compiling <= _WORTH_A_CACHE * whole or program.device != "cpu":
        return None
    kernels = [*dict.fromkeys(one.kernel for one in captured.series)]
    found = sorted(backend_named(program.backend).caching(kernels), key=lambda one: -one[1])
    if not found:  # the time went into filling caches, or reading them
        return None
    found = [
        (replace(advice, line=Path(advice.line).name), saved)
        for advice, saved in found
        if saved > _WORTH_A_LINE * captured.compiling
    ]
    saved = min(sum(seconds for _, seconds in found), captured.compiling)
    return Compiling(
        whole, captured.compiling, captured.kernel_seconds, saved, tuple(one for one, _ in found)
    )
