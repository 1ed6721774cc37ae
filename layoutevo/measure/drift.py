"""Telling the plans' speeds from the machine's, which drifts and jumps as its neighbours come and go."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

_PAIR_WEIGHTS = (1, 0.4)  # of two timings that are neighbours, and of those with one between them
_LONE_WEIGHT = 0.05  # of a timing by itself
_SMALL_ERRORS = (1, 0.2, 0.1, 0.05, 0.02, 0.02, 0.02)  # for each pass: smaller ones count by their square
_MOST_STEPS, _SETTLED = 30, 1e-9


def paces(owners: Sequence[int] | np.ndarray, seconds: Sequence[float] | np.ndarray) -> np.ndarray:
    """The time of each plan. `owners` numbers the plan of each timing, in the order that they were taken.

    Timings that follow each other met much the same machine, so their ratios count the most. The fit is by
    least absolute error, which a few disturbed timings cannot sway.
    """
    plans, logs = np.asarray(owners), np.log(seconds)
    count = plans.max() + 1
    # One more plan, of time 1, turns a lone timing into a ratio too.
    ratios = [(plans, np.full_like(plans, count), logs, np.full(len(logs), _LONE_WEIGHT))]
    for gap, weight in enumerate(_PAIR_WEIGHTS, 1):
        later, earlier = plans[gap:], plans[:-gap]
        ratios.append((later, earlier, logs[gap:] - logs[:-gap], weight * (later != earlier)))
    over, under, measured, weights = map(np.concatenate, zip(*ratios))

    def predicted(fit: np.ndarray) -> np.ndarray:
        fit = np.append(fit, 0)
        return fit[over] - fit[under]

    def by_plan(amounts: np.ndarray, sign: int = -1) -> np.ndarray:
        return (np.bincount(over, amounts, count + 1) + sign * np.bincount(under, amounts, count + 1))[:count]

    def pull(trust: np.ndarray, change: np.ndarray) -> np.ndarray:
        return by_plan(trust * predicted(change))

    fit = np.bincount(plans, logs) / np.bincount(plans)
    for small in _SMALL_ERRORS:
        errors = measured - predicted(fit)
        trust = weights / np.maximum(abs(errors), small)
        fit += _solved(partial(pull, trust), by_plan(trust, 1), by_plan(trust * errors))
    return np.exp(fit)


def _solved(times: Callable[[np.ndarray], np.ndarray], diagonal: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Conjugate gradients, for the `x` with `times(x) == rest`. A matrix would be large in a long run."""
    found, direction = np.zeros_like(rest), rest / diagonal
    size = rest @ direction
    for _ in range(_MOST_STEPS):
        if size < _SETTLED:
            break
        change = times(direction)
        step = size / (direction @ change)
        found, rest, before = found + step * direction, rest - step * change, size
        size = rest @ (rest / diagonal)
        direction = rest / diagonal + size / before * direction
    return found
