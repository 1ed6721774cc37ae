"""What NumPy code costs on packed arrays, as a ratio to the same line on plain arrays.

python -m experiments.python_arrays [--side 4096] [--dtype float32] [--only sum]
"""

import argparse
import timeit
from typing import Any

import numpy as np

from layoutevo import Layout
from layoutevo.runtime.packing import packed_copy

LAYOUTS = ("1,1,0,0/C", "1,1,1,1,0,0,0,0/C", "1,0,1,0,1,0,1,0,1,0/C", "0,0,0,1,1,1/F+16", "C+16", "F")
SIDES = (64, 3001, 4096)
"""A small array, a large one that ends inside its tiles, and one of 64 MiB."""
ROUNDS = 5
"""The two sides take turns, and the least time of each counts, since other work only ever adds time."""
LEAST_SECONDS = 0.005
"""A brief line is repeated until it takes this long."""

LINES = {
    "Single elements": ["A[5, 7]", "A[5, 7] = 1", "A[5][7]", "A.flat[77]"],
    "Slices": [
        "A[1:-1, 1:-1]",
        "A[0, :] = 1",
        "A[:, 0] = A[:, 1]",
        "A[1:-1, 1:-1] = 0.5",
        "A[1:-1, 1:-1] = B[2:, 1:-1]",
        "A[1:] = A[:-1]",
        "A[...] = B.T",
        "A[1:-1, 1:-1].copy()",
        "A[::2, ::2].copy()",
        "A[rows, columns]",
        "A[rows]",
        "A[mask]",
        "A[mask] = 0.5",
    ],
    "Reductions": [
        "A.sum()",
        "A.mean()",
        "A.max()",
        "A.std()",
        "A.argmax()",
        "A.sum(axis=0)",
        "A.sum(axis=1)",
        "A[1:-1, 1:-1].sum()",
        "A[1:-1, 1:-1].max()",
    ],
    "Whole arrays": [
        "A + B",
        "A * 2",
        "A > 0.5",
        "np.exp(A)",
        "A += B",
        "A[1:-1] += B[2:]",
        "np.add(A, plain, out=B)",
        "A.copy()",
        "A.fill(0.5)",
        "A.astype(np.float64)",
    ],
}
CONVERSIONS = {"pack": "packed_copy(scheme, plain)", "unpack": "A.unpack()"}
"""These are compared with `np.copy`."""


def ratio(line: str, names: dict[str, Any], plain_line: str, plain_names: dict[str, Any]) -> float:
    # The setup makes the arrays local, so that `A += B` can rebind them.
    timers = [
        timeit.Timer(code, "A, B = arrays", globals=given)
        for code, given in ((line, names), (plain_line, plain_names))
    ]
    for timer in timers:
        timer.timeit(1)
    counts = [max(1, int(LEAST_SECONDS / timer.timeit(1))) for timer in timers]
    rounds = [[timer.timeit(count) / count for timer, count in zip(timers, counts)] for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0)
    return ours / theirs


def print_table(side: int, dtype: str, only: str) -> None:
    rng = np.random.default_rng(0)
    plain = rng.random((side, side)).astype(dtype)
    rows, columns = rng.integers(side, size=(2, side // 4))
    shared = {
        "np": np,
        "packed_copy": packed_copy,
        "plain": plain,
        "mask": plain < 0.1,
        "rows": rows,
        "columns": columns,
    }
    lines = {line: (line, line) for group in LINES.values() for line in group}
    lines |= {name: (line, "np.copy(plain)") for name, line in CONVERSIONS.items()}
    print(f"\n{side} × {side} {dtype} ({plain.nbytes / 2**20:.3g} MiB): time as a multiple of NumPy's\n")
    print("| |", " | ".join(f"`{layout}`" for layout in LAYOUTS), "|\n|---|" + "---:|" * len(LAYOUTS))
    for name, (line, plain_line) in lines.items():
        if only not in name:
            continue
        cells = []
        for layout in LAYOUTS:
            scheme = Layout.parse(layout, plain.shape).scheme
            ours = shared | {
                "scheme": scheme,
                "arrays": (packed_copy(scheme, plain), packed_copy(scheme, plain)),
            }
            theirs = shared | {"arrays": (plain.copy(), plain.copy())}
            cells.append(f"{ratio(line, ours, plain_line, theirs):5.1f}")
        print(f"| {f'`{name}`':30} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, action="append", help="the arrays' extent; may be repeated")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", default="", help="time only the lines that contain this text")
    options = parser.parse_args()
    for side in options.side or SIDES:
        print_table(side, options.dtype, options.only)


if __name__ == "__main__":
    main()
