"""What NumPy code costs on packed arrays, as a ratio to the same line on plain arrays.

python -m experiments.python_arrays [--side 4096] [--dtype float32] [--only sum]
"""

import argparse
import timeit
from typing import Any

import numpy as np

from layoutevo import Layout
from layoutevo.packed.packing import packed_copy, packed_together

LAYOUTS = ("1,1,0,0/C", "1,1,1,1,0,0,0,0/C", "1,0,1,0,1,0,1,0,1,0/C", "0,0,0,1,1,1/F+16", "C+16", "F")
TWISTED = ("skew=1+0/F", "skew=0+1/C", "skew=1+0/C", "xor=1,0,4,2/C", "xor=1,0,0,3/1,1,1,0,0,0/C")
GROUPED = ("C", "C@x|y|z|v|mass|id", "C@x,y,z|v", "C@x,y,z,v,mass,id*8")
PARTICLE = np.dtype([*((name, "f4") for name in "xyz"), ("v", "f4", 3), ("mass", "f8"), ("id", "i8")])
MERGED = ("C@A,B", "C@A,B*8", "1,1,0,0/C@A,B")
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
RECORD_LINES = [
    "A[5]['x']",
    "A[5]['x'] = 1",
    "A[5] = B[7]",
    "A['x'].sum()",
    "A['x'] += A['y']",
    "A['v'] *= 0.5",
    "A[rows]",
    "A[1:] = B[:-1]",
    "A.copy()",
]
CONVERSIONS = {
    "pack two": ("pack(scheme, plain)", "np.copy(raw), np.copy(raw)"),
    "unpack": ("A.unpack()", "np.copy(raw)"),
}
"""These are compared with copying the bytes."""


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


def pack(scheme: Any, plain: np.ndarray) -> list[Any]:
    """The arrays A and B."""
    if scheme.groups and not plain.dtype.names:
        return packed_together(scheme, [plain, plain])
    return [packed_copy(scheme, plain), packed_copy(scheme, plain)]


def print_table(plain: np.ndarray, layouts: tuple[str, ...], code: list[str], only: str) -> None:
    rows, columns = np.random.default_rng(0).integers(len(plain), size=(2, len(plain) // 4))
    shared = {
        "np": np,
        "pack": pack,
        "plain": plain,
        "raw": plain.view("u1"),
        "rows": rows,
        "columns": columns,
    }
    shared["mask"] = None if plain.dtype.names else plain < 0.1
    lines = {
        name: pair
        for name, pair in ({line: (line, line) for line in code} | CONVERSIONS).items()
        if only in name
    }
    if not lines:
        return
    kind = f"records of {plain.itemsize} bytes" if plain.dtype.names else plain.dtype
    extents = " × ".join(map(str, plain.shape))
    print(f"\n{extents} {kind} ({plain.nbytes / 2**20:.3g} MiB): time as a multiple of NumPy's\n")
    titles = (f"`{layout}`".replace("|", "\\|") for layout in layouts)
    print("| |", " | ".join(titles), "|\n|---|" + "---:|" * len(layouts))
    for name, (line, plain_line) in lines.items():
        cells = []
        for layout in layouts:
            scheme = Layout.parse(layout, plain.shape).scheme
            ours = shared | {"scheme": scheme, "arrays": pack(scheme, plain)}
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
        plain = np.random.default_rng(0).random((side, side)).astype(options.dtype)
        for layouts in (LAYOUTS, TWISTED, MERGED):
            print_table(plain, layouts, [line for group in LINES.values() for line in group], options.only)
        print_table(np.ones(plain.nbytes // PARTICLE.itemsize, PARTICLE), GROUPED, RECORD_LINES, options.only)


if __name__ == "__main__":
    main()
