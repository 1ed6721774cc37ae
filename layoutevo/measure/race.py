"""Timing plans in turns, and telling which is the fastest although the machine's speed drifts."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import AS_GIVEN, Candidate, Speedup, plan_key
from layoutevo.errors import KernelError
from layoutevo.layout import Plan
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.drift import paces
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_TILED_GAIN
from layoutevo.program.obstacle import OUT_OF_TIME, Obstacle

TIE = 1.015  # of plans this close to the fastest, the simplest wins
QUIET = 0.05  # the noise of a machine on which plans need fewer timings
_NEW_PLANS_IN_A_ROW = {True: 4, False: 2}  # by whether the machine is quiet
_LEAST_TIMINGS, _MOST_TIMINGS = 3, 9  # of a plan that stays in the rounds
_MOST_IN_A_ROUND = 6
_BAD_LUCK, _LEAST_NOISE = 2.5, 0.02  # a plan is given the benefit of so many times the noise
_ONE_DISTURBED = 1.5  # how much too slow a lone timing may be, even where no other shows any noise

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
        self._first_walls: list[float] = []
        self._compilations: list[float] = []
        self._numbers: dict[Hashable, int] = {}
        self._history: list[tuple[int, float]] = []
        self._paces: np.ndarray | None = None
        self._new_in_a_row = 0
        if obstacle := self.time(self.enter(AS_GIVEN, {})).obstacle:
            raise KernelError(f"The kernel {self._program.name} was not timed: {obstacle}.")

    def __getitem__(self, candidate: Candidate) -> Candidate:
        return self._candidates[candidate.key]

    def enter(self, label: str, plan: Plan, eligible: bool = True, block: tuple[int, ...] = ()) -> Candidate:
        """Add a plan, unless the same one is in already."""
        candidate = Candidate(label, self._program.changes(plan), eligible=eligible, block=block)
        return self._candidates.setdefault(candidate.key, candidate)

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
    def best_strided(self) -> Candidate | None:
        return next((one for one in self.contenders if one.is_strided), None)

    @property
    def noise(self) -> float:
        return statistics.noise(one.seconds for one in self.candidates)

    def pace(self, candidate: Candidate) -> float:
        """A timed plan's time, judged against the timings before and after each of its own."""
        if self._paces is None:
            self._paces = paces(*zip(*self._history))
        return float(self._paces[self._numbers[candidate.key]])

    def best_case(self, candidate: Candidate, noise: float) -> float:
        """What its pace may really be, if its timings were unlucky."""
        seconds = self[candidate].seconds
        luck = math.exp(_BAD_LUCK * max(noise, _LEAST_NOISE) / math.sqrt(len(seconds)))
        # Of two timings that disagree, the slower is the disturbed one.
        disturbed = {1: _ONE_DISTURBED, 2: max(seconds) / min(seconds)}.get(len(seconds), 1)
        return self.pace(candidate) / max(luck, disturbed)

    def gain(self, candidate: Candidate) -> float:
        return self.pace(self.given) / self.pace(candidate)

    def speedup(self, candidate: Candidate) -> Speedup | None:
        if not candidate.seconds or not candidate.is_change:
            return None
        counts = len(self.given.seconds), len(candidate.seconds)
        return statistics.unpaired(self.gain(candidate), counts, self.noise)

    def calls(self, candidate: Candidate) -> np.ndarray:
        """A row for each timing, and a column for each call."""
        return np.array(self._calls[candidate.key])

    def _at_each_size(self, calls: np.ndarray) -> list[np.ndarray]:
        weighted = calls * self.weights
        return [weighted[:, [*positions]].sum(axis=1) for positions in self._program.sizes]

    def time(self, candidate: Candidate) -> Candidate:
        """Take one more timing. A plan that cannot be used gets an obstacle instead, and is out."""
        runner, key = self.bench.runner, candidate.key
        start, compiled, is_compiled = time.monotonic(), runner.compiling, runner.is_compiled(candidate.plan)
        try:
            calls = self.bench.sample(candidate.plan, candidate.block)
        except Unusable as error:
            return self.drop(candidate, error.obstacle)
        compiling = runner.compiling - compiled
        self._walls[key] = time.monotonic() - start - compiling
        if not self._calls[key]:
            self._first_walls.append(self._walls[key])
            self._compilations += [compiling] * (not is_compiled)
        self._calls[key].append(calls)
        seconds = float(self.weights @ calls)
        self._history.append((self._numbers.setdefault(key, len(self._numbers)), seconds))
        self._paces = None
        candidate = self._update(candidate, seconds=(*self[candidate].seconds, seconds), obstacle=None)
        self._timed(self, candidate, calls)
        return candidate

    def try_out(self, candidate: Candidate) -> Candidate:
        """Time a new plan. The fastest runs again between new ones, to show how the machine has drifted."""
        if self._new_in_a_row >= _NEW_PLANS_IN_A_ROW[self.noise < QUIET]:
            self._new_in_a_row = 0
            self.time(self.fastest)
        self._new_in_a_row += 1
        return self.time(candidate)

    def time_apart(self, bench: Bench, candidate: Candidate) -> Calls:
        """One timing on another bench, which does not count in the race. May raise `Unusable`."""
        calls = bench.sample(candidate.plan, candidate.block)
        self._timed(self, candidate, calls)
        return calls

    def drop(self, candidate: Candidate, obstacle: Obstacle) -> Candidate:
        return self._update(candidate, obstacle=obstacle, eligible=False)

    def pass_over(self, candidate: Candidate) -> None:
        """For lack of time. It may still be timed later."""
        self._update(candidate, obstacle=OUT_OF_TIME)

    @property
    def compile_seconds(self) -> float:
        """What compiling for one more plan is expected to take."""
        return float(np.median(self._compilations or [0]))

    def new_plan_seconds(self, plan: Plan | None = None) -> float:
        """What the first timing of a plan is expected to take, with any compiling and the check."""
        is_compiled = plan is not None and self.bench.runner.is_compiled(plan)
        return float(np.median(self._first_walls)) + (0 if is_compiled else self.compile_seconds)

    def wall_seconds(self, *candidates: Candidate) -> float:
        """What one timing of each takes, with the copying."""
        return sum(self._walls.get(one.key) or self.new_plan_seconds(one.plan) for one in candidates)

    def pair_seconds(self) -> float:
        """What one pair of the confirmation is expected to take."""
        return self.wall_seconds(self.given, [*self.contenders, self.given][0])

    def rounds(self, deadline: float, least_noise: float = 0) -> None:
        """Time the leader in turns with those that could still beat it, until none could or time is up.

        No plan is out for good: each round starts from all the timings, so a leader that fades brings back
        those that it had put out of reach.
        """
        backwards = False
        while turn := self._in_the_running(max(self.noise, least_noise)):
            least = min(len(turn), 2)
            # Short of time, another timing of the few fastest is worth more than none of them all.
            while turn and time.monotonic() + self.wall_seconds(*turn) > deadline:
                turn.pop()
            if len(turn) < least:
                return
            for one in turn[:: -1 if backwards else 1]:
                self.time(one)
            backwards = not backwards

    def leader(self, among: Sequence[Candidate] | None = None) -> Candidate | None:
        """The fastest contender; among those that tie with it, the simplest."""
        contenders = self.contenders if among is None else among
        tied = [one for one in contenders if self.pace(one) <= self.pace(contenders[0]) * TIE]
        return min(tied, key=lambda one: one.complexity, default=None)

    def _in_the_running(self, noise: float) -> list[Candidate]:
        """The fastest plan and its rivals, likeliest first. Empty once the order is settled."""
        contenders = self.contenders
        if not contenders:
            return []
        first = self.fastest

        def could_win(one: Candidate) -> bool:
            """By a gain that matters. A strided plan wins unless tiles lead by their margin."""
            margin = LEAST_TILED_GAIN if one.is_strided and not first.is_strided else 1 / LEAST_GAIN
            is_settled = len(one.seconds) >= (_LEAST_TIMINGS if noise < QUIET else _MOST_TIMINGS)
            return not is_settled and self.best_case(one, noise) <= margin * self.pace(first)

        rivals = [one for one in contenders if one is not first and could_win(one)]
        rivals.sort(key=lambda one: self.best_case(one, noise))
        if not rivals and len(first.seconds) > 1:
            return []
        return [first, *rivals][:_MOST_IN_A_ROUND]

    def _update(self, candidate: Candidate, **changes: Any) -> Candidate:
        updated = self._candidates[candidate.key] = replace(self[candidate], **changes)
        return updated

    def _loses_at_a_size(self, candidate: Candidate) -> bool:
        if len(self._program.sizes) == 1:
            return False
        given, ours = (self._at_each_size(self.calls(one)) for one in (self.given, candidate))
        return any(np.median(new) > LEAST_GAIN * np.median(old) for old, new in zip(given, ours))
