import numpy as np
from numba import njit


@njit
def advance(before: np.ndarray, now: np.ndarray, speed: np.ndarray) -> None:
    for j in range(1, now.shape[1] - 1):
        for i in range(1, now.shape[0] - 1):
            bend = now[i - 1, j] + now[i + 1, j] + now[i, j - 1] + now[i, j + 1] - 4 * now[i, j]
            before[i, j] = 2 * now[i, j] - before[i, j] + speed[i, j] * bend
