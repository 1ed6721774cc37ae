"""One sweep of the Himeno 19-point pressure stencil."""

import numpy as np
from numba import njit

from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(
    A: np.ndarray, B: np.ndarray, C: np.ndarray, P: np.ndarray, W1: np.ndarray, W2: np.ndarray
) -> None:
    sixth, omega = P.dtype.type(1 / 6), P.dtype.type(0.8)
    for i in range(1, P.shape[0] - 1):
        for j in range(1, P.shape[1] - 1):
            for k in range(1, P.shape[2] - 1):
                a0, a1, a2 = A[i, j, k, 0], A[i, j, k, 1], A[i, j, k, 2]
                b0, b1, b2 = B[i, j, k, 0], B[i, j, k, 1], B[i, j, k, 2]
                c0, c1, c2 = C[i, j, k, 0], C[i, j, k, 1], C[i, j, k, 2]
                s = a0 * P[i + 1, j, k] + a1 * P[i, j + 1, k] + a2 * P[i, j, k + 1]
                s += b0 * (P[i + 1, j + 1, k] - P[i + 1, j - 1, k] - P[i - 1, j + 1, k] + P[i - 1, j - 1, k])
                s += b1 * (P[i, j + 1, k + 1] - P[i, j - 1, k + 1] - P[i, j + 1, k - 1] + P[i, j - 1, k - 1])
                s += b2 * (P[i + 1, j, k + 1] - P[i - 1, j, k + 1] - P[i + 1, j, k - 1] + P[i - 1, j, k - 1])
                s += c0 * P[i - 1, j, k] + c1 * P[i, j - 1, k] + c2 * P[i, j, k - 1]
                residual = (s + W1[i, j, k]) * sixth - P[i, j, k]
                W2[i, j, k] = P[i, j, k] + omega * residual


def reference(
    A: np.ndarray, B: np.ndarray, C: np.ndarray, P: np.ndarray, W1: np.ndarray, W2: np.ndarray
) -> Arrays:
    def at(step: np.ndarray) -> np.ndarray:
        return np.roll(P, tuple(-step), (0, 1, 2))

    unit = np.eye(3, dtype=int)
    s = W1 + sum(A[..., n] * at(unit[n]) + C[..., n] * at(-unit[n]) for n in range(3))
    for n in range(3):
        u, v = unit[n], unit[(n + 1) % 3]
        s += B[..., n] * (at(u + v) - at(u - v) - at(v - u) + at(-u - v))
    return {"W2": np.pad((P + 0.8 * (s / 6 - P))[1:-1, 1:-1, 1:-1], 1)}


CUDA = """
extern "C" __global__ void sweep(const real* A, const real* B, const real* C, const real* P,
                                 const real* W1, real* W2, int ni, int nj, int nk) {
    int k = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
    int i = blockIdx.z;
    if (i < 1 || j < 1 || k < 1 || i >= ni - 1 || j >= nj - 1 || k >= nk - 1) return;
    real s = A(i, j, k, 0) * P(i + 1, j, k) + A(i, j, k, 1) * P(i, j + 1, k) + A(i, j, k, 2) * P(i, j, k + 1);
    s += B(i, j, k, 0) * (P(i + 1, j + 1, k) - P(i + 1, j - 1, k) - P(i - 1, j + 1, k) + P(i - 1, j - 1, k));
    s += B(i, j, k, 1) * (P(i, j + 1, k + 1) - P(i, j - 1, k + 1) - P(i, j + 1, k - 1) + P(i, j - 1, k - 1));
    s += B(i, j, k, 2) * (P(i + 1, j, k + 1) - P(i - 1, j, k + 1) - P(i + 1, j, k - 1) + P(i - 1, j, k - 1));
    s += C(i, j, k, 0) * P(i - 1, j, k) + C(i, j, k, 1) * P(i, j - 1, k) + C(i, j, k, 2) * P(i, j, k - 1);
    real centre = P(i, j, k);
    W2(i, j, k) = centre + real(0.8) * ((s + W1(i, j, k)) * real(1.0 / 6) - centre);
}
"""

APP = Builtin(
    "One sweep of the Himeno 19-point pressure stencil",
    kernel,
    shape=(256, 128, 128),
    gpu_shape=(256, 256, 256),
    arrays=lambda s: {"A": (*s, 3), "B": (*s, 3), "C": (*s, 3), "P": s, "W1": s, "W2": s},
    fill=lambda rng, *arrays: randomise(rng, *arrays[:-1]),
    launches=lambda s: [Launch.covering("sweep", s, ni=s[0], nj=s[1], nk=s[2])],
    reference=reference,
    cuda=CUDA,
)
