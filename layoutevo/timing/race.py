"""Picking the fastest plan in interleaved rounds, and proving it on timings of its own."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import AS_GIVEN, Candidate, Speedup, plan_key
from layoutevo.errors import KernelError, LayoutevoError
from layoutevo.layout import Plan
from layoutevo.timing import statistics
from layoutevo.timing.bench import Bench
from layoutevo.timing.proof import KernelTimes, Proof, SizeProof
from layoutevo.timing.statistics import LEAST_GAIN, LEAST_TILED_GAIN

LEAST_PAIRS, _MOST_PAIRS = 3, 25
TIE = 1.015  # of plans this close to the fastest, the simplest wins
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 9
_MOST_IN_THE_RUNNING = 8
_FIRST_MARGIN = 0.3  # a plan drops out if it trails by this much after one round, and by less after more
_FAR_BEHIND = 2  # the arrays as given are not timed in rounds that they trail by this factor
_CLEAR_LOSS = 1.1  # a challenger this much slower than the arrays as given needs few pairs
_CLEAR_LEAD = 1.3  # a tiled winner this far ahead of the best strided plan needs no fresh timings against it
_BRIEF_SECONDS = 0.7  # a confirmation that takes no longer is worth a moment past the deadline

Calls = tuple[float, ...]
"""One timing of a plan: the seconds of each of the program's calls."""


class Race:
    """Times are the weighted sums over the program's calls. `timed` hears of each as it arrives.

    Candidates are values: the race holds the newest of each, and `race[candidate]` gives it.
    """

    def __init__(self, bench: Bench, timed: Callable[[Candidate, Calls], None]) -> None:
        self._bench, self._program, self._timed = bench, bench.program, timed
        self._weights = np.array([step.weight for step in self._program.steps])
        self._candidates: dict[Hashable, Candidate] = {}
        self._calls: dict[Hashable, list[Calls]] = defaultdict(list)
        self._walls: dict[Hashable, float] = {}
        self._compilations: list[float] = []
        if remark := self.time(self.enter(AS_GIVEN, {})).remark:
            raise KernelError(f"The kernel {self._program.name} was {remark}.")

    def __getitem__(self, candidate: Candidate) -> Candidate:
        return self._candidates[candidate.key]

    def enter(self, label: str, plan: Plan, eligible: bool = True) -> Candidate:
        """Add a plan, unless the same one is in already."""
        candidate = Candidate(label, self._program.changes(plan), eligible=eligible)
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
        timed = [one for one in self.candidates if one.seconds and one.eligible and one.plan]
        sound = [one for one in timed if not self._loses_at_a_size(one)]
        return sorted(sound or timed, key=lambda one: one.time)

    @property
    def best_strided(self) -> Candidate | None:
        return next((one for one in self.contenders if one.is_strided), None)

    @property
    def written(self) -> set[str]:
        """The buffers that the calls changed."""
        return self._bench.written

    @property
    def noise(self) -> float:
        return statistics.noise(one.seconds for one in self.candidates)

    def time(self, candidate: Candidate) -> Candidate:
        """Take one more timing. A plan that cannot be used gets a remark instead, and is out."""
        runner, key = self._bench.runner, candidate.key
        start, compiled = time.monotonic(), runner.compiling
        try:
            calls = self._bench.sample(candidate.plan)
        except Unusable as error:
            return self._update(candidate, remark=str(error), eligible=False)
        compiling = runner.compiling - compiled
        if not self._calls[key] and candidate.plan:
            self._compilations.append(compiling)
        self._calls[key].append(calls)
        self._walls[key] = time.monotonic() - start - compiling
        seconds = (*self[candidate].seconds, float(self._weights @ calls))
        candidate = self._update(candidate, seconds=seconds, remark="")
        self._timed(candidate, calls)
        return candidate

    @cached_property
    def _plain(self) -> Bench:
        return self._bench.in_plain_arrays()

    def time_plain(self, plan: Plan) -> float:
        """One timing of a strided plan in plain arrays, which is not kept. May raise `Unusable`."""
        return float(self._weights @ (self._plain if plan else self._bench).sample(plan))

    def pass_over(self, candidate: Candidate, remark: str) -> None:
        self._update(candidate, remark=remark)

    def new_plan_seconds(self) -> float:
        """What compiling a plan and timing it once is expected to take."""
        return self._walls[self.given.key] + float(np.mean(self._compilations or [0]))

    def wall_seconds(self, *candidates: Candidate) -> float:
        """What one timing of each takes, with the copying."""
        return sum(self._walls.get(one.key) or self.new_plan_seconds() for one in candidates)

    def pair_seconds(self) -> float:
        """What one pair of the confirmation is expected to take."""
        return self.wall_seconds(self.given, [*self.contenders, self.given][0])

    def plain_seconds(self) -> float:
        """What trying the best strided plan in plain arrays is expected to take, if it gains."""
        strided = self.best_strided
        if not strided or strided.time * LEAST_GAIN > self.given.time:
            return 0
        return self.new_plan_seconds() + LEAST_PAIRS * self.wall_seconds(self.given, strided)

    def rounds(self, deadline: float) -> None:
        """Time the leaders again and again, in turning order, until the deadline or until one is left."""
        keys = {one.key for one in self.contenders}
        for number in range(1, _MOST_ROUNDS):
            running = [one for one in self.contenders if one.key in keys]
            if not running:
                return
            bar = running[0].time * (1 + max(_FIRST_MARGIN / number, 2 * self.noise / math.sqrt(number)))
            running = [one for one in running if min(one.seconds) <= bar][:_MOST_IN_THE_RUNNING]
            if len(running) == 1 and number >= _LEAST_ROUNDS:
                return
            yardsticks = [one for one in self._yardsticks(bar) if one not in running]
            # Short of time, another timing of the few fastest is worth more than none of them all.
            turn = [*running, *yardsticks]
            while turn and time.monotonic() + self.wall_seconds(*turn) > deadline:
                turn.pop()
            if len(turn) < min(len(running), 2):
                return
            keys = {one.key for one in running[: len(turn)]}
            for one in turn[:: 1 if number % 2 else -1]:
                self.time(one)

    def leader(self) -> Candidate | None:
        """The fastest of the plans that stayed in to the end; among those that tie, the simplest."""
        contenders = self.contenders
        most = max((len(one.seconds) for one in contenders), default=0)
        finishers = [one for one in contenders if len(one.seconds) == most]
        tied = [one for one in finishers if one.time <= finishers[0].time * TIE]
        return min(tied, key=lambda one: one.complexity, default=None)

    def decide(self, leader: Candidate, deadline: float) -> tuple[Candidate, Proof]:
        """The winner and its proof. Tiles win only if they beat the best strided plan by a margin."""
        leader, strided = self[leader], self.best_strided
        if leader.is_strided or not strided or strided.time > _CLEAR_LEAD * leader.time:
            return leader, self.confirm(leader, deadline)
        if strided.time < LEAST_TILED_GAIN * leader.time:
            return strided, self.confirm(strided, deadline)
        given, tiles, strides = self._fresh_timings([leader, strided], deadline)
        if statistics.paired(strides @ self._weights, tiles @ self._weights).value < LEAST_TILED_GAIN:
            return strided, self._proof(strided, given, strides)
        return leader, self._proof(leader, given, tiles)

    def confirm(self, candidate: Candidate, deadline: float) -> Proof:
        return self._proof(candidate, *self._fresh_timings([self[candidate]], deadline))

    def speedup(self, candidate: Candidate) -> Speedup | None:
        if not candidate.seconds or not candidate.plan:
            return None
        return statistics.unpaired(self.given.seconds, candidate.seconds, self.noise)

    def _update(self, candidate: Candidate, **changes: Any) -> Candidate:
        updated = self._candidates[candidate.key] = replace(self[candidate], **changes)
        return updated

    def _yardsticks(self, bar: float) -> list[Candidate]:
        """Those that the winner is compared with stay in while close, so that their figures are as good."""
        found = [
            one for one in self.candidates if one.seconds and not one.eligible and min(one.seconds) <= bar
        ]
        strided = self.best_strided
        if strided and (
            len(strided.seconds) < _LEAST_ROUNDS or min(strided.seconds) <= bar * LEAST_TILED_GAIN
        ):
            found.append(strided)
        return found + [self.given] * (self.given.time <= _FAR_BEHIND * bar)

    def _at_each_size(self, timings: Sequence[Calls] | np.ndarray) -> list[np.ndarray]:
        weighted = np.array(timings) * self._weights
        return [weighted[:, [*positions]].sum(axis=1) for positions in self._program.sizes]

    def _loses_at_a_size(self, candidate: Candidate) -> bool:
        if len(self._program.sizes) == 1:
            return False
        given, ours = (self._at_each_size(self._calls[one.key]) for one in (self.given, candidate))
        return any(np.median(new) > LEAST_GAIN * np.median(old) for old, new in zip(given, ours))

    def _fresh_timings(self, candidates: list[Candidate], deadline: float) -> list[np.ndarray]:
        """Of the arrays as given, then of each candidate. A winner's old timings tend to be lucky ones."""
        sides, first = [self.given, *candidates], {key: len(calls) for key, calls in self._calls.items()}
        most = 2 * LEAST_PAIRS if candidates[0].time > _CLEAR_LOSS * self.given.time else _MOST_PAIRS
        for number in range(most):
            turn = self.wall_seconds(*sides)
            if (
                number >= LEAST_PAIRS
                and number * turn > _BRIEF_SECONDS
                and time.monotonic() + turn > deadline
            ):
                break
            for side in sides[:: 1 if number % 2 else -1]:
                if remark := self.time(side).remark:
                    raise LayoutevoError(
                        f"The confirmation was {remark}. Free some memory and resume the run."
                    )
        return [np.array(self._calls[side.key][first[side.key] :]) for side in sides]

    def _proof(self, candidate: Candidate, given: np.ndarray, winner: np.ndarray) -> Proof:
        program, (packing, unpacking) = self._program, self._bench.packing_seconds(candidate.plan)
        kernels = tuple(
            KernelTimes(
                step.name, step.weight, tuple(old.tolist()), tuple(new.tolist()), statistics.paired(old, new)
            )
            for step, old, new in zip(program.steps, given.T, winner.T)
        )
        sizes = tuple(
            SizeProof(program.largest_shape(positions), statistics.paired(old, new))
            for positions, old, new in zip(
                program.sizes, self._at_each_size(given), self._at_each_size(winner)
            )
        )
        speedup = statistics.paired(given @ self._weights, winner @ self._weights)
        saved = float(np.median(given @ self._weights)) * (1 - 1 / speedup.value)
        break_even = math.ceil((packing + unpacking) / saved) if statistics.clears(speedup) else None
        row = [*self._candidates].index(candidate.key)
        return Proof(row, speedup, kernels, sizes, self._bench.check, packing, unpacking, break_even)
