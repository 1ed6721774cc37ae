"""How a run's time is shared out among its stages. No other module decides that."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from layoutevo.errors import InputError, KernelError
from layoutevo.measure.race import QUIET, Race
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS
from layoutevo.result.settings import Settings
from layoutevo.simulate.estimate import FIDELITIES

EVOLVE_SECONDS, VALIDATE_SECONDS = 60.0, 20.0
"""The default budgets."""
SCORE_PATIENCE, VALIDATE_PATIENCE = 3600.0, 600.0
"""How long one call may take in commands that have no budget, or may overrun theirs."""

_CLOSING_SHARE, _CLOSING_SECONDS = 0.04, 0.5  # kept back for the counts by line, and for writing the result
_UNBUDGETED_SECONDS = 240.0  # with --generations alone the search has no limit, but all else still needs one
_LEAST_PATIENCE = 6.0  # compiling alone takes some seconds, so a tiny budget does not prove a kernel slow
_CALL_SHARE, _TRACE_SHARE = 0.25, 0.6  # of the budget: for one call of the arrays as given, and for the trace
_SLOWEST_LAYOUT = 100  # times the arrays as given; a bad layout is no reason to give up
_CALLS_TO_PROVE, _COMFORTABLE_CALLS = LEAST_PAIRS + 2, 16  # the second is suggested for a slow kernel
_LEAST_BEFORE_GIVING_UP = 10.0  # loading numba and making a trace take seconds whatever the budget
_EFFORT_OF_NEXT_FIDELITY = 8
_CAUSE_SHARE = 0.3  # of the wait so far, which it is worth adding to name what limits a kernel

# A search by simulation alone: its share of what is left, by whether timings follow, and what is enough.
_SEARCH_SHARE = {True: 0.3, False: 0.8}
_ENOUGH_UNTIMED, _LEAST_UNTIMED = 15.0, 8.0  # seconds up to the end of the search; and for that alone
TABLE_SECONDS = 0.3  # for scoring the rows of a timed result more closely

# The search on the hardware. A timing must promise `_LEAST_PROMISE`, and ten times as much each span later.
_LEAST_PROMISE = 0.003
_LEAST_PROMISE_AFTER_LOOPS = 0.015  # each plan with new loops takes several times as long to compile
_SPAN_SECONDS, _PLANS_IN_A_SPAN = 3.0, 3  # a span is long enough for both
_NOISY_SPANS = 3  # on a noisy machine, a span grows up to this factor
_THOROUGH_PAIRS, _THOROUGH_PROOF_SHARE = 14, 0.35  # what a thorough run keeps back for its proof


@dataclass(frozen=True)
class Budget:
    """`start` is on the scale of `time.monotonic`. `seconds` is infinite if only generations count.

    It is an upper bound, of which only a `thorough` run takes more than it is likely to need.
    """

    start: float
    seconds: float
    thorough: bool = False

    @classmethod
    def for_evolve(cls, settings: Settings, start: float) -> "Budget":
        seconds = settings.budget or (EVOLVE_SECONDS if settings.generations is None else math.inf)
        return cls(start, seconds, settings.thorough)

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

    def for_a_cause(self, least: float) -> float:
        return max(min(_CAUSE_SHARE * self.elapsed, self.left), least)

    @property
    def compiling_ends(self) -> float:
        return self.start + max(self.seconds, _LEAST_BEFORE_GIVING_UP)

    def enough(self, seconds: float) -> float:
        """How long a part may take that needs about `seconds` under the default budget."""
        if self.thorough:
            return math.inf
        return seconds * (1 if self.seconds == math.inf else max(self.seconds / EVOLVE_SECONDS, 1))

    def call_patience(self, given_seconds: float = 0) -> float:
        """How long to wait for one call. `given_seconds` is what the arrays as given took, once known."""
        return max(self._patience(_CALL_SHARE), _SLOWEST_LAYOUT * given_seconds)

    def trace_patience(self) -> float:
        return self._patience(_TRACE_SHARE)

    def require_room(self, name: str, call: float) -> None:
        """Refuse a kernel that cannot be called often enough to prove anything."""
        if _CALLS_TO_PROVE * call > max(self.seconds, _LEAST_PATIENCE):
            raise KernelError(
                f"The kernel {name} is too slow for the budget: one call takes {call:.1f} s. "
                f"Pass --budget {math.ceil(call * _COMFORTABLE_CALLS / 10) * 10}, or use smaller inputs."
            )

    def for_search(self, is_timed: bool, is_planned: bool) -> "Budget":
        """A search that `is_planned` has its number of generations, and ends early only if it must."""
        seconds = _SEARCH_SHARE[is_timed] * max(self.left, 0.01)
        enough = self.enough(max(_ENOUGH_UNTIMED - self.elapsed, _LEAST_UNTIMED))
        return Budget(time.monotonic(), seconds if is_planned else min(seconds, enough))

    def for_race(self, race: Race) -> "RaceBudget":
        now = time.monotonic()
        return RaceBudget(
            self, race, now, now + (_UNBUDGETED_SECONDS if self.seconds == math.inf else self.left)
        )

    def deadline_for_one_of(self, count: int) -> float:
        return time.monotonic() + self.left / count

    def _patience(self, share: float) -> float:
        return _UNBUDGETED_SECONDS if self.seconds == math.inf else max(share * self.seconds, _LEAST_PATIENCE)


@dataclass(frozen=True)
class RaceBudget:
    """The time for the hardware, which `end`s with the proof."""

    whole: Budget
    race: Race
    start: float
    end: float

    @property
    def spans(self) -> float:
        """How far the search has come. A slow kernel, a noisy machine and a large budget all slow that."""
        race = self.race
        span = max(_SPAN_SECONDS, _PLANS_IN_A_SPAN * race.new_plan_seconds())
        return (time.monotonic() - self.start) / self.whole.enough(
            span * min(max(race.noise / QUIET, 1), _NOISY_SPANS)
        )

    @property
    def least_promise(self) -> float:
        """The expected gain below which a timing is not worth the wait."""
        least = _LEAST_PROMISE_AFTER_LOOPS if self.race.best.has_new_loops else _LEAST_PROMISE
        return 0 if self.whole.thorough else least * 10**self.spans

    def has_room(self, seconds: float) -> bool:
        """Whether a proof, and an edit for a plan that gains, could still follow work of this length."""
        race, pair = self.race, self.race.pair_seconds()
        proof = LEAST_PAIRS * pair
        if race.gain(race.fastest) > LEAST_GAIN:
            proof += race.new_plan_seconds() + LEAST_PAIRS * race.wall_seconds(race.fastest)
        if self.whole.thorough:
            proof = max(proof, min(_THOROUGH_PAIRS * pair, _THOROUGH_PROOF_SHARE * (self.end - self.start)))
        return time.monotonic() + seconds + proof < self.end

    def has_room_for_an_edit(self) -> bool:
        return (
            time.monotonic() + self.race.new_plan_seconds() + LEAST_PAIRS * self.race.pair_seconds()
            < self.end
        )


def affordable_fidelity(seconds_each: Callable[[int], float | None], count: int, seconds: float) -> int:
    """The highest at which `count` plans can be scored, given what one took at each fidelity so far."""
    middle = count * (seconds_each(1) or _EFFORT_OF_NEXT_FIDELITY * (seconds_each(0) or 0))
    if middle * _EFFORT_OF_NEXT_FIDELITY < seconds:
        return FIDELITIES - 1
    return 1 if middle < max(seconds, 1) else 0
