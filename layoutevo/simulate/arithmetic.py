"""What index arithmetic costs: only the axes whose index changes need their term worked out again."""

from collections.abc import Mapping, Sequence

import numpy as np

from layoutevo.application import ArrayInfo
from layoutevo.layout import Layout, Plan, index_bits
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, SITE_SHIFT, shifts

# Accesses of one loop body that use the same index on an axis share its term.
_SHARING_DISTANCE = 24


class Arithmetic:
    """For each array and axis, the share of all accesses that need a new term, under any layout."""

    def __init__(
        self, names: Sequence[str], arrays: Mapping[str, ArrayInfo], streams: Sequence[np.ndarray]
    ) -> None:
        self._arrays = arrays
        self.share = dict.fromkeys(names, 0.0)
        self.fresh = {name: np.zeros(len(arrays[name].shape)) for name in names}
        total = sum(map(len, streams))
        for stream in streams:
            for number, name in enumerate(names):
                words = stream[stream >> ARRAY_SHIFT & ARRAYS - 1 == number]
                self.share[name] += len(words) / total
                self.fresh[name] += _fresh_terms(words, arrays[name].shape) / total

    def operations(self, plan: Plan, deposit: bool) -> float:
        """Instructions for each access, beyond what plain strides need."""
        return sum(
            share * _operations(len(runs), deposit)
            for name, shares in self.fresh.items()
            if name in plan
            for share, runs in zip(shares, plan[name].runs)
        )

    def scattered(self, plan: Plan) -> float:
        """The share of accesses that a compiler can no longer prove adjacent, and so cannot vectorise."""
        return sum(
            self.share[name]
            for name, shares in self.fresh.items()
            if name in plan
            and shares.max() > self.share[name] / 16
            and _is_contiguous(self._arrays[name].layout, int(shares.argmax()))
            and not _is_contiguous(plan[name], int(shares.argmax()))
        )


def _fresh_terms(words: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    by_site = np.argsort(words >> SITE_SHIFT, kind="stable")
    counts = []
    for extent, shift in zip(shape, shifts(tuple(shape))):
        index = words >> shift & (1 << index_bits(extent)) - 1
        fresh = np.ones(len(words), bool)
        fresh[by_site[1:]] = np.diff(index[by_site]) != 0
        for distance in range(1, _SHARING_DISTANCE):
            fresh[distance:] &= index[distance:] != index[:-distance]
        counts.append(fresh.sum())
    return np.array(counts)


def _operations(runs: int, deposit: bool) -> float:
    if runs < 2:
        return 0
    return min(runs, 3) if deposit else 2 * runs - 1


def _is_contiguous(layout: Layout, axis: int) -> bool:
    # numba takes a padded view for one with unknown strides.
    return layout.strides is not None and layout.strides[axis] == 1 and not any(layout.pad)
