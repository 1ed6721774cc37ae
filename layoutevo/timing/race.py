"""Picking the fastest plan in interleaved rounds, and proving it on timings of its own."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from layoutevo.backends.interface import Unusable
from layoutevo.errors import LayoutevoError
from layoutevo.layout import Plan
from layoutevo.result.parts import AS_GIVEN, KernelTimes, Proof, Speedup
from layoutevo.timing import statistics
from layoutevo.timing.bench import Bench, plan_key

LEAST_PAIRS, _MOST_PAIRS = 3, 25
_MOST_ROUNDS = 9
_MOST_IN_THE_RUNNING = 8
_TIE = 1.015
_BRIEF = 0.7


@dataclass(eq=False)
class Entry:
    """A plan in the race. One that is not `eligible` is only there for comparison."""

    label: str
    plan: Plan
    eligible: bool = True
    seconds: list[float] = field(default_factory=list)
    remark: str = ""
    wall: float = 0.0  # what its last timing took, with the copying but not the compiling

    @property
    def time(self) -> float:
        return float(np.median(self.seconds))

    @property
    def complexity(self) -> tuple[int, int]:
        return sum(layout.complexity for layout in self.plan.values()), len(self.plan)


class Race:
    """Times are the weighted sums over the application's calls. `timed` hears of each as it arrives."""

    def __init__(self, bench: Bench, timed: Callable[[Entry, Sequence[float]], None]) -> None:
        self._bench, self._timed = bench, timed
        self._weights = np.array([step.weight for step in bench.program.steps])
        self._entries: dict[Hashable, Entry] = {}
        self.given = self.enter(AS_GIVEN, {})
        self.time(self.given)

    def enter(self, label: str, plan: Plan, eligible: bool = True) -> Entry:
        """Add a plan, unless the same one is in already."""
        plan = self._bench.program.changes(plan)
        return self._entries.setdefault(plan_key(plan), Entry(label, plan, eligible))

    @property
    def entries(self) -> list[Entry]:
        return [*self._entries.values()]

    @property
    def contenders(self) -> list[Entry]:
        """The plans that could be recommended, fastest first."""
        timed = [e for e in self.entries if e.seconds and e.eligible and e is not self.given]
        return sorted(timed, key=lambda entry: entry.time)

    def time(self, entry: Entry) -> tuple[float, ...]:
        start = time.monotonic() - self._bench.runner.compiling
        try:
            calls = self._bench.sample(entry.plan)
        except Unusable as error:
            entry.remark, entry.eligible = str(error), False
            return ()
        entry.seconds.append(float(self._weights @ calls))
        entry.wall = time.monotonic() - self._bench.runner.compiling - start
        self._timed(entry, calls)
        return calls

    def pair_seconds(self) -> float:
        """What one pair of the confirmation is expected to take."""
        return self.given.wall + min((entry.wall for entry in self.contenders[:1]), default=self.given.wall)

    def rounds(self, deadline: float) -> None:
        """Time the leaders again and again, in turning order, until the deadline or until one is left."""
        running = self.contenders
        for number in range(1, _MOST_ROUNDS):
            if not running:
                return
            running.sort(key=lambda entry: entry.time)
            spread = statistics.noise(entry.seconds for entry in self.entries)
            bar = running[0].time * (1 + max(0.3 / number, 2 * spread / math.sqrt(number)))
            running = [entry for entry in running if min(entry.seconds) <= bar][:_MOST_IN_THE_RUNNING]
            # Baselines that are close stay in, so that their figures are as good as the winner's.
            others = [e for e in self.entries if e.seconds and not e.eligible and min(e.seconds) <= bar]
            turn = [*running, *others, *([self.given] if self.given.time <= 2 * bar else [])]
            if (len(running) == 1 and number > 2) or time.monotonic() + sum(e.wall for e in turn) > deadline:
                return
            for entry in turn[:: 1 if number % 2 else -1]:
                self.time(entry)

    def challenger(self) -> Entry | None:
        """The fastest of the plans that stayed in to the end; among those that tie, the simplest."""
        most = max((len(entry.seconds) for entry in self.contenders), default=0)
        finishers = [entry for entry in self.contenders if len(entry.seconds) == most]
        tied = [entry for entry in finishers if entry.time <= finishers[0].time * _TIE]
        return min(tied, key=lambda entry: entry.complexity, default=None)

    def confirm(self, entry: Entry, row: int, deadline: float) -> Proof:
        """Time fresh pairs. Choosing a winner favours lucky timings, so none from before is used."""
        packing, unpacking = self._bench.packing_seconds(entry.plan)
        most = 2 * LEAST_PAIRS if entry.time > 1.1 * self.given.time else _MOST_PAIRS
        samples: dict[Entry, list[tuple[float, ...]]] = {self.given: [], entry: []}
        for number in range(most):
            pair = self.given.wall + entry.wall
            # A few more pairs of a brief kernel are worth a moment past the deadline.
            if number >= LEAST_PAIRS and number * pair > _BRIEF and time.monotonic() + pair > deadline:
                break
            for side in [*samples][:: 1 if number % 2 else -1]:
                if not (calls := self.time(side)):
                    raise LayoutevoError(
                        f"The confirmation was {side.remark}. Free some memory and resume the run."
                    )
                samples[side].append(calls)
        given, winner = np.array(samples[self.given]), np.array(samples[entry])
        kernels = tuple(
            KernelTimes(
                step.name, step.weight, tuple(old.tolist()), tuple(new.tolist()), statistics.paired(old, new)
            )
            for step, old, new in zip(self._bench.program.steps, given.T, winner.T)
        )
        speedup = statistics.paired(given @ self._weights, winner @ self._weights)
        saved = float(np.median(given @ self._weights)) * (1 - 1 / speedup.value)
        break_even = math.ceil((packing + unpacking) / saved) if statistics.clears(speedup) else None
        return Proof(row, speedup, kernels, self._bench.check, packing, unpacking, break_even)

    def speedup(self, entry: Entry) -> Speedup | None:
        if not entry.seconds or entry is self.given:
            return None
        return statistics.unpaired(
            self.given.seconds, entry.seconds, statistics.noise(e.seconds for e in self.entries)
        )
