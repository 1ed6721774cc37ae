"""Trying the NumPy code that a result prints. Plain arrays can be slower than packed ones, or even wrong."""

import time
from collections.abc import Sequence

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import Candidate
from layoutevo.result.record import PlainTrial, Record
from layoutevo.run.contest import OUT_OF_TIME
from layoutevo.timing import statistics
from layoutevo.timing.race import LEAST_PAIRS, Race

_MOST_PAIRS = 7
_GRACE_SECONDS = 0.7  # enough pairs for an interval are worth a moment past the deadline


def plain_trials(record: Record, race: Race, deadline: float) -> tuple[PlainTrial, ...]:
    """The best plan is always checked. A second one needs time to be left."""
    trials = []
    for n, row in enumerate(rows := record.for_numpy):
        position = record.candidates.index(row)
        if n and time.monotonic() + race.new_plan_seconds() / 2 > deadline:
            trials.append(PlainTrial(position, None, OUT_OF_TIME))
            continue
        now = time.monotonic()
        try:
            given, plain = _pairs(race, row, now + (deadline - now) / (len(rows) - n))
        except Unusable as error:
            trials.append(PlainTrial(position, None, str(error)))
            continue
        if len(given) >= LEAST_PAIRS:
            trials.append(PlainTrial(position, statistics.paired(given, plain[1:])))
        else:
            trials.append(PlainTrial(position, statistics.unpaired(race.given.seconds, plain, race.noise)))
    return tuple(trials)


def _pairs(race: Race, row: Candidate, deadline: float) -> tuple[Sequence[float], Sequence[float]]:
    """Fresh timings of the arrays as given and of the plain ones. Those have one more, which is the check."""
    given: list[float] = []
    plain = [race.time_plain(row.plan)]
    while len(given) < _MOST_PAIRS:
        grace = _GRACE_SECONDS if len(given) < LEAST_PAIRS else 0
        if time.monotonic() + race.wall_seconds(race.given, row) > deadline + grace:
            break
        given.append(race.time_plain({}))
        plain.append(race.time_plain(row.plan))
    return given, plain
