"""A running maximum along each row, with a thread for each row."""

import cupy as cp
import numpy as np
from cupyx import jit


@jit.rawkernel()
def peaks(levels, highest, rows, columns):  # type: ignore[no-untyped-def]
    i = jit.grid(1)
    if i < rows:
        best = levels[i, 0]
        for j in range(columns):
            best = max(best, levels[i, j])
            highest[i, j] = best


rows, columns = 100_000, 300
levels = cp.random.default_rng(0).random((rows, columns), dtype=np.float32)
highest = cp.zeros((rows, columns), np.float32)
for _ in range(600):
    peaks(((rows + 255) // 256,), (256,), (levels, highest, np.int32(rows), np.int32(columns)))
print(float(highest.min()), float(highest[17, 5]))
