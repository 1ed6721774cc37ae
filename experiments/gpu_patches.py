"""The patch for each built-in that switches on a GPU: its length, its answer, and the gain that it keeps.

The plans come from the catalogue, so nothing is searched. Each patch is applied with `patch` to a copy of the
application, and is used by the lines that its hand-over prints. The patches are saved under `--out`.
"""

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import layoutevo as le
from experiments.harness import OUT, application, in_turns, table
from layoutevo.applications import NAMES
from layoutevo.backends.gpu import runtime
from layoutevo.backends.interface import Handover, Trial
from layoutevo.backends.registry import open_runner
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.check import identical
from layoutevo.packed.gpu.plain import downloaded
from layoutevo.program import Launch, Step

_LIMIT = 60  # seconds for one call
_AS_GOOD = 1.05  # timings cannot tell an edit from its plan within this factor


def patch_of(handover: Handover) -> bytes:
    return unified_diff(handover.edit.files, next(iter(handover.edit.files)).parent)


def patched(handover: Handover, folder: Path) -> dict[str, Any]:
    """The globals of the Python file, once `patch` has changed a copy of it in the folder."""
    for path in handover.edit.files:
        (folder / path.name).write_bytes(path.read_bytes())
    subprocess.run(["patch", "-s", "-p1", "--binary"], input=patch_of(handover), cwd=folder, check=True)
    (name,) = [path.name for path in handover.edit.files if path.suffix == ".py"]
    spec = importlib.util.spec_from_file_location("patched", folder / name)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return vars(module)


def by_its_usage(
    usage: Sequence[str], scope: dict[str, Any], launches: Sequence[Launch]
) -> tuple[Callable[[], None], Callable[[], None]]:
    """Runs the lines that pack. Gives what launches and what unpacks. `scope` has the arguments by name."""
    calls = [line for line in usage if "grid" in line]
    exec("\n".join(usage[: usage.index(calls[0])]), scope)
    by_kernel = dict(zip(dict.fromkeys(one.name for one in launches), calls))
    codes = {name: compile(line, "usage", "exec") for name, line in by_kernel.items()}
    values = [
        {"grid": one.grid, "block": one.block, "grid_for": one.grid_for, **one.values} for one in launches
    ]

    def launch() -> None:
        for one, own in zip(launches, values):
            exec(codes[one.name], scope, own)

    return launch, lambda: exec("\n".join(usage[usage.index(calls[-1]) + 1 :]), scope)


def measure(name: str, machine: str, out: Path) -> list[Any]:
    """As `evolve` does, it goes on to the next way of writing a plan until one has reached the gain."""
    result = le.load(Path("chromosomes", f"{name}.{machine}.json"))
    if result.verdict != "switch" or not result.speedup:
        return [name, result.verdict]
    runner = open_runner(application(name, device="gpu"), True, _LIMIT)
    (step,), plan = runner.analysis.program.steps, result.recommended.plan
    tuned, tried = runner.rewritten(result.rewrites).prepare(step, plan), []
    try:
        for way, handover in enumerate(runner.rewritten(result.rewrites).handovers(plan), 1):
            given = runner.prepare(step, {})
            answer, edited = _checked(runner, step, handover, given)
            times = in_turns({"given": given.call, "tuned": tuned.call, "edited": edited}, rounds=3)
            tried.append((times["given"] / times["edited"], way, answer, patch_of(handover)))
            if times["edited"] < _AS_GOOD * times["tuned"]:
                break
    except NoEdit as error:
        return [name, str(error)]
    gain, way, answer, patch = max(tried)
    (out / f"{name}.patch").write_bytes(patch)
    again = times["given"] / times["tuned"]
    return [name, answer, way, patch.count(b"\n"), result.speedup, again, gain, gain / result.speedup]


def _checked(runner: Any, step: Step, handover: Handover, given: Trial) -> tuple[str, Callable[[], float]]:
    """How the patched application's answer compares with that of a fresh trial, and what times it."""
    given.call()
    if not re.search(
        "_packed|_fast", " ".join(handover.usage)
    ):  # only the block changes, in the user's own launch
        trial = handover.trial(step)
        edited, arrays = trial.call, trial.arguments
        edited()
    else:
        with tempfile.TemporaryDirectory() as folder:
            arrays = patched(handover, Path(folder)) | runner.arguments(step, {})
        launch, unpack = by_its_usage(handover.usage, arrays, step.kernel.launches)
        launch()
        unpack()
        edited = partial(runtime.elapsed, launch)
    pairs = [(downloaded(given.arguments[one]), downloaded(arrays[one])) for one in step.arrays]
    if all(identical(a, b) for a, b in pairs):
        return "same bits", edited
    is_close = runner.reordering(step) and all(np.allclose(a, b, rtol=1e-4) for a, b in pairs)
    return f"rounding, by {runner.reordering(step)}" if is_close else "WRONG", edited


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Applications; all by default.")] = None,
    machine: str = "h100",
    out: Path = OUT / "gpu_patches",
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    header = ["application", "answer", "way", "lines", "claimed", "packed type", "patch", "patch / claimed"]
    entered = [name for name in NAMES if f"{name}/{machine}" in le.catalogue()]
    print(table(header, [measure(name, machine, out) for name in names or entered]))


if __name__ == "__main__":
    typer.run(main)
