"""Programs whose hot NumPy code other people wrote: the patch beside the best axis order by brute force.

    pip install --no-deps --target FOLDER -r experiments/numpy_programs/requirements.txt
    PYTHONPATH=FOLDER python -m experiments.numpy_lines [NAME ...]

The programs were chosen before any was tuned. The gains are of the repeated part, and are timed again in this
process, once the imports are done.
"""

import io
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import permutations, product
from pathlib import Path
from statistics import geometric_mean, median
from types import SimpleNamespace
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import typer

import layoutevo as le
from experiments.harness import OUT, command, in_turns, remembered, seconds, table

PROGRAMS = Path(__file__).parent / "numpy_programs"
_ROUNDS = 3
_CLOSE_ENOUGH = 0.9
Orders = Sequence[Sequence[int]]


def _run(script: Path, orders: Orders = (), ranks: list[int] | None = None) -> list[Any]:
    """What it prints and leaves in its arrays. Its inputs get these axis orders, and `ranks` their ranks."""
    rng, waiting = np.random.default_rng(0), [*orders]

    def drawn(method: str, shape: tuple[int, ...]) -> np.ndarray:
        array, order = getattr(rng, method)(shape), waiting.pop(0) if waiting else range(len(shape))
        if ranks is not None:
            ranks.append(array.ndim)
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))

    ordered = SimpleNamespace(**{one: partial(drawn, one) for one in ("random", "standard_normal")})
    with patch("numpy.random.default_rng", lambda _: ordered), redirect_stdout(io.StringIO()) as printed:
        variables = runpy.run_path(str(script))
    return [printed.getvalue(), *(one for _, one in sorted(variables.items()) if isinstance(one, np.ndarray))]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return first[0] == second[0] and all(a.tobytes() == b.tobytes() for a, b in zip(first[1:], second[1:]))


def _best_orders(script: Path, ranks: Sequence[int], expected: list[Any]) -> Orders:
    """The fastest axis orders of its inputs that keep every bit."""
    times = {}
    for orders in product(*(permutations(range(rank)) for rank in ranks)):
        start = time.perf_counter()
        found, taken = _run(script, orders), time.perf_counter() - start
        if _are_identical(expected, found):
            times[orders] = taken
    return min(times, key=times.__getitem__)


def _measured(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        script, patched = (
            Path(shutil.copy(PROGRAMS / f"{name}.py", folder / one)) for one in ("a.py", "b.py")
        )
        plain_run = seconds(
            partial(subprocess.run, [sys.executable, script], capture_output=True, check=True)
        )
        waited = command("evolve", script, "--out", folder / "run")["seconds"]
        if (result := le.load(folder / "run")).patch:
            subprocess.run(["patch", "-s", patched], input=result.patch, text=True, check=True)
        runpy.run_path(str(script), {"print": lambda *_: None})  # its imports may draw numbers of their own
        ranks: list[int] = []
        expected = _run(script, ranks=ranks)
        runs = {
            "given": partial(_run, script),
            "patched": partial(_run, patched),
            "best": partial(_run, script, _best_orders(script, ranks, expected)),
        }
        given, *others = in_turns({key: partial(seconds, run) for key, run in runs.items()}, _ROUNDS).values()
        offered = result.script_patch
        return {
            "verdict": result.verdict,
            "seconds": waited,
            "plain run": plain_run,
            "runs": result.script and result.script.runs,
            "claimed": offered.repeated.speedup.value
            if offered and offered.repeated and result.patch
            else "",
            "repeated": given / others[0] if result.patch else 1.0,
            "best order": max(given / others[1], 1.0),
            "same bits": _are_identical(expected, _run(patched)),
            "sentence": result.sentence,
        }


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None, out: Path = OUT / "numpy_lines"
) -> None:
    every = names or sorted(path.stem for path in PROGRAMS.glob("*.py"))
    rows = {name: remembered(out / f"{name}.json", partial(_measured, name)) for name in every}
    columns = ["verdict", "seconds", "plain run", "runs", "claimed", "repeated", "best order"]
    print(table(["program", *columns], ([name, *map(row.get, columns)] for name, row in rows.items())))
    short = [name for name, row in rows.items() if row["repeated"] < _CLOSE_ENOUGH * row["best order"]]
    print(f"\nGeometric mean: {geometric_mean(row['repeated'] for row in rows.values()):.2f}.")
    print(f"Median wait: {median(row['seconds'] for row in rows.values()):.0f} s.")
    print(f"Below {_CLOSE_ENOUGH} of the best order: {', '.join(short) or 'none'}.")
    if changed := [name for name, row in rows.items() if not row["same bits"]]:
        sys.exit(f"Changed answers: {', '.join(changed)}.")


if __name__ == "__main__":
    typer.run(main)
