"""From scores and timings to the table of a result, and its verdict."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from layoutevo.candidate import AS_GIVEN, Candidate, Status, plan_key
from layoutevo.measure.race import Race
from layoutevo.program import Program
from layoutevo.program.obstacle import GIVEN_UP, OUT_OF_TIME
from layoutevo.result.remark import Remark, Topic
from layoutevo.search.space import Space

_MOST_ROWS = 6  # of each label


def simulated_rows(program: Program, space: Space, line_up: Sequence[Candidate]) -> list[Candidate]:
    """The distinct plans. A pure chromosome keeps its spelling, so that it can be compared with others'."""
    distinct: dict[Hashable, Candidate] = {}
    for one in [Candidate(AS_GIVEN, space.plan(space.given) if space.is_pure else {}), *line_up]:
        changes = program.changes(one.plan)
        distinct.setdefault(plan_key(changes), one if space.is_pure else replace(one, plan=changes))
    return [*distinct.values()]


def timed_rows(race: Race, baselines: Sequence[Candidate], wanted: Sequence[Candidate]) -> list[Candidate]:
    """The baselines, the fastest of the other plans, those `wanted`, and any that met an obstacle."""
    kept = {one.key for one in (race.given, race.best_strided, *map(race.enter, baselines), *wanted) if one}
    kept |= {plan_key(one.plan) for one in wanted}  # at the given block, to show each one's share
    for label in {one.label for one in race.contenders}:
        kept |= {one.key for one in [one for one in race.contenders if one.label == label][:_MOST_ROWS]}
    return [one for one in race.candidates if one.key in kept or one.obstacle]


def with_score(candidate: Candidate, score: Candidate, factor: float) -> Candidate:
    return replace(
        candidate,
        fitness=score.fitness and score.fitness * factor,
        fitness_error=score.fitness_error,
        fidelity=score.fidelity,
        costs=score.costs,
    )


def untried(race: Race) -> list[Remark]:
    """One for each kind of plan that promised a gain, and of which one could not be timed.

    A plan that the forecast rules out counts as tried, and so does a rewrite that does not compile.
    """
    blocked = {
        one.label: one.obstacle
        for one in race.candidates
        if one.status == Status.NOT_TIMED
        and one.obstacle != GIVEN_UP
        and (not one.rewrites or one.obstacle == OUT_OF_TIME)
    }
    return [Remark(Topic.BASELINE, (label,), obstacle) for label, obstacle in blocked.items()]
