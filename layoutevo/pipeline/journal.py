"""What a run tells the outside as it goes: its progress, and the entries of its folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from textwrap import shorten
from typing import Any

from layoutevo.candidate import Candidate
from layoutevo.measure.race import Race
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.pipeline.budget import Budget
from layoutevo.program.rewrite import kinds_of
from layoutevo.result.folder import RunFolder
from layoutevo.result.record import Generation

Progress = Callable[[str, float], None]
"""Hears what the run is doing, and how far it has come, from 0 to 1."""

_MOST_GENERATIONS_KEPT = 2000
_WIDTH = 60


class Journal:
    """`planned` is the number of generations, if that is what limits the search."""

    def __init__(
        self, progress: Progress, budget: Budget, planned: int | None, folder: RunFolder | None
    ) -> None:
        self._progress, self._budget, self._planned, self.folder = progress, budget, planned, folder
        self.generations: list[Generation] = []
        self._shown: Candidate | None = None
        self._best = ""

    def stage(self, name: str) -> None:
        # The seeding is logged like a generation, and one more part is left for what follows the search.
        done = len(self.generations) / (self._planned + 2) if self._planned is not None else 0
        self._progress(name, min(max(self._budget.spent, done), 1))

    def generation(self, entry: Mapping[str, Any], evaluations: int) -> None:
        seconds = round(self._budget.elapsed, 2)
        self.generations.append(
            Generation(len(self.generations), evaluations=evaluations, seconds=seconds, **entry)
        )
        self.stage(f"Searching{self._best}")

    def timing(self, race: Race, candidate: Candidate, calls: Sequence[float]) -> None:
        self._follow(race)
        self.stage(f"Timing{self._best}")
        if self.folder:
            self.folder.add_timing(candidate, calls)

    @property
    def searched_as_planned(self) -> bool:
        return self._planned is not None and len(self.generations) > self._planned

    @property
    def log(self) -> tuple[Generation, ...]:
        """The generations, thinned out if there are many."""
        return tuple(self.generations[:: math.ceil(len(self.generations) / _MOST_GENERATIONS_KEPT) or 1])

    def _follow(self, race: Race) -> None:
        """The best so far follows the stage's name. It changes only for a clear lead, to keep a log short."""
        fastest, shown = race.fastest, self._shown or race.given
        if not race[shown].eligible or race.pace(fastest) * LEAST_GAIN < race.pace(shown):
            layouts = ", ".join(f"{name} {layout}" for name, layout in fastest.layouts.items())
            layouts = ", ".join(filter(None, [*kinds_of(fastest.rewrites), layouts]))
            words = f": best so far {race.gain(fastest):.2f}×, {shorten(layouts, _WIDTH, placeholder=' …')}"
            self._shown, self._best = fastest, words if layouts else ""
