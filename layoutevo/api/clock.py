"""Sharing out a run's time."""

import math
import time
from dataclasses import dataclass

from layoutevo.errors import KernelError
from layoutevo.result.parts import Settings
from layoutevo.timing.race import LEAST_PAIRS

DEFAULT_BUDGET = 60.0
# With --generations and no budget, the search has no limit, but tracing and timing still need one.
_UNBUDGETED_KERNEL, _UNBUDGETED_RACE = 240.0, 30.0
# Compiling alone takes some seconds, so a tiny budget is no proof that a kernel is slow.
_LEAST_PATIENCE = 6.0
_CALLS_TO_TIME = LEAST_PAIRS + 2
_CLOSING = 0.04


@dataclass(frozen=True)
class Clock:
    """`start` is on the scale of `time.monotonic`. `budget` is infinite if only generations limit the run."""

    start: float
    budget: float

    @classmethod
    def of(cls, settings: Settings, start: float) -> "Clock":
        return cls(start, settings.budget or (DEFAULT_BUDGET if settings.generations is None else math.inf))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def left(self) -> float:
        """The time for work, with a little kept back for writing the result."""
        return self.budget * (1 - _CLOSING) - 0.5 - self.elapsed

    def patience(self, share: float) -> float:
        """How long to wait for a kernel that may take this share of the budget."""
        return _UNBUDGETED_KERNEL if self.budget == math.inf else max(share * self.budget, _LEAST_PATIENCE)

    def require_room(self, name: str, call: float) -> None:
        """Refuse a kernel that cannot be called often enough to prove anything."""
        if _CALLS_TO_TIME * call > max(self.budget, _LEAST_PATIENCE):
            raise KernelError(
                f"The kernel {name} is too slow for the budget: one call takes {call:.1f} s. "
                f"Pass --budget {math.ceil(call * 1.6) * 10}, or use smaller inputs."
            )

    def search_seconds(self, sample: float | None) -> float:
        """`sample` is what timing the arrays as given once takes, if anything will be timed."""
        if sample is None:
            return max(0.8 * self.left, 1e-3)
        return max(min(0.3 * self.left, self.left - 10 * sample), 0.1 * self.left, 1e-3)

    def race_end(self, sample: float) -> float:
        return time.monotonic() + (
            max(_UNBUDGETED_RACE, 14 * sample) if self.budget == math.inf else self.left
        )
