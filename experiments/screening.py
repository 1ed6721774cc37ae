"""What it costs to breed and screen a plan, and how well screening ranks plans.

python -m experiments.screening [APPLICATION ...]
"""

import time
from typing import Annotated, Any

import numpy as np
import typer

from experiments.harness import application, spearman, table
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.pipeline.access_patterns import habits_of
from layoutevo.pipeline.machines import machine_for
from layoutevo.pipeline.scorer import Scorer, call_shares
from layoutevo.pipeline.space import build_space
from layoutevo.result.settings import Settings
from layoutevo.search import operators
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Space
from layoutevo.simulate.simulators import simulators_for
from layoutevo.simulate.workers import Workers

APPLICATIONS = ["adi", "crout", "dtw", "himeno", "jacobi2d", "lbm", "mm-ijk", "nbody", "push", "raymarch"]
GENERATIONS, CHILDREN, PARENTS, FAVOURITES = 12, 32, 8, 3


def _bred(space: Space, scorer: Scorer) -> list[Candidate]:
    """Every plan of a plain genetic search that sees only screening. The first generation is random."""
    rng, found = Randomness(0), list[Candidate]()
    children = [operators.random_chromosome(rng, space, n % 2 > 0) for n in range(CHILDREN)]
    for _ in range(GENERATIONS):
        found += scorer([*map(space.plan, children)], 0)
        best = sorted({one.key: one for one in found}.values(), key=lambda one: one.cost)[:PARENTS]
        parents = [space.given, *(space.chromosome_of(one.plan) for one in best)]
        mothers = [operators.crossover(rng, space, *rng.sample(parents, 2)) for _ in range(CHILDREN // 2)]
        children = [
            operators.mutate(rng, space, one) for one in mothers + rng.choices(parents, k=len(mothers))
        ]
    return found


def _excess(screened: list[float], whole: np.ndarray) -> float:
    """The full cost of the best of screening's favourites, over the least of all."""
    return float(whole[np.argsort(screened)[:FAVOURITES]].min() / whole.min())


def _row(name: str, machine: str, compared: int) -> list[Any]:
    runner, spec = open_runner(application(name), False, 600), machine_for(machine, "cpu")
    program, simulators = runner.analysis.program, simulators_for(runner, spec, "default", 600)
    space = build_space(runner.analysis, spec, Settings(), habits_of(program, [s.trace for s in simulators]))
    with Workers(simulators) as workers:
        scorer = Scorer(program, call_shares(program, simulators), workers)
        scorer([{}], 0)
        processor, wall = time.process_time(), time.perf_counter()
        found = _bred(space, scorer)
        row: list[Any] = [name, scorer.evaluations]
        row += [
            1e3 * spent / scorer.evaluations
            for spent in (time.process_time() - processor, time.perf_counter() - wall)
        ]
        bred = [*{one.key: one for one in found[CHILDREN:]}.values()]
        for some in (found[: min(compared, CHILDREN)], bred[:: max(len(bred) // compared, 1)]):
            whole = np.array([one.cost for one in scorer([one.plan for one in some], 2)])
            (simulator,) = simulators
            longer = [simulator._sampled(program.changes(one.plan), 0).cost for one in some]
            screened = [one.cost for one in some]
            row.append(f"{spearman(screened, whole):.2f} ({spearman(longer, whole):.2f})")
            row.append(f"{_excess(screened, whole):.2f} ({_excess(longer, whole):.2f})")
    return row


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, machine: str = "host", compared: int = 24
) -> None:
    """Rankings are against the highest fidelity. In brackets are those of a sample five times as long."""
    header = ["application", "plans", "processor ms each", "wall ms each"]
    header += [
        f"{kind}: {figure}" for kind in ("random", "bred") for figure in ("rank correlation", "excess")
    ]
    print(table(header, [_row(name, machine, compared) for name in names or APPLICATIONS]))


if __name__ == "__main__":
    typer.run(main)
