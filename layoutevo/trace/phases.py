"""Choosing and weighting windows, so that each phase of a run counts in its true proportion.

A phase is known by its *places*: the sites in the code that it runs, each with its array. The trace's probes
give every place's true share of the accesses.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from layoutevo.trace.model import Window
from layoutevo.trace.sampling import GOLDEN
from layoutevo.trace.words import PLACES, places_of

T = TypeVar("T")
_LOOKS = np.sort(np.arange(4096) * GOLDEN % 1)  # where a window is looked at: in step with no loop
_FITTING_ROUNDS = 30
_NEGLIGIBLE = 0.02  # a share of the accesses that is worth no further window


class Sample(NamedTuple):
    """The `weights` of the windows add up to 1."""

    windows: list[Window]
    weights: np.ndarray


def evenly(items: Sequence[T], count: int) -> list[T]:
    count = min(count, len(items))
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


class Phases:
    def __init__(self, probes: np.ndarray) -> None:
        counts = np.bincount(places_of(probes), minlength=PLACES)
        places = np.flatnonzero(counts)
        self._shares, self._numbers = counts[places] / max(len(probes), 1), np.full(PLACES, len(places))
        self._numbers[places] = np.arange(len(places))

    def sample(self, first: Sequence[Window], others: Sequence[Window], most: int) -> Sample:
        """The `first` windows, and up to `most` in all if they leave out a phase that `others` have."""
        windows = [*first, *others]
        if not first:
            return Sample([], np.zeros(0))
        mixes, chosen = np.array([*map(self._mix, windows)]), [*range(len(first))]
        while True:
            weights = self._fitted(mixes[chosen])
            lacking = np.maximum(self._shares - weights @ mixes[chosen], 0)
            supplied = (mixes > 2 * weights @ mixes[chosen]) @ lacking
            if len(chosen) >= most or supplied.max() < _NEGLIGIBLE:
                return Sample([windows[n] for n in chosen], weights)
            # Of the windows that have what is lacking, the purest.
            chosen.append(int(np.argmax(supplied * (mixes @ lacking))))

    def _mix(self, window: Window) -> np.ndarray:
        """Each place's share of a window."""
        words = window.measured[(_LOOKS * len(window.measured)).astype(int)]
        return np.bincount(self._numbers[places_of(words)], minlength=len(self._shares) + 1)[:-1] / len(words)

    def _fitted(self, mixes: np.ndarray) -> np.ndarray:
        """Weights for a mixture, by expectation-maximisation. Windows that are alike keep equal ones."""
        weights = np.full(len(mixes), 1 / len(mixes))
        for _ in range(_FITTING_ROUNDS if (mixes @ self._shares).any() else 0):
            weights *= mixes @ (self._shares / np.maximum(weights @ mixes, 1e-30))
            weights /= weights.sum()
        return weights
