"""What each line of a GPU kernel asks of the memory."""

from collections.abc import Mapping

import numpy as np

from layoutevo.layout import Plan
from layoutevo.machine.spec import BANK_BYTES
from layoutevo.program import Buffer
from layoutevo.simulate import replay
from layoutevo.simulate.explanation import LineCounts
from layoutevo.simulate.gpu.banks import Banks
from layoutevo.simulate.lines import Rows
from layoutevo.simulate.placement import Placement
from layoutevo.trace.model import GpuTrace
from layoutevo.trace.words import ARRAYS, PLACES, SITES, places_of

SECTOR_BYTES = 32
_BLOCKS, _REQUESTS = 4, 40  # of each sample, in which to see how an index changes from thread to thread


class GpuLines:
    def __init__(self, trace: GpuTrace, buffers: Mapping[str, Buffer], banks: Banks | None) -> None:
        self._banks, samples = banks, (*trace.samples, *trace.shared)
        firsts = np.concatenate([one.counted.max(axis=3).ravel() for one in samples])
        threads = [
            block[:, request].ravel()
            for one in samples
            for block in one.words[(one.words >= 0).sum(axis=(1, 2, 3)).argsort()[-_BLOCKS:]]
            for request in range(min(block.shape[1], _REQUESTS))
        ]
        lines, stretches = [site.line for site in trace.sites], [words[words >= 0] for words in threads]
        self.rows = Rows(trace.arrays, lines, buffers, np.unique(places_of(firsts[firsts >= 0])), stretches)
        # The replay sees the first word of each lane's access.
        widths = [max(site.width, BANK_BYTES) for site in trace.sites[:SITES]]
        self._widths = np.repeat([*widths, *[BANK_BYTES] * (SITES - len(widths))], ARRAYS)

    def counts(
        self, by_place: np.ndarray, misses: Mapping[str, list[int]], placement: Placement, plan: Plan
    ) -> list[LineCounts]:
        """`by_place` has the counts of the replay, and `misses` the columns that add up to each level's."""
        rows, shared = self.rows, np.zeros((3, PLACES))
        for name in self._banks.names if self._banks else ():
            places, weights, *passes = self._banks.passes(name, plan)  # type: ignore[union-attr]
            shared += [np.bincount(places, weights * one, PLACES) for one in (1, *passes)]
        count = [*map(rows.totals, by_place.T)]
        wanted = rows.totals(by_place[:, replay.WORDS] * self._widths) / SECTOR_BYTES
        visits, taken, fewest = map(rows.totals, shared)
        found = []
        for n, key in enumerate(rows):
            walks = rows.walks(n, placement, by_place[:, replay.SECTORS] + shared[1])
            if visits[n]:
                each = {"passes": round(taken[n] / visits[n], 2), "fewest": round(fewest[n] / visits[n], 2)}
                found.append(LineCounts(*key, round(visits[n]), {}, None, walks, **each))  # type: ignore[arg-type]
            elif requests := count[replay.REQUESTS][n]:
                sectors = count[replay.SECTORS][n]
                found.append(
                    LineCounts(
                        *key,
                        accesses=round(requests),
                        misses={level: round(sum(count[c][n] for c in own)) for level, own in misses.items()},
                        used=round(min(wanted[n] / sectors, 1), 4),
                        walks=walks,
                        sectors=round(sectors / requests, 2),
                        page_misses=round(count[replay.MEMORY_PAGES][n]),
                        cache_lines=round(count[replay.LINES][n] / requests, 2),
                        fewest=round(max(wanted[n] / requests, 1), 2),
                    )
                )
        return found
