"""Steer charged particles through a periodic magnetic field."""

import math

import numpy as np
from numba import njit

from layoutevo.applications._grids import MIX, interpolate, mix, scatter
from layoutevo.errors import InputError
from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays

STEPS = 64


@njit
def _component(B: np.ndarray, i: int, j: int, k: int, c: int, u: float, v: float, w: float) -> float:
    near = mix(mix(B[i, j, k, c], B[i, j, k + 1, c], w), mix(B[i, j + 1, k, c], B[i, j + 1, k + 1, c], w), v)
    i += 1
    far = mix(mix(B[i, j, k, c], B[i, j, k + 1, c], w), mix(B[i, j + 1, k, c], B[i, j + 1, k + 1, c], w), v)
    return mix(near, far, u)


@njit
def _locate(x: float, period: int) -> tuple[int, float]:
    x -= period * np.floor(x * (1 / period))
    cell = min(int(x), period - 1)
    return cell, x - cell


@njit
def kernel(B: np.ndarray, P: np.ndarray) -> None:
    for n in range(len(P)):
        x, y, z, vx, vy, vz = P[n, 0], P[n, 1], P[n, 2], P[n, 3], P[n, 4], P[n, 5]
        for _ in range(STEPS):
            i, u = _locate(x, B.shape[0] - 1)
            j, v = _locate(y, B.shape[1] - 1)
            k, w = _locate(z, B.shape[2] - 1)
            bx = _component(B, i, j, k, 0, u, v, w)
            by = _component(B, i, j, k, 1, u, v, w)
            bz = _component(B, i, j, k, 2, u, v, w)
            vx, vy, vz = vx + vy * bz - vz * by, vy + vz * bx - vx * bz, vz + vx * by - vy * bx
            x, y, z = x + vx, y + vy, z + vz
        P[n, 0], P[n, 1], P[n, 2], P[n, 3], P[n, 4], P[n, 5] = x, y, z, vx, vy, vz


def arrays(shape: Shape) -> dict[str, Shape]:
    if shape[3:] not in ((), (3,)):
        raise InputError("The field has 3 components. End the shape with x3, or give three extents.")
    return {"B": (*shape[:3], 3), "P": (max(math.prod(shape[:3]) // 128, 8), 6)}


def fill(rng: np.random.Generator, B: np.ndarray, P: np.ndarray) -> None:
    """A weak, smooth field whose last plane on each axis repeats the first."""
    x, y, z = np.ix_(*(np.linspace(0, 2 * np.pi, extent) for extent in B.shape[:3]))
    for component, (a, b) in enumerate([(z, y), (x, z), (y, x)]):
        B[..., component] = 0.01 * (np.sin(a) + np.cos(b))
    scatter(rng, P, B.shape[:3])


def reference(B: np.ndarray, P: np.ndarray) -> Arrays:
    place, velocity = P[:, :3].astype(np.float64), P[:, 3:].astype(np.float64)
    for _ in range(STEPS):
        velocity += np.cross(velocity, interpolate(B, place % (np.array(B.shape[:3]) - 1)))
        place += velocity
    return {"P": np.hstack([place, velocity])}


def launches(s: Shape) -> list[Launch]:
    count = arrays(s)["P"][0]
    return [Launch.covering("steer", (count,), count=count, steps=STEPS, ni=s[0], nj=s[1], nk=s[2])]


CUDA = (
    MIX
    + """
__device__ real component(const real* B, int i, int j, int k, int c, real u, real v, real w) {
    real near = mix(mix(B(i, j, k, c), B(i, j, k + 1, c), w),
                    mix(B(i, j + 1, k, c), B(i, j + 1, k + 1, c), w), v);
    i += 1;
    real far = mix(mix(B(i, j, k, c), B(i, j, k + 1, c), w),
                   mix(B(i, j + 1, k, c), B(i, j + 1, k + 1, c), w), v);
    return mix(near, far, u);
}

__device__ int locate(real x, int period, real& fraction) {
    x -= period * floor(x * (real(1) / period));
    int cell = min(int(x), period - 1);
    fraction = x - cell;
    return cell;
}

extern "C" __global__ void steer(const real* B, real* P, int count, int steps, int ni, int nj, int nk) {
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= count) return;
    real x = P(n, 0), y = P(n, 1), z = P(n, 2), vx = P(n, 3), vy = P(n, 4), vz = P(n, 5), u, v, w;
    for (int s = 0; s < steps; s++) {
        int i = locate(x, ni - 1, u), j = locate(y, nj - 1, v), k = locate(z, nk - 1, w);
        real bx = component(B, i, j, k, 0, u, v, w), by = component(B, i, j, k, 1, u, v, w);
        real bz = component(B, i, j, k, 2, u, v, w);
        real ax = vy * bz - vz * by, ay = vz * bx - vx * bz, az = vx * by - vy * bx;
        vx += ax, vy += ay, vz += az;
        x += vx, y += vy, z += vz;
    }
    P(n, 0) = x, P(n, 1) = y, P(n, 2) = z, P(n, 3) = vx, P(n, 4) = vy, P(n, 5) = vz;
}
"""
)

APP = Builtin(
    "Steer charged particles through a periodic magnetic field",
    kernel,
    shape=(201, 201, 301, 3),
    gpu_shape=(201, 201, 301, 3),
    ranks=(3, 4),
    value_independent=False,
    arrays=arrays,
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
