"""From scores and timings to the table of a result, and its verdict."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from layoutevo.candidate import AS_GIVEN, AXIS_ORDER, EVOLVED, Candidate, Status, plan_key
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.race import Race
from layoutevo.measure.statistics import LEAST_TILED_GAIN
from layoutevo.program import Program
from layoutevo.result.record import Verdict
from layoutevo.result.remark import Remark, Topic
from layoutevo.search.space import Space

_MOST_ROWS = {AXIS_ORDER: 6, EVOLVED: 8}


def simulated_rows(program: Program, space: Space, line_up: Sequence[Candidate]) -> list[Candidate]:
    """The distinct plans. A pure chromosome keeps its spelling, so that it can be compared with others'."""
    distinct: dict[Hashable, Candidate] = {}
    for one in [Candidate(AS_GIVEN, space.plan(space.given) if space.is_pure else {}), *line_up]:
        changes = program.changes(one.plan)
        distinct.setdefault(plan_key(changes), one if space.is_pure else replace(one, plan=changes))
    return [*distinct.values()]


def timed_rows(race: Race, leader: Candidate | None) -> list[Candidate]:
    """The baselines, the fastest of the other plans, any that could win, and any that changed the answer."""
    kept = {one.key for one in (leader, race.best_strided) if one}
    kept |= {plan_key(leader.plan)} if leader else set()  # at the given block, to show each one's share
    for label, count in _MOST_ROWS.items():
        kept |= {one.key for one in [one for one in race.contenders if one.label == label][:count]}
    return [
        one
        for one in race.candidates
        if one.key in kept
        or one.status == Status.REJECTED
        or (one.label not in _MOST_ROWS and one.status != Status.NEW)
    ]


def with_score(candidate: Candidate, score: Candidate) -> Candidate:
    return replace(
        candidate,
        fitness=score.fitness,
        fitness_error=score.fitness_error,
        fidelity=score.fidelity,
        costs=score.costs,
    )


def untried_baselines(race: Race) -> list[Remark]:
    """One for each kind of plan of which none was run."""
    remarks = []
    for label in dict.fromkeys(one.label for one in race.candidates):
        rows = [one for one in race.candidates if one.label == label]
        if not any(one.was_run for one in rows):
            remarks.append(Remark(Topic.BASELINE, (label,), rows[0].obstacle))
    return remarks


def verdict_of(winner: Candidate | None, proof: Comparison | None, omissions: Sequence[Remark]) -> Verdict:
    """The arrays as given are a strided plan too, so tiles must beat them by their margin."""
    if (
        winner
        and proof
        and proof.shows_gain
        and (winner.is_strided or proof.speedup.value >= LEAST_TILED_GAIN)
    ):
        return "switch"
    return "undecided" if omissions else "keep"
