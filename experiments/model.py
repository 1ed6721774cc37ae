"""How well fitness ranks measured speed on this machine, and where the default model's weights come from."""

import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.optimize import minimize
from scipy.stats import rankdata

from experiments.harness import OUT, application, model_digest, remembered, spearman, table
from experiments.paper import Reproduction
from experiments.samples import steady, timed_plans
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.layout import Layout, Plan, format_shape
from layoutevo.machine import find_machine
from layoutevo.pipeline.access_patterns import Habits
from layoutevo.pipeline.scorer import buffer_shares
from layoutevo.pipeline.scoring import plans_for
from layoutevo.pipeline.space import build_space
from layoutevo.program import parse_plan
from layoutevo.result.settings import Settings
from layoutevo.search.forecast import Forecast
from layoutevo.simulate.cpu.models import WEIGHTS
from layoutevo.simulate.cpu.paper import PaperSimulator
from layoutevo.simulate.simulators import simulators_for
from layoutevo.simulate.workers import cores

app = typer.Typer()
# Each application has a size that is no power of two, and its default size. The weights are fitted at both,
# and judged on other plans. Sixteen rows of a product stand for all of it.
_PRODUCTS = ("mm-ijk", "mmt-ijk", "mm-ikj", "mmt-ikj")
_RAGGED_SHAPES = {
    **dict.fromkeys(_PRODUCTS, "16x900x900"),
    "crout": "450",
    "cholesky": "600",
    "jacobi2d": "1500",
    "himeno": "100x75x75",
    **dict.fromkeys(("transpose", "adi", "rotate"), "1500"),
    "raymarch": "100",
    "lorentz": "80",
    "deposit": "120",
    "lbm": "450x450x9",
    "dtw": "3x700x1100",
    "nbody": "1500",
    "push": "75",
    "align": "1500",
}
Size = StrEnum("Size", ["ragged", "default"])
_SHAPES: dict[Size, Mapping[str, str | None]] = {
    Size.ragged: _RAGGED_SHAPES,
    Size.default: {name: "16x1024x1024" if name in _PRODUCTS else None for name in _RAGGED_SHAPES},
}
_TRAINING = {Size.ragged: 3, Size.default: 4}  # the seeds of their plans
_JUDGED_SEED = 5
_PLANS, _ROUNDS = 30, 8
_CORRECTED_BY, _DRAWS = 8, 10  # timed plans from which the forecast ranks the others, and how often
# Ranks fix only the ratios of the weights. These give the scale: a core does four operations a cycle, or
# eight accesses as one vector. With them, cost is about proportional to time.
_FIXED = {"access": 0.125, "operation": 0.25}
_PRIOR, _PULL_TO_PRIOR = 0.3, 0.002  # for terms that random plans say little about
_SOFTNESS = 0.15  # of the costs' standard deviation: the gap at which two plans begin to count as ordered


def _simulate(name: str, shape: str | None, timed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    target, machine = open_runner(application(name, shape), False, 600), find_machine("host")
    (ours,), arrays = simulators_for(target, machine, "default", 600), target.program.buffers
    paper = PaperSimulator(ours.trace, arrays, machine)

    def row(plan: Plan) -> dict[str, Any]:
        return {"terms": ours.terms(plan, 1), "paper": paper.estimate(plan, 1).cost}

    with ThreadPoolExecutor(cores()) as pool:
        return [*pool.map(row, [parse_plan(one["layouts"], arrays) for one in timed])]


def _time(name: str, shape: str | None, seed: int) -> object:
    return timed_plans(
        open_runner(application(name, shape), True, 600), find_machine("host"), _PLANS, seed, _ROUNDS
    )


def gather(size: Size, seed: int, out: Path) -> dict[str, dict[str, np.ndarray]]:
    """For each application: the model's terms, the paper's cost, and the times, whole and by halves."""
    shapes, data = _SHAPES[size], {}
    timings = {
        name: remembered(out / f"{name}-{size}-{seed}.json", partial(_time, name, shape, seed))
        for name, shape in shapes.items()
    }
    for name, timed in timings.items():
        path = out / f"{name}-{size}-{seed}-{model_digest()}.json"
        simulated = remembered(path, partial(_simulate, name, shapes[name], timed))
        seconds, turns = (np.array([row[key] for row in timed]) for key in ("seconds", "turns"))
        data[name] = {
            "terms": np.array([[row["terms"][term] for term in WEIGHTS] for row in simulated]),
            "layouts": np.array([row["layouts"] for row in timed]),
            "paper": np.array([row["paper"] for row in simulated]),
            "seconds": steady(seconds, turns),
            "halves": np.array([*map(steady, np.array_split(seconds, 2, 1), np.array_split(turns, 2, 1))]),
        }
    return data


def _published_terms(name: str, machine: str, layouts: list[str]) -> list[dict[str, float]]:
    shape = format_shape(Layout.parse(layouts[0]).shape)
    target = open_runner(application(name, shape), False, 600)
    (simulator,) = simulators_for(target, find_machine(machine), "default", 600)
    return [simulator.terms(target.program.changes(plan), 1) for plan in plans_for(target.program, layouts)]


def _published_sets(out: Path, published: Path | None) -> list[tuple[str, dict[str, np.ndarray]]]:
    """The paper's timings on two other CPUs, which count about as much as ours at one size."""
    sets = []
    paper = Reproduction(published, out, 0)
    for name, machine in paper.problems if published else ():
        given = paper.validation(name, machine)
        compute = partial(_published_terms, name, machine, [*given.layout])
        rows = remembered(out / f"{name}-{machine}-{model_digest()}.json", compute)
        terms = np.array([[row[term] for term in WEIGHTS] for row in rows])
        sets.append((name, {"terms": terms, "seconds": given.runtime.to_numpy()}))
    return sets


def _training_sets(out: Path, published: Path | None) -> list[tuple[str, dict[str, np.ndarray]]]:
    theirs = _published_sets(out, published)
    return [item for size, seed in _TRAINING.items() for item in (*gather(size, seed, out).items(), *theirs)]


def fitted(data: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The weights with the highest mean of a smooth form of Spearman's correlation."""
    ranks = [rankdata(one["seconds"]) for one in data]
    gaps = [(rank[:, None] - rank) / abs(rank[:, None] - rank).sum() / len(data) for rank in ranks]
    free = np.array([key not in _FIXED for key in WEIGHTS])

    def weights(logs: np.ndarray) -> np.ndarray:
        values = np.array([_FIXED.get(key, _PRIOR) for key in WEIGHTS])
        values[free] *= np.exp(logs)
        return values

    def loss(logs: np.ndarray) -> float:
        agreement = 0.0
        for one, gap in zip(data, gaps):
            costs = one["terms"] @ weights(logs)
            apart = (costs[:, None] - costs) / (_SOFTNESS * costs.std())
            agreement += (gap * apart / np.hypot(1, apart)).sum()
        return _PULL_TO_PRIOR * (logs**2).sum() - agreement

    return weights(minimize(loss, np.zeros(free.sum()), method="L-BFGS-B", options={"eps": 1e-4}).x)


def _regret(costs: np.ndarray, seconds: np.ndarray) -> float:
    """The best of the model's top five, against the fastest of all."""
    return float(seconds[np.argsort(costs)[:5]].min() / seconds.min())


def _corrected(name: str, size: Size, one: dict[str, np.ndarray], costs: np.ndarray) -> float:
    """How well a run ranks the other plans once it has timed a few."""
    if len(costs) < 2 * _CORRECTED_BY:
        return spearman(costs, one["seconds"])
    target, machine = (
        open_runner(application(name, _SHAPES[size][name]), False, 600),
        find_machine("host"),
    )
    simulators = simulators_for(target, machine, "default", 600)
    space = build_space(target.analysis, machine, Settings(), Habits())
    shares = buffer_shares(target.program, simulators)
    forecast = Forecast(space, [sum(shares.get(name, 0) for name in slot.names) for slot in space.slots])
    rows = [
        Candidate("", parse_plan(layouts, target.program.buffers), fitness=1 / cost, seconds=(seconds,))
        for layouts, cost, seconds in zip(one["layouts"], costs, one["seconds"])
    ]
    correlations = []
    for draw in range(_DRAWS):
        shuffled = random.Random(draw).sample(rows, len(rows))
        timed, others = shuffled[:_CORRECTED_BY], shuffled[_CORRECTED_BY:]
        means, _ = forecast.times(timed, [row.time for row in timed], 0.02, others)
        correlations.append(spearman(means, [row.time for row in others]))
    return float(np.mean(correlations))


@app.command()
def fit(published: Path | None = None, out: Path = OUT / "model") -> None:
    """Print weights for `simulate/cpu/models.py`."""
    for key, weight in zip(WEIGHTS, fitted([one for _, one in _training_sets(out, published)])):
        print(f'    "{key}": {weight:.2g},')


@app.command()
def judge(
    size: Size = Size.default,
    seed: int = _JUDGED_SEED,
    published: Path | None = None,
    out: Path = OUT / "model",
) -> None:
    """The paper's model, weights fitted on the other applications, and the shipped weights."""
    data, rows = gather(size, seed, out), []
    training = _training_sets(out, published)
    for name, one in data.items():
        alike = _PRODUCTS if name in _PRODUCTS else (name,)
        held_out = one["terms"] @ fitted([other for key, other in training if key not in alike])
        costs = (one["paper"], held_out, one["terms"] @ [*WEIGHTS.values()])
        correlations = [spearman(cost, one["seconds"]) for cost in costs]
        correlations += [_corrected(name, size, one, held_out), spearman(*one["halves"])]
        rows.append([name, *correlations, *(_regret(cost, one["seconds"]) for cost in costs[:2])])
    figures = np.array([row[1:] for row in rows])
    summary = [*figures[:, :5].mean(axis=0).tolist(), *(figures[:, 5:] <= 1.05).sum(axis=0).tolist()]
    models = ("paper", "left out", "shipped", "left out, then corrected")
    header = ["application", *models, "timings with themselves", *(f"top five, {m}" for m in models[:2])]
    print(table(header, [*rows, ["mean; count within 5%", *summary]]))


if __name__ == "__main__":
    app()
