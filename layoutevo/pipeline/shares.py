"""Each change's share of a gain: what is lost without it."""

import math
import time
from dataclasses import replace

from layoutevo.candidate import GUESS, Candidate
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.pipeline.scorer import Scorer
from layoutevo.program.obstacle import GIVEN_UP
from layoutevo.program.rewrite import kinds_of, without_kind
from layoutevo.result.record import GainShares
from layoutevo.search.space import Space

_LAYOUT = "layout"
_QUICK_TIMINGS = 0.5  # seconds; plans that would take longer to try are simulated


def gain_shares(
    winner: Candidate, space: Space, scorer: Scorer, budget: RaceBudget | None
) -> GainShares | None:
    """None if no change seems to matter."""
    race = budget.race if budget else None
    if budget and winner.rewrites:
        return _shares_of_parts(winner, budget)
    others = _without_each(winner, space)
    if len(others) < 2:
        return GainShares(dict.fromkeys(others, 1.0), timed=race is not None) if others else None
    if race:
        entered = [*map(race.enter, others.values())]
        new = [one for one in entered if not (one.seconds or one.obstacle)]
        for one in new if race.wall_seconds(*new) < _QUICK_TIMINGS else ():
            race.try_out(one)
        if all(race[one].seconds for one in entered):
            return _shares([*others], [race.pace(one) / race.pace(winner) for one in entered], timed=True)
    whole, *scores = scorer([winner.plan, *(one.plan for one in others.values())], 1)
    return _shares([*others], [one.cost / whole.cost for one in scores], timed=False)


def parts_of(winner: Candidate) -> dict[str, Candidate]:
    """Of a plan with rewrites: its layouts alone, and each kind of rewrite alone."""
    parts = {_LAYOUT: Candidate(GUESS, winner.plan)} if winner.plan and winner.rewrites else {}
    for kind in kinds_of(winner.rewrites):
        parts[kind] = Candidate(GUESS, {}, rewrites=tuple(one for one in winner.rewrites if one.kind == kind))
    return parts


def _shares_of_parts(winner: Candidate, budget: RaceBudget) -> GainShares | None:
    """Only timing can tell. The parts alone are timed for the report, and all but one of them for a share."""
    race, parts = budget.race, parts_of(winner)
    others = [
        replace(winner, plan={})
        if name == _LAYOUT
        else replace(winner, rewrites=without_kind(winner.rewrites, name))
        for name in parts
    ]
    for one in map(race.enter, [*parts.values(), *others]):
        if not (one.seconds or one.obstacle) and time.monotonic() + race.wall_seconds(one) < budget.end:
            race.try_out(one, may_give_up=winner.has_new_loops and bool(winner.plan))
    if not all(race[one].seconds or race[one].obstacle == GIVEN_UP for one in others):
        return None
    paces = [race.pace(one) if race[one].seconds else race.patience for one in others]
    return _shares([*map(str, parts)], [one / race.pace(winner) for one in paces], timed=True)


def _without_each(winner: Candidate, space: Space) -> dict[str, Candidate]:
    """Arrays that are exchanged, or merged, make one change."""
    changes = []
    for name, layout in winner.plan.items():
        together = {
            name,
            *(other for group in layout.groups for other in group.names if other in winner.plan),
        }
        together |= {
            other for slot in space.slots if together.intersection(slot.names) for other in slot.names
        }
        changes.append([other for other in winner.plan if other in together])
    return {", ".join(names): replace(winner, plan=space.without(winner.plan, names)) for names in changes}


def _shares(names: list[str], slowdowns: list[float], timed: bool) -> GainShares | None:
    losses = [max(math.log(ratio), 0) for ratio in slowdowns]
    parts = {name: round(loss / sum(losses), 3) for name, loss in zip(names, losses) if sum(losses)}
    return GainShares(dict(sorted(parts.items(), key=lambda part: -part[1])), timed) if parts else None
