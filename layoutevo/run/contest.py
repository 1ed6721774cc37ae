"""The hardware stage of a run: which plans are timed, and in what order."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from layoutevo.candidate import AXIS_ORDER, EVOLVED, FIELDS_APART, NOT_TIMED, SKEWED, Candidate
from layoutevo.layout import Plan
from layoutevo.run import budget
from layoutevo.run.budget import RaceBudget
from layoutevo.run.reach import HOT_SHARE
from layoutevo.search.genetic import Evolution
from layoutevo.search.space import Chromosome
from layoutevo.search.strategy import NEGLIGIBLE, flipped, next_to_time
from layoutevo.timing.race import TIE, Race

OUT_OF_TIME = f"{NOT_TIMED}: the budget ran out"
# Vector instructions, which the simulation does not see, can repay this much more simulated cost.
_PLAUSIBLE_COST = 1.5
_WORTH_A_FORM = 1.03  # what merging or a twist must gain in simulation to be compiled and timed
_MOST_COMBINATIONS = 16  # of axis orders, for all of them to be tried
_MEASURED_GENERATION = 4
_PATIENCE, _PROGRESS = 5, 1.02  # breeding ends after so many generations without such a gain
_PRUNING_TIMINGS = 3
_CLEARLY_SLOWER = 1.15  # two timings are enough to tell; one may have been disturbed


@dataclass(frozen=True)
class Contest:
    """`shares` has each buffer's share of the traced accesses."""

    race: Race
    evolution: Evolution
    budget: RaceBudget
    shares: Mapping[str, float]

    def hold(self, line_up: Sequence[Candidate]) -> tuple[Candidate | None, list[str]]:
        """The leader, and the hot arrays for which the budget left no time to try another axis order."""
        entered = [self._enter(one) for one in line_up]
        firsts = {one.label: one for one in reversed(entered)}
        likeliest = (FIELDS_APART, SKEWED, AXIS_ORDER, EVOLVED)
        self._time_essentials([firsts.pop(label) for label in likeliest if label in firsts])
        unexplored = self._descend_through_orders()
        self._time_essentials([*reversed(firsts.values())])
        for candidate in entered:
            self._time_once(candidate, budget.FINALISTS_END)
        if not any(one.time * _CLEARLY_SLOWER < self.race.given.time for one in self.race.contenders):
            self._time_essentials([*unexplored.values()])  # `keep` needs a look at each hot array
        self._combine_orders()
        self._breed()
        needs_pruning = any(one.complexity > (0, 1) for one in self.race.contenders[:1])
        self.race.rounds(self.budget.deadline(budget.ROUNDS_END if needs_pruning else budget.PRUNING_ENDS))
        leader = self.race.leader()
        return leader and self._pruned(leader), [name for name in unexplored if not self._was_reordered(name)]

    def _enter(self, candidate: Candidate) -> Candidate:
        """An evolved plan loses its extras and its changes to cold arrays unless they gain in simulation."""
        space, plan = self.evolution.space, candidate.plan
        hot, chromosome = self._hot_slots(), self.evolution.chromosome(candidate)
        if candidate.label == EVOLVED and any(layout.twist or layout.groups for layout in chromosome):
            both = chromosome, space.without_extras(chromosome)
            (full,), (plain,) = (self.evolution.evaluate([one], 0) for one in both)
            if plain.cost <= _WORTH_A_FORM * full.cost:
                plan, chromosome = plain.plan, self.evolution.chromosome(plain)
        if candidate.label == EVOLVED and len(hot) < len(space.slots):
            plainer = chromosome
            for n, given in enumerate(space.given):
                plainer = plainer if n in hot else space.changed(plainer, n, given)
            (full,), (plain,) = (self.evolution.evaluate([one], 0) for one in (chromosome, plainer))
            plan = plain.plan if plain.cost <= NEGLIGIBLE * full.cost else plan
        return self.race.enter(candidate.label, plan, candidate.eligible)

    def _time_essentials(self, candidates: Sequence[Candidate]) -> None:
        """The first finalist and one of each baseline are timed even when time is short."""
        for candidate in map(self.race.__getitem__, candidates):
            is_new = not candidate.seconds and candidate.remark in ("", OUT_OF_TIME)
            if is_new and (self.budget.leaves_room_to_prove() or not self.race.contenders):
                self.race.time(candidate)

    def _was_reordered(self, name: str) -> bool:
        return any(
            one.label == AXIS_ORDER and one.seconds and name in one.plan for one in self.race.candidates
        )

    def _time_once(self, candidate: Candidate, share: float) -> Candidate:
        candidate = self.race[candidate]
        if candidate.seconds or candidate.remark not in ("", OUT_OF_TIME):
            return candidate
        if self.budget.has_room(self.race.wall_seconds(candidate), share) or not self.race.contenders:
            return self.race.time(candidate)
        self.race.pass_over(candidate, OUT_OF_TIME)
        return self.race[candidate]

    def _hot_slots(self) -> list[int]:
        """Their positions, the hottest first. One that the trace cannot judge counts as hottest."""
        heat = [
            1 if slot.untraced else sum(self.shares.get(name, 0) for name in slot.names)
            for slot in self.evolution.space.slots
        ]
        return [n for n in sorted(range(len(heat)), key=lambda n: -heat[n]) if heat[n] >= HOT_SHARE]

    def _fastest_order(self) -> Candidate:
        """Among the plans that only reorder axes, and the arrays as given."""
        orders = [one for one in self.race.contenders if one.label == AXIS_ORDER]
        return min([self.race.given, *orders], key=lambda one: one.time * (TIE if one.plan else 1))

    def _time_orders(self, trials: Iterable[Chromosome], share: float) -> list[Candidate]:
        """Time those that the simulation does not rule out, best first."""
        (fastest,) = self.evolution.evaluate([self._allowed(self._fastest_order())], 0)
        return [
            self._time_once(self.race.enter(AXIS_ORDER, one.plan), share)
            for one in self.evolution.evaluate(trials, 0)
            if one.cost <= _PLAUSIBLE_COST * fastest.cost
        ]

    def _descend_through_orders(self) -> dict[str, Candidate]:
        """Give each hot array in turn its fastest axis order. Equal fitness can hide a large gain.

        Returns the likeliest other order of each array for which there was no time.
        """
        space = self.evolution.space
        unexplored: dict[str, Candidate] = {}
        for n in self._hot_slots():
            start = self._allowed(self._fastest_order())
            trials = [space.changed(start, n, order) for order in space.orders(space.slots[n])]
            others = self._time_orders([trial for trial in trials if trial != start], budget.ORDERS_END)
            if others and all(one.remark == OUT_OF_TIME for one in others):
                unexplored |= dict.fromkeys(space.slots[n].names, others[0])
        return unexplored

    def _combine_orders(self) -> None:
        """A loop may use vectors only once several arrays have changed, which no single change shows."""
        space, hot = self.evolution.space, self._hot_slots()
        start = self._allowed(self._fastest_order())
        options = [space.orders(slot) if n in hot else [start[n]] for n, slot in enumerate(space.slots)]
        if math.prod(map(len, options)) > _MOST_COMBINATIONS:
            options = [[flipped(slot) if n in hot else start[n]] for n, slot in enumerate(space.slots)]
        self._time_orders(map(space.chromosome, product(*options)), budget.FINALISTS_END)

    def _breed(self) -> None:
        """Generations whose fitness is measured time."""
        stalled = 0
        while stalled < _PATIENCE and self._has_room_to_breed():
            timed = [self.race.given, *self.race.contenders]
            best, stalled = min(one.time for one in timed), stalled + 1
            for child in next_to_time(self.evolution, timed, _MEASURED_GENERATION):
                if self._has_room_to_breed():
                    child = self._time_once(self._enter(child), budget.BREEDING_ENDS)
                    stalled = 0 if child.seconds and child.time * _PROGRESS < best else stalled

    def _has_room_to_breed(self) -> bool:
        return self.budget.has_room(self.race.new_plan_seconds(), budget.BREEDING_ENDS)

    def _pruned(self, leader: Candidate) -> Candidate:
        """Undo what brings nothing: all but the groups, each array's change, extras, and then padding."""
        space, hot = self.evolution.space, self._hot_slots()
        for simplified in (space.with_groups_alone, space.with_fields_apart):
            if any(one.groups for one in leader.plan.values()):
                leader = self._better(leader, space.plan(simplified(self._allowed(leader))))
        for n in [*(n for n in range(len(space.slots)) if n not in hot), *reversed(hot)]:
            if not space.slots[n].reserve:
                leader = self._better(leader, space.without(leader.plan, space.slots[n].names))
        if any(one.twist or one.groups for one in leader.plan.values()):
            leader = self._better(leader, space.plan(space.without_extras(self._allowed(leader))))
        unpadded = {name: replace(one, pad=(0,) * len(one.pad)) for name, one in leader.plan.items()}
        return self._better(leader, unpadded)

    def _better(self, leader: Candidate, simpler_plan: Plan) -> Candidate:
        simpler = self.race.enter(AXIS_ORDER if leader.label == AXIS_ORDER else EVOLVED, simpler_plan)
        if simpler.key == leader.key:
            return leader
        return self.race[simpler if simpler.plan and self._keeps_up(simpler, leader) else leader]

    def _keeps_up(self, simpler: Candidate, leader: Candidate) -> bool:
        race = self.race
        while len((simpler := race[simpler]).seconds) < _PRUNING_TIMINGS:
            hopeless = len(simpler.seconds) > 1 and min(simpler.seconds) > _CLEARLY_SLOWER * race[leader].time
            has_room = self.budget.has_room(race.wall_seconds(simpler, leader), budget.PRUNING_ENDS)
            if hopeless or not has_room or not simpler.eligible:
                return False
            race.time(simpler)
            race.time(leader)
        return simpler in race.contenders and simpler.time <= TIE * race[leader].time

    def _allowed(self, candidate: Candidate) -> Chromosome:
        return self.evolution.space.chromosome(self.evolution.chromosome(candidate))
