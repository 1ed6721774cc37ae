"""How well fitness ranks measured speed on this machine, and where the default model's weights come from."""

from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.optimize import minimize
from scipy.stats import iqr, rankdata

from experiments.harness import OUT, application, model_digest, remembered, spearman, table
from experiments.samples import steady, timed_plans
from layoutevo.backends.registry import open_runner
from layoutevo.fitness.cpu import DefaultSimulator
from layoutevo.fitness.models import WEIGHTS
from layoutevo.fitness.paper import PaperSimulator
from layoutevo.fitness.simulators import simulators_for
from layoutevo.fitness.workers import cores
from layoutevo.layout import Plan
from layoutevo.machine import find_machine
from layoutevo.machine.host import detect_cpu
from layoutevo.program import parse_plan

app = typer.Typer()
# The weights are fitted at half the default extents, and at sizes that are not powers of two. They are
# judged at the default sizes, on other plans. Sixteen rows of a product stand for all of it, so its
# half size is its default too, and the products are left out together.
_PRODUCTS = ("mm-ijk", "mmt-ijk", "mm-ikj", "mmt-ikj")
_SHAPES = {
    **dict.fromkeys(_PRODUCTS, ("16x1024x1024", "16x900x900", "16x1024x1024")),
    "crout": ("512", "450", None),
    "cholesky": ("512", "600", None),
    "jacobi2d": ("2048", "1500", None),
    "himeno": ("128x64x64", "100x75x75", None),
    **dict.fromkeys(("transpose", "adi", "rotate"), ("2048", "1500", None)),
    "raymarch": ("128", "100", None),
    "lorentz": ("100x100x150", "80", None),
    "deposit": ("128", "120", None),
    "lbm": ("512x512x9", "450x450x9", None),
    "dtw": ("3x1024x1024", "3x700x1100", None),
    "nbody": ("2048", "1500", None),
    "push": ("64", "75", None),
    "align": ("2048", "1500", None),
}
Size = StrEnum("Size", ["half", "ragged", "default"])
_TRAINING = {Size.half: 2, Size.ragged: 3}  # the seeds of their plans
_PLANS, _ROUNDS = 30, 8
_TERMS = ("terms", "uncalibrated")
# Ranks fix only the ratios of the weights. These give the scale: a core does four operations a cycle.
_FIXED = {"access": 1.0, "operation": 0.25}
_PRIOR, _PULL_TO_PRIOR = 0.3, 0.002  # for terms that random plans say little about
_SOFTNESS = 0.12  # of the costs' interquartile range: the gap at which two plans begin to count as ordered


def _simulate(name: str, shape: str | None, timed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    target, machine = open_runner(application(name, shape), False, 600), find_machine("host")
    (ours,), arrays = simulators_for(target, machine, "default", 600), target.program.buffers
    paper = PaperSimulator(ours.trace, arrays, machine)
    plain = DefaultSimulator(ours.trace, arrays, detect_cpu())

    def row(plan: Plan) -> dict[str, Any]:
        terms = {key: simulator.terms(plan, 1) for key, simulator in zip(_TERMS, (ours, plain))}
        return terms | {"paper": paper.estimate(plan, 1).cost}

    with ThreadPoolExecutor(cores()) as pool:
        return [*pool.map(row, [parse_plan(one["layouts"], arrays) for one in timed])]


def _time(name: str, shape: str | None, seed: int) -> object:
    return timed_plans(
        open_runner(application(name, shape), True, 600), find_machine("host"), _PLANS, seed, _ROUNDS
    )


def gather(size: Size, seed: int, out: Path) -> dict[str, dict[str, np.ndarray]]:
    """For each application: the model's terms, the paper's cost, and the times, whole and by halves."""
    shapes, data = {name: row[[*Size].index(size)] for name, row in _SHAPES.items()}, {}
    timings = {
        name: remembered(out / f"{name}-{size}-{seed}.json", partial(_time, name, shape, seed))
        for name, shape in shapes.items()
    }
    for name, timed in timings.items():
        path = out / f"{name}-{size}-{seed}-{model_digest()}.json"
        simulated = remembered(path, partial(_simulate, name, shapes[name], timed))
        seconds, turns = (np.array([row[key] for row in timed]) for key in ("seconds", "turns"))
        data[name] = {
            **{key: np.array([[row[key][term] for term in WEIGHTS] for row in simulated]) for key in _TERMS},
            "paper": np.array([row["paper"] for row in simulated]),
            "seconds": steady(seconds, turns),
            "halves": np.array([*map(steady, np.array_split(seconds, 2, 1), np.array_split(turns, 2, 1))]),
        }
    return data


def _training(out: Path) -> list[tuple[str, dict[str, np.ndarray]]]:
    return [item for size, seed in _TRAINING.items() for item in gather(size, seed, out).items()]


def fitted(data: list[dict[str, np.ndarray]]) -> np.ndarray:
    """The weights with the highest mean of a smooth form of Spearman's correlation."""
    terms = np.array([one["terms"] for one in data])
    ranks = np.array([rankdata(one["seconds"]) for one in data])
    gaps = ranks[:, :, None] - ranks[:, None]
    free = np.array([key not in _FIXED for key in WEIGHTS])

    def weights(logs: np.ndarray) -> np.ndarray:
        values = np.array([_FIXED.get(key, _PRIOR) for key in WEIGHTS])
        values[free] *= np.exp(logs)
        return values

    def loss(logs: np.ndarray) -> float:
        costs = terms @ weights(logs)
        costs /= _SOFTNESS * iqr(costs, axis=1, keepdims=True)
        apart = costs[:, :, None] - costs[:, None]
        agreement = (gaps * apart / np.hypot(1, apart)).sum() / abs(gaps).sum()
        return _PULL_TO_PRIOR * (logs**2).sum() - agreement

    return weights(minimize(loss, np.zeros(free.sum()), method="L-BFGS-B", options={"eps": 1e-4}).x)


def _regret(costs: np.ndarray, seconds: np.ndarray) -> float:
    """The best of the model's top five, against the fastest of all."""
    return float(seconds[np.argsort(costs)[:5]].min() / seconds.min())


@app.command()
def fit(out: Path = OUT / "model") -> None:
    """Print weights for `simulate/models.py`."""
    for key, weight in zip(WEIGHTS, fitted([one for _, one in _training(out)])):
        print(f'    "{key}": {weight:.2g},')


@app.command()
def judge(size: Size = Size.default, seed: int = 4, out: Path = OUT / "model") -> None:
    """The paper's model, weights fitted without that application, and the shipped weights."""
    data, training, rows = gather(size, seed, out), _training(out), []
    for name, one in data.items():
        alike = _PRODUCTS if name in _PRODUCTS else (name,)
        held_out = one["terms"] @ fitted([other for key, other in training if key not in alike])
        costs = (one["paper"], held_out, *(one[key] @ [*WEIGHTS.values()] for key in _TERMS))
        correlations = [spearman(cost, one["seconds"]) for cost in costs] + [spearman(*one["halves"])]
        rows.append([name, *correlations, *(_regret(cost, one["seconds"]) for cost in costs[:2])])
    figures = np.array([row[1:] for row in rows])
    summary = [*figures[:, :5].mean(axis=0).tolist(), *(figures[:, 5:] <= 1.05).sum(axis=0).tolist()]
    models = ("paper", "left out", "shipped", "uncalibrated")
    header = ["application", *models, "timings with themselves", *(f"top five, {m}" for m in models[:2])]
    print(table(header, [*rows, ["mean; count within 5%", *summary]]))


if __name__ == "__main__":
    app()
