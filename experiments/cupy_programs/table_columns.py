"""The kinetic energy of particles that are rows of sixteen numbers."""

import cupy as cp
import numpy as np

table = cp.random.default_rng(0).random((10_000_000, 16), dtype=np.float32)
highest = 0.0
for _ in range(400):
    energy = 0.5 * table[:, 6] * (table[:, 3] ** 2 + table[:, 4] ** 2 + table[:, 5] ** 2)
    highest = max(highest, float(energy.max()))
print(highest)
