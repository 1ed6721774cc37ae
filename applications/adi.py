"""Implicit diffusion: a tridiagonal solve along each row, then along each column."""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(U: np.ndarray, G: np.ndarray) -> None:
    m, n = U.shape
    r = U.dtype.type(0.5)
    for i in range(m):
        last = U.dtype.type(0)
        for j in range(n):
            last = (U[i, j] + r * last) * G[j]
            U[i, j] = last
        for j in range(n - 2, -1, -1):
            last = U[i, j] + r * G[j] * last
            U[i, j] = last
    for j in range(n):
        last = U.dtype.type(0)
        for i in range(m):
            last = (U[i, j] + r * last) * G[i]
            U[i, j] = last
        for i in range(m - 2, -1, -1):
            last = U[i, j] + r * G[i] * last
            U[i, j] = last


def fill(rng: np.random.Generator, U: np.ndarray, G: np.ndarray) -> None:
    """G holds the reciprocal pivots of the matrix with rows (-1/2, 2, -1/2)."""
    randomise(rng, U)
    for n in range(len(G)):
        G[n] = 1 / (2 - (G[n - 1] / 4 if n else 0))


def reference(U: np.ndarray, G: np.ndarray) -> Arrays:
    down, across = (2 * np.eye(n) - (np.eye(n, k=1) + np.eye(n, k=-1)) / 2 for n in U.shape)
    return {"U": np.linalg.solve(down, np.linalg.solve(across, U.T).T)}


def launches(shape: Shape) -> list[Launch]:
    m, n = shape
    return [Launch.covering("rows", (m,), m=m, n=n), Launch.covering("columns", (n,), m=m, n=n)]


CUDA = """
extern "C" __global__ void rows(real* U, const real* G, int m, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= m) return;
    real last = 0, r = 0.5;
    for (int j = 0; j < n; j++) { last = (U(i, j) + r * last) * G(j); U(i, j) = last; }
    for (int j = n - 2; j >= 0; j--) { last = U(i, j) + r * G(j) * last; U(i, j) = last; }
}

extern "C" __global__ void columns(real* U, const real* G, int m, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x;
    if (j >= n) return;
    real last = 0, r = 0.5;
    for (int i = 0; i < m; i++) { last = (U(i, j) + r * last) * G(i); U(i, j) = last; }
    for (int i = m - 2; i >= 0; i--) { last = U(i, j) + r * G(i) * last; U(i, j) = last; }
}
"""

APP = Builtin(
    "Implicit diffusion: a tridiagonal solve along each row, then along each column",
    kernel,
    shape=(4096, 4096),
    gpu_shape=(8192, 8192),
    arrays=lambda shape: {"U": shape, "G": (max(shape),)},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
