"""What index arithmetic costs on a CPU: the instructions that a compiler leaves in the loop."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.layout import Layout, Plan
from layoutevo.layout.twists import Skew
from layoutevo.program import Buffer
from layoutevo.simulate.fields import Owners
from layoutevo.simulate.operations import block_operations, run_time_terms, twist_operations
from layoutevo.trace.words import indices_by_array

_LOOP_BODY = 32  # accesses to one array, among which a term can be shared
_ALWAYS, _RARELY = 0.9, 0.05  # shares of the visits to a place in the code


class Operations(NamedTuple):
    """Instructions for each access. Some of the `plain` ones are `divisions`, which take longer."""

    plain: float = 0.0
    divisions: float = 0.0


class Arithmetic:
    """For each array and axis, the terms that an access works out on average, under any layout.

    `terms[name][axis]` has those of loop counters, then those of other indices. The fields of a
    record share theirs. Each stream has a weight, and those add up to 1.
    """

    def __init__(
        self,
        names: Sequence[str],
        arrays: Mapping[str, Buffer],
        streams: Sequence[np.ndarray],
        weights: Iterable[float] = (1,),
    ) -> None:
        owners = Owners(names, arrays)
        self._arrays = arrays
        self._streams = [(owners.renumbered(one), weight / len(one)) for one, weight in zip(streams, weights)]
        self._shapes = shapes = {name: arrays[name].shape for name in owners.names}
        self._skewed: dict[tuple[str, Skew], float] = {}
        self._operations: dict[tuple[str, Layout | None], Operations] = {}
        self.terms = {name: np.zeros((len(shape), 2)) for name, shape in shapes.items()}
        for stream, scale in self._streams:
            for name, sites, indices in indices_by_array(stream, shapes):
                self.terms[name] += _terms(sites, indices) * scale

    def operations(self, plan: Plan) -> Operations:
        return Operations(
            *map(sum, zip(Operations(), *(self.operations_of(n, plan.get(n)) for n in self.terms)))
        )

    def operations_of(self, name: str, packed: Layout | None) -> Operations:
        """One buffer's part of them."""
        if (known := self._operations.get((name, packed))) is None:
            known = self._operations[name, packed] = self._count(name, packed)
        return known

    def _count(self, name: str, packed: Layout | None) -> Operations:
        plain, divisions, terms = 0.0, 0.0, self.terms[name].tolist()
        layout = packed or self._arrays[name].layout
        stride_is_unknown = not packed and not self._arrays[name].is_typed_contiguous
        if twist := layout.twist:
            twisted, steps = self._twisted_terms(name, layout), twist_operations(layout)
            terms[twist.axis] = [0, twisted]
            plain, divisions = twisted * len(steps), twisted * steps.count("%")
        for (counted, other), term in zip(terms, run_time_terms(layout)):
            count = max(len(term.operations), stride_is_unknown)
            # A multiple of a loop counter becomes a running sum, which the loop has anyway.
            plain += other * count + (0 if term.is_linear else counted * count)
        return Operations(plain + max(map(sum, terms)) * len(block_operations(layout.groups)), divisions)

    def _twisted_terms(self, name: str, layout: Layout) -> float:
        """How often the twisted index is worked out. A skewed one can stand still while both others move."""
        twist = layout.twist
        assert twist is not None
        if not isinstance(twist, Skew):
            return float(self.terms[name][[twist.axis, twist.by]].sum(axis=1).max())
        if (name, twist) not in self._skewed:
            self._skewed[name, twist] = math.fsum(
                _terms(sites, [twist.changed(indices, layout.shape)]).sum() * scale
                for stream, scale in self._streams
                for other, sites, indices in indices_by_array(stream, self._shapes)
                if other == name
            )
        return self._skewed[name, twist]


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
