"""Taking dead weight off the leader: each change must earn its place on the hardware."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from layoutevo.candidate import Candidate
from layoutevo.layout import Plan
from layoutevo.run import budget
from layoutevo.run.field import Field
from layoutevo.timing.race import TIE

_MOST_TIMINGS = 3  # of a simpler plan


def pruned(field: Field, leader: Candidate) -> Candidate:
    race, fastest = field.race, leader
    for simplified in _simplifications(field):
        simpler = field.enter(replace(leader, plan=simplified(leader)))
        if simpler.plan and simpler.key != leader.key and _keeps_up(field, simpler, fastest):
            leader = simpler
            fastest = min(fastest, leader, key=race.pace)  # so that small losses cannot add up
    return race[leader]


def _simplifications(field: Field) -> Iterator[Callable[[Candidate], Plan]]:
    """All but the groups, the cold arrays' changes, each hot array's, then extras, and then padding."""
    space = field.space

    def regrouped(change: Callable, leader: Candidate) -> Plan:
        has_groups = any(one.groups for one in leader.plan.values())
        return space.plan(change(field.chromosome(leader))) if has_groups else leader.plan

    def without(slots: list[int], leader: Candidate) -> Plan:
        free = [space.slots[n] for n in slots if not space.slots[n].reserve]
        return space.without(leader.plan, [name for slot in free for name in slot.names])

    def without_extras(leader: Candidate) -> Plan:
        has_extras = any(one.twist or one.groups for one in leader.plan.values())
        return space.plan(space.without_extras(field.chromosome(leader))) if has_extras else leader.plan

    def unpadded(leader: Candidate) -> Plan:
        return {name: replace(one, pad=(0,) * len(one.pad)) for name, one in leader.plan.items()}

    yield from (partial(regrouped, change) for change in (space.with_groups_alone, space.with_fields_apart))
    yield partial(without, [n for n in range(len(space.slots)) if n not in field.hot])
    yield from (partial(without, [n]) for n in reversed(field.hot))
    yield from (without_extras, unpadded)


def _keeps_up(field: Field, simpler: Candidate, leader: Candidate) -> bool:
    """Timed next to the leader, until it is clearly as fast or clearly not."""
    race = field.race
    while (simpler := race[simpler]).eligible and len(simpler.seconds) < _MOST_TIMINGS:
        if simpler.seconds and race.best_case(simpler, race.noise) > TIE * race.pace(leader):
            return False
        is_clear = len(simpler.seconds) > 1 and race.pace(simpler) <= race.pace(leader)
        if is_clear or not field.budget.has_room(race.wall_seconds(simpler, leader), budget.PRUNING_ENDS):
            break
        if race.time(simpler).seconds:
            race.time(leader)
    return simpler in race.contenders and race.pace(simpler) <= TIE * race.pace(leader)
