"""The fitness of a plan on a CPU, from a sample of the accesses or from all of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from layoutevo.layout import Layout, Plan
from layoutevo.layout.groups import Group
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.program.model import carried
from layoutevo.simulate.cpu.arithmetic import Arithmetic, Operations
from layoutevo.simulate.cpu.last_level import SetSampler
from layoutevo.simulate.cpu.lines import ONCE, CpuLines, Repeats
from layoutevo.simulate.cpu.models import (
    GOES_INTO,
    WEIGHTS,
    DefaultReplay,
    Replay,
    delays,
    misses_at,
    near_caches,
)
from layoutevo.simulate.cpu.screening import Screen
from layoutevo.simulate.cpu.vectors import Shares, Vectors
from layoutevo.simulate.estimate import FIDELITIES, Estimate
from layoutevo.simulate.explanation import Explanation, Misses
from layoutevo.simulate.fields import Owners
from layoutevo.simulate.placement import Placement, Placer, spread_of
from layoutevo.simulate.replay import COLUMNS, ERAS, STORAGE
from layoutevo.trace.model import CpuTrace, Window
from layoutevo.trace.phases import Phases, Sample, evenly
from layoutevo.trace.words import ARRAYS, places_of

# By fidelity: how many windows, what part of each, and how many histories. Phases can add windows.
_WINDOWS, _PART, _HISTORIES = (4, 8, 32), (6, 2, 1), (0, 4, 24)
_WINDOWS_FOR_PHASES = 8
# The default model screens on so many accesses in all, half of them warm-up: about a millisecond's worth.
_SCREENED, _SCREENED_WINDOWS, _LEAST_SCREENED = 1 << 16, 2, 1 << 12
_SCREENING_ERROR = 0.25  # mostly from the short warm-up and from the last cache, which no spread would show
_EXPLAINED_WINDOWS = 4
_LAST_CALL = 1 << 18  # the accesses at the end of one call that warm the near caches for the next
# Covers what the spread among windows cannot show: the ends of the call, and finite warm-up.
_LEAST_ERROR = 0.02
_GUIDE_OVERHEAD = 2  # of the Morton order that stands for a decent layout
_LOOP_WORDS = 1 << 16  # in all windows: enough to see each loop body many times


def cache_elements(machine: Machine, buffers: Sequence[Buffer]) -> tuple[int, int]:
    """How many elements a window and a history must warm up. No history if all arrays fit easily."""
    itemsize = max(buffers, key=lambda buffer: buffer.nbytes).access_bytes if buffers else 8
    near, last = near_caches(machine)[-1], machine.caches[-1]
    return near.size // itemsize, 0 if near is last or _fit(machine, buffers) else last.size // itemsize


def _fit(machine: Machine, buffers: Iterable[Buffer]) -> bool:
    """Whether all arrays stay in the last cache with ease."""
    return sum(one.nbytes * spread_of(one) for one in buffers) <= machine.caches[-1].size / 2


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

    def __init__(
        self, trace: CpuTrace, buffers: Mapping[str, Buffer], machine: Machine, page: int | None = None
    ) -> None:
        self.trace, self.accesses = trace, float(trace.accesses)
        self._buffers, self.machine = buffers, machine
        self._owners, self._place = Owners(trace.arrays, buffers), Placer(trace.arrays, buffers, page)
        self._phases = Phases(trace.probes)
        self._histories = [history for history in trace.histories if history.warm < len(history.rows)]
        self._samplers: dict[int, SetSampler] = {}
        # Screening replays no history. It assumes the last level's misses of a decent layout.
        decent = self._place({name: _decent_layout(buffers[name]) for name in self._owners.names})
        guides = [
            _shared_out(self._last_level(where, 1).mean(axis=0), where.storages, np.ones(len(trace.arrays)))
            for where in (self._place({}), decent)
        ]
        self._typical = np.min(guides, axis=0, keepdims=True) / decent.footprints

    @abstractmethod
    def explain(self, plan: Plan) -> Explanation: ...

    @abstractmethod
    def _replay(self, plan: Plan, caches: Sequence[Cache], placement: Placement) -> Replay: ...

    @abstractmethod
    def _estimate(self, plan: Plan, counts: np.ndarray, error: float) -> Estimate:
        """From the events per access in all caches."""

    @cached_property
    def _windows(self) -> list[Window]:
        """Those that are spread evenly, then the spares."""
        return [*self.trace.windows, *self.trace.spares]

    @cached_property
    def _samples(self) -> list[Sample]:
        """By fidelity. They are made on first use, since a pickle for workers would copy their words."""
        return [
            self._sample_of([_shortened(window, part) for window in self._windows], count)
            for count, part in zip(_WINDOWS, _PART)
        ]

    def _sample_of(self, windows: Sequence[Window], count: int) -> Sample:
        first = evenly(windows[: len(self.trace.windows)], count)
        return self._phases.sample(first, windows, count + _WINDOWS_FOR_PHASES)

    def shares(self) -> dict[str, float]:
        counts = np.bincount(places_of(self.trace.probes) % ARRAYS, minlength=ARRAYS)
        totals = self._owners.totals(counts[: len(self.trace.arrays)] / max(counts.sum(), 1))
        return {name: float(share) for name, share in totals.items()}

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        if not self.trace.windows:
            return [Estimate(1.0, 0.0)] * len(plans)
        return self._estimates([carried(plan, self._buffers) for plan in plans], fidelity)

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        return self.estimates([plan], fidelity)[0]

    def _estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        if fidelity == FIDELITIES - 1 and self.trace.whole is not None:
            return [self._replayed(plan, self.trace.whole) for plan in plans]
        return [self._sampled(plan, fidelity) for plan in plans]

    def _replayed(self, plan: Plan, whole: np.ndarray) -> Estimate:
        replay = self.start(plan)
        replay.feed(whole)
        return self.finish(plan, replay, self.trace.accesses)

    def _sampled(self, plan: Plan, fidelity: int) -> Estimate:
        near, last = self._sample(plan, fidelity)
        mean_near, mean_last = self._mean(near, fidelity), last.mean(axis=0)
        by_window = [self._cycles(counts, mean_last) for counts in near]
        by_history = [self._cycles(mean_near, missed) for missed in last]
        error = 2 * math.hypot(_standard_error(by_window), _standard_error(by_history))
        found = self._estimate(plan, self._complete(mean_near, mean_last), 0.0)
        return replace(found, error=math.hypot(error / found.cost, _LEAST_ERROR))

    def start(self, plan: Plan) -> Replay:
        """Caches for an exact replay. Feed them every access, then call `finish`."""
        plan = carried(plan, self._buffers)
        return self._replay(plan, self.machine.caches, self._place(plan))

    def finish(self, plan: Plan, replay: Replay, accesses: int) -> Estimate:
        replay.hierarchy.write_back()
        if not accesses:
            return Estimate(1.0, 0.0)
        return self._estimate(carried(plan, self._buffers), self._counts_of(replay) / accesses, 0.0)

    def _counts_of(self, replay: Replay) -> np.ndarray:
        return replay.counts()

    def _sample(self, plan: Plan, fidelity: int) -> tuple[np.ndarray, np.ndarray]:
        """Events per access: in the near caches for each window, and in the last for each history."""
        near, placement = [], self._place(plan)
        for window in self._samples[fidelity].windows:
            replay = self._replay(plan, near_caches(self.machine), placement)
            replay.feed(window.warm)
            before = replay.counts()
            replay.feed(window.measured)
            near.append((replay.counts() - before) / len(window.measured))
        # Unused fields that share lines with used ones add to the misses of any order of elements.
        last = self._last_level(placement, fidelity) if fidelity else self._typical * placement.footprints
        return np.array(near), self._blamed(last, placement.storages, self._mean(np.array(near), fidelity))

    def _mean(self, by_window: np.ndarray, fidelity: int) -> np.ndarray:
        return np.average(by_window, axis=0, weights=self._samples[fidelity].weights)

    def _blamed(self, last: np.ndarray, storages: np.ndarray, near: np.ndarray) -> np.ndarray:
        """The last level's misses as the model counts them."""
        return last

    def _last_level(self, placement: Placement, fidelity: int) -> np.ndarray:
        if chosen := evenly(range(len(self._histories)), _HISTORIES[fidelity]):
            return np.array([self._sampler(history).misses(placement, n) for n, history in enumerate(chosen)])
        # Everything fits, so each line comes from memory once.
        lines = placement.footprints / self.machine.caches[-1].line
        return np.array([lines]) / max(self.accesses, 1)

    def _sampler(self, history: int) -> SetSampler:
        if history not in self._samplers:
            self._samplers[history] = SetSampler(self._histories[history], self.machine.caches[-1])
        return self._samplers[history]

    def _complete(self, near: np.ndarray, last: np.ndarray) -> np.ndarray:
        if near_caches(self.machine) == self.machine.caches:
            return near
        return self.replay_type.with_last_level(near, len(self.machine.caches), last)

    def _cycles(self, near: np.ndarray, last: np.ndarray) -> float:
        return self.replay_type.cycles(self.machine, self._complete(near, last))


class DefaultSimulator(CpuSimulator):
    """Misses by their cause and their cost, on real pages, and the arithmetic of the indices.

    Calls are timed back to back, so each finds the caches as the one before left them.
    """

    replay_type = DefaultReplay

    def __init__(self, trace: CpuTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        super().__init__(trace, buffers, machine, machine.page)
        self._stays_cached = _fit(machine, buffers.values())
        starts = [_cut(window, _LOOP_WORDS // _WINDOWS[1]) for window in self._windows]
        windows, weights = self._sample_of(starts, _WINDOWS[1])
        streams = [window.measured for window in windows]
        self._arithmetic = Arithmetic(trace.arrays, buffers, streams, weights)
        self._vectors = Vectors(trace.arrays, buffers, streams, trace.compiled, weights)
        self._screen = Screen(self._screening_sample(), machine)

    @cached_property
    def _windows(self) -> list[Window]:
        """Those near the start of a short run are warmed up by its end."""
        whole, windows = self.trace.whole, [*self.trace.windows, *self.trace.spares]
        for n, window in enumerate(windows):
            if whole is not None and (lacking := _LAST_CALL - len(window.warm)) > 0:
                before = np.tile(whole[-lacking:], _PART[1])[-lacking:]  # a part of it must hold a whole call
                windows[n] = Window(np.concatenate([before, window.warm]), window.measured)
        return windows

    def _screening_sample(self) -> Sample:
        """The more windows the phases need, the shorter each is."""
        length = _SCREENED // 2 // _SCREENED_WINDOWS
        while True:
            sample = self._sample_of([_cut(window, length) for window in self._windows], _SCREENED_WINDOWS)
            if length * len(sample.windows) <= _SCREENED or length <= _LEAST_SCREENED:
                return sample
            length //= 2

    def terms(self, plan: Plan, fidelity: int) -> dict[str, float]:
        """What the model's weights multiply, per access."""
        near, last = self._sample(plan, fidelity)
        counts = self._complete(self._mean(near, fidelity), last.mean(axis=0))
        return delays(self.machine, counts) | self._instruction_terms(plan, self._vectors.shares(plan))

    def start(self, plan: Plan) -> Replay:
        replay = super().start(plan)
        assert isinstance(replay, DefaultReplay)
        if self.trace.whole is not None:
            replay.warm_up(self.trace.whole[-_LAST_CALL:])
        return replay

    def _counts_of(self, replay: Replay) -> np.ndarray:
        """As in a sample, the last level's misses are taken to lead as often as those of the level before."""
        counts = replay.counts().astype(float)
        missed = misses_at(counts, len(self.machine.caches) - 1)
        if self._stays_cached:
            first_touches = replay.placement.footprints.sum() / self.machine.caches[-1].line
            missed *= max(1 - first_touches / max(missed.sum(), 1), 0)
        return self._complete(counts, missed.sum(axis=1))

    def explain(self, plan: Plan, repeats: Repeats = ONCE) -> Explanation:
        """Misses that remain when any line may go anywhere count as capacity."""
        if not self.trace.windows:
            return Explanation()
        plan = carried(plan, self._buffers)
        placement = self._place(plan)

        def last_level(where: Placement) -> np.ndarray:
            missed = self._last_level(where, 1).mean(axis=0) * self.accesses
            missed, last = _shared_out(missed, where.storages, where.footprints), self.machine.caches[-1]
            if (size := where.footprints.sum()) <= last.size:
                missed -= np.minimum(missed, where.footprints / last.line) * repeats.warm_share(last, size)
            return missed

        lines, misses = self._lines.counts(placement, last_level, repeats), []
        for level in (cache.name for cache in self.machine.caches):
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
        windows = [_shortened(window, _PART[1]) for window in self._windows]
        return CpuLines(
            self.trace, self._sample_of(windows, _EXPLAINED_WINDOWS).windows, self._buffers, self.machine
        )

    def _estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        if fidelity:
            return super()._estimates(plans, fidelity)
        most = ERAS // (_SCREENED_WINDOWS + _WINDOWS_FOR_PHASES)
        return [
            one for start in range(0, len(plans), most) for one in self._screened(plans[start : start + most])
        ]

    def _screened(self, plans: Sequence[Plan]) -> Iterable[Estimate]:
        outlines = [*map(self._place.outline, plans)]
        events = self._screen.events(outlines, [*map(self._operations, plans)])
        for plan, (rows, footprints), near in zip(plans, outlines, events):
            last = self._blamed(self._typical[0] * footprints, rows[:, STORAGE], near)
            yield self._estimate(plan, self._complete(near, last), _SCREENING_ERROR)

    def _blamed(self, last: np.ndarray, storages: np.ndarray, near: np.ndarray) -> np.ndarray:
        if self._stays_cached:
            return np.zeros_like(last)
        arriving = misses_at(near, len(near_caches(self.machine)) - 1).sum(axis=1)
        return _shared_out(last, storages, arriving)

    def _operations(self, plan: Plan) -> float:
        """Beside each access."""
        return self._arithmetic.operations(plan).plain + self.trace.compiled.arithmetic

    def _replay(self, plan: Plan, caches: Sequence[Cache], placement: Placement) -> DefaultReplay:
        return DefaultReplay(self.machine, caches, placement, self._operations(plan))

    @cached_property
    def _prices(self) -> np.ndarray:
        """The cycles for one of each column of the counts."""
        return np.array([DefaultReplay.cycles(self.machine, unit[None]) for unit in np.eye(COLUMNS)])

    def _cycles(self, near: np.ndarray, last: np.ndarray) -> float:
        return float(self._complete(near, last).sum(axis=0) @ self._prices)

    def _estimate(self, plan: Plan, counts: np.ndarray, error: float) -> Estimate:
        shares, memory, parts = self._vectors.shares(plan), counts @ self._prices, {}
        for name, part in self._owners.totals(memory).items():
            operations = self._arithmetic.operations_of(name, plan.get(name))
            terms = self._terms_for(operations, shares.blamed.get(name, 0), 0) | {"access": 0}
            parts[name] = float(part) + _priced(terms)
        return Estimate(float(memory.sum()) + _priced(self._instruction_terms(plan, shares)), error, parts)

    def _instruction_terms(self, plan: Plan, shares: Shares) -> dict[str, float]:
        return self._terms_for(self._arithmetic.operations(plan), shares.scalar, shares.gathered)

    def _terms_for(self, operations: Operations, scalar: float, gathered: float) -> dict[str, float]:
        return {
            "access": 1.0,
            "operation": operations.plain,
            "division": operations.divisions,
            "scalar access": scalar,
            "gather": gathered,
            "scalar arithmetic": scalar * self.trace.compiled.arithmetic,
        }


def _priced(terms: Mapping[str, float]) -> float:
    return sum(WEIGHTS[name] * amount for name, amount in terms.items())


def _shortened(window: Window, part: int) -> Window:
    warm, measured = window.warm, window.measured
    return Window(warm[len(warm) - len(warm) // part :], measured[: -(-len(measured) // part)])


def _cut(window: Window, length: int) -> Window:
    return Window(window.warm[-length:], window.measured[:length])


def _standard_error(values: Sequence[float]) -> float:
    """Of the mean of samples taken along a call. Differences of neighbours leave out a smooth trend."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2 / len(values)) if len(values) > 1 else 0.0
