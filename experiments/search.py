"""The genetic algorithm against hill climbing, random search and exhaustion, at equal evaluations."""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np
import typer

from experiments.harness import application, table
from layoutevo import Layout
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.fitness.simulators import simulators_for
from layoutevo.fitness.workers import Workers
from layoutevo.layout import Plan
from layoutevo.machine import find_machine
from layoutevo.result.settings import Settings
from layoutevo.run.habits import habits_of
from layoutevo.run.scorer import Scorer
from layoutevo.run.space import build_space
from layoutevo.search import operators
from layoutevo.search.genetic import POPULATION, Evolution

PROBLEMS = (
    ("mm-ijk", "128", "paper"),
    ("crout", "1024", "paper"),
    ("mmt-ikj", "1024", "paper"),
    ("crout", "1024", "full"),
)


def genetic(evolution: Evolution, more: Callable[[], bool]) -> None:
    evolution.start([evolution.space.given], 0, strangers=POPULATION)
    while more():
        evolution.step()


def random_search(evolution: Evolution, more: Callable[[], bool]) -> None:
    while more():
        evolution.start([evolution.space.given], 0, strangers=POPULATION)


def hill_climbing(evolution: Evolution, more: Callable[[], bool]) -> None:
    """First improvement, with the genetic algorithm's mutations and starting points. It walks on plateaus."""
    evolution.start([evolution.space.given], 0, strangers=POPULATION)
    here = evolution.population[0]
    for _ in range(20_000):
        neighbour = operators.mutate(evolution.rng, evolution.space, evolution.chromosome(here))
        here = min([*evolution.evaluate([neighbour], 0), here], key=lambda one: one.cost)
        if not more():
            return


def main(seeds: int = 10, evaluations: int = 300) -> None:
    machine, rows = find_machine("zen3"), []
    for name, shape, family in PROBLEMS:
        target = open_runner(application(name, shape), False, 60)
        simulators = simulators_for(target, machine, "paper" if family == "paper" else "default", 60)
        habits = habits_of(target.program, [simulator.trace for simulator in simulators])
        space = build_space(target.analysis, machine, Settings(family=family), habits)
        with Workers(simulators) as workers:
            scorer = Scorer(target.program, [1.0], workers)

            def best(
                method: Callable[[Evolution, Callable[[], bool]], None], seed: int, scorer: Scorer = scorer
            ) -> float:
                costs: list[float] = []

                def score(plans: Sequence[Plan], fidelity: int) -> list[Candidate]:
                    found = scorer(plans, fidelity)
                    costs.extend(one.cost for one in found)
                    return found

                method(Evolution(space, score, seed), lambda: len(costs) < evaluations)  # noqa: B023
                return 1 / min(costs[:evaluations])

            found = np.array(
                [
                    [best(method, seed) for seed in range(seeds)]
                    for method in (genetic, hill_climbing, random_search)
                ]
            )
            top, basis = found.max(), "best found"
            if shape == "128":
                every = [",".join("01"[n in ones] for n in range(14)) for ones in combinations(range(14), 7)]
                top = max(
                    1 / one.cost for one in scorer([space.plan((Layout.parse(text),)) for text in every], 0)
                )
                basis = f"optimum of {len(every)}"
        rows.append(
            (
                f"{name} {shape}², {family}",
                basis,
                *(f"{row.mean() / top:.3f} ({row.min() / top:.3f})" for row in found),
            )
        )
    print(table(["problem", "relative to", "genetic: mean (worst)", "hill climbing", "random search"], rows))


if __name__ == "__main__":
    typer.run(main)
