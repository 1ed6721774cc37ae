"""Transpose a square matrix in place."""

import numpy as np
from numba import njit

from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(A: np.ndarray) -> None:
    for i in range(A.shape[0]):
        for j in range(i + 1, A.shape[0]):
            A[i, j], A[j, i] = A[j, i], A[i, j]


def reference(A: np.ndarray) -> Arrays:
    return {"A": A.T.copy()}


CUDA = """
extern "C" __global__ void transpose(real* A, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (j >= n || j <= i) return;
    real upper = A(i, j), lower = A(j, i);
    A(i, j) = lower;
    A(j, i) = upper;
}
"""

APP = Builtin(
    "Transpose a square matrix in place",
    kernel,
    shape=(4096, 4096),
    gpu_shape=(8192, 8192),
    square=True,
    arrays=lambda shape: {"A": shape},
    fill=randomise,
    launches=lambda shape: [Launch.covering("transpose", shape, n=shape[0])],
    reference=reference,
    cuda=CUDA,
)
