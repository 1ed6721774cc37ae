"""The layouts that gain the most within one call, with the packing and the writing back."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from layoutevo.autotune.calls import counts_of
from layoutevo.autotune.store import Answer
from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.numba_cpu.concurrency import OWN_THREADS
from layoutevo.backends.numba_cpu.flat_calls import wrapped
from layoutevo.candidate import Candidate
from layoutevo.measure import statistics
from layoutevo.measure.comparison import in_turns
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.packed.clones import as_passed
from layoutevo.pipeline.sources import program_of
from layoutevo.pipeline.tuning import Request, tune
from layoutevo.report.progress import showing
from layoutevo.result.settings import Settings

_SEARCH_SHARE = 0.85  # of the budget
_MOST_PAIRS = 9
_MARGIN = 1.5  # on the length of a call that repays its packing, which one timing will be compared with


def best_for_one_call(kernel: Any, values: Mapping[str, Any], blank: Answer) -> Answer:
    start = time.monotonic()
    request = Request(Settings(budget=_SEARCH_SHARE * blank.budget), "host", start, edits=False)
    with showing(None) as report:
        result = tune(program_of(kernel, *as_passed(kernel, values)), request, report)
    if result.verdict != "switch":
        return replace(blank, is_settled=not result.ran_out_of_time)
    # A strided plan packs faster, which can make up for a smaller gain.
    # Rewrites alone need no packing at all.
    unpacked = [
        row for row in result.candidates if row.rewrites and not row.plan and row.eligible and row.seconds
    ]
    rows = [result.recommended, *result.for_numpy, *sorted(unpacked, key=lambda row: row.time)[:1]]
    rows = [*{row.key: row for row in rows if row.speedup and row.speedup.value > 1}.values()]
    plans = [
        {at: row.plan[name] for at, name in result.calls[0].arrays.items() if name in row.plan}
        for row in rows
    ]
    versions = [
        wrapped(
            kernel, {place: one.scheme for place, one in plan.items()}, row.rewrites, result.calls[0].axes
        )
        for plan, row in zip(plans, rows)
    ]
    given, *others = _timings([kernel, *versions], values, start + blank.budget)
    n = min(range(len(rows)), key=lambda n: median(others[n]))
    speedup = statistics.paired(given, others[n])
    return replace(
        blank,
        layouts={place: (str(layout), layout.shape) for place, layout in plans[n].items()},
        rewrites=rows[n].rewrites,
        axes=result.calls[0].axes,
        speedup=speedup.value,
        least_seconds=_least_seconds(rows[n], median(given), median(others[n])),
        counts=counts_of(values.values()),
        pays=speedup.value > LEAST_GAIN and speedup.low > 1,
    )


def _timings(versions: list[Callable[..., Any]], values: Mapping[str, Any], end: float) -> list[list[float]]:
    """In turns, on copies, and on another thread, whose random numbers are not the caller's."""

    def seconds(version: Callable[..., Any]) -> float:
        (args, kwargs), start = as_passed(versions[0], copy_arguments(values)), time.perf_counter()
        version(*args, **kwargs)
        return time.perf_counter() - start

    sides = [partial(seconds, version) for version in versions]
    with ThreadPoolExecutor(1, OWN_THREADS) as thread:
        for side in sides:  # the first call compiles
            thread.submit(side).result()
        tables = thread.submit(in_turns, sides, deadline=end, most_pairs=_MOST_PAIRS).result()
    return [table[:, 0].tolist() for table in tables]


def _least_seconds(row: Candidate, given: float, wrapped: float) -> float:
    assert row.speedup is not None
    packing = max(wrapped - given / row.speedup.value, 0)
    return _MARGIN * packing / (1 - 1 / row.speedup.value)
