"""One Boris step of charged particles, which take six field values from the cell that they are in.

Each component of the electric and the magnetic field is an array of its own. The grid is periodic, and the
particles are in no order. The fields are scaled by the charge over the mass, and by half the time step.
"""

import math

import numpy as np
from numba import njit

from layoutevo.applications._grids import scatter
from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

FIELDS = ("Ex", "Ey", "Ez", "Bx", "By", "Bz")
CELLS_FOR_A_PARTICLE = 8


@njit
def wrapped(x: float, period: int) -> float:
    return x + period if x < 0 else x - period if x >= period else x


@njit
def kernel(
    Ex: np.ndarray,
    Ey: np.ndarray,
    Ez: np.ndarray,
    Bx: np.ndarray,
    By: np.ndarray,
    Bz: np.ndarray,
    X: np.ndarray,
    V: np.ndarray,
) -> None:
    ni, nj, nk = Ex.shape
    for n in range(len(X)):
        x, y, z = X[n, 0], X[n, 1], X[n, 2]
        i, j, k = min(int(x), ni - 1), min(int(y), nj - 1), min(int(z), nk - 1)
        ex, ey, ez = Ex[i, j, k], Ey[i, j, k], Ez[i, j, k]
        bx, by, bz = Bx[i, j, k], By[i, j, k], Bz[i, j, k]
        ux, uy, uz = V[n, 0] + ex, V[n, 1] + ey, V[n, 2] + ez
        wx, wy, wz = ux + uy * bz - uz * by, uy + uz * bx - ux * bz, uz + ux * by - uy * bx
        scale = 2 / (1 + bx * bx + by * by + bz * bz)
        vx = ux + scale * (wy * bz - wz * by) + ex
        vy = uy + scale * (wz * bx - wx * bz) + ey
        vz = uz + scale * (wx * by - wy * bx) + ez
        V[n, 0], V[n, 1], V[n, 2] = vx, vy, vz
        X[n, 0], X[n, 1], X[n, 2] = wrapped(x + vx, ni), wrapped(y + vy, nj), wrapped(z + vz, nk)


def count(shape: Shape) -> int:
    return math.prod(shape) // CELLS_FOR_A_PARTICLE


def fill(rng: np.random.Generator, *arrays: np.ndarray) -> None:
    """The fields are weak, so that a particle crosses about one cell in a step."""
    *fields, X, V = arrays
    randomise(rng, *fields)
    for field in fields:
        field -= 0.5
        field *= 0.02
    particles = np.empty((len(X), 6))
    scatter(rng, particles, fields[0].shape)
    X[:], V[:] = particles[:, :3], particles[:, 3:]


def reference(*arrays: np.ndarray) -> Arrays:
    *fields, X, V = arrays
    E, B = np.hsplit(np.stack([field[tuple(X.astype(int).T)] for field in fields], 1).astype(np.float64), 2)
    before = V + E
    turn = 2 * np.cross(before + np.cross(before, B), B) / (1 + (B**2).sum(axis=1, keepdims=True))
    velocity = before + turn + E
    return {"X": (X + velocity) % fields[0].shape, "V": velocity}


CUDA = """
__device__ real wrapped(real x, int period) { return x < 0 ? x + period : x >= period ? x - period : x; }

extern "C" __global__ void push(const real* Ex, const real* Ey, const real* Ez,
                                const real* Bx, const real* By, const real* Bz,
                                real* X, real* V, int count, int ni, int nj, int nk) {
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= count) return;
    real x = X(n, 0), y = X(n, 1), z = X(n, 2);
    int i = min(int(x), ni - 1), j = min(int(y), nj - 1), k = min(int(z), nk - 1);
    real ex = Ex(i, j, k), ey = Ey(i, j, k), ez = Ez(i, j, k);
    real bx = Bx(i, j, k), by = By(i, j, k), bz = Bz(i, j, k);
    real ux = V(n, 0) + ex, uy = V(n, 1) + ey, uz = V(n, 2) + ez;
    real wx = ux + uy * bz - uz * by, wy = uy + uz * bx - ux * bz, wz = uz + ux * by - uy * bx;
    real scale = 2 / (1 + bx * bx + by * by + bz * bz);
    real vx = ux + scale * (wy * bz - wz * by) + ex;
    real vy = uy + scale * (wz * bx - wx * bz) + ey;
    real vz = uz + scale * (wx * by - wy * bx) + ez;
    V(n, 0) = vx, V(n, 1) = vy, V(n, 2) = vz;
    X(n, 0) = wrapped(x + vx, ni), X(n, 1) = wrapped(y + vy, nj), X(n, 2) = wrapped(z + vz, nk);
}
"""

APP = Builtin(
    "Push charged particles by six field arrays, which each particle reads at one index",
    kernel,
    shape=(150, 150, 150),
    gpu_shape=(400, 400, 400),
    value_independent=False,
    arrays=lambda shape: dict.fromkeys(FIELDS, shape) | dict.fromkeys("XV", (count(shape), 3)),
    fill=fill,
    launches=lambda s: [Launch.covering("push", (count(s),), count=count(s), ni=s[0], nj=s[1], nk=s[2])],
    reference=reference,
    cuda=CUDA,
)
