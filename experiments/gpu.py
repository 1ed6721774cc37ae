"""On a GPU: how well fitness ranks measured speed, and how fast packing is.

The speed-ups come from `experiments.catalogue gpu`. Traces are saved with the timings, so that
`correlation` can be worked out again with no GPU.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import typer

from experiments.harness import OUT, application, in_turns, remembered, spearman, table
from experiments.samples import timed_plans
from layoutevo import catalogue, load
from layoutevo.applications import NAMES
from layoutevo.backends.gpu.runtime import elapsed
from layoutevo.backends.interface import TRACE_FILE
from layoutevo.backends.registry import open_runner
from layoutevo.device.library import cupy
from layoutevo.fitness.simulators import simulators_for
from layoutevo.fitness.workers import Workers
from layoutevo.machine import Machine
from layoutevo.program import parse_plan
from layoutevo.run.machines import machine_for

app = typer.Typer()
SHAPES = {
    "mmt-ijk": "2048",
    "mm-ijk": "2048",
    "jacobi2d": "8192",
    "transpose": "8192",
    "rotate": "8192",
    "raymarch": "512",
    "himeno": "192",
    "lorentz": None,
    "deposit": "384",
    "adi": "4096",
    "lbm": "2048x2048x9",
    "push": "256",
    "align": "6000",
}


def _measure(name: str, machine: Machine, layouts: int, seed: int, folder: Path) -> object:
    target = open_runner(application(name, SHAPES[name], "gpu"), True, 60)
    simulators_for(target, machine, "default", 60, folder)
    return timed_plans(target, machine, layouts, seed, 2)


@app.command()
def correlation(layouts: int = 32, seed: int = 0, out: Path = OUT / "gpu") -> None:
    """Rank correlation of fitness with measured speed, on random layouts."""
    machine, rows, points = machine_for("h100", "gpu"), [], {}
    for name, shape in SHAPES.items():
        folder = out / f"{name}-{seed}"
        timed = remembered(folder / "times.json", partial(_measure, name, machine, layouts, seed, folder))
        target = open_runner(application(name, shape, "gpu"), False, 60, folder / TRACE_FILE)
        (simulator,), arrays = simulators_for(target, machine, "default", 60), target.program.buffers
        plans = [parse_plan(row["layouts"], arrays) for row in timed]
        with Workers([simulator]) as workers:
            estimates = [one[0] for _, one in sorted(workers.estimates(plans, 1))]
        costs, times = (
            [estimate.cost for estimate in estimates],
            [min(row["seconds"]) for row in timed],
        )
        rows.append((name, len(plans), spearman(costs, times)))
        points[name] = {
            "fitness": [float(f"{1 / c:.4g}") for c in costs],
            "seconds": [float(f"{t:.4g}") for t in times],
        }
    (out / "points.json").unlink(missing_ok=True)
    remembered(out / "points.json", lambda: points)
    print(
        table(
            ["application", "layouts", "Spearman"],
            [*rows, ("mean", "", float(np.mean([row[2] for row in rows])))],
        )
    )


def _ten_times(work: Callable[[], object]) -> None:
    """In a row, so that the device's time is measured and not Python's."""
    for _ in range(10):
        work()


@app.command()
def packing(label: str = "h100") -> None:
    """Pack and unpack against a device copy, for the largest array that each winner lays out alone."""
    cp, rows = cupy(), []
    for name in [name for name in NAMES if f"{name}/{label}" in catalogue()]:
        result = load(f"{name}/{label}")
        if plan := {array: one for array, one in result.recommended.plan.items() if not one.groups}:
            layout = max(plan.values(), key=lambda layout: layout.size)
            array = cp.ones(layout.shape, np.float32)
            spare = cp.empty_like(array)
            work = {
                "copy": partial(spare.data.copy_from_device_async, array.data, array.nbytes),
                "pack": partial(layout.pack, array),
                "unpack": layout.pack(array).unpack,
            }
            times = in_turns({key: partial(elapsed, partial(_ten_times, f)) for key, f in work.items()})
            rows.append(
                (
                    name,
                    f"`{layout}`",
                    array.nbytes >> 20,
                    times["copy"] / times["pack"],
                    times["copy"] / times["unpack"],
                )
            )
    print(table(["application", "layout", "MiB", "pack / copy rate", "unpack / copy rate"], rows))


if __name__ == "__main__":
    app()
