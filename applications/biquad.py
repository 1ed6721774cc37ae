"""A bank of recursive filters: each channel goes through a second-order section of its own.

Each sample waits for the one before it, so a channel cannot use vectors. Several channels side by side can,
once the loops and the arrays both have the channel innermost. A row of `sections` is b0, b1, b2, a1 and a2.
"""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

_COEFFICIENTS = 5
_POLE_RADIUS = 0.8  # below 1, so that every filter is stable


@njit
def kernel(X: np.ndarray, sections: np.ndarray, Y: np.ndarray) -> None:
    channels, samples = X.shape
    zero = X.dtype.type(0)
    for c in range(channels):
        b0, b1, b2 = sections[c, 0], sections[c, 1], sections[c, 2]
        a1, a2 = sections[c, 3], sections[c, 4]
        z1 = z2 = zero
        for t in range(samples):
            y = b0 * X[c, t] + z1
            z1 = b1 * X[c, t] - a1 * y + z2
            z2 = b2 * X[c, t] - a2 * y
            Y[c, t] = y


def fill(rng: np.random.Generator, X: np.ndarray, sections: np.ndarray, Y: np.ndarray) -> None:
    """Each channel resonates at another frequency."""
    randomise(rng, X, sections)
    sections[:, 3] = -2 * _POLE_RADIUS * np.cos(np.linspace(0.3, 2.8, len(X)))
    sections[:, 4] = _POLE_RADIUS**2


def reference(X: np.ndarray, sections: np.ndarray, Y: np.ndarray) -> Arrays:
    """The difference equation itself, with two zeros before each signal."""
    x, y = np.pad(X, ((0, 0), (2, 0))), np.zeros((len(X), X.shape[1] + 2))
    for t in range(X.shape[1]):
        terms = np.hstack([x[:, t : t + 3][:, ::-1], -y[:, t : t + 2][:, ::-1]])
        y[:, t + 2] = (terms * sections).sum(axis=1)
    return {"Y": y[:, 2:]}


def launches(shape: Shape) -> list[Launch]:
    channels, samples = shape
    return [Launch.covering("biquad", (channels,), channels=channels, samples=samples)]


CUDA = """
extern "C" __global__ void biquad(const real* X, const real* sections, real* Y, int channels, int samples) {
    int c = blockIdx.x * blockDim.x + threadIdx.x;
    if (c >= channels) return;
    real b0 = sections(c, 0), b1 = sections(c, 1), b2 = sections(c, 2);
    real a1 = sections(c, 3), a2 = sections(c, 4), z1 = 0, z2 = 0;
    for (int t = 0; t < samples; t++) {
        real x = X(c, t), y = b0 * x + z1;
        z1 = b1 * x - a1 * y + z2;
        z2 = b2 * x - a2 * y;
        Y(c, t) = y;
    }
}
"""

APP = Builtin(
    "A bank of recursive filters, one second-order section for each channel",
    kernel,
    shape=(200, 24000),
    gpu_shape=(65536, 1000),
    arrays=lambda shape: {"X": shape, "sections": (shape[0], _COEFFICIENTS), "Y": shape},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
