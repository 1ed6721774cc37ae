"""The hardware stage of a run: which plans are timed, and in what order."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

from layoutevo.candidate import AXIS_ORDER, EVOLVED, FIELDS_APART, PADDED, SKEWED, Candidate
from layoutevo.layout import Plan
from layoutevo.measure.race import TIE
from layoutevo.pipeline import budget
from layoutevo.pipeline.exploring import explore
from layoutevo.pipeline.pruning import pruned
from layoutevo.pipeline.race_stage import Arena
from layoutevo.result.remark import Remark, Topic
from layoutevo.search.neighbours import in_strips
from layoutevo.search.space import Chromosome
from layoutevo.search.strategy import NEGLIGIBLE, flipped

# What the compiler makes of a layout can repay this much more simulated cost.
_PLAUSIBLE_COST = 1.5
_WORTH_A_FORM = 1.03  # what merging or a twist must gain in simulation to be compiled and timed
_MOST_COMBINATIONS = 8  # of axis orders, for all of them to be tried
_MOST_REORDERED_ALONE = 4  # the hottest arrays; the others change their order together
_CLEAR_GAIN = 1.15  # one timing is enough to tell that the verdict will not be `keep`
_LIKELIEST = (FIELDS_APART, SKEWED, AXIS_ORDER, EVOLVED, PADDED)
_FINALISTS_TIMED = 2  # whatever the forecast says of them


def first_heat(arena: Arena, line_up: Sequence[Candidate]) -> None:
    """The first guesses, likeliest first, and one plan of each baseline. After it there is an answer."""
    entered = [_entered(arena, one) for one in line_up]
    firsts = {one.label: one for one in reversed(entered)}
    for label in dict.fromkeys((*_LIKELIEST, *reversed(firsts))):
        if label in firsts:
            arena.time_essential(firsts[label])


def likely_next(arena: Arena, start: Chromosome) -> list[Plan]:
    """Plans whose code the second heat is likely to need. Timings have no say, as the search follows."""
    others = [one for slots in _reordered_together(arena) for one in _other_orders(arena, start, slots)[:1]]
    return [arena.race.bench.program.changes(one.plan) for one in others]


def second_heat(arena: Arena, line_up: Sequence[Candidate]) -> tuple[Candidate | None, list[Remark]]:
    """The leader, and remarks on the hot arrays that could not be tried in another axis order."""
    race, finalists = arena.race, [_entered(arena, one) for one in line_up if one.label == EVOLVED]
    for n, finalist in enumerate([*filter(arena.is_new, finalists)][:_FINALISTS_TIMED]):
        arena.time_once(finalist, budget.EXPLORING_ENDS)
        cost, fastest = (arena.cost(arena.chromosome(one)) for one in (finalist, race.fastest))
        if not n and cost * _WORTH_A_FORM < fastest:
            arena.time_essential(finalist)
    if not any(one.seconds for one in race.candidates if one.label == EVOLVED):
        for finalist in [one for one in finalists if one.label == EVOLVED][:1]:
            arena.time_essential(finalist)
    unexplored = _descend_through_orders(arena)
    _combine_orders(arena)
    if race.bench.runner.backend.suits_strips:
        _try_strips(arena)
    explore(arena, [one for one in race.candidates if one.eligible])
    race.rounds(arena.budget.rounds_deadline())
    leader = race.leader()
    return leader and pruned(arena, leader), unexplored


def _entered(arena: Arena, candidate: Candidate) -> Candidate:
    """An evolved plan loses its extras and its changes to cold arrays unless they gain in simulation."""
    space, plan, chromosome = arena.space, candidate.plan, arena.evolution.chromosome(candidate)
    if candidate.label == EVOLVED:
        plain = space.without_extras(chromosome)
        if plain != chromosome and arena.cost(plain) <= _WORTH_A_FORM * arena.cost(chromosome):
            plan, chromosome = space.plan(plain), plain
        plain = chromosome
        for n, given in enumerate(space.given):
            plain = plain if n in arena.hot else space.changed(plain, n, given)
        if plain != chromosome and arena.cost(plain) <= NEGLIGIBLE * arena.cost(chromosome):
            plan = space.plan(plain)
    return arena.race.enter(candidate.label, plan, candidate.eligible)


def _fastest_order(arena: Arena) -> Candidate:
    """Among the plans that only reorder axes, and the arrays as given."""
    race = arena.race
    orders = [one for one in race.contenders if one.label == AXIS_ORDER]
    return min([race.given, *orders], key=lambda one: race.pace(one) * (TIE if one.plan else 1))


def _plausible(arena: Arena, start: Chromosome, trials: Iterable[Chromosome]) -> list[Candidate]:
    """Those that the simulation does not rule out, best first."""
    screened = arena.screened(trial for trial in trials if trial != start)
    return [one for one in screened if one.cost <= _PLAUSIBLE_COST * arena.cost(start)]


def _reordered_together(arena: Arena) -> list[list[int]]:
    alone, others = arena.hot[:_MOST_REORDERED_ALONE], arena.hot[_MOST_REORDERED_ALONE:]
    return [[n] for n in alone] + [others] * bool(others)


def _other_orders(arena: Arena, start: Chromosome, slots: Sequence[int]) -> list[Candidate]:
    """The plausible orders of one array, or the plan in which each of several has the best of its own."""
    space, together, others = arena.space, start, []
    for n in slots:
        orders = space.orders(space.slots[n])
        others = _plausible(arena, start, (space.changed(start, n, order) for order in orders))
        together = space.changed(together, n, arena.chromosome(others[0])[n]) if others else together
    return others if len(slots) == 1 else arena.screened([together] * (together != start))


def _descend_through_orders(arena: Arena) -> list[Remark]:
    """Try each hot array in its likeliest other order. Equal fitness can hide a large gain.

    Returns a remark on each that could not be timed.
    """
    race, unexplored = arena.race, []
    for slots in _reordered_together(arena):
        for other in _other_orders(arena, arena.chromosome(_fastest_order(arena)), slots)[:1]:
            other = race.enter(AXIS_ORDER, other.plan)
            arena.time_once(other, budget.ORDERS_END)
            if race.gain(race.fastest) < _CLEAR_GAIN:  # `keep` needs a look at each hot array
                arena.time_essential(other)
            if not race[other].was_run:
                names = tuple(name for n in slots for name in arena.space.slots[n].names)
                unexplored.append(Remark(Topic.AXIS_ORDERS, names, race[other].obstacle))
    return unexplored


def _combine_orders(arena: Arena) -> None:
    """A loop may use vectors only once several arrays have changed, which no single change shows."""
    space, start = arena.space, arena.chromosome(_fastest_order(arena))
    options = [space.orders(slot) if n in arena.hot else [start[n]] for n, slot in enumerate(space.slots)]
    if math.prod(map(len, options)) > _MOST_COMBINATIONS:
        options = [[flipped(slot) if n in arena.hot else start[n]] for n, slot in enumerate(space.slots)]
    for one in _plausible(arena, start, map(space.chromosome, product(*options))):
        arena.time_once(arena.race.enter(AXIS_ORDER, one.plan), budget.ORDERS_END)


def _try_strips(arena: Arena) -> None:
    """The simulation sees little between an axis order and its strips, and a GPU may see a lot."""
    order = _fastest_order(arena)
    if order.plan and arena.race.gain(order) >= _CLEAR_GAIN:
        for one in arena.screened([in_strips(arena.space, arena.chromosome(order))]):
            arena.time_once(arena.enter(one), budget.EXPLORING_ENDS)
