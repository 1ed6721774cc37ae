"""The speed of the parts: replay, index arithmetic, packing, exports, and growth with size."""

import runpy
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np
import typer
from numba import njit, uint64

import layoutevo as le
from experiments.harness import application, command, in_turns, seconds, table
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.registry import open_runner
from layoutevo.layout import format_shape
from layoutevo.machine import find_machine
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.scoring import plans_for
from layoutevo.simulate.pycachesim import Hierarchy, cache_load
from layoutevo.simulate.replay import addresses_of
from layoutevo.simulate.simulators import replay_exactly, simulators_for

app = typer.Typer()


@njit
def _bare_loop(cache: int, addresses: np.ndarray) -> None:
    for address in addresses:
        cache_load(cache, address, 4)


@app.command()
def replay() -> None:
    """Exact replay, with its tracing and mapping, against a loop over addresses that are ready."""
    machine, rows = find_machine("zen3"), []
    for name, shape in (("mm-ijk", "200"), ("crout", "256"), ("jacobi2d", "1024")):
        target = open_runner(application(name, shape), False, 60)
        (simulator,) = simulators_for(target, machine, "paper", 60)
        stream = simulator.trace.whole
        assert stream is not None
        for text, plan in zip(("C", "F", "morton"), plans_for(target.program, ("C", "F", "morton"))):
            addresses = addresses_of(stream, simulator.start(plan).placement.tables)
            caches = Hierarchy(machine.caches)
            work = {
                "bare": partial(_bare_loop, caches.addresses[0], addresses),
                "ours": partial(replay_exactly, target, target.program.steps[0], simulator, [plan]),
            }
            times = in_turns({key: partial(seconds, f) for key, f in work.items()}, 3)
            rows.append(
                (
                    f"{name} {shape}²",
                    text,
                    *(t / len(stream) * 1e9 for t in times.values()),
                    times["bare"] / times["ours"],
                )
            )
    print(table(["application", "layout", "bare loop (ns)", "exact replay (ns)", "rate / bare rate"], rows))


@njit(inline="always")
def _in_tiles(i: int, j: int) -> int:
    """8×8 tiles in row order, for 2048 columns."""
    return uint64((i >> 3 << 14) + (j >> 3 << 6) + ((i & 7) << 3) + (j & 7))


@njit
def _transpose_by_hand(A: np.ndarray) -> None:
    for i in range(2048):
        for j in range(i + 1, 2048):
            A[_in_tiles(i, j)], A[_in_tiles(j, i)] = A[_in_tiles(j, i)], A[_in_tiles(i, j)]


@njit
def _columns(A: np.ndarray) -> float:
    total = 0.0
    for j in range(2048):
        for i in range(2048):
            total += A[i, j]
    return total


@njit
def _columns_by_hand(A: np.ndarray) -> float:
    total = 0.0
    for j in range(2048):
        for i in range(2048):
            total += A[_in_tiles(i, j)]
    return total


@app.command()
def arithmetic() -> None:
    """A mapped kernel against the same kernel with its offsets written out."""
    packed = le.Layout.parse("1,1,1,0,0,0/C", (2048, 2048)).pack(np.ones((2048, 2048), np.float32))
    rows = []
    for name, mapped, by_hand in (
        ("transpose", builtin("transpose").kernel, _transpose_by_hand),
        ("column sums", _columns, _columns_by_hand),
    ):
        times = in_turns(
            {
                "mapped": partial(seconds, partial(mapped, packed)),
                "hand": partial(seconds, partial(by_hand, packed.storage)),
            },
            41,
        )
        rows.append((name, times["mapped"] / times["hand"]))
    print(table(["kernel, 2048² in 8×8 tiles", "mapped time / hand-written time"], rows))


@app.command()
def packing() -> None:
    """Packing and unpacking 64 MiB against `np.copy`. "changes" stores what differs from a snapshot: all."""
    rows = []
    for shape, dtype, text in _PACKED:
        array, layout = np.ones(shape, dtype), le.Layout.parse(text, shape)
        packed, zeros = layout.pack(array), layout.pack(np.zeros_like(array)).snapshot()
        work = {
            "copy": array.view(np.uint8).copy,  # NumPy copies records slowly
            "pack": partial(layout.pack, array),
            "unpack": packed.unpack,
            "changes": partial(packed.unpack_changes, array, zeros),
        }
        copy, *others = in_turns({name: partial(seconds, job) for name, job in work.items()}).values()
        name = f"{format_shape(shape)} {'records' if array.dtype.names else dtype}"
        rows.append((name, f"`{text}`".replace("|", r"\|"), *(copy / one for one in others)))
    print(table(["array", "layout", *[*work][1:]], rows))


@app.command()
def call() -> None:
    """What one call from Python takes, with a plain argument and with a packed one."""
    first, plain, calls = njit(lambda A: A[0, 0]), np.ones((64, 64)), 10_000
    arrays = {"plain": plain, "packed": le.Layout.parse("1,0/C", plain.shape).pack(plain)}
    for array in arrays.values():
        first(array)
    times = in_turns(
        {name: partial(timeit, partial(first, one), number=calls) for name, one in arrays.items()}
    )
    print(table(["argument", "µs"], [(name, total / calls * 1e6) for name, total in times.items()]))


_SQUARE, _CUBE = (4096, 4096), (256, 256, 256)
_RECORD = np.dtype([(name, "f4") for name in "abcdefgh"])
_PACKED: list[tuple[Any, Any, str]] = [
    *(
        (_SQUARE, "float32", text)
        for text in ("F", "C+16", "morton", "0,0,1,1/C", "skew=1+0/F", "skew=0+1/C")
    ),
    (_SQUARE, "float32", "xor=1,0,4,6/C"),
    ((4100, 2050), "float64", "F"),
    ((8192, 8192), "uint8", "F"),
    *((_CUBE, "float32", text) for text in ("F", "morton", "0,0,1,2/F")),
    ((5592405, 3), "float32", "F"),
    ((1365, 1365, 9), "float32", "axes=2,0,1"),
    *(((1 << 21,), _RECORD, text) for text in ("C@a|b|c|d|e|f|g|h", "C@a,b,c*8|d,e")),
]


_C_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "layouts.h"
#define TIMED(at) { double start = clock(); \\
    for (size_t i = 0; i < N; i++) for (size_t j = i + 1; j < N; j++) { \\
        float held = a[at(i, j)]; a[at(i, j)] = a[at(j, i)]; a[at(j, i)] = held; } \\
    printf("%f ", (clock() - start) / CLOCKS_PER_SEC); }
#define PLAIN(i, j) ((i) * N + (j))
int main(void) {
    float *a = aligned_alloc(4096, 4 * transpose_A_SIZE + 4096 - 4 * transpose_A_SIZE % 4096);
    for (size_t n = 0; n < transpose_A_SIZE; n++) a[n] = n;
    for (int round = 0; round < 9; round++) { TIMED(PLAIN) TIMED(transpose_A_index) }
    return a[1] < 0;
}
"""


@app.command()
def export(source: str = "transpose/epyc") -> None:
    """The exported layout in numba, against the code that `evolve` timed, and its gain in a C program."""
    result = le.load(source)
    layout, kernel = result.layouts["A"], builtin("transpose").kernel
    target = open_runner(application("transpose", str(layout.shape[0])), True, 60)
    bench = Bench(target)
    bench.sample({})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in (
            ("layouts.py", le.source_code(result, "python")),
            ("layouts.h", le.source_code(result, "c")),
            ("main.c", _C_PROGRAM),
        ):
            (folder / file).write_text(text)
        exported, A = runpy.run_path(str(folder / "layouts.py")), np.ones(layout.shape, np.float32)

        def from_export() -> float:
            packed = exported["pack"](A)
            return float(np.median([seconds(partial(kernel, *packed)) for _ in range(3)][1:]))

        times = in_turns({"evolve": lambda: bench.sample(result.layouts)[0], "export": from_export}, 25)
        subprocess.run(
            ["cc", "-O2", "-march=native", f"-DN={layout.shape[0]}", "main.c"], cwd=folder, check=True
        )
        output = subprocess.run(folder / "a.out", capture_output=True, check=True).stdout
    plain, tuned = np.median(np.array(output.split(), float).reshape(-1, 2), axis=0)
    rows = [
        ("exported time / time as `evolve` measures it", times["export"] / times["evolve"]),
        ("speed-up in C", float(plain / tuned)),
    ]
    print(table([f"transpose, `{layout}`", "ratio"], rows))


@app.command()
def explain() -> None:
    """The whole command for each built-in, at its default size."""
    runs = {name: command("explain", name) for name in NAMES}
    rows = [(name, run["seconds"], run["output"]["causes"][0]["kind"]) for name, run in runs.items()]
    print(table(["application", "seconds", "cause"], rows))


@app.command()
def scaling() -> None:
    """A search of ten generations, at the default size, and at ten and a hundred times the elements."""
    rows: list[Any] = []
    sizes = {"crout": (1024, 3238), "transpose": (4096, 12953, 40960)}
    for name, shape in [(name, shape) for name, shapes in sizes.items() for shape in shapes]:
        with tempfile.TemporaryDirectory() as folder:
            run = command(
                "evolve", name, "--shape", shape, "--machine", "zen3", "--generations", 10, "--out", folder
            )
            result = le.load(folder)
        first = result.log[0].seconds
        rows.append((name, f"{shape}²", first, run["seconds"] - first, run["gib"]))
    print(table(["application", "shape", "tracing and seeding (s)", "the rest (s)", "peak GiB"], rows))


if __name__ == "__main__":
    app()
