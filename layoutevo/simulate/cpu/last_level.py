"""Misses in a large last cache, from a history replayed into one in 64 of its sets.

A bad layout crowds its accesses into a few sets, which a blind sample would miss. Where that happens,
a group of sets is drawn in proportion to the lines that fall in it, and weighted by the inverse.
"""

from dataclasses import replace

import numpy as np

from layoutevo.machine import Cache
from layoutevo.simulate.cpu.sweeps import Sweeps
from layoutevo.simulate.placement import Placement
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.simulate.replay import replay_sampled_sets
from layoutevo.trace.model import History
from layoutevo.trace.sampling import GOLDEN

_SAMPLE_BITS = 6
_PROBES = 2048
_CROWDED = 3  # times its fair share. Such a group also warms up sooner, and so replays less.


class SetSampler:
    def __init__(self, history: History, cache: Cache) -> None:
        self._history, self._cache, self._sweeps = history, cache, Sweeps(history.rows)
        first, step, count, times = history.rows[history.warm :].T
        ends, self._kept = np.cumsum(count * times), int(count.sum())
        places = (np.arange(_PROBES) * GOLDEN % 1 * ends[-1]).astype(np.int64)
        rows = np.searchsorted(ends, places, side="right")
        self._probes = first[rows] + step[rows] * ((ends[rows] - 1 - places) % count[rows])

    def misses(self, placement: Placement, number: int) -> np.ndarray:
        """Each array's misses for each access. Successive `number`s draw different groups."""
        history, cache = self._history, self._cache
        bits = min(_SAMPLE_BITS, (cache.sets & -cache.sets).bit_length() - 1)
        line_bits, groups = cache.line.bit_length() - 1, 1 << bits
        lines = np.unique(placement.addresses(self._probes) >> line_bits)
        shares = np.bincount(lines % groups, minlength=groups) / len(lines)
        if shares.max() < _CROWDED / groups:
            shares[:] = 1 / groups
        drawn = min(int(np.searchsorted(np.cumsum(shares), (number + 0.5) * GOLDEN % 1)), groups - 1)
        part = min(_CROWDED / groups / shares[drawn], 1)
        start = history.warm - int(part * history.warm)
        end = history.warm + max(int(part * (len(history.rows) - history.warm)), 1)
        caches = Hierarchy([replace(cache, sets=cache.sets >> bits)])
        skips = self._sweeps.tables(placement, line_bits, groups)
        memory = (*placement[:3], placement.rewrites, placement.elements)
        for stretch in (slice(start, history.warm), slice(history.warm, end)):
            rows, counts = history.rows[stretch], np.zeros(len(placement.sizes), np.int64)
            sample = (caches.addresses[0], line_bits, bits, drawn)
            replay_sampled_sets(rows, *memory, self._sweeps.of_row[stretch], *skips, *sample, counts)
        return counts / shares[drawn] * self._kept / rows[:, 2].sum() / history.accesses
