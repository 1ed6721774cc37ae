"""Tune numba kernels that other people wrote, and compare each verdict with plain timings.

    pip install --no-deps --target FOLDER -r experiments/outside/requirements.txt
    PYTHONPATH=FOLDER python -m experiments.outside [NAME ...]

Each kernel runs in its own process. Rows are appended to a file as they arrive. A run with no names skips the
kernels that the file already holds; a named kernel always runs again. `first` and `second` name all
the kernels of a draw.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from experiments.harness import OUT, table
from experiments.outside.draws import DRAWS, KERNELS, by_draw, expanded
from experiments.outside.measuring import measure

Row = dict[str, Any]

# A kernel is said to fall short when its repeated gain is below this share of the best mix of orders.
CLOSE_ENOUGH = 0.9
# Beyond the budget. pysheds compiles about eighty functions when it is first imported.
GRACE_SECONDS = 600
HEADER = (
    "kernel",
    "call, ms",
    "tuned",
    "hot, not tuned",
    "verdict",
    "seconds",
    "claimed",
    "repeated",
    "answer",
    "best of C and F",
    "in F order",
)


def in_child(name: str, budget: float) -> Row:
    line = [sys.executable, "-m", "experiments.outside", name, "--budget", str(budget), "--child"]
    try:
        done = subprocess.run(line, capture_output=True, text=True, timeout=budget + GRACE_SECONDS)
    except subprocess.TimeoutExpired as error:
        return {"failure": f"no answer in {error.timeout:.0f} s"}
    if done.returncode:
        return {"failure": f"exit status {done.returncode}\n{done.stderr[-3000:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def cells(row: Row) -> list[Any]:
    if "failure" in row:
        return [row["name"], "", "", "", "crashed", *[""] * 6]
    return [
        row["name"],
        round(1000 * row["call_seconds"]),
        ", ".join(row["tuned"]),
        ", ".join(row["missed"]),
        row["verdict"],
        round(row["seconds"]),
        row["claimed"],
        row["repeated"],
        row["answer"],
        row["brute_force"],
        ", ".join(row["f_order"]),
    ]


def report(rows: list[Row]) -> None:
    print(table(HEADER, map(cells, rows)), end="\n\n")
    for row in rows:
        for remark in [row["failure"]] if "failure" in row else row["notes"]:
            print(f"- {row['name']}: {remark}")
    ran = [row for row in rows if "failure" not in row]
    short = [row["name"] for row in ran if row["repeated"] < CLOSE_ENOUGH * row["brute_force"]]
    print(f"\nKernels: {len(rows)}. Crashed: {len(rows) - len(ran)}.")
    print(f"Every hot array in reach: {sum(not row['missed'] for row in ran)}.")
    print(f"Changed answers: {sum(row['answer'] == 'different' for row in ran)}.")
    print(f"Below {CLOSE_ENOUGH} of the best of C and F: {', '.join(short) or 'none'}.")


def saved_rows(path: Path) -> dict[str, Row]:
    """The latest row of each kernel."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["name"]: row for row in map(json.loads, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*DRAWS, *KERNELS]))
    parser.add_argument("--budget", type=float, default=15, help="seconds of tuning for each kernel")
    parser.add_argument("--out", type=Path, default=OUT / "outside.jsonl", help="the file of rows")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = expanded(options.names)
    if unknown := [name for name in names if name not in KERNELS]:
        parser.error(f"Unknown kernel {unknown[0]}. Use one of: {', '.join([*DRAWS, *KERNELS])}.")
    if options.child:
        print(json.dumps(measure(KERNELS[names[0]](np.random.default_rng(0)), options.budget)))
        return

    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in names or [name for name in KERNELS if name not in saved_rows(options.out)]:
        row = {"name": name, "budget": options.budget} | in_child(name, options.budget)
        with options.out.open("a") as file:
            print(json.dumps(row), file=file)
        print(*table(HEADER, [cells(row)]).splitlines()[2:], file=sys.stderr, flush=True)
    rows = saved_rows(options.out)
    for heading, group in by_draw(names or KERNELS).items():
        print(f"\n## The {heading}\n")
        report([rows[name] for name in group])


if __name__ == "__main__":
    main()
