"""The simulation, corrected by a run's own timings.

A plan's time is taken to be a power of its simulated cost, times a factor for each of its traits. The factors
are unknown, and a Gaussian process learns them: if tiles time slower than simulated, so will other tiles. It
also knows what it has not seen yet, which is what makes a plan worth timing.
"""

import math
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from layoutevo.candidate import Candidate
from layoutevo.layout import Layout, index_bits
from layoutevo.search.space import Slot, Space, all_bits

# How much each trait may change the time beyond what the simulation says, as a spread of its logarithm.
# An array has its share of these, by its accesses.
_OF_AN_ARRAY = {
    "innermost axis": 0.12,
    "order": 0.05,
    "tiled": 0.12,
    "line": 0.06,
    "small tile": 0.06,
    "padded": 0.05,
    "twist": 0.12,
    "groups": 0.1,
    "layout": 0.03,
}
_OF_A_PLAN = {"innermost axes": 0.08, "any tiled": 0.06, "plan": 0.015}
_OF_A_GENE = {"rewritten": 0.25, "rewrite": 0.4, "with its layouts": 0.15}  # a hope is a rough guess
_POWER, _POWER_SPREAD = 1.0, 0.4
_LEVEL_SPREAD = 10  # the simulation says nothing about seconds as such
_SURPRISE = (0.4, 1.2)  # the least and the most by which the timings so far scale all spreads
_PRIOR_PLANS = 4  # the timed plans that the spreads above count for


class Forecast:
    """`heat` is each slot's share of the accesses. Candidates must be scored, all at one fidelity."""

    def __init__(self, space: Space, heat: Sequence[float], genes: Collection[Hashable] = ()) -> None:
        self._genes = [*genes]
        self._space, self._numbers = space, dict[Hashable, int]()
        self._known: dict[Hashable, list[int]] = {}
        spreads = [spread * math.sqrt(share) for share in heat for spread in _OF_AN_ARRAY.values()]
        self._variances = np.square([*[*_OF_A_GENE.values()] * len(genes), *spreads, *_OF_A_PLAN.values()])

    def times(
        self, timed: Sequence[Candidate], paces: Sequence[float], noise: float, plans: Sequence[Candidate]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of `plans`, the logarithm of its likely time, and the spread of that."""
        level = math.log(timed[0].cost)
        known, new = (np.log([one.cost for one in group]) - level for group in (timed, plans))
        old_traits, new_traits = (np.array([*map(self._traits, group)]) for group in (timed, plans))

        def covariance(costs: np.ndarray, traits: np.ndarray) -> np.ndarray:
            shared = (traits[:, None] == old_traits) @ self._variances
            return _LEVEL_SPREAD**2 + _POWER_SPREAD**2 * np.outer(costs, known) + shared

        errors = np.diag([noise**2 / len(one.seconds) for one in timed])
        inverse, across = np.linalg.inv(covariance(known, old_traits) + errors), covariance(new, new_traits)
        unexplained = np.log(paces) - math.log(paces[0]) - _POWER * known
        surprise = (unexplained @ inverse @ unexplained + _PRIOR_PLANS) / (len(timed) - 1 + _PRIOR_PLANS)
        prior = _LEVEL_SPREAD**2 + (_POWER_SPREAD * new) ** 2 + self._variances.sum()
        variances = np.maximum(prior - ((across @ inverse) * across).sum(axis=1), self._variances[-1])
        means = math.log(paces[0]) + _POWER * new + across @ (inverse @ unexplained)
        return means, np.sqrt(variances) * np.clip(math.sqrt(abs(surprise)), *_SURPRISE)

    def _traits(self, candidate: Candidate) -> list[int]:
        """In the order of the spreads, and numbered so that they can be compared at once."""
        if candidate.key not in self._known:
            arrays = [*map(_traits_of, self._space.slots, self._space.chromosome_of(candidate.plan))]
            of_plan = {
                "innermost axes": tuple(one["innermost axis"] for one in arrays),
                "any tiled": any(one["tiled"] for one in arrays),
                "plan": candidate.key,
            }
            if candidate.has_new_loops:  # what was learnt about its layouts held for other loops
                arrays = [{name: ("new loops", trait) for name, trait in one.items()} for one in arrays]
            rewrites: dict[Hashable, Hashable] = {one.gene: one for one in candidate.rewrites}
            values: list[Hashable] = []
            for one in map(rewrites.get, self._genes):
                values += [bool(one), one, one and (one, of_plan["innermost axes"])]
            values += [one[name] for one in arrays for name in _OF_AN_ARRAY] + [*map(of_plan.get, _OF_A_PLAN)]
            self._known[candidate.key] = [self._numbers.setdefault(v, len(self._numbers)) for v in values]
        return self._known[candidate.key]


def _traits_of(slot: Slot, layout: Layout) -> dict[str, Hashable]:
    bits = all_bits(layout)
    return {
        "innermost axis": (*bits[:1], bool(layout.tile), layout.cell),
        "order": layout.order,
        "tiled": bool(layout.tile),
        "line": tuple(sorted(bits[: index_bits(slot.line)])),
        "small tile": 0 < len(layout.tile) <= index_bits(slot.line),
        "padded": any(layout.pad),
        "twist": layout.twist,
        "groups": (len(layout.groups), any(block for _, block in layout.groups)),
        "layout": layout.key,
    }
