"""How a run's time is shared out among its stages. No other module decides that."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from layoutevo.errors import InputError, KernelError
from layoutevo.fitness.estimate import FIDELITIES
from layoutevo.result.settings import Settings
from layoutevo.timing.race import LEAST_PAIRS

EVOLVE_SECONDS, VALIDATE_SECONDS = 60.0, 20.0
"""The default budgets."""
SCORE_PATIENCE, VALIDATE_PATIENCE = 3600.0, 600.0
"""How long one call may take in commands that have no budget, or may overrun theirs."""

_CLOSING_SHARE, _CLOSING_SECONDS = 0.04, 0.5  # kept back for writing the result
# With --generations and no budget, the search has no limit, but tracing and timing still need one.
_UNBUDGETED_PATIENCE, _UNBUDGETED_RACE = 240.0, 30.0
_LEAST_PATIENCE = 6.0  # compiling alone takes some seconds, so a tiny budget does not prove a kernel slow
_CALL_SHARE = 0.25  # of the budget, for one call of the arrays as given
_SLOWEST_LAYOUT = 100  # times the arrays as given; a bad layout is no reason to give up
_TRACE_SHARE = {True: 0.5, False: 0.8}  # by whether anything will be timed
_CALLS_TO_PROVE = LEAST_PAIRS + 2
_COMFORTABLE_CALLS = 16  # the budget that is suggested for a slow kernel

# Shares of the time that is left when the search begins.
_SEARCH_SHARE, _LEAST_SEARCH_SHARE, _UNTIMED_SEARCH_SHARE = 0.3, 0.1, 0.8
_TIMINGS_AFTER_SEARCH = 10  # the search leaves room for so many, down to its least share
_LINE_UP_SHARE = 0.3  # of the search's time, for scoring the plans that will be timed
_TABLE_SHARE = 0.1  # of what remains of the race, for scoring the rows that the race added
_EFFORT_OF_NEXT_FIDELITY = 8
_WANTED_PAIRS, _MOST_CONFIRMATION_SHARE = 14, 0.35
_MOST_PLAIN_SHARE = 0.15  # of the race, for trying the printed NumPy code

ORDERS_END, FINALISTS_END, BREEDING_ENDS, ROUNDS_END, PRUNING_ENDS = 0.5, 0.7, 0.6, 0.85, 1.0
"""When each part of the race is over, as a share of its time before the confirmation."""


@dataclass(frozen=True)
class Budget:
    """`start` is on the scale of `time.monotonic`. `seconds` is infinite if only generations count."""

    start: float
    seconds: float

    @classmethod
    def for_evolve(cls, settings: Settings, start: float) -> "Budget":
        return cls(start, settings.budget or (EVOLVE_SECONDS if settings.generations is None else math.inf))

    @classmethod
    def for_validate(cls, seconds: float, start: float) -> "Budget":
        if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
            raise InputError(f"The budget is {seconds}. Give a positive number of seconds.")
        return cls(start, seconds)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def spent(self) -> float:
        """From 0 to 1."""
        return min(self.elapsed / self.seconds, 1)

    @property
    def left(self) -> float:
        return self.seconds * (1 - _CLOSING_SHARE) - _CLOSING_SECONDS - self.elapsed

    def call_patience(self, given_seconds: float = 0) -> float:
        """How long to wait for one call. `given_seconds` is what the arrays as given took, once known."""
        return max(self._patience(_CALL_SHARE), _SLOWEST_LAYOUT * given_seconds)

    def trace_patience(self, timed: bool) -> float:
        return self._patience(_TRACE_SHARE[timed])

    def require_room(self, name: str, call: float) -> None:
        """Refuse a kernel that cannot be called often enough to prove anything."""
        if _CALLS_TO_PROVE * call > max(self.seconds, _LEAST_PATIENCE):
            raise KernelError(
                f"The kernel {name} is too slow for the budget: one call takes {call:.1f} s. "
                f"Pass --budget {math.ceil(call * _COMFORTABLE_CALLS / 10) * 10}, or use smaller inputs."
            )

    def for_search(self, timing: float | None) -> "Budget":
        """`timing` is what one timing of the arrays as given takes, if anything will be timed."""
        left = max(self.left, 0.01)
        if timing is None:
            return Budget(time.monotonic(), _UNTIMED_SEARCH_SHARE * left)
        most = min(_SEARCH_SHARE * left, left - _TIMINGS_AFTER_SEARCH * timing)
        return Budget(time.monotonic(), max(most, _LEAST_SEARCH_SHARE * left))

    def for_line_up(self) -> float:
        """Of a search's budget."""
        return _LINE_UP_SHARE * self.seconds

    def for_race(
        self, timing: float, pair_seconds: Callable[[], float], plain_seconds: Callable[[], float]
    ) -> "RaceBudget":
        seconds = max(_UNBUDGETED_RACE, _WANTED_PAIRS * timing) if self.seconds == math.inf else self.left
        return RaceBudget(time.monotonic(), time.monotonic() + seconds, pair_seconds, plain_seconds)

    def deadline_for_one_of(self, count: int) -> float:
        return time.monotonic() + self.left / count

    def _patience(self, share: float) -> float:
        return (
            _UNBUDGETED_PATIENCE if self.seconds == math.inf else max(share * self.seconds, _LEAST_PATIENCE)
        )


@dataclass(frozen=True)
class RaceBudget:
    """The time for the hardware. `pair_seconds` estimates one pair of the confirmation.

    Only the trial of plain arrays comes after that, which `plain_seconds` estimates.
    """

    start: float
    end: float
    pair_seconds: Callable[[], float]
    plain_seconds: Callable[[], float]

    @property
    def proof_ends(self) -> float:
        return self.end - min(self.plain_seconds(), _MOST_PLAIN_SHARE * (self.end - self.start))

    def deadline(self, share: float) -> float:
        pair, whole = self.pair_seconds(), self.proof_ends - self.start
        wanted = min(_WANTED_PAIRS * pair, _MOST_CONFIRMATION_SHARE * whole)
        return self.start + share * (whole - max(wanted, (LEAST_PAIRS + 0.5) * pair))

    def has_room(self, seconds: float, share: float) -> bool:
        """Whether work of this length, begun now, would be more than half done by the end of a part."""
        return time.monotonic() + seconds / 2 < self.deadline(share)

    def leaves_room_to_prove(self) -> bool:
        return time.monotonic() + LEAST_PAIRS * self.pair_seconds() < self.end

    def for_table(self) -> float:
        return _TABLE_SHARE * (self.end - time.monotonic())


def affordable_fidelity(seconds_each: Callable[[int], float | None], count: int, seconds: float) -> int:
    """The highest at which `count` plans can be scored, given what one took at each fidelity so far."""
    middle = count * (seconds_each(1) or _EFFORT_OF_NEXT_FIDELITY * (seconds_each(0) or 0))
    if middle * _EFFORT_OF_NEXT_FIDELITY < seconds:
        return FIDELITIES - 1
    return 1 if middle < max(seconds, 1) else 0
