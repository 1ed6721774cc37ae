"""Nothing to gain: the kernel streams along the rows."""

import sys

import numpy as np
from numba import njit


@njit
def blend(image: np.ndarray, target: np.ndarray) -> None:
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            image[i, j] += np.float32(0.01) * (target[i, j] - image[i, j])


size, steps = map(int, sys.argv[1:] or (1500, 2000))
image = np.random.default_rng(0).random((size, size), np.float32)
target = np.ones_like(image)
for _ in range(steps):
    blend(image, target)
print(np.abs(image - target).max())
