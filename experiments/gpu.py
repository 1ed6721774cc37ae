"""On a GPU: how well fitness ranks measured speed, what the profiler counts, and how fast packing is.

The speed-ups come from `experiments.catalogue gpu`. Traces are saved with the timings, so that
`correlation` can be worked out again with no GPU.
"""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer

from experiments.gpu_kernels import fitted, left_out
from experiments.harness import OUT, application, in_turns, remembered, spearman, table
from experiments.samples import random_plans
from layoutevo import Call, catalogue, load
from layoutevo.applications import NAMES
from layoutevo.backends.gpu.runtime import elapsed
from layoutevo.backends.interface import TRACE_FILE, Runner
from layoutevo.backends.registry import open_runner
from layoutevo.cuda.library import cupy
from layoutevo.layout import Plan
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.access_patterns import habits_of
from layoutevo.pipeline.binding import from_calls
from layoutevo.pipeline.machines import machine_for
from layoutevo.pipeline.space import build_space
from layoutevo.program import Buffer, parse_plan
from layoutevo.records import decode, encode
from layoutevo.result.settings import Settings
from layoutevo.simulate.gpu.costs import WEIGHTS, Load, nanoseconds
from layoutevo.simulate.gpu.simulator import GpuSimulator
from layoutevo.trace.model import GpuRecording

app = typer.Typer()
DESIGN = (
    {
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
        "crout": "512",
        "cholesky": "768",
        "dtw": None,
    }
    | {
        f"{kind}.{name}": "6000"
        for kind in ("in_c", "in_numba")
        for name in ("stencil", "matrix_product", "reduction", "resampling", "lattice")
    }
    | {f"fitted.{name}": "6000" for name in fitted.CASES}
)
"""The applications on which the model was designed and fitted, with their shapes."""
LEFT_OUT = {f"left_out.{name}": "6000" for name in left_out.CASES}
_NOISE, _LEAST_SPREAD, _SCALE_MATTERS, _STAY_NEAR = 0.03, 0.1, 0.03, 0.002  # for the fit
COUNTERS = (
    "gpu__time_duration.sum",
    "smsp__inst_executed.sum",
    "l1tex__t_requests.sum",
    "l1tex__t_sectors.sum",
    "l1tex__data_pipe_lsu_wavefronts.sum",
    "lts__t_requests.sum",
    "lts__t_sectors.sum",
    "lts__t_sectors.max",
    "lts__t_sectors_srcunit_tex.sum",
    "dram__sectors_read.sum",
    "dram__sectors_read.max",
    "dram__sectors_write.sum",
)


def _runner(name: str) -> Runner:
    shape, (kind, _, kernel) = (DESIGN | LEFT_OUT)[name], name.partition(".")
    if not kernel:
        return open_runner(application(name, shape, "gpu"), True, 60)
    case = import_module(f"experiments.gpu_kernels.{kind}").CASES[kernel](int(shape or 0))
    return open_runner(from_calls([Call(case.kernel, (case.grid, case.block, case.args))]), True, 60)


def _measure(name: str, layouts: int, seed: int, folder: Path, compiled: Any, turn: Any) -> None:
    """Every application compiles at once, and then each has the GPU to itself."""
    try:
        runner, machine = _runner(name), machine_for("h100", "gpu")
        traces, program = runner.traces(lambda _: (0, 0), 60, folder), runner.analysis.program
        space = build_space(runner.analysis, machine, Settings(), habits_of(program, traces))
        plans, bench = random_plans(space, program, layouts, seed), Bench(runner)
        bench.sample({})
        for plan in plans:
            runner.prepare(program.steps[0], plan)
        cupy().get_default_memory_pool().free_all_blocks()
    finally:
        compiled.wait()
    with turn:
        rows = [
            {"layouts": {k: str(v) for k, v in plan.items()}, "seconds": bench.sample(plan)[0]}
            for plan in plans
        ]
        remembered(folder / "times.json", lambda: {"buffers": encode(program.buffers), "rows": rows})
        cupy().get_default_memory_pool().free_all_blocks()


def measured(folder: Path) -> tuple[GpuSimulator, list[Plan], list[float]]:
    saved = json.loads((folder / "times.json").read_text())
    buffers = decode(dict[str, Buffer], saved["buffers"])
    with np.load(folder / TRACE_FILE) as archive:
        (trace,) = GpuRecording.load(
            folder / TRACE_FILE, str(archive["identity"]), str(archive["builds"])
        ).traces
    plans = [parse_plan(row["layouts"], buffers) for row in saved["rows"]]
    return (
        GpuSimulator(trace, buffers, machine_for("h100", "gpu")),
        plans,
        [row["seconds"] for row in saved["rows"]],
    )


@app.command()
def measure(names: list[str], layouts: int = 32, seed: int = 0, out: Path = OUT / "gpu") -> None:
    """Trace applications, and time random plans. `design` and `left-out` name the two sets."""
    sets: dict[str, Any] = {"design": DESIGN, "left-out": LEFT_OUT}
    folders = {one: out / f"{one}-{seed}" for name in names for one in sets.get(name, [name])}
    folders = {name: folder for name, folder in folders.items() if not (folder / "times.json").exists()}
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(max(len(folders), 1)), context.Lock()
    workers = [
        context.Process(target=_measure, args=(n, layouts, seed, f, *shared)) for n, f in folders.items()
    ]
    for start_or_wait in ("start", "join"):
        for worker in workers:
            getattr(worker, start_or_wait)()


@app.command()
def correlation(seed: int = 0, out: Path = OUT / "gpu") -> None:
    """Rank correlation of fitness with speed, after `measure`."""
    points = {}
    for title, names in (("design", DESIGN), ("left out", LEFT_OUT)):
        rows = []
        for name in (name for name in names if (out / f"{name}-{seed}" / "times.json").exists()):
            simulator, plans, times = measured(out / f"{name}-{seed}")
            costs = [simulator.estimate(plan, 1).cost for plan in plans]
            rows.append((name, len(plans), spearman(costs, times)))
            points[name] = {
                "fitness": [float(f"{1 / c:.4g}") for c in costs],
                "seconds": [float(f"{t:.4g}") for t in times],
            }
        mean = float(np.mean([row[2] for row in rows] or np.nan))
        print(table([title, "layouts", "Spearman"], [*rows, ("mean", "", mean)]), end="\n\n")
    (out / "points.json").write_text(json.dumps(points))


@app.command()
def fit(seed: int = 0, out: Path = OUT / "gpu") -> None:
    """The weights that suit the `design` set best, after `measure`. Each application has its own scale."""
    from scipy.optimize import minimize

    machine, sets = machine_for("h100", "gpu"), []
    for name in DESIGN:
        simulator, plans, times = measured(out / f"{name}-{seed}")
        fields = zip(*(map(np.array, zip(*simulator.loads(plan))) for plan in plans))
        sets.append((Load(*map(np.array, fields)), np.log(times) + np.log(1e9)))
    start = np.log([*WEIGHTS.values()])

    def loss(logs: np.ndarray) -> float:
        weights, total = dict(zip(WEIGHTS, np.exp(logs))), 0.0
        for loads, times in sets:
            errors = np.log(nanoseconds(loads, machine, weights).sum(axis=1)) - times
            spread = np.hypot(errors - errors.mean(), _NOISE).mean() / max(times.std(), _LEAST_SPREAD)
            total += spread + _SCALE_MATTERS * abs(errors.mean())
        return total / len(sets) + _STAY_NEAR * ((logs - start) ** 2).sum()

    print({name: float(f"{value:.2g}") for name, value in zip(WEIGHTS, np.exp(minimize(loss, start).x))})


@app.command()
def counters(names: list[str], layouts: int = 16, seed: int = 0, out: Path = OUT / "gpu") -> None:
    """What Nsight Compute counts for the first plans of `measure`, as a CSV file for each application."""
    for name in names:
        path = out / f"{name}-{seed}" / "counters.csv"
        profiler = "ncu --clock-control none --cache-control none --profile-from-start off --csv"
        profiler += f" --page raw --metrics {','.join(COUNTERS)}"
        launches = [sys.executable, "-m", "experiments.gpu", "launch", name, str(layouts), str(path.parent)]
        subprocess.run(
            [*profiler.split(), "--print-units", "base", "--log-file", path, *launches], check=True
        )
        print(name, pd.read_csv(path, comment="=")[[*COUNTERS]].tail(2).T, sep="\n")


@app.command(hidden=True)
def launch(name: str, layouts: int, folder: Path) -> None:
    runner = _runner(name)
    for plan in measured(folder)[1][:layouts]:
        trial = runner.prepare(runner.analysis.program.steps[0], plan)
        cupy().cuda.runtime.profilerStart()
        trial.call()
        cupy().cuda.runtime.profilerStop()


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
