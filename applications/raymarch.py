"""Sum a volume along random rays, with trilinear samples."""

import math

import numpy as np
from numba import njit

from layoutevo.applications._grids import MIX, clear_border, interpolate, mix, scatter
from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

STEPS = 64


@njit
def kernel(V: np.ndarray, rays: np.ndarray, sums: np.ndarray) -> None:
    ni, nj, nk = V.shape
    for n in range(len(rays)):
        x, y, z, dx, dy, dz = rays[n, 0], rays[n, 1], rays[n, 2], rays[n, 3], rays[n, 4], rays[n, 5]
        total, steps = 0.0, 0
        while steps < STEPS and 0 <= x < ni - 1 and 0 <= y < nj - 1 and 0 <= z < nk - 1:
            i, j, k = int(x), int(y), int(z)
            u, v, w = x - i, y - j, z - k
            near = mix(mix(V[i, j, k], V[i, j, k + 1], w), mix(V[i, j + 1, k], V[i, j + 1, k + 1], w), v)
            i += 1
            far = mix(mix(V[i, j, k], V[i, j, k + 1], w), mix(V[i, j + 1, k], V[i, j + 1, k + 1], w), v)
            total += mix(near, far, u)
            x, y, z, steps = x + dx, y + dy, z + dz, steps + 1
        sums[n] = total


def count(shape: Shape) -> int:
    return max(math.prod(shape) // 128, 8)


def fill(rng: np.random.Generator, V: np.ndarray, rays: np.ndarray, sums: np.ndarray) -> None:
    randomise(rng, V)
    clear_border(V)
    scatter(rng, rays, V.shape)


def reference(V: np.ndarray, rays: np.ndarray, sums: np.ndarray) -> Arrays:
    return {"sums": np.sum([interpolate(V, rays[:, :3] + n * rays[:, 3:]) for n in range(STEPS)], axis=0)}


def launches(s: Shape) -> list[Launch]:
    return [Launch.covering("march", (count(s),), count=count(s), steps=STEPS, ni=s[0], nj=s[1], nk=s[2])]


CUDA = (
    MIX
    + """
extern "C" __global__ void march(const real* V, const real* rays, real* sums,
                                 int count, int steps, int ni, int nj, int nk) {
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= count) return;
    real x = rays(n, 0), y = rays(n, 1), z = rays(n, 2), dx = rays(n, 3), dy = rays(n, 4), dz = rays(n, 5);
    real total = 0;
    for (int s = 0; s < steps && x >= 0 && x < ni - 1 && y >= 0 && y < nj - 1 && z >= 0 && z < nk - 1; s++) {
        int i = x, j = y, k = z;
        real u = x - i, v = y - j, w = z - k;
        real near = mix(mix(V(i, j, k), V(i, j, k + 1), w), mix(V(i, j + 1, k), V(i, j + 1, k + 1), w), v);
        i += 1;
        real far = mix(mix(V(i, j, k), V(i, j, k + 1), w), mix(V(i, j + 1, k), V(i, j + 1, k + 1), w), v);
        total += mix(near, far, u);
        x += dx, y += dy, z += dz;
    }
    sums(n) = total;
}
"""
)

APP = Builtin(
    "Sum a volume along random rays, with trilinear samples",
    kernel,
    shape=(256, 256, 256),
    gpu_shape=(512, 512, 512),
    value_independent=False,
    arrays=lambda shape: {"V": shape, "rays": (count(shape), 6), "sums": (count(shape),)},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
