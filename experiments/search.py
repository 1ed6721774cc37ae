"""The genetic algorithm against hill climbing, random search and exhaustion, at equal evaluations."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import typer
from scipy.stats import mannwhitneyu

from experiments import forms_program
from experiments.harness import application, table
from layoutevo import Call, Layout
from layoutevo.applications import builtin
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.layout import Plan
from layoutevo.machine import find_machine
from layoutevo.pipeline.access_patterns import habits_of
from layoutevo.pipeline.binding import from_calls
from layoutevo.pipeline.scorer import Scorer, call_shares
from layoutevo.pipeline.space import build_space
from layoutevo.result.settings import Settings
from layoutevo.search import operators
from layoutevo.search.genetic import POPULATION, Evolution
from layoutevo.search.space import Space
from layoutevo.simulate.simulators import simulators_for
from layoutevo.simulate.workers import Workers

FEW = ("mm-ijk 128 paper", "crout 1024 paper", "mmt-ikj 1024 paper", "crout 1024 full")
MANY = (
    "crout+mmt-ikj+transpose",
    "rotate+adi+cholesky",
    "mm-ijk+mmt-ijk+crout+rotate",
    "himeno",
    "lbm",
    "push",
    "fields",
)
"""Problems with many arrays or fields. Joined kernels have separate arrays, and `fields` is from `forms`."""
Method = Callable[[Evolution, Callable[[], bool]], None]


def genetic(evolution: Evolution, more: Callable[[], bool]) -> None:
    evolution.start([evolution.space.given], 0, strangers=POPULATION)
    while more():
        evolution.step()


def _drawn(evolution: Evolution) -> Candidate:
    """The best of the arrays as given and a population of random plans."""
    return evolution.evaluate([evolution.space.given, *evolution.strangers(POPULATION)], 0)[0]


def random_search(evolution: Evolution, more: Callable[[], bool]) -> None:
    for _ in range(1000):
        if more():
            _drawn(evolution)


def hill_climbing(evolution: Evolution, more: Callable[[], bool]) -> None:
    """First improvement, with the genetic algorithm's mutations and starting points. It walks on plateaus."""
    here = _drawn(evolution)
    for _ in range(20_000):
        neighbour = operators.mutate(evolution.rng, evolution.space, evolution.chromosome(here))
        here = min([*evolution.evaluate([neighbour], 0), here], key=lambda one: one.cost)
        if not more():
            return


METHODS = (genetic, hill_climbing, random_search)


def best_fitness(method: Method, space: Space, scorer: Scorer, seed: int, evaluations: int) -> float:
    costs: list[float] = []

    def score(plans: Sequence[Plan], fidelity: int) -> list[Candidate]:
        found = scorer(plans, fidelity)
        costs.extend(one.cost for one in found)
        return found

    method(Evolution(space, score, seed), lambda: len(costs) < evaluations)
    return 1 / min(costs[:evaluations])


def _accesses(call: Call) -> float:
    """For weights that give each of a program's kernels an equal say."""
    (simulator,) = simulators_for(
        open_runner(from_calls([call]), False, 60), find_machine("zen3"), "default", 60
    )
    return simulator.accesses


def compared(problem: str, seeds: int, evaluations: int) -> list[object]:
    name, shape, family = problem.split() if problem in FEW else (problem, None, "full")
    if name == "fields":
        program = from_calls(forms_program.calls("cpu", *forms_program.inputs(2_000_000)))
    elif "+" in name:
        apps = [builtin(part) for part in name.split("+")]  # unlike extents keep their arrays apart
        calls = [
            Call(
                app.kernel,
                [*app.inputs((512 + 128 * n,) * 2).values()],
                value_independent=app.value_independent,
            )
            for n, app in enumerate(apps)
        ]
        program = from_calls([replace(call, weight=1 / _accesses(call)) for call in calls])
    else:
        program = application(name, shape)
    machine, target = find_machine("zen3"), open_runner(program, False, 60)
    simulators = simulators_for(target, machine, "paper" if family == "paper" else "default", 60)
    habits = habits_of(target.program, [simulator.trace for simulator in simulators])
    space = build_space(target.analysis, machine, Settings(family=family), habits)
    with Workers(simulators) as workers:
        scorer = Scorer(target.program, call_shares(target.program, simulators), workers)
        found = np.array(
            [
                [best_fitness(one, space, scorer, seed, evaluations) for seed in range(seeds)]
                for one in METHODS
            ]
        )
        top, basis = found.max(), "best found"
        if shape == "128":
            every = [",".join("01"[n in ones] for n in range(14)) for ones in combinations(range(14), 7)]
            top = max(1 / one.cost for one in scorer([space.plan((Layout.parse(t),)) for t in every], 0))
            basis = f"optimum of {len(every)}"
    chance = max(mannwhitneyu(found[0], other, alternative="greater").pvalue for other in found[1:])
    cells = [f"{row.mean() / top:.3f} ({row.min() / top:.3f})" for row in found]
    return [problem, len(space.slots), basis, *cells, f"{chance:.3f}"]


def main(only: list[str] | None = None, seeds: int = 10, evaluations: int = 300) -> None:
    """The last column is the chance of such a lead over the closer rival if there were none, by ranks."""
    rows = [compared(problem, seeds, evaluations) for problem in only or (*FEW, *MANY)]
    methods = ["genetic: mean (worst)", "hill climbing", "random search"]
    print(table(["problem", "layouts", "relative to", *methods, "p"], rows))


if __name__ == "__main__":
    typer.run(main)
