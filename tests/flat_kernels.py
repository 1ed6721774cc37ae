"""Kernels over flat buffers, as people write them. Each case gives arguments for any rows and columns."""

import numpy as np
from numba import njit, prange

COMPONENTS = 3


def noise(*shape):
    return np.random.default_rng(sum(shape)).random(shape)


@njit
def rotate(image, pixels):
    n = len(image)
    for r in range(n):
        for c in range(image.shape[1]):
            pixels[(image.shape[1] - 1 - c) * n + r] = 2 * image[r, c]


@njit
def down_the_volume(volume, nz, ny, nx):
    for x in range(nx):
        for y in range(ny):
            for z in range(1, nz):
                volume[(z * ny + y) * nx + x] += volume[((z - 1) * ny + y) * nx + x]


@njit
def heights(p):
    total = 0.0
    for i in range(len(p) // COMPONENTS):
        total += p[COMPONENTS * i + 1]
    return total


@njit("void(f8[:], i8, i8, i8)")
def pitched(A, width, height, pitch):
    for x in range(width):
        for y in range(1, height):
            # The row above has its sum already.
            at = y * pitch + x
            A[at] += A[at - pitch]


@njit
def across_rows(A, B, ny, nx):
    for j in range(nx):
        for i in range(ny - 1):
            idx = i * nx + j
            B[idx] = A[idx + 1] - 2 * A[idx - 1] + A[idx - nx] + A[-1]
    return B


@njit
def running(A, out, ny, nx):
    k = 0
    for j in range(nx):
        at = j
        for i in range(ny):
            out[k] = A[at] + i
            at += nx
            k += 1


@njit
def cell(i, j, width):
    return i * width + j


@njit
def relax(old, new, ny, nx):
    for j in range(nx):
        for i in range(ny):
            left = old[cell(i, j - 1, nx)] if j > 0 else 0.0
            new[cell(i, j, nx)] = left + old[cell((i + 1) % ny, min(j + 1, nx - 1), nx)]


@njit
def stepping(u, v, ny, nx):
    for _ in range(3):
        relax(u, v, ny, nx)
        u, v = v, u


@njit(parallel=True)
def with_halo(A, out, ny, nx):
    for j in prange(1, nx + 1):
        for i in range(1, ny + 1):
            out[i * (nx + 2) + j] = A[i * (nx + 2) + j + 1] + A[(i - 1) * (nx + 2) + j - 1]


@njit
def reshaping(x, y, dims):
    x = x.reshape(dims)
    for j in range(dims[1]):
        for i in range(dims[0]):
            y[i, j] += x[i, j]
    return y.ravel()


@njit
def raveling(A, n):
    cells = A.ravel()
    for j in range(n):
        for i in range(1, cells.size // n):
            cells[i * n + j] += A[i - 1, j]


@njit
def scattering(grid, rows, columns, nx):
    for k in range(len(rows)):
        at = rows[k] * nx + columns[k] % nx
        grid[at] += k


def made(scale):
    @njit
    def scaled(A, n):
        for j in range(n):
            for i in range(len(A) // n):
                A[i * n + j] *= scale + i

    return scaled


CASES = {
    "rotate": (rotate, lambda m, n: (noise(m, n), noise(m * n))),
    "volume": (down_the_volume, lambda m, n: (noise(4 * m * n), 4, m, n)),
    "components": (heights, lambda m, n: (noise(m * n * 3),)),
    "pitch": (pitched, lambda m, n: (noise(m * (n + 3)), n, m, n + 3)),
    "across": (across_rows, lambda m, n: (noise(m * n), noise(m * n) + 1, m, n)),
    "running": (running, lambda m, n: (noise(m * n), noise(m * n) + 1, m, n)),
    "helpers": (stepping, lambda m, n: (noise(m * n), noise(m * n) + 1, m, n)),
    "halo": (with_halo, lambda m, n: (noise((m + 2) * (n + 2)), noise((m + 2) * (n + 2)) + 1, m, n)),
    "reshape": (reshaping, lambda m, n: (noise(m * n), noise(m, n), (m, n))),
    "ravel": (raveling, lambda m, n: (noise(m, n), n)),
    "scatter": (scattering, lambda m, n: (noise(m * n), np.arange(-m, m), np.arange(2 * m) * 7 - 9, n)),
    "closure": (made(2.0), lambda m, n: (noise(m * n), n)),
}
