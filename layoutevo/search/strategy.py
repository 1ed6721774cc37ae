"""A whole search: seeds, screening, promotion, and a shortlist of diverse finalists."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from layoutevo.candidate import Candidate
from layoutevo.layout import Layout, index_bits
from layoutevo.search.forms import skewed, swizzled
from layoutevo.search.genetic import POPULATION, Evolution, identity
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded

# Shares of the search's generations or time. What it may spend in all is the caller's to say.
_SCREENED_GENERATIONS = 0.65
_SCREENING_ENDS, _PRUNING_ENDS = 0.4, 1.15
_PROMOTION_ENDS, _PROMOTION_TURNS = 1.5, 8  # a population, on two cores
_LAST_STAGE = 9  # times as long as the first promotion: enough for the second, and a generation or two

_PATIENCE = (60, 8, 2)  # by fidelity: the generations without `_PROGRESS` that end a stage
_BRIEF_PATIENCE = (5, 1, 1)
_PROGRESS = 1.001
NEGLIGIBLE = 1.004  # a complication that gains less is left out
_FINALISTS, _ORDERS, _RUNNERS_UP = 6, 3, 4  # on the shortlist
_CUTS_TRIED, _SIMPLIFICATIONS_KEPT = 4, 2  # in pruning a tile; those kept go on to the next fidelity


@dataclass(frozen=True)
class Shortlist:
    """`orders` are the best axis orders in simulation, and `finalists` the best plans. Best first."""

    orders: list[Chromosome]
    finalists: list[Chromosome]


@dataclass(frozen=True)
class Guesses(Shortlist):
    """What simple descents find, before any breeding. `seeds` start the population."""

    seeds: list[Chromosome]
    strided: Chromosome
    formed: Chromosome
    tiled: Chromosome


def first_guesses(evolution: Evolution, over: Callable[[], bool]) -> Guesses:
    """Give each array in turn its best axis order, and from there its best padding, form and plain tile."""
    space = evolution.space
    orders = _descend(evolution, space.given, space.orders, lambda: False)  # a baseline: never skipped
    strided = _descend(evolution, orders[0], space.strides, over)[0]
    formed = _with_forms(evolution, strided, lambda: False)
    tiled = _descend(evolution, strided, space.tilings, over)[0]
    uniform = [
        space.chromosome([pick(slot) for slot in space.slots])
        for pick in (lambda s: space.tilings(s)[0], lambda s: padded(s.given, s.line), flipped)
    ]
    seeds = [space.given, orders[0], strided, tiled, *uniform, formed, _with_forms(evolution, tiled, over)]
    return Guesses(orders[:_ORDERS], [formed, strided], seeds, strided, formed, tiled)


def search(
    evolution: Evolution,
    guesses: Guesses,
    generations: int | None,
    spent: Callable[[], float],
    logged: Callable[[], None],
    is_brief: bool = False,
) -> Shortlist:
    """Run `generations`, or until `spent()` reaches 1 or the search stalls. `logged` follows each one.

    A search that `is_brief` has timings to follow it, and gives up sooner.
    """
    space, seeds, strided, formed = evolution.space, guesses.seeds, guesses.strided, guesses.formed

    def over(share: float) -> bool:
        return spent() >= (share if generations is None else 1)

    evolve = partial(_evolve, evolution, _BRIEF_PATIENCE if is_brief else _PATIENCE, logged)

    evolution.start(seeds, 0, strangers=0 if over(_SCREENING_ENDS) else POPULATION)
    logged()
    screening = None if generations is None else round(generations * _SCREENED_GENERATIONS)
    evolve(screening, lambda: over(_SCREENING_ENDS))
    if not over(1) and (generations is not None or _can_promote(evolution, spent)):
        start = spent()
        _promote(evolution, seeds)
        # A search ends on plans that flatter its sample. Where time allows, the whole trace judges them.
        switch = 1 - _LAST_STAGE * (spent() - start)
        goes_on = generations is None and not is_brief and spent() < switch
        left = None if generations is None else generations - (screening or 0)
        evolve(left, lambda: over(switch if goes_on else 1))
        if goes_on:
            _promote(evolution, seeds)
            evolve(None, lambda: over(1))
    finalists = [_pruned(evolution, one, lambda: spent() >= _PRUNING_ENDS) for one in _diverse(evolution)]
    # The hardware may not share the simulation's liking for a form, so the best also runs without any.
    plain = space.without_extras(finalists[0])
    finalists[1:1] = [strided, *[formed] * (formed != strided), *[plain] * (plain != finalists[0])]
    return Shortlist(guesses.orders, [*finalists, guesses.tiled, *_unseen_by_simulation(space, finalists[0])])


def flipped(slot: Slot) -> Layout:
    """F order for an array in C order, and the other way round."""
    return Layout.ordered(slot.shape, slot.given.order[::-1])


def _can_promote(evolution: Evolution, spent: Callable[[], float]) -> bool:
    """One plan shows what the next fidelity costs. A walk along diagonals makes it many times the usual."""
    start = spent()
    evolution.evaluate([evolution.chromosome(evolution.population[0])], evolution.fidelity + 1)
    return spent() + _PROMOTION_TURNS * (spent() - start) < _PROMOTION_ENDS


def _promote(evolution: Evolution, seeds: Sequence[Chromosome]) -> None:
    evolution.start(seeds, evolution.fidelity + 1)
    evolution.logbook.pop(-1)  # promotion is no generation


def _evolve(
    evolution: Evolution,
    patience: Sequence[int],
    logged: Callable[[], None],
    generations: int | None,
    over: Callable[[], bool],
) -> None:
    done, stalled, best = 0, 0, 1 / evolution.population[0].cost
    while not over() and (
        stalled < patience[evolution.fidelity] if generations is None else done < generations
    ):
        evolution.step()
        logged()
        done, stalled = done + 1, stalled + 1
        if evolution.logbook[-1]["best"] > _PROGRESS * best:
            stalled, best = 0, evolution.logbook[-1]["best"]


def _with_forms(evolution: Evolution, start: Chromosome, over: Callable[[], bool]) -> Chromosome:
    """Give each array in turn the best of the twists, and then of the groups, that suggest themselves."""
    space = evolution.space

    def twists(slot: Slot) -> list[Layout]:
        layout = start[space.slots.index(slot)]
        skews = [skewed(layout, skew) for skew in slot.forms.skews]
        wants_padding = any(layout.pad) or padded(layout, slot.line).overhead > space.max_overhead
        swizzles = swizzled(layout, slot.line) if slot.forms.twists and wants_padding else []
        return [*skews, *(padded(one, slot.line) for one in skews), *swizzles]

    twisted = _descend(evolution, start, twists, over)[0]

    def groupings(slot: Slot) -> list[Layout]:
        layout = twisted[space.slots.index(slot)]
        return [replace(layout, groups=groups) for groups in slot.forms.groupings(slot.names[0])]

    return _descend(evolution, twisted, groupings, over)[0]


def _descend(
    evolution: Evolution,
    start: Chromosome,
    options: Callable[[Slot], list[Layout]],
    over: Callable[[], bool],
) -> list[Chromosome]:
    """Give each array in turn the best of its options. Returns all that were tried, best first."""
    space, best, tried = evolution.space, evolution.evaluate([start], 0)[0], [start]
    for n, slot in enumerate(space.slots):
        if not over() and (layouts := options(slot)):
            trials = [space.changed(evolution.chromosome(best), n, layout) for layout in layouts]
            tried += trials
            if (found := evolution.evaluate(trials, 0)[0]).cost * NEGLIGIBLE < best.cost:
                best = found
    others = [one for one in evolution.evaluate(tried, 0) if one is not best]
    return [*map(evolution.chromosome, [best, *others])]


def _traits(space: Space, chromosome: Chromosome) -> Hashable:
    """What hardware may tell apart though simulation cannot: a line's shape, arithmetic and fields."""
    return tuple(
        (
            tuple(sorted(all_bits(layout)[: index_bits(slot.line)])),
            layout.strides is None,
            (len(layout.groups), any(block for _, block in layout.groups)) if slot.forms.fields else (),
        )
        for slot, layout in zip(space.slots, chromosome)
    )


def _diverse(evolution: Evolution) -> list[Chromosome]:
    """The best for each set of traits, then the ends of the Pareto front, if there is one."""
    ranking = evolution.ranking(evolution.fidelity)
    leaders: dict[Hashable, Candidate] = {}
    for one in ranking:
        leaders.setdefault(_traits(evolution.space, evolution.chromosome(one)), one)
    ends = [min(ranking, key=lambda one: one.costs[n]) for n in range(len(ranking[0].costs))]
    runners_up = ranking[:_RUNNERS_UP] if evolution.space.is_pure else []  # they have few traits
    chosen = map(evolution.chromosome, [*[*leaders.values()][:_FINALISTS], *ends, *runners_up])
    return [*{identity(chromosome): chromosome for chromosome in chosen}.values()]


def _pruned(evolution: Evolution, chromosome: Chromosome, over: Callable[[], bool]) -> Chromosome:
    """Undo what drift added: take each simplification that costs next to nothing."""
    space, fidelity = evolution.space, evolution.fidelity
    if space.is_pure:
        return chromosome
    limits = [evolution.evaluate([chromosome], level)[0].cost * NEGLIGIBLE for level in range(fidelity + 1)]
    for n, slot in enumerate(space.slots):
        layout = chromosome[n]
        if over() or layout == space.given[n]:
            continue
        tile = layout.tile
        cuts = [depth for depth in range(len(tile)) if not depth or tile[depth - 1] != tile[depth]]
        simpler = [slot.given, *(replace(layout, tile=tile[:depth]) for depth in cuts[:_CUTS_TRIED])]
        simpler.append(replace(layout, pad=(0,) * len(layout.pad)))
        simpler += _with_simpler_forms(slot, layout)
        trials = [space.changed(chromosome, n, option) for option in simpler]
        for level, limit in enumerate(limits):
            good = [one for one in evolution.evaluate(trials, level) if one.cost <= limit]
            passed = {identity(evolution.chromosome(one)) for one in good}
            trials = sorted((t for t in trials if identity(t) in passed), key=lambda t: t[n].complexity)
            trials = trials[:_SIMPLIFICATIONS_KEPT]
        chromosome = trials[0] if trials else chromosome
    return chromosome


def _with_simpler_forms(slot: Slot, layout: Layout) -> list[Layout]:
    options = [replace(layout, twist=None)] if layout.twist else []
    if layout.groups:
        unblocked = tuple(group._replace(block=0) for group in layout.groups)
        groupings = (layout.groups, unblocked, slot.forms.apart)
        options += [replace(order, groups=groups) for order in (slot.given, layout) for groups in groupings]
    return options


def _unseen_by_simulation(space: Space, best: Chromosome) -> list[Chromosome]:
    """An array that could not be traced has only the hardware to choose among its strided layouts."""
    return [
        space.changed(best, n, layout)
        for n, slot in enumerate(space.slots)
        if slot.untraced
        for layout in (flipped(slot), padded(slot.given, slot.line), padded(flipped(slot), slot.line))
    ]
