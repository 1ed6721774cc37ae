"""Particles that fall, as rows of eight numbers of which a kernel uses two."""

import cupy as cp
import numpy as np

fall = cp.ElementwiseKernel("float32 speed, float32 dt", "float32 height", "height -= speed * dt", "fall")

particles = cp.random.default_rng(0).random((20_000_000, 8), dtype=np.float32)
for _ in range(1500):
    fall(particles[:, 5], np.float32(1e-4), particles[:, 2])
print(float(particles[:, 2].min()), float(particles[7, 2]))
