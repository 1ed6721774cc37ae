"""The grey level and the chroma of a frame whose colours lie side by side."""

import cupy as cp
import numpy as np

frame = cp.random.default_rng(0).random((4000, 6000, 4), dtype=np.float32)
brightest = 0.0
for _ in range(200):
    grey = 0.3 * frame[..., 0] + 0.6 * frame[..., 1] + 0.1 * frame[..., 2]
    chroma = frame[..., :3].max(axis=2) - frame[..., :3].min(axis=2)
    brightest = max(brightest, float((grey + chroma).max()))
print(brightest)
