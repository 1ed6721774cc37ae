"""Whole scripts: what their patches gain, and what capturing and the wrappers cost.

    PYTHONPATH=FOLDER python -m experiments.scripts patches [SCRIPT ...]
    python -m experiments.scripts generated [--count 300] [--no-kernels]
    python -m experiments.scripts capture
    python -m experiments.scripts calls

FOLDER has the packages of `experiments.outside`. The scripts in `experiments/cupy_programs` need a GPU.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numba import njit

import layoutevo as le
from experiments.harness import OUT, command, in_turns, remembered, seconds, table
from layoutevo.backends.numba_cpu.wrapping import Wrapped
from tests.generated_scripts import FAULTS, OUTCOMES, outcome

app = typer.Typer()
PROGRAMS = Path(__file__).parent / "programs_to_patch"
_CALLS = 20_000


def _patched_and_timed(script: Path) -> dict[str, Any]:
    """The patch is applied to a copy, as a user would apply it, and timed again."""
    with tempfile.TemporaryDirectory() as folder:
        found = command("evolve", script, "--out", Path(folder) / "run")
        if patch := found["output"]["patch"]:
            copy = shutil.copytree(script.parent, Path(folder) / "copy")
            subprocess.run(["patch", "-s", "-p1", "-d", copy, "-i", patch], check=True)
            run = partial(subprocess.run, capture_output=True, check=True)
            paths = {"original": script, "patched": copy / script.name}
            times = in_turns(
                {key: partial(seconds, partial(run, [sys.executable, paths[key]])) for key in paths}, 3
            )
            found["repeated"] = times["original"] / times["patched"]
    return found


@app.command()
def patches(
    scripts: Annotated[list[Path] | None, typer.Argument()] = None, out: Path = OUT / "scripts"
) -> None:
    """`evolve` on each script, with default options."""
    rows = []
    for script in scripts or [*sorted(PROGRAMS.glob("*.py")), PROGRAMS / "waves/main.py"]:
        name = script.parent.name if script.stem == "main" else script.stem
        found = remembered(out / f"{name}.json", partial(_patched_and_timed, script))
        result = found["output"]
        lines = sum(line[:1] == "+" != line[1:2] for line in result["script"]["edits"].splitlines())
        figures = (
            result["verdict"],
            result["speedup"],
            found.get("repeated", ""),
            (result["script"]["repeated"] or {}).get("value", ""),
            lines,
            result["script"]["runs"],
        )
        rows.append((name, *figures, round(found["seconds"])))
    print(
        table(
            ["script", "verdict", "claimed", "repeated", "repeated part", "lines changed", "runs", "seconds"],
            rows,
        )
    )


@app.command()
def generated(count: int = 300, kernels: bool = True) -> None:
    """Scripts with branches that no proof takes: which get a patch, and which show a planted fault."""

    def tally() -> Counter[str]:
        found: Counter[str] = Counter()
        for seed in range(count):
            try:
                found[outcome(seed, kernels)] += 1
            except AssertionError:
                found["wrong"] += 1
        return found

    tallies = {"none": tally()}
    for name, (fault, _) in FAULTS.items():
        with fault:
            tallies[name] = tally()
    kinds = [*OUTCOMES, "wrong"]
    print(
        table(
            ["planted fault", *kinds],
            [(name, *(one[kind] for kind in kinds)) for name, one in tallies.items()],
        )
    )


@njit
def _scale(A: np.ndarray, factor: float) -> None:
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            A[i, j] *= factor


@njit
def _square(x: float) -> float:
    return x * x


def _loop_seconds(call: Callable[[], Any], count: int, watched: bool) -> float:
    """Without the copying of inputs."""
    with le.capture() if watched else nullcontext() as captured:
        taken = timeit.timeit(call, number=count)
    return taken - (captured.copying if captured else 0)


@app.command()
def capture() -> None:
    """Loops of about half a second that do nothing but call a kernel, with and without a capture."""
    calls = {f"{n}×{n}": partial(_scale, np.ones((n, n)), 1.0) for n in (2048, 512, 256, 64, 4)}
    rows = []
    for name, call in (calls | {"a scalar": partial(_square, 1.5)}).items():
        call()
        each = timeit.timeit(call, number=20) / 20
        times = in_turns(
            {str(on): partial(_loop_seconds, call, round(0.5 / each), on) for on in (False, True)}, 5
        )
        rows.append((name, f"{each * 1e6:.3g}", times["True"] / times["False"]))
    print(table(["argument", "µs a call", "captured / plain"], rows))


@app.command()
def calls() -> None:
    """What `wrap` and `tuned` add to a call that packs nothing."""
    A, (columns, tiles) = np.ones((4, 4)), (le.Layout.parse(text, (4, 4)) for text in ("F", "0,1/C"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        cases = {
            "`wrap`, after `keep`": (Wrapped(_scale, {"A": None}), A),
            "`wrap`, an array in F order already": (
                Wrapped(_scale, {"A": columns.scheme}),
                np.asfortranarray(A),
            ),
            "`wrap`, a packed array": (Wrapped(_scale, {"A": tiles.scheme}), tiles.pack(A)),
            "`tuned`": (le.tuned(_scale), A),
        }
        rows = []
        for name, (wrapper, array) in cases.items():
            sides = {"plain": _scale, "wrapped": wrapper}
            timers = {
                key: partial(timeit.timeit, partial(sides[key], array, 1.0), number=_CALLS) for key in sides
            }
            plain, wrapped = (1e6 * total / _CALLS for total in in_turns(timers).values())
            rows.append((name, plain, wrapped - plain))
    print(table(["call", "µs, the kernel itself", "µs added"], rows))


if __name__ == "__main__":
    app()
