"""What the parts of a run's hardware stage share: the race, the simulation, and the time for them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layoutevo.candidate import AXIS_ORDER, EVOLVED, Candidate
from layoutevo.pipeline.reach import HOT_SHARE
from layoutevo.pipeline.timekeeper import Timekeeper
from layoutevo.search.forecast import Forecast
from layoutevo.search.genetic import Evolution
from layoutevo.search.space import Chromosome, Space

_MOST_IN_A_FORECAST = 100  # the fastest timed plans; more would make it slow


@dataclass(frozen=True)
class Arena(Timekeeper):
    """`shares` has each buffer's share of the traced accesses."""

    evolution: Evolution
    shares: Mapping[str, float]

    @property
    def space(self) -> Space:
        return self.evolution.space

    @cached_property
    def heat(self) -> list[float]:
        """Each slot's share of the accesses. One that the trace cannot judge counts as having them all."""
        return [
            1 if slot.untraced else sum(self.shares.get(name, 0) for name in slot.names)
            for slot in self.space.slots
        ]

    @cached_property
    def hot(self) -> list[int]:
        """The positions of the slots that matter, the hottest first."""
        return [n for n in np.argsort(np.negative(self.heat), stable=True) if self.heat[n] >= HOT_SHARE]

    @cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.space, self.heat)

    def chromosome(self, candidate: Candidate) -> Chromosome:
        """The nearest that the space allows."""
        return self.space.chromosome(self.evolution.chromosome(candidate))

    def screened(self, chromosomes: Iterable[Chromosome]) -> list[Candidate]:
        """The distinct ones, best first in a quick simulation."""
        return self.evolution.evaluate(chromosomes, 0)

    def cost(self, chromosome: Chromosome) -> float:
        return self.screened([chromosome])[0].cost

    def timed(self) -> list[Candidate]:
        """The fastest plans so far, eligible or not, with their scores, and their pace as each timing."""
        rows = sorted((one for one in self.race.candidates if one.seconds), key=self.race.pace)
        return [
            replace(
                self.screened([self.evolution.chromosome(one)])[0],
                seconds=(self.race.pace(one),) * len(one.seconds),
                eligible=one.eligible,
            )
            for one in rows[:_MOST_IN_A_FORECAST]
        ]

    def forecast(self, plans: list[Candidate]) -> tuple[np.ndarray, np.ndarray]:
        """For screened plans: the logarithms of their likely times, and the spreads of those."""
        timed = self.timed()
        return self._forecast.times(timed, [one.time for one in timed], self.race.noise, plans)

    def enter(self, candidate: Candidate) -> Candidate:
        """Enter a plan of no other origin: an axis order if that is all it is."""
        changes = self.race.bench.program.changes(candidate.plan).values()
        is_order = all(one.strides is not None and not (any(one.pad) or one.groups) for one in changes)
        return self.race.enter(AXIS_ORDER if is_order else EVOLVED, candidate.plan)
