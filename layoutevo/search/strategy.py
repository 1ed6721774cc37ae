"""A whole search: seeds, screening, promotion, and a shortlist of diverse finalists."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from layoutevo.layout import Layout, index_bits
from layoutevo.search.genetic import POPULATION, Evolution, identity
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded

_SCREENED_GENERATIONS, _SCREENING_TIME = 0.65, 0.4
_PATIENCE = (60, 8, 2)
_LAST_STAGE = 9  # times as long as the first promotion: enough for the second, and a generation or two
_FINALISTS = 6
_NEGLIGIBLE = 1.004


@dataclass(frozen=True)
class Shortlist:
    """`orders` are the best axis orders in simulation, and `finalists` the best plans. Best first."""

    orders: list[Chromosome]
    finalists: list[Chromosome]


def search(
    evolution: Evolution, generations: int | None, spent: Callable[[], float], logged: Callable[[], None]
) -> Shortlist:
    """Run `generations`, or until `spent()` reaches 1 or the search stalls. `logged` follows each one."""
    space = evolution.space

    def over(share: float) -> bool:
        return spent() >= (share if generations is None else 1)

    orders = _descend(evolution, space.given, space.orders, lambda share: False)  # a baseline: never skipped
    strided = _descend(evolution, orders[0], lambda slot: _strided(space, slot), over)
    tiled = _descend(evolution, strided[0], space.tilings, over)
    uniform = [
        space.chromosome([pick(slot) for slot in space.slots])
        for pick in (lambda s: space.tilings(s)[0], lambda s: padded(s.given, s.line), _flipped)
    ]
    seeds = [space.given, orders[0], strided[0], tiled[0], *uniform]
    evolution.start(seeds, 0, strangers=0 if over(0.5) else POPULATION)
    logged()
    screening = None if generations is None else round(generations * _SCREENED_GENERATIONS)
    _run(evolution, screening, lambda: over(_SCREENING_TIME), logged)
    if not over(1):
        start = spent()
        _promote(evolution, seeds)
        # A search ends on plans that flatter its sample. Where time allows, the whole trace judges them.
        switch = 1 - _LAST_STAGE * (spent() - start)
        thorough = generations is None and spent() < switch
        left = None if generations is None else generations - (screening or 0)
        _run(evolution, left, lambda: over(switch if thorough else 1), logged)
        if thorough:
            _promote(evolution, seeds)
            _run(evolution, None, lambda: over(1), logged)
    finalists = [_pruned(evolution, one, lambda: spent() >= 1.15) for one in _diverse(evolution)]
    finalists.insert(1, strided[0])
    return Shortlist(orders[:3], [*finalists, tiled[0], *_unseen_by_simulation(space, finalists[0])])


def _promote(evolution: Evolution, seeds: Sequence[Chromosome]) -> None:
    evolution.start(seeds, evolution.fidelity + 1)
    evolution.logbook.pop(-1)  # promotion is no generation


def _run(
    evolution: Evolution, generations: int | None, over: Callable[[], bool], logged: Callable[[], None]
) -> None:
    done, stalled, best = 0, 0, 1 / evolution.population[0].cost
    while not over() and (
        stalled < _PATIENCE[evolution.fidelity] if generations is None else done < generations
    ):
        evolution.step()
        logged()
        done, stalled = done + 1, stalled + 1
        if evolution.logbook[-1]["best"] > 1.001 * best:
            stalled, best = 0, evolution.logbook[-1]["best"]


def _flipped(slot: Slot) -> Layout:
    return Layout.ordered(slot.shape, slot.given.order[::-1])


def _strided(space: Space, slot: Slot) -> list[Layout]:
    return [*space.orders(slot), *(padded(order, slot.line) for order in space.orders(slot))]


def _changed(space: Space, chromosome: Chromosome, n: int, layout: Layout) -> Chromosome:
    return (*chromosome[:n], space.repaired(space.slots[n], layout), *chromosome[n + 1 :])


def _descend(
    evolution: Evolution,
    start: Chromosome,
    options: Callable[[Slot], list[Layout]],
    over: Callable[[float], bool],
) -> list[Chromosome]:
    """Give each array in turn the best of its options. Returns all that were tried, best first."""
    space, best, tried = evolution.space, evolution.evaluate([start], 0)[0], [start]
    for n, slot in enumerate(space.slots):
        if not over(0.5):
            trials = [_changed(space, best.chromosome, n, layout) for layout in options(slot)]
            tried += trials
            if (found := evolution.evaluate(trials, 0)[0]).cost * _NEGLIGIBLE < best.cost:
                best = found
    return [best.chromosome, *(one.chromosome for one in evolution.evaluate(tried, 0) if one is not best)]


def _family(space: Space, chromosome: Chromosome) -> Hashable:
    """What hardware may tell apart though simulation cannot: the shape of a line, and the arithmetic."""
    return tuple(
        (tuple(sorted(all_bits(layout)[: index_bits(slot.line)])), layout.strides is None)
        for slot, layout in zip(space.slots, chromosome)
    )


def _diverse(evolution: Evolution) -> list[Chromosome]:
    """The best of each family, then the ends of the Pareto front, if there is one."""
    ranking = evolution.ranking(evolution.fidelity)
    leaders: dict[Hashable, Chromosome] = {}
    for one in ranking:
        leaders.setdefault(_family(evolution.space, one.chromosome), one.chromosome)
    objectives = range(len(ranking[0].fitness.values))
    ends = [min(ranking, key=lambda one: one.fitness.values[n]).chromosome for n in objectives]
    runners_up = [one.chromosome for one in ranking[:4]] if evolution.space.shared else []
    return [*{identity(c): c for c in [*[*leaders.values()][:_FINALISTS], *ends, *runners_up]}.values()]


def _pruned(evolution: Evolution, chromosome: Chromosome, over: Callable[[], bool]) -> Chromosome:
    """Undo what drift added: take each simplification that costs next to nothing."""
    space, fidelity = evolution.space, evolution.fidelity
    if space.shared:
        return chromosome
    limits = [evolution.evaluate([chromosome], level)[0].cost * _NEGLIGIBLE for level in range(fidelity + 1)]
    for n, slot in enumerate(space.slots):
        layout = chromosome[n]
        if over() or layout == space.given[n]:
            continue
        cuts = [
            depth
            for depth in range(len(layout.tile))
            if not depth or layout.tile[depth - 1] != layout.tile[depth]
        ]
        simpler = [slot.given, *(replace(layout, tile=layout.tile[:depth]) for depth in cuts[:4])]
        simpler.append(replace(layout, pad=(0,) * len(layout.pad)))
        trials = [_changed(space, chromosome, n, option) for option in simpler]
        for level, limit in enumerate(limits):
            passed = {
                identity(one.chromosome) for one in evolution.evaluate(trials, level) if one.cost <= limit
            }
            trials = sorted((t for t in trials if identity(t) in passed), key=lambda t: t[n].complexity)[:2]
        chromosome = trials[0] if trials else chromosome
    return chromosome


def _unseen_by_simulation(space: Space, best: Chromosome) -> list[Chromosome]:
    """An array that could not be traced has only the hardware to choose among its strided layouts."""
    return [
        _changed(space, best, n, layout)
        for n, slot in enumerate(space.slots)
        if slot.strided_only
        for layout in (_flipped(slot), padded(slot.given, slot.line), padded(_flipped(slot), slot.line))
    ]


def next_to_time(
    evolution: Evolution, timed: Sequence[tuple[Chromosome, float]], count: int
) -> list[Chromosome]:
    """Children of the fastest plans on the hardware, screened in simulation."""
    fastest = [evolution.measured(*entry) for entry in sorted(timed, key=lambda entry: entry[1])[:4]]
    children = evolution.breed(fastest, 4 * count, (identity(chromosome) for chromosome, _ in timed))
    return [one.chromosome for one in evolution.evaluate(children, 0)[:count]]
