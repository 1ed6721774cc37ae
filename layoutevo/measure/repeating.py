"""Which plan is worth another timing: one that could take the lead, since any timing may be lucky."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from layoutevo.candidate import Candidate
from layoutevo.measure.race import Race
from layoutevo.measure.statistics import MOST_PAIRS, expected_gains

_DISTURBED, _DISTURBANCE = (
    0.15,
    0.25,
)  # the chance that a timing met a slow spell, and its size as a logarithm
_LEAST_PROMISE = 0.002  # even of a thorough run's timings


@dataclass(frozen=True)
class Option:
    """A plan to time: the gain that this is expected to bring, and the `seconds` that it will take."""

    candidate: Candidate
    promise: float
    seconds: float


def repeats(race: Race, least_noise: float = 0) -> list[Option]:
    best, noise = race.best, max(race.noise, least_noise)
    others = [one for one in (race.given, *race.contenders) if one.key != best.key]
    if not (others := [one for one in others if len(one.seconds) < MOST_PAIRS]):
        return []
    counts, leads = np.array([(len(one.seconds), race.merit(one) - race.merit(best)) for one in others]).T
    # What one more timing can shift a mean by is far less than the doubt about that mean.
    spreads, bars = noise * np.hypot(1 / counts, 1 / len(best.seconds)), np.zeros(len(others))
    after_a_spell = expected_gains(leads - _DISTURBANCE, np.hypot(spreads, _DISTURBANCE), bars)
    doubts = [_DISTURBED * _may_be_disturbed(one) * max(noise / _DISTURBANCE * 4, 1) for one in others]
    promises = expected_gains(leads, spreads, bars) + after_a_spell * doubts
    pairs = [pair for pair in zip(others, promises) if pair[1] > _LEAST_PROMISE]
    return [Option(one, promise, race.wall_seconds(one, best)) for one, promise in pairs]


def _may_be_disturbed(candidate: Candidate) -> bool:
    """Of two timings that disagree, the slower is the disturbed one."""
    seconds = candidate.seconds
    return len(seconds) == 1 or (
        len(seconds) == 2 and math.log(max(seconds) / min(seconds)) > _DISTURBANCE / 2
    )


def repeat(race: Race, candidate: Candidate) -> None:
    """The best plan follows it, so that the two meet the same machine."""
    best = race.best
    race.time(candidate)
    if len(best.seconds) <= len(candidate.seconds) or not race.is_quiet:
        race.time(best)


def settle(race: Race, is_worth: Callable[[Option], bool], least_noise: float = 0) -> None:
    """Time known plans again until their order is clear."""
    while options := [*filter(is_worth, repeats(race, least_noise))]:
        repeat(race, max(options, key=lambda one: one.promise / one.seconds).candidate)
