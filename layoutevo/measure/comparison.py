"""The paired comparison behind every gain that is claimed, and its record."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from layoutevo.candidate import Speedup
from layoutevo.layout import Shape
from layoutevo.measure import statistics
from layoutevo.measure.check import BIT_FOR_BIT
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS, MOST_PAIRS
from layoutevo.program import Program

_BRIEF_SECONDS = 0.7  # a comparison that takes no longer is worth a moment past the deadline
_SLOW_PAIR, _BEYOND_DOUBT = 2.0, 2.0  # two pairs of so many seconds are enough, if they prove this gain

Side = Callable[[], float | Sequence[float]]
"""Runs one version once. It gives the seconds, or those of each of a program's calls."""


@dataclass(frozen=True)
class KernelTimes:
    """One call's part of a comparison."""

    name: str
    weight: float
    given: tuple[float, ...]
    winner: tuple[float, ...]
    speedup: Speedup


@dataclass(frozen=True)
class SizeGain:
    """The calls at one size. `shape` is that of their largest array."""

    shape: Shape
    speedup: Speedup

    @property
    def is_loss(self) -> bool:
        return self.speedup.value * LEAST_GAIN < 1


@dataclass(frozen=True)
class Comparison:
    """`given` and `changed` are the seconds of each pair. `check` says how closely the outputs agreed.

    The rest is known only of a program's kernels. The speed-up leaves out packing and unpacking, which have
    paid after `break_even` calls.
    """

    speedup: Speedup
    given: tuple[float, ...] = ()
    changed: tuple[float, ...] = ()
    check: str = BIT_FOR_BIT
    kernels: tuple[KernelTimes, ...] = ()
    sizes: tuple[SizeGain, ...] = ()
    pack_seconds: float = 0.0
    unpack_seconds: float = 0.0
    break_even: int | None = None

    @classmethod
    def of_calls(cls, program: Program, given: np.ndarray, changed: np.ndarray, check: str) -> "Comparison":
        """From two of the tables that `in_turns` gives."""
        weights = np.array([step.weight for step in program.steps])
        kernels = tuple(
            KernelTimes(step.name, step.weight, _floats(old), _floats(new), statistics.paired(old, new))
            for step, old, new in zip(program.steps, given.T, changed.T)
        )
        sizes = tuple(
            SizeGain(
                program.largest_shape(calls),
                statistics.paired(given[:, calls] @ weights[calls], changed[:, calls] @ weights[calls]),
            )
            for calls in program.sizes
        )
        before, after = _floats(given @ weights), _floats(changed @ weights)
        return cls(statistics.paired(before, after), before, after, check, kernels, sizes)

    @property
    def losses(self) -> list[SizeGain]:
        return [size for size in self.sizes if size.is_loss]

    @property
    def shows_gain(self) -> bool:
        """Whether the whole gains beyond the noise, and no size pays for that."""
        return statistics.clears(self.speedup) and not self.losses

    @property
    def is_exact(self) -> bool:
        return self.check == BIT_FOR_BIT


def compare(
    given: Callable[[], float],
    changed: Callable[[], float],
    *,
    check: str = BIT_FOR_BIT,
    deadline: float = math.inf,
    most_pairs: int = MOST_PAIRS,
) -> Comparison:
    """Two versions of a whole, each of which runs once and gives its seconds. See `in_turns`.

    >>> round(compare(lambda: 3.0, lambda: 2.0).speedup.value, 2)
    1.5
    """
    tables = in_turns([given, changed], deadline=deadline, most_pairs=most_pairs)
    before, after = (_floats(table[:, 0]) for table in tables)
    return Comparison(statistics.paired(before, after), before, after, check)


def in_turns(
    sides: Sequence[Side],
    weights: Sequence[float] | np.ndarray = (1.0,),
    *,
    deadline: float = math.inf,
    most_pairs: int = MOST_PAIRS,
    thorough: bool = False,
) -> list[np.ndarray]:
    """Time the sides until it is clear whether the second beats the first, or until time is up.

    Each gets a table, with a row for each turn and a column for each call. The order changes from turn to
    turn, and the first side ends the first turn. There are three turns whatever the deadline, or two of a
    slow and large gain. A `thorough` comparison goes on after the answer is clear, to narrow the interval.
    """
    rows: list[list[np.ndarray]] = [[] for _ in sides]
    start = time.monotonic()
    for pairs in range(1, most_pairs + 1):
        turn_start = time.monotonic()
        for side, own in [*zip(sides, rows)][:: -1 if pairs % 2 else 1]:
            own.append(np.atleast_1d(side()))
        now, (given, changed) = time.monotonic(), (np.array(own) @ weights for own in rows[:2])
        turn = now - turn_start
        if pairs < LEAST_PAIRS:
            is_slow = pairs > 1 and turn > _SLOW_PAIR and not thorough
            if is_slow and statistics.paired(given, changed).low > _BEYOND_DOUBT:
                break
            continue
        is_late = pairs * turn > _BRIEF_SECONDS and now + turn > deadline
        if is_late or statistics.is_enough(given, changed, now - start, thorough):
            break
    return [np.array(own) for own in rows]


def _floats(seconds: np.ndarray) -> tuple[float, ...]:
    return tuple(seconds.tolist())
