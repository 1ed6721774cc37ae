"""The fitness of a plan on a CPU, from a sample of the run or from all of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from layoutevo.fitness.arithmetic import Arithmetic
from layoutevo.fitness.estimate import FIDELITIES, Estimate
from layoutevo.fitness.last_level import SetSampler
from layoutevo.fitness.models import WEIGHTS, DefaultReplay, PaperReplay, delays, misses_at, near_caches
from layoutevo.fitness.placement import Placement, place
from layoutevo.layout import Plan
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.result.parts import Misses
from layoutevo.trace.model import CpuTrace

T = TypeVar("T")
AnyReplay = PaperReplay | DefaultReplay
# By fidelity: how many windows, what part of each, and how many histories.
_WINDOWS, _PART, _HISTORIES = (4, 8, 32), (6, 2, 1), (0, 4, 24)
# Covers what the spread among windows cannot show: the ends of the run, and finite warm-up.
_LEAST_ERROR = 0.02


def cache_elements(machine: Machine, arrays: Sequence[Buffer]) -> tuple[int, int]:
    """How many elements a window and a history must warm up. No history if all arrays fit easily."""
    itemsize = max(arrays, key=lambda array: array.nbytes).itemsize if arrays else 8
    near, last = near_caches(machine)[-1], machine.caches[-1]
    spills = near is not last and sum(array.nbytes for array in arrays) > last.size / 2
    return near.size // itemsize, last.size // itemsize if spills else 0


class CpuSimulator:
    def __init__(self, trace: CpuTrace, arrays: Mapping[str, Buffer], machine: Machine, model: str) -> None:
        self.trace, self.accesses = trace, float(trace.accesses)
        self._arrays, self._machine, self._paper = arrays, machine, model == "paper"
        self._kind = PaperReplay if self._paper else DefaultReplay
        streams = [] if self._paper else [window.measured[:8192] for window in _evenly(trace.windows, 8)]
        self._arithmetic = Arithmetic(trace.arrays, arrays, streams)
        self._samplers = [SetSampler(h, machine.caches[-1]) for h in trace.histories if h.warm < len(h.runs)]
        # Screening replays no history. It assumes the last level's misses of a decent layout.
        morton = {name: parse_for_cells("morton", arrays[name].shape).capped(2) for name in trace.arrays}
        guides = [self._last_level(self._place(plan), 1).mean(axis=0) for plan in ({}, morton)]
        self._typical = np.min(guides, axis=0, keepdims=True)

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        if not self.trace.windows:
            return Estimate(1.0, 0.0)
        if fidelity == FIDELITIES - 1 and self.trace.whole is not None:
            replay = self.start(plan)
            replay.feed(self.trace.whole)
            return self.finish(plan, replay, self.trace.accesses)
        near, last = self._sample(plan, self._place(plan), fidelity, near_caches(self._machine))
        mean_near, mean_last, extra = near.mean(axis=0), last.mean(axis=0), self._extra_cycles(plan)
        cost = self._cycles(mean_near, mean_last) + extra
        by_window = [self._cycles(counts, mean_last) for counts in near]
        by_history = [self._cycles(mean_near, missed) for missed in last]
        error = 2 * math.hypot(_standard_error(by_window), _standard_error(by_history)) / max(cost, 1e-9)
        return Estimate(max(cost, 1e-9), math.hypot(error, _LEAST_ERROR))

    def start(self, plan: Plan) -> AnyReplay:
        """Cold caches for an exact replay. Feed them every access, then call `finish`."""
        return self._replays(plan)(self._machine.caches, self._place(plan))

    def finish(self, plan: Plan, replay: AnyReplay, accesses: int) -> Estimate:
        replay.hierarchy.write_back()
        if not accesses:
            return Estimate(1.0, 0.0)
        return Estimate(
            self._kind.cycles(self._machine, replay.counts() / accesses) + self._extra_cycles(plan), 0.0
        )

    def terms(self, plan: Plan, fidelity: int) -> dict[str, float]:
        """What the default model's weights multiply, per access."""
        near, last = self._sample(plan, self._place(plan), fidelity, near_caches(self._machine))
        counts = self._complete(near.mean(axis=0), last.mean(axis=0))
        return delays(self._machine, counts) | self._instruction_terms(plan)

    def explain(self, plan: Plan) -> tuple[Misses, ...]:
        """Each array's misses. Those that remain when any line may go anywhere count as capacity."""
        if self._paper:
            return CpuSimulator(self.trace, self._arrays, self._machine, "default").explain(plan)
        if not self.trace.windows:
            return ()
        caches, placement = near_caches(self._machine), self._place(plan)
        scattered = placement._replace(
            stretches=np.full_like(placement.stretches, caches[0].line.bit_length() - 1)
        )
        roomy = [
            replace(c, sets=max(c.sets * c.ways // 64, 1), ways=min(c.sets * c.ways, 64)) for c in caches
        ]
        real, ideal = (
            self._complete(*(part.mean(axis=0) for part in self._sample(plan, where, 1, levels)))
            for where, levels in ((placement, caches), (scattered, roomy))
        )
        rows = []
        for level, cache in enumerate(self._machine.caches):
            totals = (misses_at(counts, level).sum(axis=1) * self.accesses for counts in (real, ideal))
            for name, missed, unavoidable in zip(self.trace.arrays, *totals):
                capacity = float(min(missed, unavoidable))
                rows.append(Misses(name, cache.name, float(missed) - capacity, capacity))
        return tuple(rows)

    def _place(self, plan: Plan) -> Placement:
        return place(self.trace.arrays, self._arrays, plan, None if self._paper else self._machine.page)

    def _replays(self, plan: Plan) -> Callable[[Sequence[Cache], Placement], AnyReplay]:
        if self._paper:
            return PaperReplay
        return partial(DefaultReplay, self._machine, operations=self._arithmetic.operations(plan))

    def _sample(
        self, plan: Plan, placement: Placement, fidelity: int, caches: Sequence[Cache]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Events per access: in the near caches for each window, and in the last for each history."""
        near, new_replay = [], self._replays(plan)
        for window in _evenly(self.trace.windows, _WINDOWS[fidelity]):
            replay = new_replay(caches, placement)
            replay.feed(window.warm[len(window.warm) - len(window.warm) // _PART[fidelity] :])
            before, measured = replay.counts(), window.measured[: -(-len(window.measured) // _PART[fidelity])]
            replay.feed(measured)
            near.append((replay.counts() - before) / len(measured))
        return np.array(near), self._last_level(placement, fidelity) if fidelity else self._typical

    def _last_level(self, placement: Placement, fidelity: int) -> np.ndarray:
        if self._samplers:
            chosen = _evenly(self._samplers, _HISTORIES[fidelity])
            return np.array([sampler.misses(placement, n) for n, sampler in enumerate(chosen)])
        # Everything fits, so each line comes from memory once.
        line = self._machine.caches[-1].line
        return np.array([[self._arrays[name].nbytes / line for name in self.trace.arrays]]) / max(
            self.accesses, 1
        )

    def _complete(self, near: np.ndarray, last: np.ndarray) -> np.ndarray:
        if near_caches(self._machine) == self._machine.caches:
            return near
        return self._kind.with_last_level(near, len(self._machine.caches), last)

    def _cycles(self, near: np.ndarray, last: np.ndarray) -> float:
        return self._kind.cycles(self._machine, self._complete(near, last))

    def _instruction_terms(self, plan: Plan) -> dict[str, float]:
        return {
            "access": 1.0,
            "operation": self._arithmetic.operations(plan),
            "lost vector": self._arithmetic.lost_vectors(plan) if self.trace.vectorised else 0.0,
        }

    def _extra_cycles(self, plan: Plan) -> float:
        if self._paper:
            return 0.0
        return sum(WEIGHTS[name] * amount for name, amount in self._instruction_terms(plan).items())


def _evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def _standard_error(values: Sequence[float]) -> float:
    """Of the mean of samples taken along a run. Differences of neighbours leave out a smooth trend."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2 / len(values)) if len(values) > 1 else 0.0
