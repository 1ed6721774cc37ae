"""What index arithmetic costs on a CPU: the instructions that a compiler leaves in the loop."""

from collections.abc import Mapping, Sequence

import numpy as np

from layoutevo.arrays.mapped import Runs, depositable
from layoutevo.layout import Layout, Plan
from layoutevo.program import Buffer
from layoutevo.trace.words import indices_by_array

_LOOP_BODY = 32  # accesses to one array, among which a term can be shared
_ALWAYS, _RARELY = 0.9, 0.05
_UNROLLED_BITS = 2


class Arithmetic:
    """For each array and axis, the terms that an access works out on average, under any layout.

    `terms[name][axis]` has those of loop counters, then those of other indices.
    """

    def __init__(
        self, names: Sequence[str], arrays: Mapping[str, Buffer], streams: Sequence[np.ndarray]
    ) -> None:
        self._arrays = arrays
        self.share = dict.fromkeys(names, 0.0)
        shapes = {name: arrays[name].shape for name in names}
        self.terms = {name: np.zeros((len(shape), 2)) for name, shape in shapes.items()}
        total = sum(map(len, streams))
        for stream in streams:
            for name, sites, indices in indices_by_array(stream, shapes):
                self.share[name] += len(sites) / total
                self.terms[name] += _terms(sites, indices) / total

    def operations(self, plan: Plan) -> float:
        """Instructions for each access."""
        total = 0.0
        for name, terms in self.terms.items():
            layout = plan.get(name, self._arrays[name].layout)
            for axis, ((counted, other), runs) in enumerate(zip(terms, layout.runs)):
                gathered = _operations(runs, counter=False) + _stride_operations(layout, axis)
                total += counted * _operations(runs, counter=True) + other * gathered
        return total

    def lost_vectors(self, plan: Plan) -> float:
        """The share of accesses that a compiler can no longer prove adjacent, and so cannot vectorise."""
        return sum(
            self.share[name]
            for name, terms in self.terms.items()
            if name in plan
            and (shares := terms[:, 0]).max() > self.share[name] / 16
            and _is_contiguous(self._arrays[name].layout, int(shares.argmax()))
            and not _is_contiguous(plan[name], int(shares.argmax()))
        )


def _terms(places: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """A term is worked out on every visit to a place in the code, with two exceptions.

    One whose index rarely changes is hoisted out of the loop. One that always has the index of an
    earlier place shares its term.
    """
    _, site, visits = np.unique(places, return_inverse=True, return_counts=True)
    by_site = np.argsort(site, kind="stable")
    again = np.diff(site[by_site]) == 0
    revisited = site[by_site[1:]][again]

    def share(sites: np.ndarray, holds: np.ndarray, skipped: int = 1) -> np.ndarray:
        return np.bincount(sites[holds], minlength=len(visits)) / np.maximum(visits - skipped, 1)

    counts = []
    for index in indices:
        steps = np.diff(index[by_site])[again]
        changing, counter = share(revisited, steps != 0), share(revisited, abs(steps) == 1) > _ALWAYS
        each = visits * np.where(changing < _RARELY, changing, 1)
        for n in range(1, min(_LOOP_BODY, len(index))):
            each[share(site[n:], (index[n:] == index[:-n]) & (site[n:] > site[:-n]), 0) > _ALWAYS] = 0
        counter |= changing < _RARELY
        counts.append((each[counter].sum(), each[~counter].sum()))
    return np.array(counts)


def _operations(runs: Runs, counter: bool) -> float:
    """For one term. A counter's multiple becomes a sum, and its lowest bits go when the loop is unrolled."""
    if len(runs) < 2:
        return any(weight.bit_count() > 1 for _, _, weight in runs) and not counter
    count, _, unit = depositable(runs)
    if count < 2:
        if counter and len(runs) == 2 and runs[0][1] <= _UNROLLED_BITS:
            return 0
        count, first = 0, 0
    else:
        first = 2 + (unit > 1)
    # Each other run is shifted, masked, multiplied and added, where it needs to be.
    rest = [(shift > 0) + 2 + (weight > 1) for shift, _, weight in runs[count:]]
    return first + sum(rest) - bool(rest) - 1


def _stride_operations(layout: Layout, axis: int) -> int:
    """An `ndarray`'s stride is loaded and multiplied, unless its type, C or F, says that it is 1."""
    axes = tuple(range(len(layout.shape)))
    known = _is_contiguous(layout, axis) and layout.order in (axes, axes[::-1])
    return 0 if known or layout.strides is None else 2


def _is_contiguous(layout: Layout, axis: int) -> bool:
    # numba takes a padded view for one with unknown strides.
    return layout.strides is not None and layout.strides[axis] == 1 and not any(layout.pad)
