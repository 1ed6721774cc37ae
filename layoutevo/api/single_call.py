"""The layouts that gain the most within one call, with the packing and the writing back."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from typing import Any

from layoutevo.api.evolve import evolve
from layoutevo.autotune.calls import counts_of
from layoutevo.autotune.store import Answer
from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.numba_cpu.concurrency import OWN_THREADS
from layoutevo.backends.numba_cpu.wrapping import Wrapped
from layoutevo.candidate import Candidate
from layoutevo.measure import statistics
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS
from layoutevo.packed.clones import as_passed

_SEARCH_SHARE = 0.85  # of the budget
_MOST_PAIRS = 9
_MARGIN = 1.5  # on the length of a call that repays its packing, which one timing will be compared with


def paying_layouts(kernel: Any, values: Mapping[str, Any], blank: Answer) -> Answer:
    end = time.monotonic() + blank.budget
    result = evolve(kernel, *as_passed(kernel, values), budget=_SEARCH_SHARE * blank.budget)
    if result.verdict != "switch":
        return replace(blank, is_settled=not result.ran_out_of_time)
    # A strided plan packs faster, which can make up for a smaller gain.
    rows = [*{row.key: row for row in (result.recommended, *result.for_numpy)}.values()]
    plans = [
        {at: row.plan[name] for at, name in result.calls[0].arrays.items() if name in row.plan}
        for row in rows
    ]
    wrapped = [Wrapped(kernel, {place: one.scheme for place, one in plan.items()}) for plan in plans]
    given, *others = _timings([kernel, *wrapped], values, end)
    n = min(range(len(rows)), key=lambda n: median(others[n]))
    speedup = statistics.paired(given, others[n])
    return replace(
        blank,
        layouts={place: (str(layout), layout.shape) for place, layout in plans[n].items()},
        speedup=speedup.value,
        least_seconds=_least_seconds(rows[n], median(given), median(others[n])),
        counts=counts_of(values.values()),
        pays=speedup.value > LEAST_GAIN and speedup.low > 1,
    )


def _timings(sides: list[Callable[..., Any]], values: Mapping[str, Any], end: float) -> list[list[float]]:
    """In turns, on copies, and on another thread, whose random numbers are not the caller's."""

    def seconds(side: Callable[..., Any]) -> float:
        (args, kwargs), start = as_passed(sides[0], copy_arguments(values)), time.perf_counter()
        side(*args, **kwargs)
        return time.perf_counter() - start

    def in_turns() -> list[list[float]]:
        rounds = [[*map(seconds, sides)]]  # the first compiles
        while len(rounds) <= LEAST_PAIRS or (
            len(rounds) <= _MOST_PAIRS and time.monotonic() + sum(rounds[-1]) < end
        ):
            rounds.append([*map(seconds, sides)])
        return [[*column] for column in zip(*rounds[1:])]

    with ThreadPoolExecutor(1, OWN_THREADS) as thread:
        return thread.submit(in_turns).result()


def _least_seconds(row: Candidate, given: float, wrapped: float) -> float:
    assert row.speedup is not None
    packing = max(wrapped - given / row.speedup.value, 0)
    return _MARGIN * packing / (1 - 1 / row.speedup.value)
