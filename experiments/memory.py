"""Peak memory of `layoutevo evolve`, against the manual's 4.5 times the arrays plus 400 MiB."""

import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numba import njit

from experiments.harness import OUT, remembered, table
from layoutevo import load
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.memory import COPIES_TO_TIME
from layoutevo.layout import Shape, format_shape
from layoutevo.layout.sharing import cell_shape

MIB = 1 << 20
ALLOWANCE_MIB = 400
GROUPS = ("default", "large", "awkward")
# At ten times the elements, one call of the others takes longer than any sensible budget.
_QUICK_WHEN_LARGE = ("jacobi2d", "himeno", "transpose", "adi", "rotate", "deposit")
_MORE_ELEMENTS = 10


@njit
def sweep_first_axis(A: np.ndarray) -> None:
    for index in np.ndindex(A.shape[1:]):
        for i in range(1, len(A)):
            A[(i, *index)] += A[(i - 1, *index)]


def cube() -> tuple[np.ndarray]:
    """Morton order would take eight times the memory."""
    return (np.ones((257,) * 3, np.float32),)


def tesseract() -> tuple[np.ndarray]:
    """Morton order would take fifteen times the memory."""
    return (np.ones((65,) * 4, np.float32),)


def enlarged(shape: Shape) -> Shape:
    cells = cell_shape(shape)
    return (*(round(extent * _MORE_ELEMENTS ** (1 / len(cells))) for extent in cells), *shape[len(cells) :])


def commands(group: str) -> list[list[str]]:
    if group == "default":
        return [[name] for name in NAMES]
    if group == "large":
        return [[name, "--shape", format_shape(enlarged(builtin(name).shape))] for name in _QUICK_WHEN_LARGE]
    return [[f"{__file__}:sweep_first_axis", "--inputs", inputs] for inputs in ("cube", "tesseract")]


def _peak_mib(arguments: list[str], budget: float, path: Path) -> float:
    """One run in a process of its own. Linux reports the larger of its peak and its child's."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["evolve", *arguments, "--budget", f"{budget:g}"]
        line = [sys.executable, "-m", "layoutevo", *options, "--out", folder]
        _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            raise RuntimeError(f"{' '.join(line)} failed")
        replace(load(folder), command=shlex.join(["layoutevo", *options])).save(path)
    return usage.ru_maxrss / 1024


def measured(arguments: list[str], budget: float, out: Path) -> tuple[str, str, int, int, int, str, str]:
    path = out / f"{Path(arguments[0]).name}-{arguments[-1]}.json"
    peak = remembered(path.with_suffix(".peak"), partial(_peak_mib, arguments, budget, path))
    result = load(path)
    arrays = sum(buffer.nbytes for buffer in result.arrays.values()) / MIB
    bound = COPIES_TO_TIME * arrays + ALLOWANCE_MIB
    shape = format_shape(max(result.arrays.values(), key=lambda buffer: buffer.nbytes).shape)
    return (
        result.name,
        shape,
        round(arrays),
        round(peak),
        round(bound),
        "yes" if peak <= bound else "NO",
        result.verdict,
    )


def main(
    groups: Annotated[list[str] | None, typer.Argument(help=", ".join(GROUPS))] = None,
    only: Annotated[list[str] | None, typer.Option(help="Built-ins; all by default.")] = None,
    budget: float = 60,
    out: Path = OUT / "memory",
) -> None:
    if unknown := set(groups or ()) - set(GROUPS):
        raise typer.BadParameter(f"Unknown group {min(unknown)}. Use {', '.join(GROUPS)}.")
    runs = [run for group in groups or GROUPS for run in commands(group) if not only or run[0] in only]
    rows = [measured(arguments, budget, out) for arguments in runs]
    print(table(["program", "shape", "arrays (MiB)", "peak (MiB)", "bound (MiB)", "within", "verdict"], rows))


if __name__ == "__main__":
    typer.run(main)
