"""Each change's share of a gain: what is lost without it."""

import math
from dataclasses import replace

from layoutevo.candidate import BLOCK_SHAPE, Candidate
from layoutevo.measure.race import Race
from layoutevo.pipeline.scorer import Scorer
from layoutevo.result.record import GainShares
from layoutevo.search.space import Space

_QUICK_TIMINGS = 0.5  # seconds; plans that would take longer to try are simulated


def gain_shares(winner: Candidate, space: Space, scorer: Scorer, race: Race | None) -> GainShares | None:
    """None if no change seems to matter."""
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
    others.pop(BLOCK_SHAPE, None)
    whole, *scores = scorer([winner.plan, *(one.plan for one in others.values())], 1)
    return _shares([*others], [one.cost / whole.cost for one in scores], timed=False)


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
    found = {", ".join(names): replace(winner, plan=space.without(winner.plan, names)) for names in changes}
    return found | ({BLOCK_SHAPE: replace(winner, block=())} if winner.block else {})


def _shares(names: list[str], slowdowns: list[float], timed: bool) -> GainShares | None:
    losses = [max(math.log(ratio), 0) for ratio in slowdowns]
    parts = {name: round(loss / sum(losses), 3) for name, loss in zip(names, losses) if sum(losses)}
    return GainShares(dict(sorted(parts.items(), key=lambda part: -part[1])), timed) if parts else None
