"""The one loop of a timed run: DEAP breeds, the simulation scores, and the hardware selects."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, permutations

import numpy as np

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import AXIS_ORDER, BLOCK_SHAPE, EVOLVED, GUESS, LEAST_GAIN, PADDED, Candidate, Status
from layoutevo.measure.race import Race
from layoutevo.measure.repeating import Option, repeat, repeats
from layoutevo.measure.statistics import expected_gains
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.pipeline.reach import HOT_SHARE
from layoutevo.program.obstacle import GIVEN_UP, OUT_OF_TIME
from layoutevo.program.rewrite import RewriteKind, in_blocks_of, kinds_of, without_kind
from layoutevo.search.forecast import Forecast
from layoutevo.search.loop_orders import LoopOrders
from layoutevo.search.neighbours import flipped, neighbours
from layoutevo.search.space import Chromosome

_PLANS_TO_SCORE = 1200  # breeding goes on to this many, and whenever a plan is being compiled
_SPANS_TO_BREED = 2  # after these, a slow simulation no longer holds the verdict up
_GENERATIONS_FOR_NEW_LOOPS = 6  # their first plan is good already, and this finds what lies near it
_COMPILATIONS_IN_A_TRACE = 2  # what tracing new loops is taken to cost
_LONGEST_TRACE = 4.0  # seconds, under the default budget; it seldom adds more than a few percent
_BREEDING_SHARE = 0.4  # of the loop's time, beyond which it breeds only beside the compiler
_PARENTS, _CHILDREN = 4, 8  # the fastest plans, and their children after each timing
_BLOCKS = 2  # for each parent; the second serves if the first changes the answer
_FLIPPED, _TILED = 3, 2  # the flipped arrays and the tiled baselines that a GPU times whatever they promise
_PRICED = 16  # the most promising plans, whose time to compile and run is looked up
_MOST_IN_A_FORECAST = 100  # the fastest timed plans; more would make it slow
_SHORTER_PATCH = 0.04  # what a shorter patch is worth trying for, as a gain
_AS_A_HINT = 0.3  # what a baseline outside the limits is worth, since plans like it may lie within them


class Selection:
    """`heat` is each slot's share of the accesses. `bred` hears of each generation.

    Without it, the population is left as it is, and only the timed plans have children.
    """

    def __init__(
        self, race: Race, orders: LoopOrders, heat: Sequence[float], bred: Callable[[], None] | None
    ) -> None:
        evolution, genes = orders.written, orders.genes
        self.race, self.evolution, self._bred = race, evolution, bred
        self._orders, self.genes = orders, genes
        self._hot = [n for n in np.argsort(np.negative(heat), stable=True) if heat[n] >= HOT_SHARE]
        blocks = [in_blocks_of(())] * race.bench.runner.has_other_blocks
        rewrites = [*blocks, *(one.rewrite for one in genes.alleles)]
        self._forecast = Forecast(evolution.space, heat, {one.gene for one in rewrites})
        self._with_blocks: set[Hashable] = set()
        self._pool: dict[Hashable, Candidate] = {}  # scored, and in the words of the race
        self._centres: set[Hashable] = set()
        self._breeding_seconds = 0.0

    def run(self, baselines: Iterable[Candidate], budget: RaceBudget) -> None:
        """Time plans until none promises a gain. A baseline that is not eligible can still give a hint."""
        race = self.race
        entered = [*map(race.enter, baselines)]
        for one in entered:
            self._pool.setdefault(one.key, self.scored(one))
        self._add(self.genes.guesses())
        self._add_blocks([race.given, *self.genes.guesses()])
        if race.bench.runner.backend.device == "gpu":
            self._time_what_a_gpu_is_owed(entered, budget)
        while True:
            while self._wants_more_plans() and self._breeding_seconds < _BREEDING_SHARE * (
                time.monotonic() - budget.start
            ):
                self._breed()
            options = self._options()
            worthy = [one for one in options if one.promise > budget.least_promise]
            affordable = [one for one in worthy if budget.has_room(one.seconds)]
            if not race.contenders:  # a verdict needs one other plan, whatever the budget
                affordable = affordable or [one for one in options if one.candidate.eligible][:1]
            if affordable:
                self.time(max(affordable, key=lambda one: one.promise / one.seconds).candidate)
            elif (
                not worthy
                and self._wants_more_plans()
                and budget.spans < _SPANS_TO_BREED
                and budget.has_room(0)
            ):
                self._breed()
            elif self._wants_a_trace(budget) and budget.has_room(self._trace_seconds):
                self._breed_for_new_loops(race.best)
            else:
                new = [one.candidate for one in worthy if not one.candidate.seconds]
                if new and not budget.whole.thorough:
                    race.drop(race.enter(_labelled(new[0])), OUT_OF_TIME)
                return

    def time(self, candidate: Candidate) -> None:
        """A new plan is compiled on the other core while breeding goes on."""
        race = self.race
        entered = race.enter(_labelled(candidate))
        if entered.seconds:
            return repeat(race, entered)
        # Breeding slows the compiler, and knows nothing of loops that have no trace yet.
        is_useful = (
            self._wants_more_plans() if entered.has_new_loops else self._bred and self.evolution.is_fertile
        )
        race.compile(entered, self._breed if is_useful else None)
        is_risky = entered.has_new_loops and not self.genes.is_followed(entered)
        if race.try_out(entered, may_give_up=is_risky).seconds:
            self._breed_from_the_fastest()
        return None

    def _is_new(self, candidate: Candidate) -> bool:
        return (self.race.get(candidate) or candidate).status == Status.NEW

    def _time_what_a_gpu_is_owed(self, baselines: Sequence[Candidate], budget: RaceBudget) -> None:
        """Plans that simulate alike can differ widely there, so some are timed whatever they promise."""
        launches = self._fittest(lambda one: one.block)
        # Blocks need no packing, so they are timed first. The fittest layout then gets its own blocks too.
        first = [*launches[:1], *islice((one for one in launches if one.keeps_the_code), 1)]
        for one in filter(self._is_new, first + self._fittest(lambda one: one.plan and first)[:1]):
            self.time(one)
        as_given = self.scored(self.race.given).cost
        flips = [one for one in self._flipped() if one.cost <= as_given * LEAST_GAIN]
        tiled = [self.scored(one) for one in map(self._nearest_eligible, baselines) if not one.is_strided]
        tiled = sorted((one for one in tiled if one.cost * LEAST_GAIN < as_given), key=lambda one: one.cost)
        for one in filter(self._is_new, flips + tiled[:_TILED]):
            if budget.has_room(self.race.new_plan_seconds(one)):
                self.time(one)
        fastest = self._timed()[0]
        for one in self._fittest(lambda one: one.block and one.plan == fastest.plan)[:1]:
            if self._is_new(one) and budget.has_room(self.race.new_plan_seconds(one)):
                self.time(one)

    def _fittest(self, is_wanted: Callable[[Candidate], object]) -> list[Candidate]:
        wanted = [one for one in self._pool.values() if one.eligible and is_wanted(one)]
        return sorted(wanted, key=lambda one: one.cost)

    def _nearest_eligible(self, baseline: Candidate) -> Candidate:
        """Tiles may waste too much of one array, such as one of three columns, and still suit the rest."""
        plan = self.race.bench.program.changes(self.evolution.space.nearest(baseline.plan))
        return baseline if baseline.eligible else Candidate(GUESS, plan)

    def _flipped(self) -> list[Candidate]:
        """The hottest arrays, each with its axes reversed."""
        space, given = self.evolution.space, self._chromosome(self.race.given)
        hot = [n for n in self._hot if not space.slots[n].cures][:_FLIPPED]
        plans = [space.plan(space.changed(given, n, flipped(space.slots[n]))) for n in hot]
        changes = filter(None, map(self.race.bench.program.changes, plans))
        return [self.scored(Candidate(AXIS_ORDER, one)) for one in changes]

    def _wants_more_plans(self) -> bool:
        evolution = self.evolution
        return bool(self._bred) and evolution.is_fertile and len(evolution.screened) < _PLANS_TO_SCORE

    def _breed(self) -> None:
        start = time.monotonic()
        self.evolution.step()
        self._breeding_seconds += time.monotonic() - start
        if self._bred:
            self._bred()

    def _wants_a_trace(self, budget: RaceBudget) -> bool:
        """It is worth its compilation where new loops have moved some hot arrays, and left others open."""
        best, slots = self.race.best, self.evolution.space.slots
        are_moved = {bool(best.plan.keys() & slots[n].names) for n in self._hot}
        is_open = len(are_moved) > 1 or RewriteKind.THREADS in kinds_of(best.rewrites)
        is_worth_it = is_open and self._trace_seconds < budget.whole.enough(_LONGEST_TRACE)
        return self._orders.is_untraced(best) and (is_worth_it or budget.whole.thorough)

    @property
    def _trace_seconds(self) -> float:
        return _COMPILATIONS_IN_A_TRACE * self.race.compile_seconds

    def _breed_for_new_loops(self, leader: Candidate) -> None:
        self._orders.open(leader)
        if order := self._orders.of(leader):
            for _ in range(_GENERATIONS_FOR_NEW_LOOPS * order.evolution.is_fertile):
                order.evolution.step()
            hoped = [one for one in self._pool.values() if one.loops == leader.loops]
            self._pool |= {one.key: self.scored(one) for one in hoped}
            self._centres.discard(leader.key)
            self._breed_from_the_fastest()

    def _breed_from_the_fastest(self) -> None:
        """Children of the fastest plans, and each single change of a new leader."""
        space, timed = self.evolution.space, self._timed()
        centres = [one for one in (timed[0], self.race.best) if one.key not in self._centres]
        self._centres |= {one.key for one in centres}
        for order in self._orders if space.slots else ():
            parents, evolution = [one for one in timed if one.loops == order.first.loops], order.evolution
            children = evolution.breed(parents[:_PARENTS], _CHILDREN, evolution.screened) if parents else []
            for centre in (one for one in centres if one.loops == order.first.loops):
                children += neighbours(space, self._chromosome(centre), self._hot)
            evolution.evaluate(map(space.chromosome, children), 0, are_bred=True)
        as_launched = [one for one in timed if not one.block]
        self._add_blocks([timed[0], *as_launched[:_PARENTS]])
        if self.genes.alleles:
            children_with_rewrites = self._rewritten_children(timed[:_PARENTS], centres)
            self._add(replace(one, generation=self.evolution.generation) for one in children_with_rewrites)

    def _add_blocks(self, parents: Iterable[Candidate]) -> None:
        """A block needs no compiling and no packing, so the hardware itself screens them for each parent."""
        for parent in parents if self.race.bench.runner.has_other_blocks else ():
            parent = replace(parent, rewrites=without_kind(parent.rewrites, RewriteKind.BLOCK))
            if parent.key not in self._with_blocks:
                self._with_blocks.add(parent.key)
                with suppress(Unusable):
                    alleles = self.race.bench.runner.rewritten(parent.rewrites).quickest_blocks(parent.plan)
                    children = [self.genes.with_new(parent, one) for one in islice(alleles, _BLOCKS)]
                    self._add(replace(one, generation=self.evolution.generation) for one in children)

    def _rewritten_children(
        self, parents: Sequence[Candidate], centres: Sequence[Candidate]
    ) -> list[Candidate]:
        """The leader's rewrites also join the layouts that simulate best on its loops."""
        genes, best = self.genes, self.race.best
        children = [genes.crossed(self.evolution.rng, *pair) for pair in permutations(parents, 2)]
        children += [mutant for one in centres for mutant in genes.mutants(one)]
        if best.rewrites and (order := self._orders.of(best)):
            fittest = [one.plan for one in order.evolution.population[:_PARENTS]]
            children += [Candidate(EVOLVED, plan, rewrites=best.rewrites) for plan in fittest]
        return children

    def _add(self, candidates: Iterable[Candidate]) -> None:
        for one in candidates:
            changed = replace(one, plan=self.race.bench.program.changes(one.plan))
            if changed.key not in self._pool and self.evolution.space.allows(one.plan):
                self._pool[changed.key] = self.scored(changed)

    def _chromosome(self, candidate: Candidate) -> Chromosome:
        """The nearest that the space allows."""
        return self.evolution.space.chromosome(self.evolution.chromosome(candidate))

    def scored(self, candidate: Candidate) -> Candidate:
        """A hope knows nothing of conflicts. If the layouts alone have beaten it, it comes on top of them."""
        plan, factor = self._orders.stand_in(candidate)
        alone = self.race.get(replace(candidate, rewrites=())) if candidate.has_new_loops else None
        if alone and alone.seconds and not self._orders.of(candidate) and self.race.gain(alone) > factor:
            plan = candidate.plan
        (score,) = self.evolution.evaluate([self.evolution.space.chromosome_of(plan)], 0)
        return replace(candidate, fitness=factor / score.cost, costs=score.costs)

    def _timed(self) -> list[Candidate]:
        """The fastest plans so far, eligible or not, with their scores, and their pace as each timing."""
        race = self.race
        rows = sorted((one for one in race.candidates if one.seconds), key=race.pace)[:_MOST_IN_A_FORECAST]
        return [replace(self.scored(one), seconds=(race.pace(one),) * len(one.seconds)) for one in rows]

    def _options(self) -> list[Option]:
        """New plans, the most promising first, and then another timing of each that could still lead."""
        again = repeats(self.race)
        bonuses = _SHORTER_PATCH * self._are_simpler([self.scored(one.candidate) for one in again])
        return self._new_options() + [
            replace(one, promise=one.promise + bonus * (len(one.candidate.seconds) == 1))
            for one, bonus in zip(again, bonuses)
        ]

    def _are_simpler(self, plans: Sequence[Candidate]) -> np.ndarray:
        """Which plans the best one has to face before it may win.

        They lack one array's change, or have its fields apart, at no loss in simulation. The arrays as given,
        and a plan that NumPy cannot express, also face an axis order and padded rows that simulate no slower.
        """
        space, best = self.evolution.space, self.scored(self.race.best)
        keys = {replace(best, plan=space.without(best.plan, [name])).key for name in best.plan}
        keys |= {one.key for one in self.genes.simpler(best)}
        for slot in space.slots:
            grouped = {name: one for name, one in best.plan.items() if name in slot.names and one.groups}
            apart = {name: replace(one, groups=slot.forms.apart) for name, one in grouped.items()}
            keys.add(replace(best, plan={**best.plan, **apart}).key)
        are_simpler = np.array(
            [one.key in keys and one.cost <= best.cost * LEAST_GAIN for one in plans], bool
        )
        if best.is_change and (best.is_strided or best.has_new_loops):
            return are_simpler
        owed = {AXIS_ORDER, PADDED} - {_labelled(one).label for one in self.race.contenders}
        if not owed:
            return are_simpler
        as_given = self.scored(self.race.given).cost * LEAST_GAIN
        are_owed = [one.cost <= as_given and _labelled(one).label in owed for one in plans]
        return are_simpler | np.array(are_owed, bool)

    def _new_options(self) -> list[Option]:
        race, space = self.race, self.evolution.space
        for one in (one for order in self._orders for one in order.new_plans() if space.allows(one.plan)):
            changed = replace(one, plan=race.bench.program.changes(one.plan))
            self._pool.setdefault(changed.key, self.scored(changed) if changed.rewrites else changed)
        for one in race.candidates:
            if one.seconds or one.obstacle:
                self._pool.pop(one.key, None)
        # Rewritten code that does not take one layout of an array is unlikely to take another.
        failed = [
            one
            for one in race.candidates
            if one.rewrites and one.status == Status.NOT_TIMED and one.obstacle != GIVEN_UP
        ]
        plans = [
            one
            for one in self._pool.values()
            if not any(one.rewrites == bad.rewrites and one.plan.keys() >= bad.plan.keys() for bad in failed)
        ]
        if not plans:
            return []
        timed = self._timed()
        means, spreads = self._forecast.times(timed, [one.time for one in timed], race.noise, plans)
        bars = race.merit(race.best) - np.array([race.handicap(one) * one.eligible for one in plans])
        promises = expected_gains(means, spreads, bars) * [1 if one.eligible else _AS_A_HINT for one in plans]
        promises += _SHORTER_PATCH * self._are_simpler(plans)
        return [
            Option(plans[n], promises[n], race.new_plan_seconds(plans[n], math.exp(means[n])))
            for n in np.argsort(-promises, stable=True)[:_PRICED]
        ]


def _labelled(candidate: Candidate) -> Candidate:
    """A plain reordering and a block alone go by their own names, even if they were bred."""
    plain = [one.strides and not any(one.pad) for one in candidate.plan.values()]
    if candidate.block and candidate.keeps_the_code and not candidate.plan:
        return replace(candidate, label=BLOCK_SHAPE, generation=None)
    if plain and all(plain) and not candidate.rewrites:
        return replace(candidate, label=AXIS_ORDER, generation=None)
    return candidate
