"""Speed-ups with 95% intervals. Times are compared as logarithms, since noise multiplies."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from layoutevo.candidate import LEAST_GAIN, LEAST_TILED_GAIN, Speedup

LEAST_PAIRS, MOST_PAIRS = 3, 80
_QUICK_PAIRS, _QUICK_SECONDS = 7, 0.6  # so many pairs are taken even of a clear case, if they are this quick
_THOROUGH_PAIRS = 25
_PRECISE, _PATIENT_SECONDS = 1.04, 4.0  # an interval is narrowed to this factor for up to so long
_SHARE_OF_A_GAIN = 0.15  # or to this power of a large gain
_SMALL_GAIN = 1.1  # pairs that show none are not continued for the chance of a smaller one
_CLEAR = 2  # times the interval's half-width, between a gain and 3%, for a confirmation to end early
_ASSUMED_NOISE = 0.04  # counts as one observation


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


def foreseen(given: Sequence[float], other: Sequence[float], ratio: float) -> Speedup:
    """From a pair or two. The `ratio` of an earlier and less exact pair only helps to judge the noise."""
    ratios = np.divide(given, other)
    spread = math.hypot(noise([[*ratios, ratio]]), _ASSUMED_NOISE / math.sqrt(len(ratios) + 1))
    return _interval(np.log(ratios).mean(), student(len(ratios) + 1) * spread / math.sqrt(len(ratios)))


def is_clear_twice_over(speedup: Speedup) -> bool:
    """Whether an interval from `foreseen` would clear 3% at twice its width."""
    return speedup.value * (speedup.low / speedup.value) ** _CLEAR > LEAST_GAIN


def noise(samples: Iterable[Sequence[float]]) -> float:
    """The relative spread of one timing, pooled over the plans that have several."""
    repeated = [np.log(seconds) for seconds in samples if len(seconds) > 1]
    squares, degrees = sum(np.var(logs) * len(logs) for logs in repeated), sum(len(x) - 1 for x in repeated)
    return math.sqrt((squares + _ASSUMED_NOISE**2) / (degrees + 1))


def unpaired(ratio: float, counts: tuple[int, int], spread: float, repeats: int) -> Speedup:
    """From so many timings of each side. A row may have only one, so the spread is from all `repeats`."""
    error = 1.25 * spread * math.sqrt(sum(1 / count for count in counts))  # a median's is 1.25 times a mean's
    return _interval(math.log(ratio), student(repeats + 1) * error)


def clears(speedup: Speedup) -> bool:
    """Whether a gain earns `switch`: the whole interval is above 3%."""
    return speedup.low > LEAST_GAIN


def is_enough(given: Sequence[float], other: Sequence[float], seconds: float, thorough: bool) -> bool:
    """Whether more pairs than these, which took so many `seconds`, are unlikely to change the answer.

    Each look at the interval is a chance for noise to pass as a gain. So a gain ends the pairs early only if
    it is clear twice over, with the disturbed pairs counted in.
    """
    speedup, pairs, is_slow = paired(given, other), len(given), seconds > _PATIENT_SECONDS
    if pairs < _QUICK_PAIRS and seconds < _QUICK_SECONDS:
        return False
    if speedup.high < LEAST_GAIN or (not thorough and speedup.value < 1 and speedup.high < _SMALL_GAIN):
        return True
    if pairs >= _THOROUGH_PAIRS and (is_slow or speedup.value < LEAST_GAIN):
        return True
    is_precise = speedup.high < max(_PRECISE, speedup.value**_SHARE_OF_A_GAIN) * speedup.value
    if (thorough and pairs < _THOROUGH_PAIRS) or not (is_slow or is_precise):
        return False
    if speedup.value < LEAST_GAIN or (is_slow and speedup.value < LEAST_TILED_GAIN):
        return pairs >= _QUICK_PAIRS or speedup.high < _SMALL_GAIN
    error = np.std(np.log(given) - np.log(other), ddof=1) / math.sqrt(pairs)
    return bool(math.log(speedup.value / LEAST_GAIN) > _CLEAR * student(pairs - 1) * error)


def expected_gains(means: np.ndarray, spreads: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """By how much each normal value is expected to get under its bar, counting a miss as nothing."""
    leads = (bars - means) / spreads
    chances = np.array([*map(math.erfc, -leads / math.sqrt(2))]) / 2
    return spreads * (leads * chances + np.exp(-(leads**2) / 2) / math.sqrt(2 * math.pi))


def _interval(centre: float, half: float) -> Speedup:
    return Speedup(math.exp(centre), math.exp(centre - half), math.exp(centre + half))
