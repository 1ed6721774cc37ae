"""Each kernel takes two square arrays. By hand, NumPy allocates the results and scratch is kept."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, prange

Array = np.ndarray


@njit(cache=True)
def result(a: Array, b: Array) -> Array:
    out = np.empty_like(a)
    _product(a, b, out)
    return out


@njit
def expression(a: Array, b: Array) -> Array:
    return a * b - a


@njit(parallel=True)
def parallel(a: Array, b: Array) -> Array:
    out = np.zeros(a.shape, a.dtype)
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] += a[i, j] * b[i, j] - a[i, j]
    return out


@njit
def scratch(a: Array, b: Array) -> None:
    n, m = a.shape
    work = np.empty((n, m), a.dtype)
    for i in range(n):
        for j in range(m):
            work[i, j] = a[i, j] * b[i, j] - a[i, j]
    _mirror(work, b)


@njit
def temporaries(a: Array, b: Array) -> None:
    for _ in range(3):
        work = a * b - a
        _mirror(work, b)


@njit
def cast(a: Array, b: Array) -> Array:
    return a.astype(np.float64)


@njit
def library(a: Array, b: Array) -> Array:
    return np.where(a > b, a, b)


@njit
def _product(a: Array, b: Array, out: Array) -> Array:
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j] * b[i, j] - a[i, j]
    return out


@njit(parallel=True)
def _parallel_product(a: Array, b: Array, out: Array) -> Array:
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):
            out[i, j] += a[i, j] * b[i, j] - a[i, j]
    return out


@njit
def _mirror(work: Array, b: Array) -> None:
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] = work[b.shape[0] - 1 - i, j]


def by_hand(work: Array) -> dict[str, Callable[..., Any]]:
    return {
        "result": lambda a, b: _product(a, b, np.empty_like(a)),
        "expression": lambda a, b: _product(a, b, np.empty_like(a)),
        "parallel": lambda a, b: _parallel_product(a, b, np.zeros(a.shape, a.dtype)),
        "scratch": lambda a, b: _mirror(_product(a, b, work), b),
        "temporaries": lambda a, b: [_mirror(_product(a, b, work), b) for _ in range(3)],
        "cast": lambda a, b: a.astype(np.float64),
        "library": np.maximum,
    }
