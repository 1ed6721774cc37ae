"""The guesses that start a search, and a whole search by simulation alone."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from layoutevo.candidate import Candidate
from layoutevo.layout import Layout, index_bits
from layoutevo.search.forms import skewed, swizzled
from layoutevo.search.genetic import POPULATION, Evolution, identity
from layoutevo.search.neighbours import flipped, simplifications
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded

# Shares of the search's generations or time. What it may spend in all is the caller's to say.
_SCREENED_GENERATIONS, _SCREENING_ENDS = 0.65, 0.4
_LAST_STAGE = 9  # times as long as the first promotion: enough for the second, and a generation or two
_PATIENCE, _PROGRESS = (60, 8, 2), 1.001  # by fidelity: the generations without such a gain that end a stage
_FINALISTS = 6


def seed(evolution: Evolution) -> list[Chromosome]:
    """Start the population. Each array in turn gets its best axis order, and then padding, form and tile.

    Returns the guesses, of which the first is the best axis order.
    """
    space = evolution.space
    ordered = _descend(evolution, space.given, space.orders)
    strided = _descend(evolution, ordered, space.strides)
    tiled = _descend(evolution, strided, space.tilings)
    uniform = [
        space.chromosome([pick(slot) for slot in space.slots])
        for pick in (lambda s: space.tilings(s)[0], lambda s: padded(s.given, s.line), flipped)
    ]
    formed = [_with_forms(evolution, one) for one in (strided, tiled)]
    guesses = [ordered, space.given, strided, tiled, *uniform, *formed]
    evolution.start(guesses, 0, strangers=POPULATION)
    return guesses


def search(
    evolution: Evolution,
    guesses: Sequence[Chromosome],
    generations: int | None,
    spent: Callable[[], float],
    logged: Callable[[], None],
) -> list[Candidate]:
    """Run `generations`, or until `spent()` reaches 1 or the search stalls. `logged` follows each one.

    Returns the finalists, best first.
    """

    def evolve(count: int | None, share: float) -> None:
        done, stalled, best = 0, 0, 1 / evolution.population[0].cost
        while spent() < (share if count is None else 1):
            if (stalled >= _PATIENCE[evolution.fidelity]) if count is None else done == count:
                return
            evolution.step()
            logged()
            done, stalled = done + 1, stalled + 1
            if evolution.logbook[-1]["best"] > _PROGRESS * best:
                stalled, best = 0, evolution.logbook[-1]["best"]

    screening = None if generations is None else round(generations * _SCREENED_GENERATIONS)
    evolve(screening, _SCREENING_ENDS)
    if spent() < 1 and (generations is not None or _can_promote(evolution, spent)):
        start = spent()
        _promote(evolution, guesses)
        # A search ends on plans that flatter its sample. Where time allows, the whole trace judges them.
        switch = 1 - _LAST_STAGE * (spent() - start)
        goes_on = generations is None and spent() < switch
        evolve(None if generations is None else generations - (screening or 0), switch if goes_on else 1)
        if goes_on:
            _promote(evolution, guesses)
            evolve(None, 1)
    _simplify(evolution)
    return _diverse(evolution)


def _can_promote(evolution: Evolution, spent: Callable[[], float]) -> bool:
    """One plan shows what the next fidelity costs. A walk along diagonals makes it many times the usual."""
    start = spent()
    evolution.evaluate([evolution.chromosome(evolution.population[0])], evolution.fidelity + 1)
    return spent() + POPULATION / 2 * (spent() - start) < 1


def _promote(evolution: Evolution, guesses: Sequence[Chromosome]) -> None:
    evolution.start(guesses, evolution.fidelity + 1)
    evolution.logbook.pop(-1)  # promotion is no generation


def _simplify(evolution: Evolution) -> None:
    """Undo what drift added to the leader. Screening shortlists the simplifications."""
    done = None
    while not evolution.space.is_pure and (leader := evolution.ranking(evolution.fidelity)[0]) is not done:
        done = leader
        simpler = evolution.evaluate(simplifications(evolution.space, evolution.chromosome(leader)), 0, True)
        evolution.evaluate(map(evolution.chromosome, simpler[:_FINALISTS]), evolution.fidelity)


def _with_forms(evolution: Evolution, start: Chromosome) -> Chromosome:
    """Give each array in turn the best of the twists, and then of the groups, that suggest themselves."""
    space = evolution.space

    def twists(slot: Slot) -> list[Layout]:
        layout = start[space.slots.index(slot)]
        skews = [skewed(layout, skew) for skew in slot.forms.skews]
        wants_padding = any(layout.pad) or padded(layout, slot.line).overhead > space.max_overhead
        swizzles = swizzled(layout, slot.line) if slot.forms.twists and wants_padding else []
        return [*skews, *(padded(one, slot.line) for one in skews), *swizzles]

    twisted = _descend(evolution, start, twists)

    def groupings(slot: Slot) -> list[Layout]:
        layout = twisted[space.slots.index(slot)]
        return [replace(layout, groups=groups) for groups in slot.forms.groupings(slot.names[0])]

    return _descend(evolution, twisted, groupings)


def _descend(evolution: Evolution, best: Chromosome, options: Callable[[Slot], list[Layout]]) -> Chromosome:
    """Give each array in turn the best of its options."""
    for n, slot in enumerate(evolution.space.slots):
        trials = [evolution.space.changed(best, n, layout) for layout in options(slot)]
        best = evolution.chromosome(evolution.evaluate([best, *trials], 0)[0])
    return best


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


def _diverse(evolution: Evolution) -> list[Candidate]:
    """The best for each set of traits, then the ends of the Pareto front, if there is one."""
    ranking = evolution.ranking(evolution.fidelity)
    leaders: dict[Hashable, Candidate] = {}
    for one in ranking:
        leaders.setdefault(_traits(evolution.space, evolution.chromosome(one)), one)
    ends = [min(ranking, key=lambda one: one.costs[n]) for n in range(len(ranking[0].costs))]
    runners_up = ranking[:_FINALISTS] if evolution.space.is_pure else []  # they have few traits
    chosen = [*[*leaders.values()][:_FINALISTS], *ends, *runners_up]
    return [*{identity(evolution.chromosome(one)): one for one in chosen}.values()]
