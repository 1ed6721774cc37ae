"""Rotate an image by 60° with bilinear interpolation."""

import math

import numpy as np
from numba import njit

from layoutevo.applications._grids import clear_border, interpolate
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

COS, SIN = math.cos(math.pi / 3), math.sin(math.pi / 3)


@njit
def kernel(A: np.ndarray, B: np.ndarray) -> None:
    m, n = A.shape
    ci, cj = (m - 1) / 2, (n - 1) / 2
    for i in range(m):
        for j in range(n):
            y = ci + COS * (i - ci) - SIN * (j - cj)
            x = cj + SIN * (i - ci) + COS * (j - cj)
            value = 0.0
            if 0 <= y < m - 1 and 0 <= x < n - 1:
                p, q = int(y), int(x)
                v, u = y - p, x - q
                value = (1 - v) * ((1 - u) * A[p, q] + u * A[p, q + 1])
                value += v * ((1 - u) * A[p + 1, q] + u * A[p + 1, q + 1])
            B[i, j] = value


def fill(rng: np.random.Generator, A: np.ndarray, B: np.ndarray) -> None:
    randomise(rng, A)
    clear_border(A)


def reference(A: np.ndarray, B: np.ndarray) -> Arrays:
    centre = (np.array(A.shape) - 1) / 2
    points = (np.argwhere(np.ones(A.shape)) - centre) @ np.array([[COS, SIN], [-SIN, COS]]) + centre
    return {"B": interpolate(A, points).reshape(A.shape)}


CUDA = """
extern "C" __global__ void rotate(const real* A, real* B, int m, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= m || j >= n) return;
    const real c = 0.5, s = 0.8660254037844386;
    real ci = real(m - 1) / 2, cj = real(n - 1) / 2, value = 0;
    real y = ci + c * (i - ci) - s * (j - cj), x = cj + s * (i - ci) + c * (j - cj);
    if (y >= 0 && y < m - 1 && x >= 0 && x < n - 1) {
        int p = y, q = x;
        real v = y - p, u = x - q;
        value = (1 - v) * ((1 - u) * A(p, q) + u * A(p, q + 1))
              + v * ((1 - u) * A(p + 1, q) + u * A(p + 1, q + 1));
    }
    B(i, j) = value;
}
"""

APP = Builtin(
    "Rotate an image by 60° with bilinear interpolation",
    kernel,
    shape=(4096, 4096),
    gpu_shape=(16384, 16384),
    arrays=lambda shape: {"A": shape, "B": shape},
    fill=fill,
    launches=lambda shape: [Launch.covering("rotate", shape, m=shape[0], n=shape[1])],
    reference=reference,
    cuda=CUDA,
)
