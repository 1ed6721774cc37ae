"""Tune each kernel as it is, repeat the gain in a plain loop, and time the fixes by hand beside it.

python -m experiments.gpu_kernels [numba|c] [NAME...] [--length N]
"""

import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import layoutevo as le
from experiments.gpu_kernels.case import Case, Launcher
from experiments.harness import in_turns, table
from layoutevo.backends.gpu.runtime import elapsed

_LAUNCHES, _ROUNDS = 10, 3
HEADER = [
    "kernel",
    "claimed",
    "repeated",
    "best by hand",
    "ours / by hand",
    "flat / accessors",
    "from one axis",
    "seconds",
    "found",
]


def _seconds(launchers: dict[str, Launcher]) -> dict[str, float]:
    """Launches in a row, as a program would make them."""

    def in_a_row(launch: Launcher) -> None:
        for _ in range(_LAUNCHES):
            launch()

    return in_turns(
        {key: partial(elapsed, partial(in_a_row, one)) for key, one in launchers.items()}, _ROUNDS
    )


def _row(name: str, case: Case, out: Path | None) -> list[Any]:
    start = time.monotonic()
    result = le.evolve(case.kernel, (case.grid, case.block, case.args))
    wait, packed = time.monotonic() - start, result.pack(*case.args)
    if out:
        result.save(out / f"{name.replace(' ', '-')}.json")
    launchers = {
        "given": case.launcher(case.kernel, case.args),
        "ours": case.launcher(result.wrap(case.kernel), packed),
    }
    if case.with_accessors and not result.rewrites:  # they would be launched as written
        launchers["accessors"] = case.launcher(case.with_accessors, packed)
    if not hasattr(case.kernel, "forall") and any(np.ndim(one) > 1 for one in case.args):
        flat = tuple(one.ravel() if np.ndim(one) > 1 else one for one in case.args)
        found = le.evolve(case.kernel, (case.grid, case.block, flat))
        launchers["flat"] = case.launcher(found.wrap(case.kernel), found.pack(*flat))
    fixes = dict(case.by_hand())
    times = _seconds(launchers | fixes)
    best = min(fixes, key=times.__getitem__)
    changes = [f"{array} `{text}`" for array, text in result.recommended.layouts.items()]
    changes += [f"{one.kind} {one.value}" for one in result.rewrites]
    return [
        name,
        result.speedup if result.verdict == "switch" else result.verdict,
        times["given"] / times["ours"],
        f"{times['given'] / times[best]:.2f} ({best})",
        times[best] / times["ours"],
        times["accessors"] / times["ours"] if "accessors" in times else "",
        times["given"] / times["flat"] if "flat" in times else "",
        f"{wait:.1f}",
        "; ".join(changes).replace("|", "\\|"),
    ]


def main(
    words: Annotated[list[str] | None, typer.Argument(help="numba or c, and names; all by default.")] = None,
    length: int = 8000,
    out: Annotated[Path | None, typer.Option(help="A folder for the results.")] = None,
) -> None:
    kinds = [kind for kind in ("numba", "c") if kind in (words or ())] or ["numba", "c"]
    names = set(words or ()) - set(kinds)
    print(table(HEADER, []))
    for kind in kinds:
        for name, make in import_module(f"experiments.gpu_kernels.in_{kind}").CASES.items():
            if name in (names or [name]):
                print(table([], [_row(f"{kind} {name}", make(length), out)]).splitlines()[-1], flush=True)


if __name__ == "__main__":
    typer.run(main)
