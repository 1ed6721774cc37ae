"""Sharing a large copy out among a few threads."""

from collections.abc import Callable
from concurrent.futures.thread import ThreadPoolExecutor
from typing import Any

import numba

from layoutevo.packed.view import View

_LEAST_BYTES = 1 << 21  # for each thread; less is copied before one has started
_MOST_THREADS = 4  # memory is busy by then
_CUT = 64  # indices; parts of a multiple of this cut through few tiles


def copy_in_parts(copy: Callable[[View, Any], None], view: View, plain: Any, uncut: int | None) -> None:
    """Call `copy` on parts of a view and of its plain array. The array's axis `uncut` stays whole."""
    threads = min(plain.nbytes // _LEAST_BYTES, numba.config.NUMBA_NUM_THREADS, _MOST_THREADS)  # type: ignore[attr-defined]
    axes = [
        axis
        for axis, extent in enumerate(view.shape)
        if threads > 1 and extent >= 2 * _CUT and view.step[axis] and view.along[axis] != uncut
    ]
    if not axes:
        return copy(view, plain)
    axis = max(axes, key=lambda axis: abs(plain.strides[axis]))
    length = -(-view.shape[axis] // (threads * _CUT)) * _CUT

    def copy_part(first: int) -> None:
        part, start = plain[(slice(None),) * axis + (slice(first, first + length),)], [*view.start]
        start[view.along[axis]] += first * view.step[axis]
        copy(View(tuple(start), view.along, view.step, part.shape), part)

    jobs, own = [], [0]
    with ThreadPoolExecutor(threads - 1) as pool:
        for first in range(length, view.shape[axis], length):
            try:
                jobs.append(pool.submit(copy_part, first))
            except RuntimeError:  # no thread can start, as while Python exits
                own.append(first)
        for first in own:
            copy_part(first)
    for job in jobs:
        job.result()
    return None
