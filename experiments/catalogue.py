"""Make the entries of `chromosomes/`.

`haswell` and `zen3` are simulated, and repeat exactly on any machine. `host` and `gpu` are measured
here, and are saved under the label that you give.
"""

import re
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import layoutevo as le
from experiments.harness import command, table
from layoutevo.applications import NAMES
from layoutevo.candidate import EVOLVED, GUESS
from layoutevo.report.wording import rows

OPTIONS = {
    "haswell": ["--machine", "haswell", "--generations", "10"],
    "zen3": ["--machine", "zen3", "--generations", "10"],
    "host": [],
    "gpu": ["--device", "gpu"],
}


def make(arguments: list[str], path: Path) -> le.Result:
    """Run `evolve`, and save its result with the command that makes it again. An existing one is kept."""
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            command("evolve", *arguments, "--out", folder)
            result = le.load(folder)
        patches = tuple(replace(one, folder=Path(one.folder).name) for one in result.patches)
        again = shlex.join(["layoutevo", "evolve", *arguments])
        replace(result, patches=patches, command=again).save(path)
        # An entry names no path of this machine.
        path.write_text(re.sub(r'"/[^"]*/(applications/)', r'"\1', path.read_text()))
    return le.load(path)


def against_baselines(result: le.Result) -> dict[str, float]:
    """Each baseline's speed-up over the arrays as given. One that changes nothing is left out."""
    timed = [row for row, _, _ in rows(result) if row.label not in (EVOLVED, GUESS) and not row.rewrites]
    return {row.label: row.speedup.value for row in timed if row.speedup}


def main(
    machine: Annotated[str, typer.Argument(help=", ".join(OPTIONS))],
    names: Annotated[list[str] | None, typer.Argument(help="Applications; all by default.")] = None,
    label: str = "",
    out: Path = Path("chromosomes"),
) -> None:
    lines = []
    for name in names or NAMES:
        result = make([name, *OPTIONS[machine]], out / f"{name}.{label or machine}.json")
        best, gain = max({"as given": 1.0, **against_baselines(result)}.items(), key=lambda item: item[1])
        ours = str(result.proof.speedup) if result.proof and result.verdict == "switch" else result.verdict
        lines.append((name, round(result.seconds), ours, f"{gain:.2f}× ({best})" if result.speedup else ""))
    print(table(["application", "seconds", "ours", "best baseline"], lines))


if __name__ == "__main__":
    typer.run(main)
