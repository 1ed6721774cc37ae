"""Giving new plans their first timing, as far as the budget has room."""

from dataclasses import dataclass

from layoutevo.candidate import Candidate
from layoutevo.measure.race import Race
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.program.obstacle import OUT_OF_TIME


@dataclass(frozen=True)
class Timekeeper:
    race: Race
    budget: RaceBudget

    def is_new(self, candidate: Candidate) -> bool:
        """Whether a plan that was entered has yet to be run."""
        candidate = self.race[candidate]
        return not candidate.seconds and candidate.obstacle in (None, OUT_OF_TIME)

    def time_once(self, candidate: Candidate, share: float) -> None:
        """Time a new plan, if there is room before this share of the race."""
        self._time_if(self.budget.has_room(self.race.wall_seconds(candidate), share), candidate)

    def time_essential(self, candidate: Candidate) -> None:
        """Time a new plan as long as a winner can still be proved. The first is timed whatever the budget."""
        is_first = all(self.is_new(one) for one in self.race.candidates if one.is_change)
        self._time_if(
            is_first or self.budget.leaves_room_to_prove(self.race.wall_seconds(candidate)), candidate
        )

    def _time_if(self, has_room: bool, candidate: Candidate) -> None:
        if not self.is_new(candidate):
            return
        if has_room:
            self.race.try_out(candidate)
        else:
            self.race.pass_over(candidate)
