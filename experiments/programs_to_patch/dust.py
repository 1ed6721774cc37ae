"""Particles as records, of which the hot loop needs a few fields."""

import sys

import numpy as np
from numba import njit

GRAIN = np.dtype([*((name, "f4") for name in ("x", "y", "vx", "vy")), ("id", "i8"), ("history", "f8", (12,))])


@njit
def drift(grains: np.ndarray, dt: np.float32) -> None:
    for i in range(len(grains)):
        grains[i].vx -= dt * grains[i].x
        grains[i].vy -= dt * grains[i].y
        grains[i].x += dt * grains[i].vx
        grains[i].y += dt * grains[i].vy


count, steps = map(int, sys.argv[1:] or (2_000_000, 400))
rng = np.random.default_rng()
grains = np.zeros(count, GRAIN)
grains["x"], grains["y"] = rng.normal(size=(2, count))
grains["id"] = np.arange(count)
for step in range(steps):
    drift(grains, np.float32(0.01))
    if step % 100 == 0:
        print(step, np.abs(grains["x"]).max() < 10)
