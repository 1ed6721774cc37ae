"""The obvious fix for `nbody`, `push` and `align`, each written as a kernel of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba import njit

from layoutevo.applications import align, builtin
from layoutevo.applications.align import GAP, MATCH, MISMATCH
from layoutevo.applications.nbody import SOFTENING, STEP
from layoutevo.applications.push import wrapped
from layoutevo.layout import Shape
from layoutevo.program import Builtin
from layoutevo.program.builtin import Arrays

Array = np.ndarray


@dataclass(frozen=True)
class Fix:
    """`convert` turns the built-in's arrays into this kernel's. `cuda` takes the built-in's launches."""

    words: str
    convert: Callable[..., Arrays]
    kernel: Any
    cuda: str


def fixed_builtin(name: str, shape: Shape) -> Builtin:
    """The built-in with its fix, for one shape."""
    app, fix = builtin(name), FIXES[name]
    converted = fix.convert(*app.inputs(shape).values())

    def fill(rng: np.random.Generator, *arrays: Array) -> None:
        for array, values in zip(arrays, converted.values()):
            array[...] = values

    return replace(
        app,
        kernel=fix.kernel,
        cuda=fix.cuda,
        fill=fill,
        arrays=lambda _: {key: array.shape for key, array in converted.items()},
        dtypes=lambda _: {key: array.dtype for key, array in converted.items()},
    )


def by_field(P: Array) -> Arrays:
    return {name.upper(): P[name].copy() for name in ("x", "y", "z", "vx", "vy", "vz", "mass", "pinned")}


@njit(fastmath=True, error_model="numpy")
def nbody_by_field(
    X: Array, Y: Array, Z: Array, VX: Array, VY: Array, VZ: Array, MASS: Array, PINNED: Array
) -> None:
    real = X.dtype.type
    step, softening = real(STEP), real(SOFTENING)
    for i in range(len(X)):
        x, y, z = X[i], Y[i], Z[i]
        ax = ay = az = real(0)
        for j in range(len(X)):
            dx, dy, dz = X[j] - x, Y[j] - y, Z[j] - z
            square = dx * dx + dy * dy + dz * dz + softening
            pull = MASS[j] / (square * np.sqrt(square))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        VX[i] += step * ax
        VY[i] += step * ay
        VZ[i] += step * az
    for i in range(len(X)):
        if not PINNED[i]:
            X[i] += step * VX[i]
            Y[i] += step * VY[i]
            Z[i] += step * VZ[i]


NBODY_BY_FIELD = """
extern "C" __global__ void attract(const real* X, const real* Y, const real* Z, real* VX, real* VY, real* VZ,
                                   const real* MASS, int count, float step, float softening) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    real x = X(i), y = Y(i), z = Z(i), ax = 0, ay = 0, az = 0;
    for (int j = 0; j < count; j++) {
        real dx = X(j) - x, dy = Y(j) - y, dz = Z(j) - z;
        real inverse = rsqrt(dx * dx + dy * dy + dz * dz + softening);
        real pull = MASS(j) * inverse * inverse * inverse;
        ax += pull * dx, ay += pull * dy, az += pull * dz;
    }
    VX(i) += step * ax, VY(i) += step * ay, VZ(i) += step * az;
}

extern "C" __global__ void advance(real* X, real* Y, real* Z, const real* VX, const real* VY, const real* VZ,
                                   const unsigned char* PINNED, int count, float step) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count || PINNED(i)) return;
    X(i) += step * VX(i), Y(i) += step * VY(i), Z(i) += step * VZ(i);
}
"""


def interleaved(*arrays: Array) -> Arrays:
    return {"F": np.stack(arrays[:6], axis=-1), "X": arrays[6], "V": arrays[7]}


@njit
def push_interleaved(F: Array, X: Array, V: Array) -> None:
    ni, nj, nk, _ = F.shape
    for n in range(len(X)):
        x, y, z = X[n, 0], X[n, 1], X[n, 2]
        i, j, k = min(int(x), ni - 1), min(int(y), nj - 1), min(int(z), nk - 1)
        ex, ey, ez = F[i, j, k, 0], F[i, j, k, 1], F[i, j, k, 2]
        bx, by, bz = F[i, j, k, 3], F[i, j, k, 4], F[i, j, k, 5]
        ux, uy, uz = V[n, 0] + ex, V[n, 1] + ey, V[n, 2] + ez
        wx, wy, wz = ux + uy * bz - uz * by, uy + uz * bx - ux * bz, uz + ux * by - uy * bx
        scale = 2 / (1 + bx * bx + by * by + bz * bz)
        vx = ux + scale * (wy * bz - wz * by) + ex
        vy = uy + scale * (wz * bx - wx * bz) + ey
        vz = uz + scale * (wx * by - wy * bx) + ez
        V[n, 0], V[n, 1], V[n, 2] = vx, vy, vz
        X[n, 0], X[n, 1], X[n, 2] = wrapped(x + vx, ni), wrapped(y + vy, nj), wrapped(z + vz, nk)


PUSH_INTERLEAVED = """
__device__ real wrapped(real x, int period) { return x < 0 ? x + period : x >= period ? x - period : x; }

extern "C" __global__ void push(const real* F, real* X, real* V, int count, int ni, int nj, int nk) {
    int n = blockIdx.x * blockDim.x + threadIdx.x;
    if (n >= count) return;
    real x = X(n, 0), y = X(n, 1), z = X(n, 2);
    int i = min(int(x), ni - 1), j = min(int(y), nj - 1), k = min(int(z), nk - 1);
    real ex = F(i, j, k, 0), ey = F(i, j, k, 1), ez = F(i, j, k, 2);
    real bx = F(i, j, k, 3), by = F(i, j, k, 4), bz = F(i, j, k, 5);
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


def skewed(H: Array, a: Array, b: Array) -> Arrays:
    """Element (i, j) goes to (i + j, i), which about doubles the storage."""
    S = np.zeros((sum(H.shape) - 1, len(H)), H.dtype)
    for i, row in enumerate(H):
        S[i : i + len(row), i] = row
    return {"S": S, "a": a, "b": b}


@njit
def align_skewed(S: Array, a: Array, b: Array) -> None:
    m, n = len(a) + 1, len(b) + 1
    real = S.dtype.type
    for d in range(2, m + n - 1):
        for i in range(max(1, d - n + 1), min(d, m)):
            paired = S[d - 2, i - 1] + real(MATCH if a[i - 1] == b[d - i - 1] else MISMATCH)
            S[d, i] = max(real(0), paired, S[d - 1, i - 1] + real(GAP), S[d - 1, i] + real(GAP))


ALIGN_SKEWED = f"""
const int MATCH = {MATCH}, MISMATCH = {MISMATCH}, GAP = {GAP}, SQUARE = {align.SQUARE};

extern "C" __global__ void sweep(real* S, const unsigned char* a, const unsigned char* b,
                                 int band, int first, int m, int n) {{
    int row = first + blockIdx.x, i = 1 + row * SQUARE + threadIdx.x, left = 1 + (band - row) * SQUARE;
    for (int step = 0; step < 2 * SQUARE - 1; step++) {{
        int across = step - int(threadIdx.x), j = left + across, d = i + j;
        if (across >= 0 && across < SQUARE && i < m && j < n) {{
            real paired = S(d - 2, i - 1) + (a(i - 1) == b(j - 1) ? MATCH : MISMATCH);
            S(d, i) = fmax(fmax(real(0), paired), fmax(S(d - 1, i - 1), S(d - 1, i)) + GAP);
        }}
        __syncthreads();
    }}
}}
"""

FIXES = {
    "nbody": Fix("an array for each field", by_field, nbody_by_field, NBODY_BY_FIELD),
    "push": Fix("one interleaved array", interleaved, push_interleaved, PUSH_INTERLEAVED),
    "align": Fix("a skewed table of twice the size", skewed, align_skewed, ALIGN_SKEWED),
}
