"""What the applications that interpolate on a grid share."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numba import njit

from layoutevo.layout import Shape

MIX = "__device__ real mix(real a, real b, real t) { return a + t * (b - a); }\n"


@njit
def mix(a: float, b: float, t: float) -> float:
    return a + t * (b - a)


def clear_border(grid: np.ndarray) -> None:
    """With a zero border, rounding cannot change a sample by moving it across the edge."""
    for axis in range(grid.ndim):
        np.moveaxis(grid, axis, 0)[[0, -1]] = 0


def scatter(rng: np.random.Generator, particles: np.ndarray, shape: Shape) -> None:
    """Give each row a random position in the grid and a random direction of unit length."""
    particles[:, :3] = rng.random((len(particles), 3)) * (np.array(shape) - 1)
    directions = rng.normal(size=(len(particles), 3))
    particles[:, 3:] = directions / np.linalg.norm(directions, axis=1, keepdims=True)


def corners(points: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The grid points around each point, with their linear weights."""
    low = np.floor(points).astype(int)
    for corner in product((0, 1), repeat=points.shape[1]):
        yield low + corner, np.prod(1 - np.abs(low + corner - points), axis=1)


def interpolate(grid: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Linear interpolation for the references. Points outside take the border's value."""
    last = np.array(grid.shape[: points.shape[1]]) - 1
    terms = [(grid[tuple(np.clip(index, 0, last).T)].T * weight).T for index, weight in corners(points)]
    return np.sum(terms, axis=0)
