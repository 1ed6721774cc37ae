"""How a run's time is shared out among its stages. No other module decides that."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from layoutevo.errors import InputError, KernelError
from layoutevo.measure.race import QUIET, Race
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS
from layoutevo.program import Device
from layoutevo.result.settings import Settings
from layoutevo.simulate.estimate import FIDELITIES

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

# Compiling is given up this far past the budget. Loading numba and a trace take seconds whatever it is.
_OVERRUN, _LEAST_BEFORE_GIVING_UP = 1.02, 10.0

# Shares of the time that is left when the search begins.
_SEARCH_SHARE, _LEAST_SEARCH_SHARE, _UNTIMED_SEARCH_SHARE = 0.3, 0.1, 0.8
_GUESSING_SHARE = 0.5  # of the search's time, and on top of it, for its first guesses
_TIMINGS_AFTER_SEARCH = 10  # the search leaves room for so many, down to its least share
_LINE_UP_SHARE = 0.3  # of the search's time, for scoring the rows of the table
_EFFORT_OF_NEXT_FIDELITY = 8
_WANTED_PAIRS, _MOST_CONFIRMATION_SHARE = 14, 0.35
_MOST_HANDOVER_SHARE = 0.2  # of the race, for trying edits of the source

# What is enough unless a run is thorough, in seconds. Each grows with a budget above the default one.
_BRISK_SEARCH = 1.4
_BRISK_UNTIMED_RUN, _LEAST_UNTIMED_SEARCH = 22.0, 8.0  # up to the end of the search; and for that alone
_BRISK_RUN, _BRISK_RACE = 25.0, 15.0  # a race gets what is left of the first, and no more than the second
_LEAST_COMPILATIONS = 8  # but it always has time to compile for so many plans
_BRISK_STALL = 1.6  # without a gain, after which exploring ends
_BRISK_ROUNDS, _TIMINGS_IN_ROUNDS = 1.0, 5
_BRISK_COMPARISON = 1.5  # of an edit with the kernel as it is
_HASTE = {"cpu": 1.0, "gpu": 0.4}  # times all of these; a GPU's timings are steady, and it compiles quickly

ORDERS_END, EXPLORING_ENDS, _ROUNDS_END, PRUNING_ENDS = 0.55, 0.7, 0.85, 1.0
"""When each part of the race is over at the latest, as a share of its time before the confirmation."""


@dataclass(frozen=True)
class Budget:
    """`start` is on the scale of `time.monotonic`. `seconds` is infinite if only generations count.

    It is an upper bound, of which only a `thorough` run takes more than it is likely to need.
    """

    start: float
    seconds: float
    thorough: bool = False
    haste: float = 1.0

    @classmethod
    def for_evolve(cls, settings: Settings, start: float, device: Device = "cpu") -> "Budget":
        seconds = settings.budget or (EVOLVE_SECONDS if settings.generations is None else math.inf)
        return cls(start, seconds, settings.thorough, _HASTE[device])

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

    @property
    def compiling_ends(self) -> float:
        return self.start + max(_OVERRUN * self.seconds, _LEAST_BEFORE_GIVING_UP)

    def brisk(self, seconds: float) -> float:
        """How long a part may take that needs about `seconds` under the default budget."""
        if self.thorough:
            return math.inf
        return (
            self.haste * seconds * (1 if self.seconds == math.inf else max(self.seconds / EVOLVE_SECONDS, 1))
        )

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

    def for_search(self, timing: float | None, is_planned: bool) -> "Budget":
        """`timing` is what one timing of the arrays as given takes, if anything will be timed.

        A search that `is_planned` has its number of generations, and ends early only if it must.
        """
        left = max(self.left, 0.01)
        if timing is None:
            enough = max(_BRISK_UNTIMED_RUN - self.elapsed, _LEAST_UNTIMED_SEARCH)
            seconds = _UNTIMED_SEARCH_SHARE * left
        else:
            most = min(_SEARCH_SHARE * left, left - _TIMINGS_AFTER_SEARCH * timing)
            seconds, enough = max(most, _LEAST_SEARCH_SHARE * left), _BRISK_SEARCH
        return Budget(time.monotonic(), seconds if is_planned else min(seconds, self.brisk(enough)))

    def is_past_guessing(self) -> bool:
        """Of a search's budget."""
        return self.elapsed > _GUESSING_SHARE * self.seconds

    def for_line_up(self) -> float:
        """Of a search's budget."""
        return _LINE_UP_SHARE * self.seconds

    def for_race(self, race: Race) -> "RaceBudget":
        unbudgeted = max(_UNBUDGETED_RACE, _WANTED_PAIRS * race.wall_seconds(race.given))
        seconds = unbudgeted if self.seconds == math.inf else self.left
        return RaceBudget(self, race, time.monotonic(), time.monotonic() + seconds)

    def deadline_for_one_of(self, count: int) -> float:
        return time.monotonic() + self.left / count

    def _patience(self, share: float) -> float:
        return (
            _UNBUDGETED_PATIENCE if self.seconds == math.inf else max(share * self.seconds, _LEAST_PATIENCE)
        )


@dataclass(frozen=True)
class RaceBudget:
    """The time for the hardware, which ends with the confirmation and the trials of edits."""

    whole: Budget
    race: Race
    start: float
    end: float

    @property
    def thorough(self) -> bool:
        return self.whole.thorough

    @property
    def proof_ends(self) -> float:
        return self.end - min(self._handover_seconds(), _MOST_HANDOVER_SHARE * (self.end - self.start))

    def comparison_deadline(self) -> float:
        return min(self.end, time.monotonic() + self.whole.brisk(_BRISK_COMPARISON))

    def after(self, search: Budget) -> "RaceBudget":
        """Once the search is over. One with no limit of its own has not used the race's time."""
        pause = search.elapsed if search.seconds == math.inf else 0
        return replace(self, start=self.start + search.elapsed, end=self.end + pause)

    def deadline(self, share: float) -> float:
        pair, whole = self.race.pair_seconds(), self.proof_ends - self.start
        wanted = min(_WANTED_PAIRS * pair, _MOST_CONFIRMATION_SHARE * whole)
        least = (LEAST_PAIRS + 0.5) * pair
        share = (1 + share) / 2 if self.thorough else share  # rounds and pruning grow less than exploring
        left = self.whole.start + self.whole.brisk(_BRISK_RUN) - least - self.start
        enough = max(
            min(left, self.whole.brisk(_BRISK_RACE)), _LEAST_COMPILATIONS * self.race.compile_seconds
        )
        return self.start + share * min(whole - max(wanted, least), enough)

    def rounds_deadline(self) -> float:
        """The noisier the machine, the longer it takes to tell the leaders apart."""
        race = self.race
        quiet = max(self.whole.brisk(_BRISK_ROUNDS), _TIMINGS_IN_ROUNDS * race.wall_seconds(race.fastest))
        return min(time.monotonic() + quiet * max(race.noise / QUIET, 1), self.deadline(_ROUNDS_END))

    def settings_deadline(self) -> float:
        """For the rounds that follow the trials of a GPU's launch settings."""
        return min(
            time.monotonic() + self.whole.brisk(_BRISK_ROUNDS),
            self.proof_ends - LEAST_PAIRS * self.race.pair_seconds(),
        )

    def has_room(self, seconds: float, share: float) -> bool:
        """Whether work of this length, begun now, would be more than half done by the end of a part."""
        return time.monotonic() + seconds / 2 < self.deadline(share)

    def leaves_room_to_prove(self, seconds: float) -> bool:
        return time.monotonic() + seconds / 2 + LEAST_PAIRS * self.race.pair_seconds() < self.end

    def has_room_for_an_edit(self) -> bool:
        return time.monotonic() + self._handover_seconds() / 2 < self.end

    def is_stalled(self, since: float) -> bool:
        return time.monotonic() - since > self.whole.brisk(_BRISK_STALL)

    def _handover_seconds(self) -> float:
        """What trying one edit for the fastest plan is expected to take, if that gains."""
        race = self.race
        if race.gain(race.fastest) < LEAST_GAIN:
            return 0
        return race.new_plan_seconds() + LEAST_PAIRS * race.pair_seconds()


def affordable_fidelity(seconds_each: Callable[[int], float | None], count: int, seconds: float) -> int:
    """The highest at which `count` plans can be scored, given what one took at each fidelity so far."""
    middle = count * (seconds_each(1) or _EFFORT_OF_NEXT_FIDELITY * (seconds_each(0) or 0))
    if middle * _EFFORT_OF_NEXT_FIDELITY < seconds:
        return FIDELITIES - 1
    return 1 if middle < max(seconds, 1) else 0
