"""What `wrap` adds to a call on packed arrays. Run: python -m experiments.wrapper_overhead"""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from layoutevo import Layout
from layoutevo.backends.numba_cpu.wrapping import Wrapped

CALLS, REPEATS = 2000, 7
LAYOUT = Layout.parse("1,0/C", (8, 8))


@njit
def corner(A: np.ndarray, n: int) -> float:
    return A[1, n]


@njit
def corner_of_first(pair: tuple[np.ndarray, ...], n: int) -> float:
    return pair[0][1, n]


def microseconds(function: Callable[..., Any], args: tuple[Any, ...]) -> float:
    function(*args)
    return min(timeit.repeat(lambda: function(*args), number=CALLS, repeat=REPEATS)) / CALLS * 1e6


def main() -> None:
    plain = np.ones(LAYOUT.shape)
    packed = LAYOUT.pack(plain)
    cases = {
        "packed": (corner, "A", (packed, 1)),
        "packed, in a tuple": (corner_of_first, "pair[0]", ((packed, packed), 1)),
        "plain, packed on each call": (corner, "A", (plain, 1)),
    }
    for name, (kernel, place, args) in cases.items():
        direct, wrapped = (
            microseconds(one, args) for one in (kernel, Wrapped(kernel, {place: LAYOUT.scheme}))
        )
        print(f"{name}: {direct:.2f} µs directly, {wrapped:.2f} µs through wrap")


if __name__ == "__main__":
    main()
