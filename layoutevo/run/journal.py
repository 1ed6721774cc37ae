"""What a run tells the outside as it goes: its progress, and the entries of its folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layoutevo.candidate import Candidate
from layoutevo.result.folder import RunFolder
from layoutevo.result.record import Generation
from layoutevo.run.budget import Budget

Progress = Callable[[str, float], None]
"""Hears what the run is doing, and how far it has come, from 0 to 1."""

_MOST_GENERATIONS_KEPT = 2000


class Journal:
    """`planned` is the number of generations, if that is what limits the search."""

    def __init__(
        self, progress: Progress, budget: Budget, planned: int | None, folder: RunFolder | None
    ) -> None:
        self._progress, self._budget, self._planned, self.folder = progress, budget, planned, folder
        self.generations: list[Generation] = []

    def stage(self, name: str) -> None:
        # The seeding is logged like a generation, and one more part is left for what follows the search.
        done = len(self.generations) / (self._planned + 2) if self._planned is not None else 0
        self._progress(name, min(max(self._budget.spent, done), 1))

    def generation(self, entry: Mapping[str, Any], evaluations: int) -> None:
        seconds = round(self._budget.elapsed, 2)
        self.generations.append(
            Generation(len(self.generations), evaluations=evaluations, seconds=seconds, **entry)
        )
        self.stage("Searching")

    def timing(self, candidate: Candidate, calls: Sequence[float]) -> None:
        self.stage("Timing")
        if self.folder:
            self.folder.add_timing(candidate.layouts, calls)

    @property
    def searched_as_planned(self) -> bool:
        return self._planned is not None and len(self.generations) > self._planned

    @property
    def log(self) -> tuple[Generation, ...]:
        """The generations, thinned out if there are many."""
        return tuple(self.generations[:: math.ceil(len(self.generations) / _MOST_GENERATIONS_KEPT) or 1])
