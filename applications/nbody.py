"""One step of gravitating bodies, each a record: all pairs attract, and then every body moves.

The inner loop reads a position and a mass. A body's velocity and `pinned` are used once, and the other fields
belong to the rest of the simulation.
"""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays

STEP = 2.0**-7
SOFTENING = 2.0**-7  # added to each squared distance, so that a close pair has a finite force


def body(real: np.dtype) -> np.dtype:
    motion = [(name, real) for name in ("x", "y", "z", "vx", "vy", "vz", "mass", "radius")]
    history = [("spin", real, (3,)), ("born", "f8"), ("host", "i4"), ("species", "i2"), ("pinned", "u1")]
    return np.dtype([("id", "i8"), *motion, *history], align=True)


@njit(fastmath=True, error_model="numpy")
def kernel(P: np.ndarray) -> None:
    real = P["x"].dtype.type
    step, softening = real(STEP), real(SOFTENING)
    for i in range(len(P)):
        x, y, z = P[i].x, P[i].y, P[i].z
        ax = ay = az = real(0)
        for j in range(len(P)):
            dx, dy, dz = P[j].x - x, P[j].y - y, P[j].z - z
            square = dx * dx + dy * dy + dz * dz + softening
            pull = P[j].mass / (square * np.sqrt(square))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        P[i].vx += step * ax
        P[i].vy += step * ay
        P[i].vz += step * az
    for p in P:
        if not p.pinned:
            p.x += step * p.vx
            p.y += step * p.vy
            p.z += step * p.vz


def fill(rng: np.random.Generator, P: np.ndarray) -> None:
    for name in ("x", "y", "z", "radius", "spin", "born"):
        P[name] = rng.random(P[name].shape)
    for name in ("vx", "vy", "vz"):
        P[name] = rng.normal(0, 0.1, len(P))
    P["mass"] = rng.uniform(0.5, 1.5, len(P)) / len(P)
    P["id"], P["host"] = np.arange(len(P)), rng.integers(len(P), size=len(P))
    P["species"], P["pinned"] = rng.integers(4, size=len(P)), rng.random(len(P)) < 0.05


def reference(P: np.ndarray) -> Arrays:
    place = np.stack([P[axis] for axis in "xyz"]).astype(np.float64)
    apart = place[:, None, :] - place[:, :, None]
    pull = (apart * P["mass"] / ((apart**2).sum(axis=0) + SOFTENING) ** 1.5).sum(axis=2)
    moved = P.copy()
    for axis, acceleration in zip("xyz", pull):
        moved[f"v{axis}"] += STEP * acceleration
        moved[axis] += STEP * moved[f"v{axis}"] * (P["pinned"] == 0)
    return {"P": moved}


def launches(shape: Shape) -> list[Launch]:
    return [
        Launch.covering("attract", shape, count=shape[0], step=STEP, softening=SOFTENING),
        Launch.covering("advance", shape, count=shape[0], step=STEP),
    ]


CUDA = """
struct Body {
    long long id;
    real x, y, z, vx, vy, vz, mass, radius;
    real spin[3];
    double born;
    int host;
    short species;
    unsigned char pinned;
};

extern "C" __global__ void attract(Body* P, int count, float step, float softening) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    real x = P(i).x, y = P(i).y, z = P(i).z, ax = 0, ay = 0, az = 0;
    for (int j = 0; j < count; j++) {
        real dx = P(j).x - x, dy = P(j).y - y, dz = P(j).z - z;
        real inverse = rsqrt(dx * dx + dy * dy + dz * dz + softening);
        real pull = P(j).mass * inverse * inverse * inverse;
        ax += pull * dx, ay += pull * dy, az += pull * dz;
    }
    P(i).vx += step * ax, P(i).vy += step * ay, P(i).vz += step * az;
}

extern "C" __global__ void advance(Body* P, int count, float step) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count || P(i).pinned) return;
    P(i).x += step * P(i).vx, P(i).y += step * P(i).vy, P(i).z += step * P(i).vz;
}
"""

APP = Builtin(
    "One step of gravitating bodies, in an array of records with hot and cold fields",
    kernel,
    shape=(4000,),
    gpu_shape=(65536,),
    arrays=lambda shape: {"P": shape},
    dtypes=lambda real: {"P": body(real)},
    value_independent=False,
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
