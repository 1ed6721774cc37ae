"""The fitness of a plan on a CPU, from a sample of the accesses or from all of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from layoutevo.layout import Layout, Plan
from layoutevo.layout.groups import Group
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.program.model import carried
from layoutevo.simulate.cpu.arithmetic import Arithmetic, Operations
from layoutevo.simulate.cpu.last_level import SetSampler
from layoutevo.simulate.cpu.lines import CpuLines
from layoutevo.simulate.cpu.models import (
    GOES_INTO,
    WEIGHTS,
    DefaultReplay,
    Replay,
    delays,
    misses_at,
    near_caches,
)
from layoutevo.simulate.cpu.vectors import Vectors
from layoutevo.simulate.estimate import FIDELITIES, Estimate
from layoutevo.simulate.explanation import Explanation, Misses
from layoutevo.simulate.fields import Owners
from layoutevo.simulate.placement import Placement, place, spread_of
from layoutevo.simulate.replay import COLUMNS
from layoutevo.trace.model import CpuTrace, Window
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS

T = TypeVar("T")
# By fidelity: how many windows, what part of each, and how many histories.
_WINDOWS, _PART, _HISTORIES = (4, 8, 32), (6, 2, 1), (0, 4, 24)
# Covers what the spread among windows cannot show: the ends of the call, and finite warm-up.
_LEAST_ERROR = 0.02
_LEAST_COST = 1e-9  # fitness is its inverse
_GUIDE_OVERHEAD = 2  # of the Morton order that stands for a decent layout
_ARITHMETIC_WINDOWS, _ARITHMETIC_WORDS = 8, 8192  # enough to see each loop body many times


def cache_elements(machine: Machine, buffers: Sequence[Buffer]) -> tuple[int, int]:
    """How many elements a window and a history must warm up. No history if all arrays fit easily."""
    itemsize = max(buffers, key=lambda buffer: buffer.nbytes).access_bytes if buffers else 8
    near, last = near_caches(machine)[-1], machine.caches[-1]
    spills = near is not last and sum(one.nbytes * spread_of(one) for one in buffers) > last.size / 2
    return near.size // itemsize, last.size // itemsize if spills else 0


def _decent_layout(buffer: Buffer) -> Layout:
    morton = parse_for_cells("morton", buffer.shape).capped(_GUIDE_OVERHEAD)
    return replace(morton, groups=tuple(Group((field.name,)) for field in buffer.fields))


def _shared_out(misses: np.ndarray, storages: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Share each storage's misses among its arrays. Which of them touches a line first is an accident."""
    together = storages[:, None] == storages
    shared = (misses @ together) * weights / np.maximum(weights @ together, 1e-30)
    return np.where(together.sum(axis=0) > 1, shared, misses)


class CpuSimulator(ABC):
    """The sampling that both models share. A plan may be for other extents than those of `buffers`."""

    replay_type: type[Replay]

    def __init__(self, trace: CpuTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        self.trace, self.accesses = trace, float(trace.accesses)
        self._buffers, self._machine = buffers, machine
        self._owners = Owners(trace.arrays, buffers)
        self._samplers = [SetSampler(h, machine.caches[-1]) for h in trace.histories if h.warm < len(h.rows)]
        # Screening replays no history. It assumes the last level's misses of a decent layout.
        decent = {name: _decent_layout(buffers[name]) for name in self._owners.names}
        guides = [
            _shared_out(self._last_level(where, 1).mean(axis=0), where.storages, np.ones(len(trace.arrays)))
            for where in map(self._place, ({}, decent))
        ]
        self._typical = np.min(guides, axis=0, keepdims=True)
        self._least_footprints = self._place(decent).footprints

    @abstractmethod
    def explain(self, plan: Plan) -> Explanation: ...

    @abstractmethod
    def _place(self, plan: Plan) -> Placement: ...

    @abstractmethod
    def _replay(self, plan: Plan, caches: Sequence[Cache], placement: Placement) -> Replay: ...

    @abstractmethod
    def _instruction_cycles(self, plan: Plan) -> float:
        """What an access costs apart from memory."""

    def shares(self) -> dict[str, float]:
        counts = np.zeros(ARRAYS)
        for window in self.trace.windows:
            counts += np.bincount(window.measured >> ARRAY_SHIFT & ARRAYS - 1, minlength=ARRAYS)
        totals = self._owners.totals(counts[: len(self.trace.arrays)] / max(counts.sum(), 1))
        return {name: float(share) for name, share in totals.items()}

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        if not self.trace.windows:
            return Estimate(1.0, 0.0)
        plan = carried(plan, self._buffers)
        if fidelity == FIDELITIES - 1 and self.trace.whole is not None:
            replay = self.start(plan)
            replay.feed(self.trace.whole)
            return self.finish(plan, replay, self.trace.accesses)
        near, last = self._sample(plan, self._place(plan), fidelity, near_caches(self._machine))
        mean_near, mean_last = near.mean(axis=0), last.mean(axis=0)
        cost = max(self._cycles(mean_near, mean_last) + self._instruction_cycles(plan), _LEAST_COST)
        by_window = [self._cycles(counts, mean_last) for counts in near]
        by_history = [self._cycles(mean_near, missed) for missed in last]
        error = 2 * math.hypot(_standard_error(by_window), _standard_error(by_history)) / cost
        parts = self._parts(plan, self._complete(mean_near, mean_last))
        return Estimate(cost, math.hypot(error, _LEAST_ERROR), parts)

    def _parts(self, plan: Plan, counts: np.ndarray) -> dict[str, float]:
        return {}

    def start(self, plan: Plan) -> Replay:
        """Cold caches for an exact replay. Feed them every access, then call `finish`."""
        plan = carried(plan, self._buffers)
        return self._replay(plan, self._machine.caches, self._place(plan))

    def finish(self, plan: Plan, replay: Replay, accesses: int) -> Estimate:
        replay.hierarchy.write_back()
        if not accesses:
            return Estimate(1.0, 0.0)
        memory = replay.cycles(self._machine, replay.counts() / accesses)
        return Estimate(memory + self._instruction_cycles(carried(plan, self._buffers)), 0.0)

    def _sample(
        self, plan: Plan, placement: Placement, fidelity: int, caches: Sequence[Cache]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Events per access: in the near caches for each window, and in the last for each history."""
        near = []
        for window in _evenly(self.trace.windows, _WINDOWS[fidelity]):
            replay = self._replay(plan, caches, placement)
            window = _shortened(window, fidelity)
            replay.feed(window.warm)
            before = replay.counts()
            replay.feed(window.measured)
            near.append((replay.counts() - before) / len(window.measured))
        if fidelity:
            return np.array(near), self._last_level(placement, fidelity)
        # Unused fields that share lines with used ones add to the misses of any order of elements.
        return np.array(near), self._typical * (placement.footprints / self._least_footprints)

    def _last_level(self, placement: Placement, fidelity: int) -> np.ndarray:
        if self._samplers:
            chosen = _evenly(self._samplers, _HISTORIES[fidelity])
            return np.array([sampler.misses(placement, n) for n, sampler in enumerate(chosen)])
        # Everything fits, so each line comes from memory once.
        lines = placement.footprints / self._machine.caches[-1].line
        return np.array([lines]) / max(self.accesses, 1)

    def _complete(self, near: np.ndarray, last: np.ndarray) -> np.ndarray:
        if near_caches(self._machine) == self._machine.caches:
            return near
        return self.replay_type.with_last_level(near, len(self._machine.caches), last)

    def _cycles(self, near: np.ndarray, last: np.ndarray) -> float:
        return self.replay_type.cycles(self._machine, self._complete(near, last))


class DefaultSimulator(CpuSimulator):
    """Misses by their cause and their cost, on real pages, and the arithmetic of the indices."""

    replay_type = DefaultReplay

    def __init__(self, trace: CpuTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        super().__init__(trace, buffers, machine)
        streams = [w.measured[:_ARITHMETIC_WORDS] for w in _evenly(trace.windows, _ARITHMETIC_WINDOWS)]
        self._arithmetic = Arithmetic(trace.arrays, buffers, streams)
        self._vectors = Vectors(trace.arrays, buffers, streams, trace.compiled)

    def terms(self, plan: Plan, fidelity: int) -> dict[str, float]:
        """What the model's weights multiply, per access."""
        near, last = self._sample(plan, self._place(plan), fidelity, near_caches(self._machine))
        counts = self._complete(near.mean(axis=0), last.mean(axis=0))
        return delays(self._machine, counts) | self._instruction_terms(plan)

    def explain(self, plan: Plan) -> Explanation:
        """Misses that remain when any line may go anywhere count as capacity."""
        if not self.trace.windows:
            return Explanation()
        plan = carried(plan, self._buffers)
        placement = self._place(plan)

        def last_level(where: Placement) -> np.ndarray:
            missed = self._last_level(where, 1).mean(axis=0) * self.accesses
            return _shared_out(missed, where.storages, where.footprints)

        lines, misses = self._lines.counts(placement, last_level), []
        for level in (cache.name for cache in self._machine.caches):
            for name in self._owners.names:
                own = [(row.conflicts[level], row.misses[level]) for row in lines if row.array == name]
                conflicts, missed = np.sum([(0, 0), *own], axis=0).tolist()
                misses.append(Misses(name, level, conflicts, missed - conflicts))
        costs = dict.fromkeys(GOES_INTO.values(), 0.0)
        for term, amount in self.terms(plan, 1).items():
            costs[GOES_INTO[term]] += float(WEIGHTS[term] * amount * self.accesses)
        return Explanation(
            tuple(misses), lines=tuple(lines), costs=costs, is_sampled=not self._lines.is_exact
        )

    @cached_property
    def _lines(self) -> CpuLines:
        windows = [_shortened(window, 1) for window in _evenly(self.trace.windows, _WINDOWS[1])]
        return CpuLines(self.trace, windows, self._buffers, self._machine)

    def _sample(
        self, plan: Plan, placement: Placement, fidelity: int, caches: Sequence[Cache]
    ) -> tuple[np.ndarray, np.ndarray]:
        near, last = super()._sample(plan, placement, fidelity, caches)
        arriving = misses_at(near.mean(axis=0), len(caches) - 1).sum(axis=1)
        return near, _shared_out(last, placement.storages, arriving)

    def _place(self, plan: Plan) -> Placement:
        return place(self.trace.arrays, self._buffers, plan, self._machine.page)

    def _replay(self, plan: Plan, caches: Sequence[Cache], placement: Placement) -> DefaultReplay:
        plain, block, _ = self._arithmetic.operations(plan)
        return DefaultReplay(self._machine, caches, placement, plain + block + self.trace.compiled.arithmetic)

    @cached_property
    def _prices(self) -> np.ndarray:
        """The cycles for one of each column of the counts."""
        return np.array([DefaultReplay.cycles(self._machine, unit[None]) for unit in np.eye(COLUMNS)])

    def _cycles(self, near: np.ndarray, last: np.ndarray) -> float:
        return float(self._complete(near, last).sum(axis=0) @ self._prices)

    def _parts(self, plan: Plan, counts: np.ndarray) -> dict[str, float]:
        shares, parts = self._vectors.shares(plan), {}
        for name, memory in self._owners.totals(counts @ self._prices).items():
            operations = self._arithmetic.operations_of(name, plan.get(name))
            terms = self._terms_for(operations, shares.blamed.get(name, 0), 0) | {"access": 0}
            parts[name] = float(memory) + sum(WEIGHTS[term] * amount for term, amount in terms.items())
        return parts

    def _instruction_terms(self, plan: Plan) -> dict[str, float]:
        scalar, gathered, _ = self._vectors.shares(plan)
        return self._terms_for(self._arithmetic.operations(plan), scalar, gathered)

    def _terms_for(self, operations: Operations, scalar: float, gathered: float) -> dict[str, float]:
        return {
            "access": 1.0,
            "operation": operations.plain + scalar * operations.block,
            "division": operations.divisions,
            "scalar access": scalar,
            "gather": gathered,
            "scalar arithmetic": scalar * self.trace.compiled.arithmetic,
        }

    def _instruction_cycles(self, plan: Plan) -> float:
        return sum(WEIGHTS[name] * amount for name, amount in self._instruction_terms(plan).items())


def _shortened(window: Window, fidelity: int) -> Window:
    warm, measured, part = window.warm, window.measured, _PART[fidelity]
    return Window(warm[len(warm) - len(warm) // part :], measured[: -(-len(measured) // part)])


def _evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def _standard_error(values: Sequence[float]) -> float:
    """Of the mean of samples taken along a call. Differences of neighbours leave out a smooth trend."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2 / len(values)) if len(values) > 1 else 0.0
