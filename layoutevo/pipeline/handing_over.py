"""Trying the edits of the user's source for a plan. Each is checked and timed as that very text."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from layoutevo.backends.interface import Handover, Unusable
from layoutevo.candidate import GUESS, LEAST_GAIN, Candidate
from layoutevo.errors import KernelError
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.confirmation import Way
from layoutevo.measure.race import Race
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.program.obstacle import OUT_OF_TIME, Obstacle, ObstacleKind
from layoutevo.result.patch import Patch, patch_text
from layoutevo.result.record import Record

_AS_GOOD = 1.06  # an edit within this factor of its plan's time has reached it, as far as timings can tell
_MOST_OTHER_PLANS = 2  # each costs a compilation


@dataclass(frozen=True, eq=False)
class Attempt:
    """One edit for a plan, or the lack of any. Its `proof` is a rough one, until it `is_offered`."""

    candidate: Candidate
    handover: Handover | None = None
    bench: Bench | None = None
    proof: Comparison | None = None
    obstacle: Obstacle | None = None
    with_packing: Comparison | None = None
    is_offered: bool = False

    @property
    def gain(self) -> float:
        return self.proof.speedup.value if self.proof else 0

    @property
    def way(self) -> Way:
        assert self.bench is not None
        return self.bench, self.candidate


def attempts_for(race: Race, budget: RaceBudget, winner: Candidate) -> list[Attempt]:
    """The winner's forms until one reaches its gain, and then those of other plans that could beat them."""
    attempts: list[Attempt] = []
    strided = [one for one in race.contenders if one.is_strided and one.key != winner.key]
    simple = [one for one in strided[1:] if one.is_contiguous and not one.rewrites]
    unpacked = [one for one in race.contenders if not one.plan and one.key != winner.key]
    others = [*{one.key: one for one in (*strided[:1], *unpacked[:1], *simple)}.values()][:_MOST_OTHER_PLANS]

    def attempt(candidate: Candidate) -> None:
        forms = _forms(race, budget, candidate, attempts)
        while race.gain(candidate) > _AS_GOOD * max((one.gain for one in attempts), default=0):
            if not (found := next(forms, None)):
                break
            attempts.append(found)

    for candidate in (winner, *(one for one in others if race.gain(one) > LEAST_GAIN)):
        attempt(candidate)
    if winner.plan and winner.rewrites and not any(one.proof for one in attempts):
        alone = race.enter(Candidate(GUESS, winner.plan))  # a rewrite may be what no edit can express
        alone = alone if alone.seconds or alone.obstacle else race.try_out(alone)
        if alone.seconds and race.gain(alone) > LEAST_GAIN:
            attempt(alone)
    return attempts


def best_attempt(attempts: Sequence[Attempt], race: Race) -> Attempt | None:
    """The simplest of the fastest, if it may gain."""
    best = max((one.gain for one in attempts), default=0)
    return next((one for one in attempts if one.gain * LEAST_GAIN >= best > math.exp(-race.noise)), None)


def packing_by_itself(attempt: Attempt, race: Race, budget: RaceBudget) -> Attempt | None:
    """The form that needs no change of its callers, if that seems to gain too."""
    with suppress(NoEdit):
        if (
            attempt.handover
            and budget.has_room_for_an_edit()
            and (form := attempt.handover.packing_each_call())
        ):
            by_name = _timed(race, attempt.candidate, form, LEAST_GAIN)
            return by_name if by_name.gain > LEAST_GAIN else None
    return None


def _forms(
    race: Race, budget: RaceBudget, candidate: Candidate, earlier: Sequence[Attempt]
) -> Iterator[Attempt]:
    """Simplest first. One is timed whatever the budget."""
    try:
        for handover in race.bench.runner.rewritten(candidate.rewrites).handovers(candidate.plan):
            if any(one.proof for one in earlier) and not budget.has_room_for_an_edit():
                yield Attempt(candidate, handover, obstacle=OUT_OF_TIME)
                return
            yield _timed(race, candidate, handover, race.gain(candidate) / _AS_GOOD)
    except Exception as error:  # source can be anything, and a fault of the editor must not lose the run
        yield Attempt(candidate, obstacle=_obstacle(error))


def _timed(race: Race, candidate: Candidate, handover: Handover, hoped: float) -> Attempt:
    """A timing that falls short of the `hoped` gain may have been disturbed, and is taken again."""
    bench, given = race.bench.edited(handover), race.pace(race.given)
    try:
        seconds = [float(race.weights @ race.time_apart(bench, candidate))]
        if given / seconds[0] < hoped:
            seconds.append(float(race.weights @ race.time_apart(bench, candidate)))
    except (NoEdit, Unusable, KernelError) as error:
        return Attempt(candidate, handover, obstacle=_obstacle(error))
    counts = len(race.given.seconds), len(seconds)
    speedup = statistics.unpaired(given / min(seconds), counts, race.noise, sum(counts) - 2)
    return Attempt(
        candidate, handover, bench, Comparison(speedup, race.given.seconds, tuple(seconds), bench.check)
    )


def patch_of(attempt: Attempt, record: Record) -> Patch:
    """The attempt's plan must be among the record's candidates."""
    row = [one.key for one in record.candidates].index(attempt.candidate.key)
    patch = Patch(
        row,
        proof=attempt.proof,
        obstacle=attempt.obstacle,
        with_packing=attempt.with_packing,
        is_offered=attempt.is_offered,
    )
    if not (handover := attempt.handover):
        return patch
    patch = replace(patch, usage=handover.usage, only_strides=handover.only_strides)
    if not (files := handover.edit.files):
        return patch
    named = [Path(app.rpartition(":")[0]) for app in (record.origin.apps if record.origin else ())]
    kernel_files = [path.resolve() for path in named if path.is_file()]
    folder = Path(os.path.commonpath([path.parent for path in (*files, *kernel_files)]))
    return replace(patch, text=patch_text(unified_diff(files, folder)), folder=str(folder))


def _obstacle(error: Exception) -> Obstacle:
    if isinstance(error, NoEdit):
        return Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE)
    if isinstance(error, Unusable):
        return error.obstacle
    return Obstacle((str(error) or repr(error)).splitlines()[0].rstrip("."), kind=ObstacleKind.OTHER)
