"""Share each particle's mass among the eight nearest points of a periodic grid."""

import math

import numpy as np
from numba import njit

from layoutevo.applications._grids import corners
from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(G: np.ndarray, P: np.ndarray) -> None:
    ni, nj, nk = G.shape
    for n in range(len(P)):
        x, y, z = P[n, 0], P[n, 1], P[n, 2]
        i, j, k = int(x), int(y), int(z)
        u, v, w = x - i, y - j, z - k
        # The upper neighbour of the last point is point 0: an index less the extent wraps to it.
        for p, a in ((i, 1 - u), (i + 1 - ni, u)):
            for q, b in ((j, 1 - v), (j + 1 - nj, v)):
                G[p, q, k] += a * b * (1 - w)
                G[p, q, k + 1 - nk] += a * b * w


def count(shape: Shape) -> int:
    return math.prod(shape) // 8


def fill(rng: np.random.Generator, G: np.ndarray, P: np.ndarray) -> None:
    randomise(rng, P)
    P *= np.array(G.shape) * (1 - 1e-6)


def reference(G: np.ndarray, P: np.ndarray) -> Arrays:
    grid = G.astype(np.float64)
    for index, weight in corners(P):
        np.add.at(grid, tuple((index % G.shape).T), weight)
    return {"G": grid}


CUDA = """
extern "C" __global__ void deposit(real* G, const real* P, int count, int ni, int nj, int nk) {
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= count) return;
    real x = P(n, 0), y = P(n, 1), z = P(n, 2);
    int i = x, j = y, k = z;
    real u = x - i, v = y - j, w = z - k;
    for (int c = 0; c < 8; c++) {
        int p = i + (c >> 2), q = j + (c >> 1 & 1), r = k + (c & 1);
        real share = (c & 4 ? u : 1 - u) * (c & 2 ? v : 1 - v) * (c & 1 ? w : 1 - w);
        atomicAdd(&G(p == ni ? 0 : p, q == nj ? 0 : q, r == nk ? 0 : r), share);
    }
}
"""

APP = Builtin(
    "Share each particle's mass among the eight nearest points of a periodic grid",
    kernel,
    shape=(256, 256, 256),
    gpu_shape=(512, 512, 512),
    value_independent=False,
    arrays=lambda shape: {"G": shape, "P": (count(shape), 3)},
    fill=fill,
    launches=lambda s: [Launch.covering("deposit", (count(s),), count=count(s), ni=s[0], nj=s[1], nk=s[2])],
    reference=reference,
    cuda=CUDA,
)
