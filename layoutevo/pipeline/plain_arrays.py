"""Trying the NumPy code that a result prints. Plain arrays can be slower than packed ones, or even wrong."""

import time
from collections.abc import Sequence
from statistics import median

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import OUT_OF_TIME, Candidate, Speedup
from layoutevo.measure import statistics
from layoutevo.measure.race import Race
from layoutevo.measure.statistics import LEAST_PAIRS
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.result.record import PlainTrial, Record

_MOST_PAIRS = 7
_GRACE_SECONDS = 0.7  # enough pairs for an interval are worth a moment past the deadline


def plain_trials(record: Record, race: Race, budget: RaceBudget) -> tuple[PlainTrial, ...]:
    """The best plan is always checked. A second one needs time to be left."""
    rows = {record.candidates.index(row): row for row in record.for_numpy}
    checks: dict[int, float] = {}
    remarks: dict[int, str] = {}
    for position, row in rows.items():
        try:
            if checks and time.monotonic() + race.new_plan_seconds() / 2 > budget.end:
                raise Unusable(OUT_OF_TIME)
            checks[position] = race.time_plain(row.plan, row.block)
        except Unusable as error:
            remarks[position] = str(error)
    given, *fresh = _in_turns(race, [rows[position] for position in checks], budget.plain_deadline())
    speedups = {n: _speedup(race, given, checks[n], plain) for n, plain in zip(checks, fresh)}
    return tuple(PlainTrial(n, speedups.get(n), remarks.get(n, "")) for n in rows)


def speedup_as_written(race: Race, row: Candidate, budget: RaceBudget) -> Speedup:
    """One more plan's gain in plain arrays and in the user's own code. May raise `Unusable`."""
    check = race.time_plain(row.plan, row.block)
    given, plain = _in_turns(race, [row], budget.plain_deadline())
    return _speedup(race, given, check, plain)


def _in_turns(race: Race, rows: Sequence[Candidate], deadline: float) -> list[list[float]]:
    """Fresh timings of the arrays as given, and of each row in plain arrays."""
    sides = [race.given, *rows]
    timings: list[list[float]] = [[] for _ in sides]
    for pairs in range(_MOST_PAIRS if rows else 0):
        grace = _GRACE_SECONDS if pairs < LEAST_PAIRS else 0
        if time.monotonic() + race.wall_seconds(*sides) > deadline + grace:
            break
        try:
            turn = [race.time_plain(side.plan, side.block) for side in sides]
        except Unusable:  # memory has run short, and the timings so far must do
            break
        timings = [[*earlier, seconds] for earlier, seconds in zip(timings, turn)]
    return timings


def _speedup(race: Race, given: Sequence[float], check: float, plain: Sequence[float]) -> Speedup:
    if len(given) >= LEAST_PAIRS:
        return statistics.paired(given, plain)
    given, plain = [*race.given.seconds[-LEAST_PAIRS:], *given], [check, *plain]
    return statistics.unpaired(median(given) / median(plain), (len(given), len(plain)), race.noise)
