from dataclasses import dataclass

import numpy as np


@dataclass
class State:
    before: np.ndarray
    now: np.ndarray
    speed: np.ndarray


def at_rest(n: int) -> State:
    x, y = np.meshgrid(np.linspace(-1, 1, n), np.linspace(-1, 1, n))
    bump = np.exp(-40 * (x * x + y * y))
    return State(bump, bump.copy(), np.full((n, n), 0.2))
