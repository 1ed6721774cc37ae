"""Speed-ups with 95% intervals. Times are compared as logarithms, since noise multiplies."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from layoutevo.candidate import Speedup

LEAST_GAIN = 1.03  # a smaller gain is not worth a change to a program
LEAST_TILED_GAIN = 1.05  # over the best strided plan, which needs nothing but NumPy
_ASSUMED_NOISE = 0.05  # until some plan has three timings


def student(degrees: int) -> float:
    """The 97.5% point of Student's t, by its expansion in 1/degrees."""
    small = {1: 12.706, 2: 4.303, 3: 3.182}
    return small.get(
        degrees, 1.96 + 2.372 / degrees + 2.823 / degrees**2 + 2.556 / degrees**3 + 1.59 / degrees**4
    )


def paired(given: Sequence[float] | np.ndarray, other: Sequence[float] | np.ndarray) -> Speedup:
    """From pairs timed side by side: the 20% trimmed mean, which a few disturbed pairs cannot sway."""
    logs = np.sort(np.log(given) - np.log(other))
    count, cut = len(logs), len(logs) // 5
    kept = logs[cut : count - cut]
    squares = np.var(np.clip(logs, kept[0], kept[-1])) * count
    return _interval(kept.mean(), student(len(kept) - 1) * math.sqrt(squares / len(kept) / (len(kept) - 1)))


def noise(samples: Iterable[Sequence[float]]) -> float:
    """The typical relative spread of one timing."""
    spreads = [np.std(np.log(seconds), ddof=1) for seconds in samples if len(seconds) > 2]
    return float(np.median(spreads)) if spreads else _ASSUMED_NOISE


def unpaired(given: Sequence[float], other: Sequence[float], spread: float) -> Speedup:
    """The ratio of medians. A row may have one timing only, so the spread is that of the whole race."""
    error = 1.25 * spread * math.sqrt(1 / len(given) + 1 / len(other))  # a median's is 1.25 times a mean's
    return _interval(
        math.log(np.median(given) / np.median(other)), student(len(given) + len(other) - 1) * error
    )


def clears(speedup: Speedup) -> bool:
    """Whether a gain earns `switch`: the whole interval is above 3%."""
    return speedup.low > LEAST_GAIN


def _interval(centre: float, half: float) -> Speedup:
    return Speedup(math.exp(centre), math.exp(centre - half), math.exp(centre + half))
