"""How well fitness ranks measured speed on this machine, and where the default model's weights come from."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.optimize import least_squares

from experiments.harness import OUT, application, remembered, spearman, table
from experiments.samples import timed_plans
from layoutevo.api.targets import CpuTarget
from layoutevo.application import parse_plan
from layoutevo.machine import Machine, find_machine
from layoutevo.simulate.cpu import CpuSimulator
from layoutevo.simulate.models import WEIGHTS

app = typer.Typer()
# Beyond L2, and quick enough to time 40 layouts five times each.
SHAPES = {
    **dict.fromkeys(("mm-ijk", "mmt-ijk", "mm-ikj", "mmt-ikj", "crout"), "512"),
    **{"cholesky": "768", "jacobi2d": "4096", "himeno": "128", "transpose": "4096", "adi": "3000"},
    **{"rotate": "3000", "raymarch": "256", "lorentz": "160", "deposit": "200"},
}
_PULL_TO_PRIOR = 1.0  # timings are noisy, and a freer fit predicts left-out applications no better


def _simulate(name: str, machine: Machine, timed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    target = CpuTarget(application(name, SHAPES[name]), False, 600)
    (ours,), arrays = target.simulators(machine, "default", 600), target.application.arrays
    paper = CpuSimulator(ours.trace, arrays, machine, "paper")
    plans = [parse_plan(row["layouts"], arrays) for row in timed]
    return [{"terms": ours.terms(plan, 1), "paper": paper.estimate(plan, 1).cost} for plan in plans]


def _time(name: str, machine: Machine, seed: int) -> object:
    return timed_plans(CpuTarget(application(name, SHAPES[name]), True, 600), machine, 40, seed, 5)


def gather(seed: int, out: Path) -> dict[str, dict[str, np.ndarray]]:
    """For each application: the model's terms, the paper's cost, and the best of five timings."""
    machine, data = find_machine("host"), {}
    for name in SHAPES:
        timed = remembered(out / f"{name}-{seed}.json", partial(_time, name, machine, seed))
        simulated = remembered(out / f"{name}-{seed}-terms.json", partial(_simulate, name, machine, timed))
        data[name] = {
            "terms": np.array([[row["terms"][key] for key in WEIGHTS] for row in simulated]),
            "paper": np.array([row["paper"] for row in simulated]),
            "seconds": np.array([min(row["seconds"]) for row in timed]),
            "halves": np.array([[min(row["seconds"][n::2]) for row in timed] for n in range(2)]),
        }
    return data


def fitted(data: list[dict[str, np.ndarray]]) -> np.ndarray:
    """Weights that predict log time. Each application has a scale and an amount of arithmetic of its own."""
    count = len(WEIGHTS) - 1
    prior = np.log([0.3 if key in ("operation", "scattered") else 0.1 for key in [*WEIGHTS][1:]])

    def residuals(values: np.ndarray) -> np.ndarray:
        errors = [
            np.log(np.exp(base) + one["terms"][:, 1:] @ np.exp(values[:count])) - np.log(one["seconds"])
            for one, base in zip(data, values[count:])
        ]
        centred = [(e - e.mean()) / (np.log(one["seconds"]).std() + 0.1) for e, one in zip(errors, data)]
        return np.concatenate([*centred, _PULL_TO_PRIOR * (values[:count] - prior), values[count:]])

    solution = least_squares(residuals, np.concatenate([prior, np.zeros(len(data))]), loss="soft_l1").x
    return np.concatenate([[1], np.exp(solution[:count])])


def _regret(costs: np.ndarray, seconds: np.ndarray) -> float:
    """The best of the model's top five, against the fastest of all."""
    return float(seconds[np.argsort(costs)[:5]].min() / seconds.min())


@app.command()
def fit(seed: int = 0, out: Path = OUT / "model") -> None:
    """Print weights for `simulate/models.py`."""
    for key, weight in zip(WEIGHTS, fitted([*gather(seed, out).values()])):
        print(f'    "{key}": {weight:.2g},')


@app.command()
def judge(seed: int = 1, out: Path = OUT / "model") -> None:
    """The paper's model, the shipped weights, and weights fitted without that application."""
    data, training, rows = gather(seed, out), gather(0, out), []
    for name, one in data.items():
        held_out = one["terms"] @ fitted([other for key, other in training.items() if key != name])
        costs = (one["paper"], one["terms"] @ [*WEIGHTS.values()], held_out)
        correlations = [spearman(cost, one["seconds"]) for cost in costs] + [spearman(*one["halves"])]
        rows.append([name, *correlations, *(_regret(cost, one["seconds"]) for cost in costs)])
    figures = np.array([row[1:] for row in rows])
    summary = [*figures[:, :4].mean(axis=0).tolist(), *(figures[:, 4:] <= 1.05).sum(axis=0).tolist()]
    models = ("paper", "default", "left out")
    header = ["application", *models, "timings with themselves", *(f"top five, {model}" for model in models)]
    print(table(header, [*rows, ["mean; count within 5%", *summary]]))


if __name__ == "__main__":
    app()
