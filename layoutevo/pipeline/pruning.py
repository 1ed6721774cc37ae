"""Taking dead weight off the leader: each change must earn its place on the hardware."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from layoutevo.candidate import Candidate
from layoutevo.layout import Plan
from layoutevo.measure.race import TIE
from layoutevo.pipeline import budget
from layoutevo.pipeline.race_stage import Arena

_MOST_TIMINGS = 3  # of a simpler plan


def pruned(arena: Arena, leader: Candidate) -> Candidate:
    race, fastest = arena.race, leader
    for simplified in _simplifications(arena):
        simpler = arena.enter(replace(leader, plan=simplified(leader)))
        if simpler.plan and simpler.key != leader.key and _keeps_up(arena, simpler, fastest):
            leader = simpler
            fastest = min(fastest, leader, key=race.pace)  # so that small losses cannot add up
    return race[leader]


def _simplifications(arena: Arena) -> Iterator[Callable[[Candidate], Plan]]:
    """All but the groups, the cold arrays' changes, each hot array's, then extras, and then padding."""
    space = arena.space

    def regrouped(change: Callable, leader: Candidate) -> Plan:
        has_groups = any(one.groups for one in leader.plan.values())
        return space.plan(change(arena.chromosome(leader))) if has_groups else leader.plan

    def without(slots: list[int], leader: Candidate) -> Plan:
        free = [space.slots[n] for n in slots if not space.slots[n].reserve]
        return space.without(leader.plan, [name for slot in free for name in slot.names])

    def without_extras(leader: Candidate) -> Plan:
        has_extras = any(one.twist or one.groups for one in leader.plan.values())
        return space.plan(space.without_extras(arena.chromosome(leader))) if has_extras else leader.plan

    def unpadded(leader: Candidate) -> Plan:
        return {name: replace(one, pad=(0,) * len(one.pad)) for name, one in leader.plan.items()}

    yield from (partial(regrouped, change) for change in (space.with_groups_alone, space.with_fields_apart))
    yield partial(without, [n for n in range(len(space.slots)) if n not in arena.hot])
    yield from (partial(without, [n]) for n in reversed(arena.hot))
    yield from (without_extras, unpadded)


def _keeps_up(arena: Arena, simpler: Candidate, leader: Candidate) -> bool:
    """Timed next to the leader, until it is clearly as fast or clearly not."""
    race = arena.race
    while (simpler := race[simpler]).eligible and len(simpler.seconds) < _MOST_TIMINGS:
        if simpler.seconds and race.best_case(simpler, race.noise) > TIE * race.pace(leader):
            return False
        is_clear = len(simpler.seconds) > 1 and race.pace(simpler) <= race.pace(leader)
        if is_clear or not arena.budget.has_room(race.wall_seconds(simpler, leader), budget.PRUNING_ENDS):
            break
        if race.time(simpler).seconds:
            race.time(leader)
    return simpler in race.contenders and race.pace(simpler) <= TIE * race.pace(leader)
