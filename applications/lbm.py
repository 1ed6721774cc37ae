"""One D2Q9 lattice Boltzmann step on a periodic grid, written with slices and whole-array expressions."""

import numpy as np
from numba import njit

from layoutevo.errors import InputError
from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

# The nine velocities, at rest, along the axes and along the diagonals, and the weight of each.
CX = (0, 1, 0, -1, 0, 1, -1, -1, 1)
CY = (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)
# The rate of relaxation. The method is stable below 2.
OMEGA = 1.25


@njit
def kernel(F: np.ndarray, G: np.ndarray) -> None:
    m, n, _ = F.shape
    real = F.dtype.type
    rho = np.zeros((m, n), F.dtype)
    ux, uy = np.zeros_like(rho), np.zeros_like(rho)
    for q in range(9):
        rho += F[:, :, q]
        ux += real(CX[q]) * F[:, :, q]
        uy += real(CY[q]) * F[:, :, q]
    ux /= rho
    uy /= rho
    isotropic = real(1) - real(1.5) * (ux * ux + uy * uy)
    for q in range(9):
        cu = real(3 * CX[q]) * ux + real(3 * CY[q]) * uy
        equilibrium = real(WEIGHTS[q]) * rho * (isotropic + cu + real(0.5) * cu * cu)
        relaxed = F[:, :, q] + real(OMEGA) * (equilibrium - F[:, :, q])
        i, j = CX[q] % m, CY[q] % n
        G[i:, j:, q] = relaxed[: m - i, : n - j]
        G[:i, j:, q] = relaxed[m - i :, : n - j]
        G[i:, :j, q] = relaxed[: m - i, n - j :]
        G[:i, :j, q] = relaxed[m - i :, n - j :]


def arrays(shape: Shape) -> dict[str, Shape]:
    if shape[2:] not in ((), (9,)):
        raise InputError("Each cell has 9 populations. End the shape with x9, or give two extents.")
    return {"F": (*shape[:2], 9), "G": (*shape[:2], 9)}


def fill(rng: np.random.Generator, F: np.ndarray, G: np.ndarray) -> None:
    """A fluid at rest, with each population disturbed by up to a tenth."""
    randomise(rng, F)
    F *= 0.2
    F += 0.9
    F *= WEIGHTS


def reference(F: np.ndarray, G: np.ndarray) -> Arrays:
    velocities = np.array([CX, CY], np.float64)
    rho = F.sum(axis=2, keepdims=True, dtype=np.float64)
    u = F @ velocities.T / rho
    cu = u @ velocities
    equilibrium = WEIGHTS * rho * (1 + 3 * cu + 4.5 * cu**2 - 1.5 * (u**2).sum(axis=2, keepdims=True))
    relaxed = (1 - OMEGA) * F + OMEGA * equilibrium
    return {"G": np.dstack([np.roll(relaxed[..., q], (CX[q], CY[q]), axis=(0, 1)) for q in range(9)])}


def launches(shape: Shape) -> list[Launch]:
    return [Launch.covering("advance", shape[:2], m=shape[0], n=shape[1], omega=OMEGA)]


CUDA = """
extern "C" __global__ void advance(const real* F, real* G, int m, int n, float omega) {
    const int cx[9] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, cy[9] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= m || j >= n) return;
    real f[9], rho = 0, ux = 0, uy = 0;
    #pragma unroll
    for (int q = 0; q < 9; q++) {
        f[q] = F(i, j, q);
        rho += f[q], ux += cx[q] * f[q], uy += cy[q] * f[q];
    }
    ux /= rho, uy /= rho;
    real isotropic = 1 - real(1.5) * (ux * ux + uy * uy);
    #pragma unroll
    for (int q = 0; q < 9; q++) {
        real weight = q == 0 ? real(4) / 9 : q < 5 ? real(1) / 9 : real(1) / 36;
        real cu = 3 * (cx[q] * ux + cy[q] * uy);
        real equilibrium = weight * rho * (isotropic + cu + real(0.5) * cu * cu);
        G((i + cx[q] + m) % m, (j + cy[q] + n) % n, q) = f[q] + omega * (equilibrium - f[q]);
    }
}
"""

APP = Builtin(
    "One D2Q9 lattice Boltzmann step on a periodic grid, written with slices",
    kernel,
    shape=(1024, 1024, 9),
    gpu_shape=(4096, 4096, 9),
    ranks=(2, 3),
    arrays=arrays,
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
    value_independent=False,  # what it allocates is traced with data
)
