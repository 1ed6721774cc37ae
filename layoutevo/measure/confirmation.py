"""Proving a winner on timings of its own. Those that made it the winner tend to be lucky ones."""

import math
import time
from collections.abc import Hashable, Sequence

import numpy as np

from layoutevo.candidate import Candidate
from layoutevo.errors import LayoutevoError
from layoutevo.measure import statistics
from layoutevo.measure.proof import KernelTimes, Proof, SizeProof
from layoutevo.measure.race import QUIET, Race
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS, LEAST_TILED_GAIN

_CLEAR_LEAD = 1.3  # a tiled winner this far ahead of the best strided plan needs no fresh timings against it
_BRIEF_SECONDS = 0.7  # a confirmation that takes no longer is worth a moment past the deadline
_SLOW_PAIR, _BEYOND_DOUBT = 2.0, 2.0  # two pairs of so many seconds are enough, if they prove this gain
_MOST_ATTEMPTS, _RECALL_SECONDS = 3, 3.0


def decide(race: Race, leader: Candidate, deadline: float, thorough: bool) -> tuple[Candidate, Proof]:
    """The winner and its proof. If the leader's gain fades, the plans that it had beaten get a turn."""
    tried: set[Hashable] = set()
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        winner, proof = _against_strides(race, race[leader], deadline, thorough)
        if proof.shows_gain or attempt == _MOST_ATTEMPTS:
            break
        tried |= {leader.key, winner.key}
        to_prove = 2 * LEAST_PAIRS * race.pair_seconds()
        if race.noise > 2 * QUIET:  # which the confirmation may have been the first to show
            race.rounds(min(deadline - to_prove, time.monotonic() + _RECALL_SECONDS))
        following = race.leader([one for one in race.contenders if one.key not in tried])
        is_promising = following and race.gain(following) > (1 + min(race.noise, 2 * QUIET)) * max(
            proof.speedup.value, LEAST_GAIN
        )
        if not (following and is_promising) or time.monotonic() + to_prove > deadline:
            break
        leader = following
    return winner, proof


def confirm(race: Race, candidate: Candidate, deadline: float, thorough: bool) -> Proof:
    """A `thorough` confirmation goes on after the answer is clear, which narrows the interval."""
    return _proof(race, candidate, *_fresh_timings(race, [candidate], deadline, thorough))


def _against_strides(
    race: Race, leader: Candidate, deadline: float, thorough: bool
) -> tuple[Candidate, Proof]:
    """Tiles win only if they beat the best strided plan by a margin."""
    strided = race.best_strided
    if leader.is_strided or not strided or race.pace(strided) > _CLEAR_LEAD * race.pace(leader):
        return leader, confirm(race, leader, deadline, thorough)
    if race.gain(strided) < LEAST_GAIN:  # the arrays as given stand for the strided plans
        return leader, confirm(race, leader, deadline, thorough)
    if race.pace(strided) < LEAST_TILED_GAIN * race.pace(leader):
        return strided, confirm(race, strided, deadline, thorough)
    given, tiles, strides = _fresh_timings(race, [leader, strided], deadline, thorough)
    if statistics.paired(strides @ race.weights, tiles @ race.weights).value < LEAST_TILED_GAIN:
        return strided, _proof(race, strided, given, strides)
    return leader, _proof(race, leader, given, tiles)


def _fresh_timings(
    race: Race, candidates: Sequence[Candidate], deadline: float, thorough: bool
) -> list[np.ndarray]:
    """Of the arrays as given, then of each candidate, until the answer is clear or time is up."""
    sides, start = [race.given, *candidates], time.monotonic()
    earlier = [len(race[side].seconds) for side in sides]
    for pairs in range(1, statistics.MOST_PAIRS + 1):
        for side in sides[:: -1 if pairs % 2 else 1]:
            if remark := race.time(side).remark:
                raise LayoutevoError(f"The confirmation was {remark}. Free some memory and resume the run.")
        given, winner = (race[side].seconds[-pairs:] for side in sides[:2])
        turn, spent = race.wall_seconds(*sides), time.monotonic() - start
        if pairs < LEAST_PAIRS:
            if (
                pairs > 1
                and turn > _SLOW_PAIR
                and not thorough
                and statistics.paired(given, winner).low > _BEYOND_DOUBT
            ):
                break
            continue
        is_late = pairs * turn > _BRIEF_SECONDS and time.monotonic() + turn > deadline
        if is_late or statistics.is_enough(given, winner, spent, thorough):
            break
    return [race.calls(side)[count:] for side, count in zip(sides, earlier)]


def _proof(race: Race, candidate: Candidate, given: np.ndarray, winner: np.ndarray) -> Proof:
    program, (packing, unpacking) = race.bench.program, race.bench.packing_seconds(candidate.plan)
    kernels = tuple(
        KernelTimes(
            step.name, step.weight, tuple(old.tolist()), tuple(new.tolist()), statistics.paired(old, new)
        )
        for step, old, new in zip(program.steps, given.T, winner.T)
    )
    sizes = tuple(
        SizeProof(program.largest_shape(positions), statistics.paired(old, new))
        for positions, old, new in zip(program.sizes, race.at_each_size(given), race.at_each_size(winner))
    )
    speedup = statistics.paired(given @ race.weights, winner @ race.weights)
    saved = float(np.median(given @ race.weights)) * (1 - 1 / speedup.value)
    break_even = math.ceil((packing + unpacking) / saved) if statistics.clears(speedup) else None
    row = [one.key for one in race.candidates].index(candidate.key)
    return Proof(row, speedup, kernels, sizes, race.bench.check, packing, unpacking, break_even)
