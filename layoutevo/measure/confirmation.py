"""Proving a winner on timings of its own, called as the user will call it.

Those that made it the winner tend to be lucky ones, and they leave out what a call from Python costs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import Candidate
from layoutevo.errors import LayoutevoError
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.comparison import Comparison, Side, in_turns
from layoutevo.measure.race import Race

Way = tuple[Bench, Candidate]
"""A plan, and how it is run: through `wrap`, or as an edit."""


def confirm(race: Race, ways: Sequence[Way], deadline: float, thorough: bool) -> list[Comparison]:
    """Each way against the user's own kernel, all in the same turns. The first decides how many there are.

    May raise `Unusable`.
    """

    def as_given() -> Sequence[float]:
        try:
            return race.time_apart(race.bench.as_called, race.given)
        except Unusable as error:
            raise LayoutevoError(f"The kernel could not be timed again: {error}.") from None

    sides: list[Side] = [as_given, *(partial(race.time_apart, *way) for way in ways)]
    given, *tables = in_turns(sides, race.weights, deadline=deadline, thorough=thorough)
    return [Comparison.of_calls(race.bench.program, given, one, race.bench.check) for one in tables]


def with_packing_costs(proof: Comparison, packing: float, unpacking: float) -> Comparison:
    saved = median(proof.given) * (1 - 1 / proof.speedup.value)
    break_even = math.ceil((packing + unpacking) / saved) if statistics.clears(proof.speedup) else None
    return replace(proof, pack_seconds=packing, unpack_seconds=unpacking, break_even=break_even)
