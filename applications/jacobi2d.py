"""One Jacobi sweep: a quarter of the sum of each cell's neighbours."""

import numpy as np
from numba import njit

from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(A: np.ndarray, B: np.ndarray) -> None:
    m, n = A.shape
    for i in range(m):
        for j in range(n):
            total = A.dtype.type(0)
            if i > 0:
                total += A[i - 1, j]
            if j > 0:
                total += A[i, j - 1]
            if i + 1 < m:
                total += A[i + 1, j]
            if j + 1 < n:
                total += A[i, j + 1]
            B[i, j] = total * A.dtype.type(0.25)


def reference(A: np.ndarray, B: np.ndarray) -> Arrays:
    framed = np.pad(A, 1)
    return {"B": (framed[:-2, 1:-1] + framed[2:, 1:-1] + framed[1:-1, :-2] + framed[1:-1, 2:]) / 4}


CUDA = """
extern "C" __global__ void sweep(const real* A, real* B, int m, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= m || j >= n) return;
    real total = 0;
    if (i > 0) total += A(i - 1, j);
    if (j > 0) total += A(i, j - 1);
    if (i + 1 < m) total += A(i + 1, j);
    if (j + 1 < n) total += A(i, j + 1);
    B(i, j) = total * real(0.25);
}
"""

APP = Builtin(
    "One Jacobi sweep: a quarter of the sum of each cell's neighbours",
    kernel,
    shape=(4096, 4096),
    gpu_shape=(8192, 8192),
    arrays=lambda shape: {"A": shape, "B": shape},
    fill=lambda rng, A, B: randomise(rng, A),
    launches=lambda shape: [Launch.covering("sweep", shape, m=shape[0], n=shape[1])],
    reference=reference,
    cuda=CUDA,
)
