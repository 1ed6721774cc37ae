"""The hardware stage of a run: which plans are timed, and in what order."""

import math
from collections.abc import Iterable, Sequence
from itertools import product

from layoutevo.candidate import AXIS_ORDER, EVOLVED, FIELDS_APART, PADDED, REJECTED, SKEWED, Candidate
from layoutevo.layout import Plan
from layoutevo.run import budget
from layoutevo.run.exploring import explore
from layoutevo.run.field import Field
from layoutevo.run.pruning import pruned
from layoutevo.search.space import Chromosome
from layoutevo.search.strategy import NEGLIGIBLE, flipped
from layoutevo.timing.race import TIE

# What the compiler makes of a layout can repay this much more simulated cost.
_PLAUSIBLE_COST = 1.5
_WORTH_A_FORM = 1.03  # what merging or a twist must gain in simulation to be compiled and timed
_MOST_COMBINATIONS = 8  # of axis orders, for all of them to be tried
_MOST_REORDERED_ALONE = 4  # the hottest arrays; the others change their order together
_CLEAR_GAIN = 1.15  # one timing is enough to tell that the verdict will not be `keep`
_LIKELIEST = (FIELDS_APART, SKEWED, AXIS_ORDER, EVOLVED, PADDED)
_FINALISTS_TIMED = 2  # whatever the forecast says of them


def first_heat(field: Field, line_up: Sequence[Candidate]) -> None:
    """The first guesses, likeliest first, and one plan of each baseline. After it there is an answer."""
    entered = [_entered(field, one) for one in line_up]
    firsts = {one.label: one for one in reversed(entered)}
    for label in dict.fromkeys((*_LIKELIEST, *reversed(firsts))):
        if label in firsts:
            field.time_essential(firsts[label])


def likely_next(field: Field, start: Chromosome) -> list[Plan]:
    """Plans whose code the second heat is likely to need. Timings have no say, as the search follows."""
    others = [one for slots in _reordered_together(field) for one in _other_orders(field, start, slots)[:1]]
    return [field.race.bench.program.changes(one.plan) for one in others]


def second_heat(field: Field, line_up: Sequence[Candidate]) -> tuple[Candidate | None, list[str]]:
    """The leader, and sentences on the hot arrays that could not be tried in another axis order."""
    race, finalists = field.race, [_entered(field, one) for one in line_up if one.label == EVOLVED]
    for n, finalist in enumerate([*filter(field.is_new, finalists)][:_FINALISTS_TIMED]):
        field.time_once(finalist, budget.EXPLORING_ENDS)
        cost, fastest = (field.cost(field.chromosome(one)) for one in (finalist, race.fastest))
        if not n and cost * _WORTH_A_FORM < fastest:
            field.time_essential(finalist)
    if not any(one.seconds for one in race.candidates if one.label == EVOLVED):
        for finalist in [one for one in finalists if one.label == EVOLVED][:1]:
            field.time_essential(finalist)
    unexplored = _descend_through_orders(field)
    _combine_orders(field)
    explore(field, [one for one in race.candidates if one.eligible])
    race.rounds(field.budget.rounds_deadline())
    leader = race.leader()
    return leader and pruned(field, leader), unexplored


def _entered(field: Field, candidate: Candidate) -> Candidate:
    """An evolved plan loses its extras and its changes to cold arrays unless they gain in simulation."""
    space, plan, chromosome = field.space, candidate.plan, field.evolution.chromosome(candidate)
    if candidate.label == EVOLVED:
        plain = space.without_extras(chromosome)
        if plain != chromosome and field.cost(plain) <= _WORTH_A_FORM * field.cost(chromosome):
            plan, chromosome = space.plan(plain), plain
        plain = chromosome
        for n, given in enumerate(space.given):
            plain = plain if n in field.hot else space.changed(plain, n, given)
        if plain != chromosome and field.cost(plain) <= NEGLIGIBLE * field.cost(chromosome):
            plan = space.plan(plain)
    return field.race.enter(candidate.label, plan, candidate.eligible)


def _fastest_order(field: Field) -> Candidate:
    """Among the plans that only reorder axes, and the arrays as given."""
    race = field.race
    orders = [one for one in race.contenders if one.label == AXIS_ORDER]
    return min([race.given, *orders], key=lambda one: race.pace(one) * (TIE if one.plan else 1))


def _plausible(field: Field, start: Chromosome, trials: Iterable[Chromosome]) -> list[Candidate]:
    """Those that the simulation does not rule out, best first."""
    screened = field.screened(trial for trial in trials if trial != start)
    return [one for one in screened if one.cost <= _PLAUSIBLE_COST * field.cost(start)]


def _reordered_together(field: Field) -> list[list[int]]:
    alone, others = field.hot[:_MOST_REORDERED_ALONE], field.hot[_MOST_REORDERED_ALONE:]
    return [[n] for n in alone] + [others] * bool(others)


def _other_orders(field: Field, start: Chromosome, slots: Sequence[int]) -> list[Candidate]:
    """The plausible orders of one array, or the plan in which each of several has the best of its own."""
    space, together, others = field.space, start, []
    for n in slots:
        orders = space.orders(space.slots[n])
        others = _plausible(field, start, (space.changed(start, n, order) for order in orders))
        together = space.changed(together, n, field.chromosome(others[0])[n]) if others else together
    return others if len(slots) == 1 else field.screened([together] * (together != start))


def _descend_through_orders(field: Field) -> list[str]:
    """Try each hot array in its likeliest other order. Equal fitness can hide a large gain.

    Returns a sentence on each that could not be timed.
    """
    race, unexplored = field.race, []
    for slots in _reordered_together(field):
        for other in _other_orders(field, field.chromosome(_fastest_order(field)), slots)[:1]:
            other = race.enter(AXIS_ORDER, other.plan)
            field.time_once(other, budget.ORDERS_END)
            if race.gain(race.fastest) < _CLEAR_GAIN:  # `keep` needs a look at each hot array
                field.time_essential(other)
            if not race[other].seconds and not race[other].remark.startswith(REJECTED):
                names = ", ".join(name for n in slots for name in field.space.slots[n].names)
                unexplored.append(f"Other axis orders of {names} were {race[other].remark}.")
    return unexplored


def _combine_orders(field: Field) -> None:
    """A loop may use vectors only once several arrays have changed, which no single change shows."""
    space, start = field.space, field.chromosome(_fastest_order(field))
    options = [space.orders(slot) if n in field.hot else [start[n]] for n, slot in enumerate(space.slots)]
    if math.prod(map(len, options)) > _MOST_COMBINATIONS:
        options = [[flipped(slot) if n in field.hot else start[n]] for n, slot in enumerate(space.slots)]
    for one in _plausible(field, start, map(space.chromosome, product(*options))):
        field.time_once(field.race.enter(AXIS_ORDER, one.plan), budget.ORDERS_END)
