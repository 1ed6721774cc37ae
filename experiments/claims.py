"""Whether a claimed gain comes back in a plain loop of calls, down to kernels of a microsecond.

python -m experiments.claims [SIZE...]
"""

import timeit
from functools import partial
from typing import Annotated

import numpy as np
import typer
from numba import njit

import layoutevo as le

_SIZES = (32, 48, 64, 128, 256, 1024)
_ELEMENTS_IN_A_LOOP, _LOOPS = 1 << 21, 15


@njit
def columns(A: np.ndarray) -> None:
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] += 1


def main(sizes: Annotated[list[int] | None, typer.Argument()] = None, budget: float = 8) -> None:
    print("size  verdict  claimed  in a loop")
    for size in sizes or _SIZES:
        A = np.ones((size, size))
        result = le.evolve(columns, (A,), budget=budget, progress=False)
        calls = partial(columns, A), partial(result.wrap(columns), *result.pack(A))
        number = max(_ELEMENTS_IN_A_LOOP // A.size, 1)
        old, new = (np.median(timeit.repeat(call, number=number, repeat=_LOOPS)) for call in calls)
        print(f"{size:4}  {result.verdict:7}  {result.speedup:6.2f}×  {old / new:8.2f}×")


if __name__ == "__main__":
    typer.run(main)
