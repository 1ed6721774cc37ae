"""The genetic algorithm: (μ + λ) with local search on the elite, and NSGA-II for several objectives."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from deap import base, tools

from layoutevo.candidate import EVOLVED, GUESS, Candidate, plan_key
from layoutevo.layout import Plan
from layoutevo.search import operators
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Chromosome, Space

Score = Callable[[Sequence[Plan], int], Sequence[Candidate]]
"""Gives each plan its fitness at a fidelity, and its cost for each objective."""

POPULATION, CHILDREN = 16, 32
_NEIGHBOURS = 16  # the children that are mutations of the elite
_SEVERAL_CHANGED = 10  # those of them in which several arrays change
_PROMOTED = 6  # the children that get past screening
_CHAMPIONS = 6  # the leaders of earlier populations that join a new stage
_TOURNAMENT = 3
_CROSSOVER = 0.4  # the share of children that have two parents
_UNWEIGHTED = 0.5  # the share of matings that ignore the calls' weights, which keeps the whole front alive
_ATTEMPTS = 12  # mutations in search of a child that is new
_WALK_ON = 0.3  # the chance that the next attempt starts from a known child, which leads out of an optimum
_SETTLED, _PROGRESS = 12, 1.005  # a population has settled after so many generations without such a gain
_COMPLICATION, _MOST_COMPLEXITY = 0.002, 6  # the cost of each, and the most that one layout counts for
_BARREN = 3  # generations in a row without a new plan, after which the space counts as exhausted
_ALIKE = 1e-4  # costs this close count as one, so that repeats of the best do not fill the population


class _ForDeap(NamedTuple):
    """DEAP's operators look for a `fitness` attribute of their own kind."""

    fitness: Any
    candidate: Candidate


@cache
def _costs_type(objectives: int) -> Any:
    return type("Costs", (base.Fitness,), {"weights": (-1.0,) * objectives})


def _with_objectives(candidates: Iterable[Candidate]) -> list[_ForDeap]:
    return [_ForDeap(_costs_type(len(one.costs))(one.costs), one) for one in candidates]


def identity(chromosome: Chromosome) -> Hashable:
    return plan_key({str(n): layout for n, layout in enumerate(chromosome)})


class Evolution:
    """A population at one fidelity, and everything scored so far. No plan is scored twice at a fidelity."""

    def __init__(self, space: Space, score: Score, seed: int, generation: int = 0) -> None:
        self.space, self.fidelity = space, 0
        self.population: list[Candidate] = []
        self.logbook = tools.Logbook()
        self._score, self.rng = score, Randomness(seed)
        self._scored: dict[int, dict[Hashable, Candidate]] = {}
        self._champions: list[Candidate] = []
        self._elite: Candidate | None = None
        self._settled, self._barren, self.generation = 0, 0, generation
        self._penalties: dict[Hashable, float] = {}
        self._toolbox = base.Toolbox()
        self._toolbox.register("mate", operators.crossover, self.rng, space)
        self._toolbox.register("mutate", operators.mutate, self.rng, space)
        self._toolbox.register("draw", operators.random_chromosome, self.rng, space)

    def chromosome(self, candidate: Candidate) -> Chromosome:
        return self.space.chromosome_of(candidate.plan)

    @property
    def screened(self) -> dict[Hashable, Candidate]:
        """All that was scored at the lowest fidelity, by `identity` and in that order."""
        return self._scored.setdefault(0, {})

    @property
    def is_fertile(self) -> bool:
        return bool(self.space.slots) and self._barren < _BARREN

    def evaluate(
        self, chromosomes: Iterable[Chromosome], fidelity: int, are_bred: bool = False
    ) -> list[Candidate]:
        """The distinct ones among these chromosomes, scored, best first. Each says where it came from."""
        known = self._scored.setdefault(fidelity, {})
        distinct = {identity(chromosome): chromosome for chromosome in chromosomes}
        new = {key: self.space.plan(chromosome) for key, chromosome in distinct.items() if key not in known}
        origin = Candidate(EVOLVED, {}, generation=self.generation) if are_bred else Candidate(GUESS, {})
        for (key, plan), scored in zip(new.items(), self._score([*new.values()], fidelity)):
            first = self.screened.get(key, origin)
            # A score from the cache may spell the plan otherwise.
            known[key] = replace(scored, plan=plan, label=first.label, generation=first.generation)
            self._penalties[id(known[key])] = self._penalty(distinct[key])
        return self._best_first(known[key] for key in distinct)

    def _penalty(self, chromosome: Chromosome) -> float:
        """Simplicity is part of the fitness. A pure chromosome has nothing to simplify."""
        changed = [one for one, slot in zip(chromosome, self.space.slots) if one.key != slot.given.key]
        complications = sum(2 + min(one.complexity, _MOST_COMPLEXITY) for one in changed)
        return 1 if self.space.is_pure else 1 + _COMPLICATION * complications

    def _merit(self, candidate: Candidate) -> float:
        """Higher is better. Measured time counts where there is one."""
        return -candidate.time if candidate.seconds else -candidate.cost * self._penalties[id(candidate)]

    def _best_first(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return sorted(candidates, key=self._merit, reverse=True)

    def ranking(self, fidelity: int) -> list[Candidate]:
        return self._best_first(self._scored.get(fidelity, {}).values())

    def front(self) -> list[Candidate]:
        """The plans that no other beats on every objective, at the current fidelity. One for each point."""
        distinct = {one.costs: one for one in reversed(self.ranking(self.fidelity))}
        fronts = tools.sortNondominated(_with_objectives(distinct.values()), 1, first_front_only=True)
        return self._best_first(one.candidate for one in fronts[0])

    def start(self, seeds: Sequence[Chromosome], fidelity: int, strangers: int = 0) -> None:
        """Begin a stage from these seeds, the best so far, and some random chromosomes."""
        best = [
            *self._survivors(self.ranking(self.fidelity), POPULATION - _CHAMPIONS),
            *self._best_first(self._champions)[:_CHAMPIONS],
        ]
        self.fidelity, self._elite = fidelity, None
        scored = self.evaluate([*seeds, *map(self.chromosome, best), *self.strangers(strangers)], fidelity)
        self._select(scored + self._mosaics(scored))

    def step(self) -> None:
        """One generation. While screening, a population that has settled makes way for a new one."""
        known = len(self.screened)
        self.generation += 1
        self._next_generation()
        self._barren = 0 if len(self.screened) > known else self._barren + 1

    def _next_generation(self) -> None:
        leader = self.population[0]
        if self._settled >= _SETTLED and not self.fidelity and len(leader.costs) == 1:
            self._champions.append(leader)
            self._settled, self._elite = 0, None
            self._select(self.evaluate(self.strangers(CHILDREN), 0))
            return
        elite, seen = self._elite or leader, self._scored[self.fidelity].keys()
        children = self._several_changed(elite)
        children += self.breed([elite], _NEIGHBOURS - len(children), seen)
        children += self.breed(self.population, CHILDREN - _NEIGHBOURS, seen)
        if self.fidelity:
            # Screening weeds out the hopeless. It cannot see the last cache, so it only shortlists.
            children = [*map(self.chromosome, self._survivors(self.evaluate(children, 0, True), _PROMOTED))]
        scored = self.evaluate(children, self.fidelity, True)
        scored += self._mosaics([elite, *scored])
        # A child that only ties takes the elite's place too, so the local search crosses plateaus.
        self._elite = max([*scored, elite], key=self._merit)
        self._select(self.population + scored)
        self._settled = 0 if self.population[0].cost * _PROGRESS < leader.cost else self._settled + 1

    def breed(self, parents: Sequence[Candidate], count: int, seen: Container[Hashable]) -> list[Chromosome]:
        """Up to `count` children whose `identity` is not among those seen."""
        taken, children = set[Hashable](), []
        for _ in range(count):
            mother, father = self._parents(parents)
            child = self._toolbox.mate(mother, father) if self.rng.random() < _CROSSOVER else mother
            for _ in range(_ATTEMPTS):
                if (key := identity(child)) not in taken and key not in seen:
                    taken.add(key)
                    children.append(child)
                    break
                child = self._toolbox.mutate(child if self.rng.random() < _WALK_ON else mother)
        return children

    def _blame(self, candidate: Candidate) -> list[float]:
        """Each slot's part of the cost. Empty if there is one slot, or if the model cannot tell."""
        slots = self.space.slots if candidate.parts and len(self.space.slots) > 1 else ()
        return [sum(candidate.parts.get(name, 0) for name in slot.names) for slot in slots]

    def _several_changed(self, elite: Candidate) -> list[Chromosome]:
        blame, start = self._blame(elite), self.chromosome(elite)
        count = _SEVERAL_CHANGED if blame else 0
        return [operators.mutate_several(self.rng, self.space, start, blame) for _ in range(count)]

    def _mosaics(self, parents: Sequence[Candidate]) -> list[Candidate]:
        """The best of each array among all these, and among the better half, where others disturb it less."""
        if not (parents := self._best_first(one for one in parents if self._blame(one))):
            return []
        children = [
            operators.mosaic(self.space, [*map(self.chromosome, some)], [*map(self._blame, some)])
            for some in (parents, parents[: -(-len(parents) // 2)])
        ]
        return self.evaluate(children, self.fidelity, True)

    def _parents(self, pool: Sequence[Candidate]) -> list[Chromosome]:
        anywhere = len(pool[0].costs) > 1 and self.rng.random() < _UNWEIGHTED
        entrants = [_ForDeap(self._merit(one), one) for one in pool]
        chosen = self.rng.tournament(entrants, 2, 1 if anywhere else _TOURNAMENT)
        return [self.chromosome(one.candidate) for one in chosen]

    def _survivors(self, pool: Sequence[Candidate], count: int) -> list[Candidate]:
        ranked = self._best_first(pool)
        if ranked and len(ranked[0].costs) > 1:
            others = tools.selNSGA2(_with_objectives(ranked[1:]), count - 1)
            return [ranked[0], *(one.candidate for one in others)]
        firsts = {round(math.log(one.cost) / _ALIKE): one for one in reversed(ranked)}.values()
        repeats = [one for one in ranked if not any(one is first for first in firsts)]
        return [*self._best_first(firsts), *repeats][:count]

    def strangers(self, count: int) -> list[Chromosome]:
        """One in four has its bits in any order."""
        return [self._toolbox.draw(in_stretches=n % 4 > 0) for n in range(count)]

    def _select(self, pool: Sequence[Candidate]) -> None:
        self.population = self._survivors(pool, POPULATION)
        fitness = np.reciprocal([one.cost for one in self.population])
        best = 1 / min(one.cost for one in self._scored[self.fidelity].values())
        self.logbook.record(
            fidelity=self.fidelity, best=best, mean=float(fitness.mean()), worst=float(fitness.min())
        )
