"""What index arithmetic costs on a CPU: the instructions that a compiler leaves in the loop."""

from collections.abc import Mapping, Sequence

import numpy as np

from layoutevo.fitness.operations import run_time_terms
from layoutevo.layout import Layout, Plan
from layoutevo.program import Buffer
from layoutevo.trace.words import indices_by_array

_LOOP_BODY = 32  # accesses to one array, among which a term can be shared
_ALWAYS, _RARELY = 0.9, 0.05  # shares of the visits to a place in the code
_SWEPT = 1 / 16  # an axis is swept by a loop if this share of an array's accesses count along it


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
            stride_is_unknown = name not in plan and not _is_typed_contiguous(self._arrays[name])
            for (counted, other), term in zip(terms, run_time_terms(layout)):
                count = max(len(term.operations), stride_is_unknown)
                # A multiple of a loop counter becomes a running sum, which the loop has anyway.
                total += other * count + (0 if term.is_linear else counted * count)
        return total

    def lost_vectors(self, plan: Plan) -> float:
        """The share of accesses that a compiler can no longer prove adjacent, and so cannot vectorise."""
        return sum(
            self.share[name]
            for name, terms in self.terms.items()
            if name in plan
            and (shares := terms[:, 0]).max() > self.share[name] * _SWEPT
            and _is_typed_contiguous(self._arrays[name])
            and _has_unit_stride(self._arrays[name].layout, int(shares.argmax()))
            and not _has_unit_stride(plan[name], int(shares.argmax()))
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


def _is_typed_contiguous(buffer: Buffer) -> bool:
    """numba knows a plain array's unit stride only in C or F order. A packed array's is in its type."""
    axes = tuple(range(len(buffer.shape)))
    return buffer.dense and buffer.order in (axes, axes[::-1])


def _has_unit_stride(layout: Layout, axis: int) -> bool:
    return layout.strides is not None and layout.strides[axis] == 1
