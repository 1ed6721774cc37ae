"""How soon a verdict comes, how much it misses, and whether it holds under load and within its budget.

    PYTHONPATH=FOLDER python -m experiments.verdicts wait|repeat|regret|load|overrun

FOLDER has the packages of `experiments.outside`. Each run is a command of its own, so its start counts.
`--only first` and `--only second` name all the outside kernels of a draw.
"""

import inspect
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import typer

import layoutevo as le
from experiments.catalogue import against_baselines
from experiments.harness import OUT, command, in_turns, remembered, seconds, table
from experiments.outside.draws import KERNELS, by_draw, expanded
from experiments.outside.measuring import Trial, agreement, copies
from layoutevo.applications import NAMES
from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.measure.bench import Bench
from layoutevo.packed.clones import Clones, full_arguments
from layoutevo.pipeline.sources import load_program
from layoutevo.program import Origin

app = typer.Typer()
_FOLDER = OUT / "verdicts"
_OUTSIDE = """
import numpy as np
from experiments.outside.draws import KERNELS

call = KERNELS[{name!r}](np.random.default_rng(0))
kernel = call.kernel


def inputs():
    return call.args
"""
_GAINING = """
import numpy as np
from numba import njit


@njit
def kernel(A, turns):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] = 0.5 * A[i, j] + 1
    x = A[0, 0]
    for _ in range(turns):  # work that no layout changes
        x = 0.5 * x + 1
    return x


def inputs():
    return np.ones((1500, 1500)), {turns}
"""
_GAIN = 1.3
_REPEATS = 15
_BASELINES = ("axis order", "padded", "Morton")
# It copies between two large arrays, for a second or two at a time.
_LOAD = """
import random, time
import numpy as np
a, b = np.ones(1 << 25), np.ones(1 << 25)
while True:
    end = time.monotonic() + random.uniform(0.3, 2)
    while time.monotonic() < end:
        a[:] = b
    time.sleep(random.uniform(0.3, 2))
"""


def _words(name: str, out: Path) -> list[str]:
    """What names a built-in or an outside kernel on the command line."""
    if name not in KERNELS:
        return name.split()
    path = out / f"outside_{name.replace('-', '_')}.py"
    out.mkdir(parents=True, exist_ok=True)
    path.write_text(_OUTSIDE.format(name=name))
    return [f"{path}:kernel"]


def _run(name: str, label: str, out: Path, *options: Any) -> tuple[le.Result, float]:
    """The result and the wall time, which are kept."""
    stem = out / f"{Path(name.split()[0]).stem}.{label}"

    def run() -> float:
        if name in KERNELS and label == "default":  # only a plain call fills its package's cache
            plain_call = f"{_OUTSIDE.format(name=name)}\nkernel(*inputs())"
            subprocess.run([sys.executable, "-c", plain_call], check=True)
        with tempfile.TemporaryDirectory() as folder:
            taken = command("evolve", *_words(name, out), *options, "--out", folder)["seconds"]
            le.load(folder).save(f"{stem}.json")
        return taken

    taken = remembered(Path(f"{stem}.seconds"), run)
    return le.load(f"{stem}.json"), taken


@app.command()
def wait(only: list[str] | None = None, out: Path = _FOLDER) -> None:
    """The time to a verdict with default options."""
    runs = {name: _run(name, "default", out) for name in expanded(only or (*NAMES, *KERNELS))}
    for heading, names in _groups(runs).items():
        rows = [_waiting_row(name, *runs[name]) for name in names]
        print(table(["kernel", *_BASELINES, "ours", "patch", "lines", "seconds", "plans", "causes"], rows))
        print(_waits(heading, [runs[name][1] for name in names]), end="\n\n")
    print(_waits("all", [taken for _, taken in runs.values()]))


def _groups(names: Collection[str]) -> dict[str, list[str]]:
    built_in = [name for name in names if name not in KERNELS]
    return ({"built-in": built_in} if built_in else {}) | by_draw(names)


def _waiting_row(name: str, result: le.Result, taken: float) -> tuple[Any, ...]:
    baselines = [against_baselines(result).get(label, "") for label in _BASELINES]
    ours = f"**{result.speedup:.2f}**" if result.verdict == "switch" else result.verdict
    edit, causes = result.offered_edit, ", ".join(one.kind for one in result.causes)
    lines = sum(line[:1] == "+" != line[1:2] for line in edit.text.splitlines()) if edit else ""
    patch = edit.speedup.value if edit and edit.speedup else ""
    return name, *baselines, ours, patch, lines, f"{taken:.0f}", result.evaluations, causes


def _waits(heading: str, times: list[float]) -> str:
    return f"{heading}: median {median(times):.1f} s, longest {max(times):.1f} s"


def _repeated(name: str, result: le.Result) -> tuple[float, str]:
    """The gain, and how the outputs agree. Each call gets fresh inputs, since a kernel may use its own up."""
    call = KERNELS[name](np.random.default_rng(0))
    fast = result.wrap(call.kernel)
    answer = agreement(
        Trial(call.kernel, copies(call.args), call.args).outputs(),
        Trial(fast, result.pack(*copies(call.args)), call.args).outputs(),
    )

    def timing(is_tuned: bool) -> float:
        """Both make the same copies, since those decide which of a kernel's own arrays get fresh pages."""
        plain, packed = fresh(), result.pack(*fresh())
        return seconds(partial(fast, *packed) if is_tuned else partial(call.kernel, *plain))

    def fresh() -> Any:
        return copy_arguments({"all": call.args})["all"]

    times = in_turns({"given": partial(timing, False), "tuned": partial(timing, True)}, _REPEATS)
    return times["given"] / times["tuned"], answer


@app.command()
def repeat(only: list[str] | None = None, out: Path = _FOLDER) -> None:
    """The gains that `wait` claims for outside kernels, against plain calls in this process.

    Any verdict but `switch` counts as 1. A changed answer makes the command fail.
    """
    names, changed = expanded(only or KERNELS), []
    if unknown := [name for name in names if name not in KERNELS]:
        raise typer.BadParameter(f"{unknown[0]} is no outside kernel. Use one of: {', '.join(KERNELS)}.")
    for heading, group in by_draw(names).items():
        rows, gains = [], []
        for name in group:
            result = _run(name, "default", out)[0]
            is_switch = result.verdict == "switch"
            gain, answer = _repeated(name, result) if is_switch else (1.0, "")
            rows.append((name, result.speedup if is_switch else result.verdict, gain, answer))
            gains.append(gain)
            changed += [name] * (answer == "different")
        print(table(["kernel", "claimed", "repeated", "answer"], rows))
        print(f"{heading}: geometric mean {geometric_mean(gains):.2f} over {len(gains)} kernels", end="\n\n")
    if changed:
        sys.exit(f"Changed answers: {', '.join(changed)}.")


def _shortfall(name: str, out: Path, quick: le.Result, long: le.Result) -> float:
    """The time of the quick run's recommendation against the long one's, on fresh timings in turns."""
    results = {"quick": quick, "long": long}
    if quick.recommended.key == long.recommended.key:
        return 1.0
    program, timers = load_program(Origin(tuple(_words(name, out))), None), {}

    def sample(bench: Bench, row: Candidate) -> float:
        return bench.sample(bench.program.changes(row.plan), row.rewrites)[0]

    for label, result in results.items():  # each may have given flat buffers other axes
        bench = Bench(open_runner(program, True, 600, axes=result.axes if result.axes else None))
        given, timers[label] = bench.sample({})[0], partial(sample, bench, result.recommended)
    times = in_turns(timers, 5 if given > 1 else 11)
    return times["quick"] / times["long"]


def _earlier_run(name: str, out: Path, release: Path) -> le.Result | None:
    """None if that release does not have the application, or cannot tune the kernel."""
    folder = (out / f"{name}.earlier").resolve()
    if not folder.exists():
        words = [sys.executable, "-P", "-m", "layoutevo", "evolve", *_words(name, out), "--out", str(folder)]
        paths = os.pathsep.join([str(release), os.getenv("PYTHONPATH", ""), os.getcwd()])
        subprocess.run(words, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
        folder.mkdir(exist_ok=True)
    return le.load(folder) if (folder / "result.json").exists() else None


@app.command()
def regret(only: list[str] | None = None, out: Path = _FOLDER, release: Path | None = None) -> None:
    """The default run's recommendation against that of a thorough run with ten times its time.

    `release` is a folder with an earlier release's package, whose recommendation counts too.
    """
    rows = []
    for name in expanded(only or (*NAMES, *KERNELS)):
        quick, taken = _run(name, "default", out)
        long, _ = _run(name, "thorough", out, "--thorough", "--budget", round(10 * taken), "--seed", 1)
        ratios = [remembered(out / f"{name}.shortfall", partial(_shortfall, name, out, quick, long))]
        earlier = release and _earlier_run(name, out, release)
        if earlier and earlier.verdict == "switch":
            ratios.append(
                remembered(out / f"{name}.earlier.shortfall", partial(_shortfall, name, out, quick, earlier))
            )
        rows.append((name, quick.speedup, long.speedup, earlier.speedup if earlier else "", max(ratios)))
    print(table(["kernel", "default", "ten times the time", "earlier release", "time / the best"], rows))
    worst = np.array([row[-1] for row in rows])
    print(f"{(worst <= 1.05).sum()} of {len(rows)} within 5%, worst {worst.max():.2f}")


@contextmanager
def _switching_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _LOAD]) as process:
        try:
            yield
        finally:
            process.kill()


def _turns_for_the_gain(path: Path) -> int:
    """How much other work brings the gain of F order down to `_GAIN` on this machine."""
    path.write_text(_GAINING.format(turns=0))
    members, million = runpy.run_path(str(path)), 1_000_000
    A = members["inputs"]()[0]
    calls = {"rows": (A, 0), "columns": (np.asfortranarray(A), 0), "work": (A[:1, :1].copy(), million)}
    rows, columns, work = in_turns(
        {key: partial(seconds, partial(members["kernel"], *calls[key])) for key in calls}
    ).values()
    return round(million * (rows - _GAIN * columns) / (_GAIN - 1) / work)


@app.command()
def load(idle: str = "mmt-ijk --shape 256 --keep-loops", runs: int = 20, out: Path = _FOLDER) -> None:
    """Runs of a kernel that gains 1.3×, and of one that gains nothing, beside a load that comes and goes."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / "gaining.py"
    path.write_text(_GAINING.format(turns=remembered(out / "turns", partial(_turns_for_the_gain, path))))
    gaining = f"{path}:kernel"
    rows = []
    for name in (gaining, idle):
        quiet, _ = _run(name, "quiet", out)
        with _switching_load():
            results = [_run(name, f"loaded-{seed}", out, "--seed", seed) for seed in range(runs)]
        gains = [result.speedup or 1 for result, _ in results if result.verdict == "switch"]
        spread = f"{min(gains):.2f} to {max(gains):.2f}" if gains else ""
        rows.append(
            (Path(name).stem, quiet.speedup, f"{len(gains)} of {runs}", spread, median(t for _, t in results))
        )
    print(table(["kernel", "with no load", "switch", "claimed", "median seconds"], rows))


def _compile_seconds(name: str) -> float:
    call = KERNELS[name](np.random.default_rng(0))
    return seconds(
        partial(
            Clones(call.kernel).compile,
            full_arguments(
                call.kernel, dict(zip(inspect.signature(call.kernel.py_func).parameters, call.args))
            ),
        )
    )


@app.command()
def overrun(names: list[str], budget: int = 15, out: Path = _FOLDER) -> None:
    """Thorough runs of outside kernels, against their budget and one compilation of the plain kernel."""
    rows = []
    for name in names:
        result, taken = _run(name, f"budget-{budget}", out, "--budget", budget, "--thorough")
        compiling = remembered(out / f"{name}.compiling", partial(_compile_seconds, name))
        rows.append((name, result.verdict, taken, compiling, (taken - compiling) / budget))
    print(table(["kernel", "verdict", "seconds", "one compilation", "the rest / the budget"], rows))


if __name__ == "__main__":
    app()
