"""Proving a winner on timings of its own, called as the user will call it.

Those that made it the winner tend to be lucky ones, and they leave out what a call from Python costs.
"""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import Candidate
from layoutevo.errors import LayoutevoError
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.comparison import Comparison, in_turns
from layoutevo.measure.race import QUIET, Race
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS, LEAST_TILED_GAIN
from layoutevo.program.obstacle import ObstacleKind

_CLEAR_LEAD = 1.3  # a tiled winner this far ahead of the best strided plan needs no fresh timings against it
_MOST_ATTEMPTS, _RECALL_SECONDS = 3, 3.0


def decide(
    race: Race, leader: Candidate | None, deadline: float, thorough: bool
) -> tuple[Candidate, Comparison] | None:
    """The winner and its proof. If the leader's gain fades, the plans that it had beaten get a turn."""
    tried: set[Hashable] = set()
    found, attempts = None, 0
    while leader and attempts < _MOST_ATTEMPTS:
        try:
            found = winner, proof = _against_strides(race, race[leader], deadline, thorough)
        except Unusable as error:
            if error.obstacle.kind != ObstacleKind.WRONG_OUTPUT:
                raise LayoutevoError(
                    f"The winner could not be timed again: {error}. Resume the run once that is cured."
                ) from None
            leader = race.leader([one for one in race.contenders if one.key not in tried])
            continue
        tried, attempts = tried | {leader.key, winner.key}, attempts + 1
        leader = None if proof.shows_gain else _next_hope(race, proof, tried, deadline)
    return found


def _next_hope(race: Race, failed: Comparison, tried: set[Hashable], deadline: float) -> Candidate | None:
    to_prove = 2 * LEAST_PAIRS * race.pair_seconds()
    noise = max(race.noise, statistics.noise([failed.given, failed.changed]))
    if noise > 2 * QUIET:  # which the confirmation may have been the first to show
        race.rounds(min(deadline - to_prove, time.monotonic() + _RECALL_SECONDS), noise)
    following = race.leader([one for one in race.contenders if one.key not in tried])
    to_beat = (1 + min(noise, 2 * QUIET)) * max(failed.speedup.value, LEAST_GAIN)
    has_time = time.monotonic() + to_prove < deadline
    return following if following and has_time and race.gain(following) > to_beat else None


def confirm(race: Race, candidate: Candidate, deadline: float, thorough: bool) -> Comparison:
    """Through `wrap`, on what `pack` gives. May raise `Unusable`."""
    return _with_packing(race, candidate, *_wrapped_timings(race, [candidate], deadline, thorough))


def against_given(
    race: Race, bench: Bench, candidate: Candidate, deadline: Callable[[], float]
) -> Comparison:
    """A plan as another bench runs it, against the user's own kernel. May raise `Unusable`.

    The `deadline` is asked for once the plan has been compiled and checked.
    """
    changed = partial(race.time_apart, bench, candidate)
    first = [changed()]
    given = partial(race.time_apart, race.bench.as_called, race.given)
    tables = in_turns([given, lambda: first.pop() if first else changed()], race.weights, deadline=deadline())
    return Comparison.of_calls(bench.program, tables[0], tables[1], bench.check)


def _against_strides(
    race: Race, leader: Candidate, deadline: float, thorough: bool
) -> tuple[Candidate, Comparison]:
    """Tiles win only if they beat the best strided plan by a margin."""
    strided = race.best_strided
    if leader.is_strided or not strided or race.pace(strided) > _CLEAR_LEAD * race.pace(leader):
        return leader, confirm(race, leader, deadline, thorough)
    if race.gain(strided) < LEAST_GAIN:  # the arrays as given stand for the strided plans
        return leader, confirm(race, leader, deadline, thorough)
    if race.pace(strided) < LEAST_TILED_GAIN * race.pace(leader):
        return strided, confirm(race, strided, deadline, thorough)
    given, tiles, strides = _wrapped_timings(race, [leader, strided], deadline, thorough)
    if statistics.paired(strides @ race.weights, tiles @ race.weights).value < LEAST_TILED_GAIN:
        return strided, _with_packing(race, strided, given, strides)
    return leader, _with_packing(race, leader, given, tiles)


def _wrapped_timings(
    race: Race, candidates: Sequence[Candidate], deadline: float, thorough: bool
) -> list[np.ndarray]:
    """Of the user's own kernel, then of each candidate. One that cannot be used is out of the race."""

    def time_one(candidate: Candidate) -> Sequence[float]:
        try:
            return race.time_apart(race.bench.as_called, candidate)
        except Unusable as error:
            if not candidate.is_change:
                raise LayoutevoError(f"The kernel could not be timed again: {error}.") from None
            race.drop(candidate, error.obstacle)
            raise

    sides = [partial(time_one, one) for one in (race.given, *candidates)]
    return in_turns(sides, race.weights, deadline=deadline, thorough=thorough)


def _with_packing(race: Race, candidate: Candidate, given: np.ndarray, winner: np.ndarray) -> Comparison:
    proof = Comparison.of_calls(race.bench.program, given, winner, race.bench.check)
    packing, unpacking = race.bench.packing_seconds(candidate.plan)
    saved = median(proof.given) * (1 - 1 / proof.speedup.value)
    break_even = math.ceil((packing + unpacking) / saved) if statistics.clears(proof.speedup) else None
    return replace(proof, pack_seconds=packing, unpack_seconds=unpacking, break_even=break_even)
