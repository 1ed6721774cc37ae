"""Crout factorisation A = L·U, with ones on the diagonal of U."""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(A: np.ndarray, L: np.ndarray, U: np.ndarray) -> None:
    n = A.shape[0]
    for i in range(n):
        U[i, i] = 1
    for j in range(n):
        for i in range(j, n):
            total = A.dtype.type(0)
            for k in range(j):
                total += L[i, k] * U[k, j]
            L[i, j] = A[i, j] - total
        for i in range(j, n):
            total = A.dtype.type(0)
            for k in range(j):
                total += L[j, k] * U[k, i]
            U[j, i] = (A[j, i] - total) / L[j, j]


def fill(rng: np.random.Generator, A: np.ndarray, L: np.ndarray, U: np.ndarray) -> None:
    randomise(rng, A)
    A[np.diag_indices_from(A)] += len(A)  # dominant, so no pivoting is needed


def reference(A: np.ndarray, L: np.ndarray, U: np.ndarray) -> Arrays:
    """Gaussian elimination by rank-one updates."""
    work = A.astype(np.float64)
    for k in range(len(A)):
        work[k, k + 1 :] /= work[k, k]
        work[k + 1 :, k + 1 :] -= np.outer(work[k + 1 :, k], work[k, k + 1 :])
    return {"L": np.tril(work), "U": np.triu(work, 1) + np.eye(len(A))}


def launches(shape: Shape) -> list[Launch]:
    n = shape[0]
    return [Launch.covering(name, (n - j,), n=n, j=j) for j in range(n) for name in ("column", "row")]


CUDA = """
extern "C" __global__ void column(const real* A, real* L, const real* U, int n, int j) {
    int i = j + blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    real total = 0;
    for (int k = 0; k < j; k++) total += L(i, k) * U(k, j);
    L(i, j) = A(i, j) - total;
}

extern "C" __global__ void row(const real* A, const real* L, real* U, int n, int j) {
    int i = j + blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    real total = 0;
    for (int k = 0; k < j; k++) total += L(j, k) * U(k, i);
    U(j, i) = i == j ? real(1) : (A(j, i) - total) / L(j, j);
}
"""

APP = Builtin(
    "Crout factorisation A = L·U, with ones on the diagonal of U",
    kernel,
    shape=(1024, 1024),
    gpu_shape=(1024, 1024),
    square=True,
    arrays=lambda shape: {"A": shape, "L": shape, "U": shape},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
