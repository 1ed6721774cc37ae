"""The default model's events on a very short sample, for many plans in one compiled call.

A thread that returns from compiled code must wait for the GIL, which takes longer than to screen a plan while
numba compiles. So do most operations on large NumPy arrays, and there are none here for each plan.
"""

from collections.abc import Sequence

import numpy as np

from layoutevo.machine import Machine
from layoutevo.simulate import replay
from layoutevo.simulate.cpu.models import cold_core, in_flight, near_caches, prefetching, tlbs_of
from layoutevo.simulate.placement import Outline
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.trace.phases import Sample


class Screen:
    def __init__(self, sample: Sample, machine: Machine) -> None:
        parts = [part for window in sample.windows for part in (window.warm, window.measured)]
        self._words = np.concatenate([np.zeros(0, np.int64), *parts])
        self._bounds, self._longest = np.cumsum([0, *map(len, parts)]), max(map(len, parts), default=0)
        self._weights, self._machine = sample.weights, machine

    def events(self, outlines: Sequence[Outline], operations: Sequence[float]) -> np.ndarray:
        """For each plan and array, its counts per access in the near caches."""
        machine, rows = self._machine, np.array([outline.rows for outline in outlines])
        levels, arrays = near_caches(machine), rows.shape[1]
        caches, tlbs = Hierarchy(levels), Hierarchy(tlbs_of(machine))
        found = np.zeros((len(rows), arrays, replay.COLUMNS))
        replay.screen(
            rows,
            np.array([*map(in_flight, operations)]),
            (self._words, self._bounds, self._weights),
            (caches.addresses, tlbs.addresses, levels[0].line.bit_length() - 1, prefetching(machine)),
            tuple(
                np.empty(n, np.int64) for n in (*[arrays * replay.TABLE] * 2, self._longest, arrays, arrays)
            ),
            cold_core(levels[0], arrays),
            found,
        )
        return found
