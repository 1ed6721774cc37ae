"""Every application at two sizes, against every baseline, each validated separately.

The first size is the default one. With `--catalogue LABEL`, those runs are also saved in `chromosomes/`.
"""

from functools import partial
from pathlib import Path
from typing import Any

import typer

from experiments.catalogue import against_baselines, make
from experiments.harness import OUT, command, remembered, table
from layoutevo.candidate import AXIS_ORDER, FIELDS_APART, MORTON, PADDED, SKEWED

SHAPES = {
    **dict.fromkeys(("mm-ijk", "mmt-ijk", "mm-ikj", "mmt-ikj", "crout", "cholesky"), ("1024", "900")),
    **dict.fromkeys(("jacobi2d", "transpose", "adi", "rotate"), ("4096", "3000")),
    **dict.fromkeys(("raymarch", "deposit"), ("256", "200")),
    "himeno": ("256x128x128", "200x150x150"),
    "lorentz": ("201x201x301", "128x256x256"),
    "lbm": ("1024x1024x9", "900x900x9"),
    "dtw": ("3x2000x3000", "3x2048x2048"),
    "nbody": ("4000", "8192"),
    "push": ("150", "128"),
    "align": ("3000", "4096"),
    "biquad": ("200x24000", "256x16384"),
    "backproject": ("300x120x600", "256x128x512"),
}
BASELINES = (AXIS_ORDER, PADDED, MORTON, FIELDS_APART, SKEWED)


def main(
    budget: int = 30,
    only: list[str] | None = None,
    sizes: int = 2,
    catalogue: str = "",
    out: Path = OUT / "suite",
) -> None:
    lines: list[Any] = []
    for name, shape in [(name, shapes[n]) for n in range(sizes) for name, shapes in SHAPES.items()]:
        if only and name not in only:
            continue
        path = out / f"{name}-{shape}.json"
        # These take seconds a call, and a proof takes at least five.
        allowed = 60 if name == "lorentz" or (name.startswith("mm") and shape == "1024") else budget
        result = make([name, "--shape", shape, "--budget", str(allowed)], path)
        if catalogue and shape == SHAPES[name][0]:
            result.save(Path("chromosomes") / f"{name}.{catalogue}.json")
        baselines, ours, again = against_baselines(result), result.speedup or 1.0, ""
        # A short validation has few pairs, and so a wide interval. One that cannot tell is made longer.
        for seconds, suffix in (
            ((7, ".validated"), (25, ".revalidated")) if result.verdict == "switch" else ()
        ):
            found = remembered(
                path.with_suffix(suffix), partial(command, "validate", path, "--budget", seconds)
            )
            again = f"{found['output']['speedup']:.2f}, {found['output']['verdict']}" + " †" * (seconds > 7)
            if found["output"]["verdict"] == "switch":
                break
        cells = [baselines.get(label, "") for label in BASELINES]
        lines.append(
            (
                name,
                shape,
                *cells,
                f"**{ours:.2f}**, {result.verdict}",
                ours / max(1, *baselines.values()),
                again,
            )
        )
    header = ["application", "shape", *BASELINES, "ours", "ours / best baseline", "validate"]
    print(table(header, sorted(lines, key=lambda line: [*SHAPES].index(line[0]))))


if __name__ == "__main__":
    typer.run(main)
