"""Timing plans in turns, and telling which is the fastest although the machine's speed drifts."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from layoutevo.backends.interface import Runner, Unusable
from layoutevo.candidate import AS_GIVEN, LEAST_GAIN, Candidate, Speedup, plan_key
from layoutevo.errors import KernelError
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.drift import paces
from layoutevo.program.obstacle import GIVEN_UP, LOST, Obstacle
from layoutevo.program.rewrite import Rewrites

QUIET = 0.05  # the noise of a machine on which plans need fewer timings
_NEW_PLANS_IN_A_ROW = {True: 4, False: 2}  # by whether the machine is quiet
_PACKING = 0.05  # the price of packing, as a logarithm
_LEAST_PATIENCE = 0.5  # seconds; a briefer call is not worth giving up
_FIRST_COMPILATION = 0.5  # seconds that one is taken to need, until one has been seen

Calls = tuple[float, ...]
"""One timing of a plan: the seconds of each of the program's calls."""


class Race:
    """Times are the weighted sums over the program's calls. `timed` hears of each as it arrives.

    Candidates are values: the race holds the newest of each, and `race[candidate]` gives it.
    """

    def __init__(self, bench: Bench, timed: Callable[["Race", Candidate, Calls], None]) -> None:
        self.bench, self._program, self._timed = bench, bench.program, timed
        self.weights = np.array([step.weight for step in self._program.steps])
        self._candidates: dict[Hashable, Candidate] = {}
        self._calls: dict[Hashable, list[Calls]] = defaultdict(list)
        self._walls: dict[Hashable, float] = {}
        self._overheads: list[float] = []  # of first timings: copying, packing and checking
        self._compilations: list[float] = []
        self._numbers: dict[Hashable, int] = {}
        self._history: list[tuple[int, float]] = []
        self._paces: np.ndarray | None = None
        self._gains_unpacked: bool | None = None
        self._new_in_a_row = 0
        self._runners: dict[Rewrites, Runner] = {}
        if obstacle := self.time(self.enter(Candidate(AS_GIVEN, {}))).obstacle:
            raise KernelError(f"The kernel {self._program.name} was not timed: {obstacle}.")

    def __getitem__(self, candidate: Candidate) -> Candidate:
        return self._candidates[candidate.key]

    def get(self, candidate: Candidate) -> Candidate | None:
        return self._candidates.get(candidate.key)

    def enter(self, candidate: Candidate) -> Candidate:
        """Add a plan, unless the same one is in already."""
        plan = self._program.changes(candidate.plan)
        entered = replace(candidate, plan=plan, seconds=(), speedup=None, obstacle=None)
        return self._candidates.setdefault(entered.key, entered)

    @property
    def given(self) -> Candidate:
        return self._candidates[plan_key({})]

    @property
    def candidates(self) -> list[Candidate]:
        return [*self._candidates.values()]

    @property
    def contenders(self) -> list[Candidate]:
        """The plans that could be recommended, fastest first. One that loses at a size is a last resort."""
        timed = [one for one in self.candidates if one.seconds and one.eligible and one.is_change]
        sound = [one for one in timed if not self._loses_at_a_size(one)]
        return sorted(sound or timed, key=self.pace)

    @property
    def fastest(self) -> Candidate:
        """The arrays as given, unless a contender is faster."""
        return min([self.given, *self.contenders[:1]], key=self.pace)

    @property
    def best(self) -> Candidate:
        """The plan to recommend as things stand, which may be the arrays as given."""
        return min([self.given, *self.contenders], key=self.merit)

    @property
    def is_quiet(self) -> bool:
        return self.noise < QUIET

    @property
    def best_strided(self) -> Candidate | None:
        return next((one for one in self.contenders if one.is_strided and one.keeps_the_code), None)

    @property
    def noise(self) -> float:
        return statistics.noise(one.seconds for one in self.candidates)

    def pace(self, candidate: Candidate) -> float:
        """A timed plan's time, judged against the timings before and after each of its own."""
        if self._paces is None:
            self._paces = paces(*zip(*self._history))
        return float(self._paces[self._numbers[candidate.key]])

    def merit(self, candidate: Candidate) -> float:
        """Lower is better: the logarithm of its pace, with its handicap."""
        return math.log(self.pace(candidate)) + self.handicap(candidate)

    def handicap(self, candidate: Candidate) -> float:
        """Rewrites alone serve every caller with no packing, so a layout has to beat them by a margin."""
        if self._gains_unpacked is None:
            unpacked = (one for one in self.contenders if not one.plan)
            self._gains_unpacked = any(math.log(self.gain(one)) > one.handicap for one in unpacked)
        return candidate.handicap + _PACKING * (bool(candidate.plan) and self._gains_unpacked)

    def gain(self, candidate: Candidate) -> float:
        return self.pace(self.given) / self.pace(candidate)

    def speedup(self, candidate: Candidate) -> Speedup | None:
        if not candidate.seconds or not candidate.is_change:
            return None
        counts = len(self.given.seconds), len(candidate.seconds)
        repeats = len(self._history) - len(self._numbers)
        return statistics.unpaired(self.gain(candidate), counts, self.noise, repeats)

    def calls(self, candidate: Candidate) -> np.ndarray:
        """A row for each timing, and a column for each call."""
        return np.array(self._calls[candidate.key])

    def _at_each_size(self, calls: np.ndarray) -> list[np.ndarray]:
        weighted = calls * self.weights
        return [weighted[:, [*positions]].sum(axis=1) for positions in self._program.sizes]

    def time(self, candidate: Candidate) -> Candidate:
        """Take one more timing. A plan that cannot be used gets an obstacle instead, and is out."""
        key, is_compiled = candidate.key, self._is_compiled(candidate)
        try:
            runner = self._runner(candidate)
            start, compiled = time.monotonic(), runner.compiling
            calls = self.bench.sample(candidate.plan, candidate.rewrites)
        except Unusable as error:
            return self.drop(candidate, error.obstacle)
        compiling = runner.compiling - compiled
        self._walls[key] = time.monotonic() - start - compiling
        if not self._calls[key]:
            self._overheads.append(max(self._walls[key] - sum(calls), self._walls[key] / 100))
            self._compilations += [compiling] * (not is_compiled)
        self._calls[key].append(calls)
        seconds = float(self.weights @ calls)
        self._history.append((self._numbers.setdefault(key, len(self._numbers)), seconds))
        self._paces = self._gains_unpacked = None
        candidate = self._update(candidate, seconds=(*self[candidate].seconds, seconds), obstacle=None)
        self._timed(self, candidate, calls)
        return candidate

    @property
    def patience(self) -> float:
        """How long a plan that `may_give_up` is waited for."""
        return max(LOST * self.pace(self.given), _LEAST_PATIENCE * float(self.weights.min()))

    def try_out(self, candidate: Candidate, may_give_up: bool = False) -> Candidate:
        """Time a new plan. The fastest runs again between new ones, to show how the machine has drifted.

        A plan that could be many times slower than any other should be one that it `may_give_up`.
        """
        with suppress(Unusable):  # its timing will meet the same error
            if may_give_up and self._runner(candidate).outlasts(candidate.plan, self.patience):
                return self.drop(candidate, GIVEN_UP)
        if self._new_in_a_row >= _NEW_PLANS_IN_A_ROW[self.is_quiet]:
            self._new_in_a_row = 0
            self.time(self.fastest)
        self._new_in_a_row += 1
        return self.time(candidate)

    def time_apart(self, bench: Bench, candidate: Candidate) -> Calls:
        """One timing on another bench, which does not count in the race. May raise `Unusable`."""
        calls = bench.sample(candidate.plan, candidate.rewrites)
        self._timed(self, candidate, calls)
        return calls

    def drop(self, candidate: Candidate, obstacle: Obstacle) -> Candidate:
        return self._update(candidate, obstacle=obstacle, eligible=False)

    def _runner(self, candidate: Candidate) -> Runner:
        """May raise `Unusable`."""
        if not candidate.rewrites:
            return self.bench.runner
        if candidate.rewrites not in self._runners:
            self._runners[candidate.rewrites] = self.bench.runner.rewritten(candidate.rewrites)
        return self._runners[candidate.rewrites]

    def _is_compiled(self, candidate: Candidate) -> bool:
        if candidate.rewrites:
            return candidate.rewrites in self._runners and self._runner(candidate).is_compiled(candidate.plan)
        return not candidate.plan or self.bench.runner.is_compiled(candidate.plan)

    def compile(self, candidate: Candidate, meanwhile: Callable[[], None] | None) -> None:
        """Where the back end compiles on another thread, `meanwhile` is called again and again."""
        if not meanwhile or self._is_compiled(candidate):
            return
        try:
            start, thread = time.monotonic(), self._runner(candidate).compile_ahead(candidate.plan)
        except Unusable:  # its timing will meet the same error
            return
        if thread:
            while thread.is_alive():
                meanwhile()
                thread.join(0)
            self._compilations.append(time.monotonic() - start)

    @property
    def compile_seconds(self) -> float:
        """What compiling for one more plan is expected to take."""
        return float(np.median(self._compilations or [_FIRST_COMPILATION]))

    def new_plan_seconds(self, candidate: Candidate | None = None, pace: float = 0) -> float:
        """What the first timing of a plan of this pace is expected to take, with any compiling."""
        is_compiled = candidate is not None and self._is_compiled(candidate)
        share = (pace or self.pace(self.fastest)) / self.pace(self.given)
        call = min(float(sum(self._calls[self.given.key][-1])), self._walls[self.given.key])
        return float(np.median(self._overheads)) + share * call + (0 if is_compiled else self.compile_seconds)

    def wall_seconds(self, *candidates: Candidate) -> float:
        """What one timing of each takes, with the copying."""
        return sum(self._walls.get(one.key) or self.new_plan_seconds(one) for one in candidates)

    def pair_seconds(self) -> float:
        """What one pair of the confirmation is expected to take."""
        return self.wall_seconds(self.given, [*self.contenders, self.given][0])

    def leader(self, without: Collection[Hashable] = ()) -> Candidate | None:
        """The best plan that changes something."""
        return min((one for one in self.contenders if one.key not in without), key=self.merit, default=None)

    def _update(self, candidate: Candidate, **changes: Any) -> Candidate:
        updated = self._candidates[candidate.key] = replace(self[candidate], **changes)
        return updated

    def _loses_at_a_size(self, candidate: Candidate) -> bool:
        if len(self._program.sizes) == 1:
            return False
        given, ours = (self._at_each_size(self.calls(one)) for one in (self.given, candidate))
        return any(np.median(new) > LEAST_GAIN * np.median(old) for old, new in zip(given, ours))
