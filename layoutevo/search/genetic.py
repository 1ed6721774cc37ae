"""The genetic algorithm: (μ + λ) with local search on the elite, and NSGA-II for several objectives."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from deap import base, tools

from layoutevo.layout import Plan
from layoutevo.search import operators
from layoutevo.search.dice import Dice
from layoutevo.search.space import Chromosome, Space

Score = Callable[[Sequence[Plan], int], Sequence[tuple[float, ...]]]
"""Gives each plan's costs at a fidelity: one for each objective, weighted so that they add up."""

POPULATION, CHILDREN = 16, 16
_NEIGHBOURS = 8  # the children that are mutations of the elite
_PROMOTED = 6
_TOURNAMENT = 3
_CROSSOVER = 0.4
_ATTEMPTS = 12
_SETTLED = 12


@cache
def _fitness_type(objectives: int) -> Any:
    return type("Costs", (base.Fitness,), {"weights": (-1.0,) * objectives})


@dataclass(eq=False)
class Individual:
    chromosome: Chromosome
    fitness: Any

    @property
    def cost(self) -> float:
        return sum(self.fitness.values)

    @property
    def merit(self) -> tuple[float, int]:
        """Higher is better. Among equals, the simpler wins."""
        return -self.cost, -sum(layout.complexity for layout in self.chromosome)


def identity(chromosome: Chromosome) -> Hashable:
    return tuple(layout.runs for layout in chromosome)


class Evolution:
    """A population at one fidelity, and everything scored so far. No plan is scored twice at a fidelity."""

    def __init__(self, space: Space, score: Score, seed: int) -> None:
        self.space, self.fidelity = space, 0
        self.population: list[Individual] = []
        self.logbook = tools.Logbook()
        self._score, self.dice = score, Dice(seed)
        self._scored: dict[int, dict[Hashable, Individual]] = {}
        self._champions: list[Individual] = []
        self._elite: Individual | None = None
        self._settled = 0
        self._toolbox = base.Toolbox()
        self._toolbox.register("mate", operators.crossover, self.dice, space)
        self._toolbox.register("mutate", operators.mutate, self.dice, space)
        self._toolbox.register("draw", operators.random_chromosome, self.dice, space)

    def evaluate(self, chromosomes: Iterable[Chromosome], fidelity: int) -> list[Individual]:
        """The distinct ones among these chromosomes, scored, best first."""
        known = self._scored.setdefault(fidelity, {})
        distinct = {identity(chromosome): chromosome for chromosome in chromosomes}
        new = [key for key in distinct if key not in known]
        for key, costs in zip(new, self._score([self.space.plan(distinct[key]) for key in new], fidelity)):
            known[key] = Individual(distinct[key], _fitness_type(len(costs))(costs))
        return _best_first([known[key] for key in distinct])

    def ranking(self, fidelity: int) -> list[Individual]:
        return _best_first([*self._scored.get(fidelity, {}).values()])

    def front(self) -> list[Individual]:
        """The plans that no other beats on every objective, at the current fidelity."""
        front = tools.ParetoFront(similar=lambda a, b: True)
        front.update(self.ranking(self.fidelity))
        return _best_first([*front])

    def start(self, seeds: Sequence[Chromosome], fidelity: int, strangers: int = 0) -> None:
        """Begin a stage from these seeds, the best so far, and some random chromosomes."""
        best = [
            *self._survivors(self.ranking(self.fidelity), POPULATION - 6),
            *_best_first(self._champions)[:6],
        ]
        self.fidelity, self._elite = fidelity, None
        self._select(
            self.evaluate([*seeds, *(one.chromosome for one in best), *self._strangers(strangers)], fidelity)
        )

    def step(self) -> None:
        """One generation. While screening, a population that has settled makes way for a new one."""
        leader = self.population[0]
        if self._settled >= _SETTLED and not self.fidelity and len(leader.fitness.values) == 1:
            self._champions.append(leader)
            self._settled, self._elite = 0, None
            self._select(self.evaluate(self._strangers(CHILDREN), 0))
            return
        elite, seen = self._elite or leader, self._scored[self.fidelity].keys()
        children = self.breed([elite], _NEIGHBOURS, seen)
        children += self.breed(self.population, CHILDREN - _NEIGHBOURS, [*seen, *map(identity, children)])
        if self.fidelity:
            # Screening weeds out the hopeless. It cannot see the last cache, so it only shortlists.
            screened = self._survivors(self.evaluate(children, 0), _PROMOTED)
            children = [one.chromosome for one in screened]
        scored = self.evaluate(children, self.fidelity)
        # A child that only ties takes the elite's place too, so the local search crosses plateaus.
        self._elite = min([*scored, elite], key=lambda one: one.cost)
        self._select(self.population + scored)
        self._settled = 0 if self.population[0].cost * 1.005 < leader.cost else self._settled + 1

    def breed(self, parents: Sequence[Individual], count: int, seen: Iterable[Hashable]) -> list[Chromosome]:
        """Up to `count` children that are not among those seen."""
        taken, children = set(seen), []
        for _ in range(count):
            mother, father = self._parents(parents)
            child = self._toolbox.mate(mother, father) if self.dice.random() < _CROSSOVER else mother
            # A child that is already known walks on from there, which also leads out of a local optimum.
            for _ in range(_ATTEMPTS):
                if (key := identity(child)) not in taken:
                    taken.add(key)
                    children.append(child)
                    break
                child = self._toolbox.mutate(child if self.dice.random() < 0.3 else mother)
        return children

    def measured(self, chromosome: Chromosome, seconds: float) -> Individual:
        """An individual whose cost is a measured time."""
        return Individual(chromosome, _fitness_type(1)((seconds,)))

    def _parents(self, pool: Sequence[Individual]) -> list[Chromosome]:
        # With several objectives, half the matings ignore the weights, to keep the whole front alive.
        anywhere = len(pool[0].fitness.values) > 1 and self.dice.random() < 0.5
        chosen = self.dice.tournament(pool, 2, 1 if anywhere else _TOURNAMENT, fit_attr="merit")
        return [one.chromosome for one in chosen]

    def _survivors(self, pool: Sequence[Individual], count: int) -> list[Individual]:
        ranked = _best_first(pool)
        if not ranked or len(ranked[0].fitness.values) == 1:
            # Many layouts score alike. Without this, twins of the best would fill the population.
            firsts = {round(np.log(one.cost) * 1e4): one for one in reversed(ranked)}
            return [*_best_first([*firsts.values()]), *(one for one in ranked if one not in firsts.values())][
                :count
            ]
        return [ranked[0], *tools.selNSGA2(ranked[1:], count - 1)]

    def _strangers(self, count: int) -> list[Chromosome]:
        return [self._toolbox.draw(runs=n % 4 > 0) for n in range(count)]

    def _select(self, pool: Sequence[Individual]) -> None:
        self.population = self._survivors(pool, POPULATION)
        fitness = np.reciprocal([one.cost for one in self.population])
        best = 1 / min(one.cost for one in self._scored[self.fidelity].values())
        self.logbook.record(
            fidelity=self.fidelity, best=best, mean=float(fitness.mean()), worst=float(fitness.min())
        )


def _best_first(individuals: Sequence[Individual]) -> list[Individual]:
    return tools.selBest(individuals, len(individuals), fit_attr="merit")
