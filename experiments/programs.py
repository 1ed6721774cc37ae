"""Whole programs and long runs: opposed kernels, false alarms, killed runs, and a cluster."""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import typer
from numba import njit

import layoutevo as le
from experiments.harness import table
from layoutevo.report.wording import duration

app = typer.Typer()


@njit
def row_sweep(A: np.ndarray) -> None:
    for i in range(A.shape[0]):
        for j in range(1, A.shape[1]):
            A[i, j] += A[i, j - 1]


@njit
def column_sweep(A: np.ndarray) -> None:
    for j in range(A.shape[1]):
        for i in range(1, A.shape[0]):
            A[i, j] += A[i - 1, j]


@njit
def scale_rows(A: np.ndarray, B: np.ndarray) -> None:
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            B[i, j] = 2 * A[i, j]


@app.command()
def sweeps() -> None:
    """Two kernels that pull opposite ways, under three weightings."""
    A, rows = np.ones((2048, 2048), np.float32), []
    for weights in ((1, 1), (200, 1), (1, 200)):
        result = le.evolve(
            [le.Call(k, (A,), weight=w) for k, w in zip((row_sweep, column_sweep), weights)], budget=20
        )
        assert result.proof
        times = [
            duration(float(np.median(k.winner if result.verdict == "switch" else k.given)))
            for k in result.proof.kernels
        ]
        rows.append(
            (
                f"{weights[0]}:{weights[1]}",
                f"`{result.layouts['A']}`",
                *times,
                result.speedup,
                len(result.front),
            )
        )
    given = (
        [duration(float(np.median(kernel.given))) for kernel in result.proof.kernels] if result.proof else []
    )
    print(
        table(
            ["weights", "layout", "row sweep", "column sweep", "weighted speed-up", "on the front"],
            [("as given", "`C`", *given, "", ""), *rows],
        )
    )


@app.command()
def keep(runs: int = 10) -> None:
    """A kernel that streams along rows has nothing to gain."""
    A = np.ones((2048, 2048), np.float32)
    verdicts = [le.evolve(scale_rows, (A, A.copy()), budget=10, seed=seed).verdict for seed in range(runs)]
    print(f"{verdicts.count('keep')} of {runs} runs gave keep")


def killed_and_resumed(folder: Path, trials: int, seed: int = 0) -> list[bool]:
    """For each trial, whether a run that was killed at a random moment ended as the unbroken run did."""
    program = [sys.executable, "-m", "layoutevo", "evolve", "--json"]
    options = ["mm-ijk", "--shape", "96", "--machine", "zen3", "--generations", "6"]

    def outcome(*arguments: Any) -> Any:
        document = json.loads(subprocess.run([*program, *arguments], capture_output=True, check=True).stdout)
        return document | {"folder": (Path(document["folder"]) / "ranking.csv").read_text()}

    expected, rng, agreed = outcome(*options, "--out", folder / "unbroken"), random.Random(seed), []
    size = (folder / "unbroken" / "scores.jsonl").stat().st_size
    for trial in range(trials):
        run, goal = folder / str(trial), rng.uniform(-0.1, 1) * size
        with subprocess.Popen(
            [*program, *options, "--out", run], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            while process.poll() is None and not (
                (run / "run.json").exists()
                and sum(path.stat().st_size for path in run.glob("scores.jsonl")) >= goal
            ):
                time.sleep(0.003)
            process.kill()
            process.communicate()
        agreed.append(outcome("--resume", run) == expected)
    return agreed


@app.command()
def kills(trials: int = 20) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(
            f"{sum(killed_and_resumed(Path(folder), trials))} of {trials} killed runs ended on the "
            "unbroken run's result"
        )


@contextmanager
def loopback_cluster(workers: int) -> Iterator[Any]:
    """A client of worker processes that listen on this machine only."""
    from distributed import Client, LocalCluster

    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=workers, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        yield client


@app.command()
def cluster() -> None:
    """The same search on one worker and on two. The serial share is the time when no task is running."""
    from distributed import get_task_stream

    rows = []
    for workers in (1, 2):
        with loopback_cluster(workers) as client:
            le.evolve("mm-ijk", shape=64, machine="zen3", generations=0, executor=client)
            with get_task_stream(client) as stream:
                result = le.evolve("crout", machine="zen3", generations=20, executor=client)
        spans = [s for task in stream.data for s in task["startstops"] if s["action"] == "compute"]
        busy, span = (
            sum(s["stop"] - s["start"] for s in spans),
            max(s["stop"] for s in spans) - min(s["start"] for s in spans),
        )
        rows.append((workers, result.seconds, span, busy))
    print(table(["workers", "whole run (s)", "search (s)", "simulation, summed (s)"], rows))
    print(
        f"\nEfficiency on two workers: {rows[0][2] / rows[1][2] / 2:.0%} of the search, "
        f"{rows[0][1] / rows[1][1] / 2:.0%} of the whole run"
    )
    print(
        f"Serial share: {1 - rows[0][3] / rows[0][2]:.0%} of the search, "
        f"{1 - rows[0][3] / rows[0][1]:.0%} of the whole run"
    )


if __name__ == "__main__":
    app()
