"""Cholesky factorisation A = L·Lᵀ, row by row."""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(A: np.ndarray, L: np.ndarray) -> None:
    for i in range(A.shape[0]):
        for j in range(i + 1):
            total = A.dtype.type(0)
            for k in range(j):
                total += L[i, k] * L[j, k]
            if i == j:
                L[i, j] = np.sqrt(A[i, i] - total)
            else:
                pivot = L[j, j]
                L[i, j] = (A[i, j] - total) / pivot


def fill(rng: np.random.Generator, A: np.ndarray, L: np.ndarray) -> None:
    randomise(rng, A)
    A += A.T.copy()
    A[np.diag_indices_from(A)] += 2 * len(A)  # symmetric and dominant, hence positive definite


def reference(A: np.ndarray, L: np.ndarray) -> Arrays:
    return {"L": np.linalg.cholesky(A.astype(np.float64))}


def launches(shape: Shape) -> list[Launch]:
    return [Launch.covering("column", (shape[0] - j,), n=shape[0], j=j) for j in range(shape[0])]


# Each thread works out the pivot from values that it loads anyway, so a column takes one launch.
CUDA = """
extern "C" __global__ void column(const real* A, real* L, int n, int j) {
    int i = j + blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    real total = 0, squares = 0;
    for (int k = 0; k < j; k++) {
        real above = L(j, k);
        total += L(i, k) * above;
        squares += above * above;
    }
    real pivot = sqrt(A(j, j) - squares);
    L(i, j) = i == j ? pivot : (A(i, j) - total) / pivot;
}
"""

APP = Builtin(
    "Cholesky factorisation A = L·Lᵀ, row by row",
    kernel,
    shape=(1024, 1024),
    gpu_shape=(1024, 1024),
    square=True,
    arrays=lambda shape: {"A": shape, "L": shape},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
