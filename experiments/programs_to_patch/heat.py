"""A class that holds the state: diffusion, by a sweep along the rows and one along the columns."""

import sys

import numpy as np
from numba import njit


@njit
def relax(old: np.ndarray, new: np.ndarray, down: bool) -> None:
    m, n = old.shape
    if down:
        for j in range(n):
            new[0, j] = old[0, j]
            for i in range(1, m):
                new[i, j] = 0.6 * old[i, j] + 0.4 * new[i - 1, j]
    else:
        for i in range(m):
            new[i, 0] = old[i, 0]
            for j in range(1, n):
                new[i, j] = 0.6 * old[i, j] + 0.4 * new[i, j - 1]


class Sheet:
    def __init__(self, n: int) -> None:
        self.heat = np.zeros((n, n))
        self.heat[n // 4 : n // 2, n // 3 :] = 100
        self.spare = self.heat.copy()

    def step(self) -> None:
        for down in (False, True):
            relax(self.heat, self.spare, down)
            self.heat, self.spare = self.spare, self.heat
        self.heat[0] = 20


if __name__ == "__main__":
    size, steps = map(int, sys.argv[1:] or (2048, 60))
    sheet = Sheet(size)
    for _ in range(steps):
        sheet.step()
    print(sheet.heat.max(), sheet.heat[::64, -1].round(6))
