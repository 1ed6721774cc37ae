"""Breeding on measured time: the plan with the best forecast is timed next, while any is worth it."""

import math
import time
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from layoutevo.candidate import Candidate, plan_key
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_TILED_GAIN
from layoutevo.pipeline import budget
from layoutevo.pipeline.race_stage import Arena
from layoutevo.search.forecast import expected_gains
from layoutevo.search.genetic import identity
from layoutevo.search.neighbours import neighbours
from layoutevo.search.space import Chromosome

_WORTH_TIMING = 0.003  # the expected gain of a plan
_PARENTS, _CHILDREN = 4, 8  # for each plan that is timed
_FROM_THE_SEARCH = 40  # its best plans, which the forecast may rank otherwise
_TILES_ARE_CLOSE = 1.2  # the fastest tiled plan, eligible or not, is a hint if it trails by no more
_BATCH = 16  # plans that are screened between looks at the clock
_LEAST_WITHOUT_GAIN, _MOST_WITHOUT_GAIN = 4, 24  # plans timed, before exploring is given up
_MOST_WAITING = 400


def explore(arena: Arena, entered: Sequence[Candidate]) -> None:
    race, pool = arena.race, _Pool(arena)
    pool.add(map(arena.chromosome, entered))
    pool.add(map(arena.chromosome, arena.evolution.ranking(0)[:_FROM_THE_SEARCH]))
    best, since, without_gain = race.gain(race.fastest), time.monotonic(), 0
    while arena.budget.has_room(race.new_plan_seconds({}), budget.EXPLORING_ENDS):
        stalled = without_gain >= _LEAST_WITHOUT_GAIN and arena.budget.is_stalled(since)
        if not arena.budget.thorough and (stalled or without_gain >= _MOST_WITHOUT_GAIN):
            return
        pool.breed()
        if not (chosen := pool.take()):
            return
        arena.time_once(arena.enter(chosen), budget.EXPLORING_ENDS)
        without_gain += 1
        if race.gain(race.fastest) > LEAST_GAIN * best:
            best, since, without_gain = race.gain(race.fastest), time.monotonic(), 0


class _Pool:
    """The screened plans that have not been timed."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._waiting: dict[Hashable, Candidate] = {}
        self._seen: set[Hashable] = set()
        self._centres: set[Hashable] = set()
        self._centre_pace = math.inf

    def add(self, chromosomes: Iterable[Chromosome]) -> None:
        arena, new = self._arena, {identity(one): one for one in chromosomes}
        fresh = [one for key, one in new.items() if key not in self._seen]
        self._seen |= new.keys()
        for start in range(0, len(fresh), _BATCH):
            if arena.budget.has_room(0, budget.EXPLORING_ENDS):
                for one in arena.screened(fresh[start : start + _BATCH]):
                    self._waiting[plan_key(arena.race.bench.program.changes(one.plan))] = one

    def breed(self) -> None:
        """Add children of the fastest plans, and the neighbours of one that has clearly taken the lead."""
        arena, timed = self._arena, self._arena.timed()
        fastest, tiled = timed[0], [one for one in timed if not one.is_strided]
        with_tiles = bool(tiled) and tiled[0].time < _TILES_ARE_CLOSE * fastest.time
        leads = fastest.time * LEAST_GAIN < self._centre_pace or arena.budget.thorough
        if leads and (centre := (fastest.key, with_tiles)) not in self._centres:
            self._centres.add(centre)
            self._centre_pace = fastest.time
            self.add(neighbours(arena.space, arena.chromosome(fastest), arena.hot, with_tiles))
        children = arena.evolution.breed(timed[:_PARENTS], _CHILDREN, self._seen)
        self.add(map(arena.space.chromosome, children))

    def take(self) -> Candidate | None:
        """The plan that promises the most for its time. One that needs no compiling is cheaper."""
        arena, race = self._arena, self._arena.race
        for one in race.candidates:
            if not arena.is_new(one):
                self._waiting.pop(one.key, None)
        if not (plans := [*self._waiting.values()]):
            return None
        strided = min(map(race.pace, filter(None, (race.given, race.best_strided))))
        tiled_bar = min(race.pace(race.fastest), strided / LEAST_TILED_GAIN)
        strided_bar = min(race.pace(race.fastest) * LEAST_TILED_GAIN, strided)
        bars = np.log([strided_bar if one.is_strided else tiled_bar for one in plans])
        gains = expected_gains(*arena.forecast(plans), bars)
        order, keys = np.argsort(-gains), [*self._waiting]
        for n in order[_MOST_WAITING:]:
            del self._waiting[keys[n]]
        worthy = [n for n in order[:_BATCH] if gains[n] > _WORTH_TIMING or arena.budget.thorough]
        seconds = {n: race.new_plan_seconds(race.bench.program.changes(plans[n].plan)) for n in worthy}
        affordable = [n for n in worthy if arena.budget.has_room(seconds[n], budget.EXPLORING_ENDS)]
        chosen = max(affordable, key=lambda n: gains[n] / seconds[n], default=None)
        return None if chosen is None else self._waiting.pop(keys[chosen])
