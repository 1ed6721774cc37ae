"""The hardware stage of a run: which plans are timed, in what order, and for how long."""

import time
from collections.abc import Sequence

from layoutevo.backends.interface import Backend
from layoutevo.layout import Plan
from layoutevo.result.parts import AXIS_ORDER, EVOLVED, MORTON, PADDED
from layoutevo.search.genetic import Evolution
from layoutevo.search.space import Chromosome, Space
from layoutevo.search.strategy import Shortlist, next_to_time
from layoutevo.timing.race import LEAST_PAIRS, Entry, Race

_WANTED_PAIRS = 14
_MEASURED_GENERATION, _PATIENCE = 4, 5


def line_up(space: Space, shortlist: Shortlist, backend: Backend) -> list[tuple[str, Plan]]:
    """The baselines, then the finalists. A plan that is both counts as the baseline."""
    rows, morton = space.baselines()
    orders = [space.plan(chromosome) for chromosome in shortlist.orders]
    plans = [(AXIS_ORDER, orders[0]), (PADDED, rows), (MORTON, morton)]
    plans += backend.baselines({name: layout.shape for name, layout in rows.items()}).items()
    plans += [(EVOLVED, space.plan(chromosome)) for chromosome in shortlist.finalists]
    if not space.shared and not space.allows(morton):  # then the nearest that is allowed must run too
        nearest = [morton.get(slot.names[0], slot.given) for slot in space.slots]
        plans.append((EVOLVED, space.plan(space.chromosome(nearest))))
    return plans + [(AXIS_ORDER, plan) for plan in orders[1:]]


class Contest:
    def __init__(self, race: Race, evolution: Evolution, end: float) -> None:
        self._race, self._evolution, self._end = race, evolution, end
        self._start = time.monotonic()

    def run(self, plans: Sequence[tuple[str, Plan]], chromosomes: Sequence[Chromosome]) -> None:
        """Time each plan once, breed from the fastest while that pays, then hold rounds."""
        race, space = self._race, self._evolution.space
        entries = [race.enter(label, plan, space.allows(plan)) for label, plan in plans]
        # The first finalist and one of each baseline are timed even when time is short.
        firsts: dict[str, Entry] = {}
        for (label, _), entry in zip(plans, entries):
            firsts.setdefault(label, entry)
        essential = [firsts.pop(EVOLVED), *firsts.values()]
        for entry in dict.fromkeys([*essential, *entries]):
            if entry.seconds or entry.remark:
                continue
            spare = self._end - LEAST_PAIRS * race.pair_seconds() if entry in essential else self._mark(0.75)
            if time.monotonic() < spare or not race.contenders:
                race.time(entry)
            else:
                entry.remark = "not timed: the budget ran out"
        self._breed({self._enter(chromosome): chromosome for chromosome in chromosomes})
        race.rounds(self._mark(1))

    def _mark(self, share: float) -> float:
        """The moment when this share of the time before the confirmation has gone."""
        pair, whole = self._race.pair_seconds(), self._end - self._start
        confirmation = max(min(_WANTED_PAIRS * pair, 0.35 * whole), (LEAST_PAIRS + 0.5) * pair)
        return self._start + share * (whole - confirmation)

    def _enter(self, chromosome: Chromosome) -> Entry:
        return self._race.enter(EVOLVED, self._evolution.space.plan(chromosome))

    def _breed(self, known: dict[Entry, Chromosome]) -> None:
        """Generations whose fitness is measured time."""
        stalled = 0
        while stalled < _PATIENCE and time.monotonic() < self._mark(0.55):
            timed = [(chromosome, entry.time) for entry, chromosome in known.items() if entry.seconds]
            best, stalled = min(seconds for _, seconds in timed), stalled + 1
            for child in next_to_time(self._evolution, timed, _MEASURED_GENERATION):
                if time.monotonic() < self._mark(0.55) and (entry := self._enter(child)) not in known:
                    known[entry] = child
                    if self._race.time(entry) and entry.time < 0.98 * best:
                        stalled = 0
