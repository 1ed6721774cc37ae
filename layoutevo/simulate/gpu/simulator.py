"""The fitness of a plan on a GPU: coalescing, L1 and L2 with resident warps interleaved, and arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from layoutevo.layout import Plan
from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.program.model import carried
from layoutevo.simulate import replay
from layoutevo.simulate.estimate import FIDELITIES, Estimate
from layoutevo.simulate.explanation import Coalescing, Explanation, Misses
from layoutevo.simulate.fields import Owners
from layoutevo.simulate.gpu.arithmetic import GpuArithmetic
from layoutevo.simulate.gpu.banks import Banks
from layoutevo.simulate.gpu.costs import UNITS, Load, nanoseconds, unit_times
from layoutevo.simulate.gpu.lines import SECTOR_BYTES, GpuLines
from layoutevo.simulate.placement import Placement, Placer
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.trace.model import Blocks, GpuTrace
from layoutevo.trace.words import ARRAYS, PLACES, SITES

_PART_OF_BLOCKS = (4, 1, 1)
_USUAL_WORK = 8  # instructions for each request, where a trace does not say
_OPEN_PAGES = 8192
_MOST_RESIDENT_BLOCKS = 32
_LEAST_ERROR = 0.01
_IN_MEMORY = [replay.MEMORY_PAGES, replay.REWRITTEN_PAGES, replay.MEMORY_SECTORS, replay.MEMORY_WAITS]


class GpuSimulator:
    def __init__(self, trace: GpuTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        assert machine.gpu is not None
        self.trace, self._buffers, self._machine, self._gpu = trace, buffers, machine, machine.gpu
        self._owners, self.place = Owners(trace.arrays, buffers), Placer(trace.arrays, buffers, machine.page)
        self._sites = np.full((SITES, 3), (_USUAL_WORK, 1, 0), np.int64)
        for number, site in enumerate(trace.sites[:SITES]):
            self._sites[number] = site.work, site.waits, site.is_atomic
        self._by_array = np.minimum(np.arange(PLACES) % ARRAYS, len(trace.arrays) - 1)
        self._requests = [one.scale * int((one.counted >= 0).any(axis=3).sum()) for one in trace.samples]
        self.accesses = float(sum(self._requests))
        self._arithmetic = [GpuArithmetic(trace.arrays, buffers, sample) for sample in trace.samples]
        self.banks = Banks(trace, buffers) if trace.shared else None

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        return [self.estimate(plan, fidelity) for plan in plans]

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        """The cost is in nanoseconds of the device's time for each warp request."""
        if not self.accesses:
            return Estimate(1.0, 0.0)

        def cost(part: int) -> float:
            return (
                float(sum(nanoseconds(load, self._machine) for load in self.loads(plan, part)))
                / self.accesses
            )

        # The blocks are consecutive, so the error is judged by how far half of them would be off.
        whole = cost(_PART_OF_BLOCKS[fidelity])
        half = cost(2 * _PART_OF_BLOCKS[fidelity]) if fidelity == FIDELITIES - 1 else whole
        return Estimate(whole, max(abs(half / whole - 1), _LEAST_ERROR))

    def loads(self, plan: Plan, part: int = 1) -> Iterator[Load]:
        """For each sample, what it stands for, from one `part` of its blocks."""
        plan = carried(plan, self._buffers)
        placement, shared = self.place(plan), self._shared_passes(plan) / self.accesses
        for sample, requests, arithmetic in zip(self.trace.samples, self._requests, self._arithmetic):
            counts = self.count(
                replace(sample, words=sample.words[: -(-len(sample.words) // part)]), placement
            ).sum(axis=0)
            counts = counts if counts[replay.REQUESTS] else self.count(sample, placement).sum(axis=0)
            blocks = min(sample.grid, self._resident_blocks(sample) * self._gpu.multiprocessors)
            yield Load(
                counts * (requests / counts[replay.REQUESTS]),
                arithmetic.operations(plan) * requests,
                shared * requests,
                min(sample.grid, self._gpu.multiprocessors),
                blocks * sample.words.shape[1],
            )

    def count(self, sample: Blocks, placement: Placement, rows: np.ndarray | None = None) -> np.ndarray:
        """Replay consecutive blocks on as large a share of the device as they would fill.

        There is a row for each array, unless `rows` gives one for each place.
        """
        gpu, (l1, l2), each = self._gpu, self._machine.caches, self._resident_blocks(sample)
        processors = min(-(-len(sample.words) // each), gpu.multiprocessors)
        share = processors / min(gpu.multiprocessors, sample.grid)
        pages = Cache("pages", max(round(_OPEN_PAGES * share) // 16, 1), 16, 4096, 1)
        levels = [*_tags_and_sectors(l1, 1) * processors, *_tags_and_sectors(l2, share), pages]
        simulated = [Hierarchy([cache]) for cache in levels]
        caches = np.concatenate([cache.addresses for cache in simulated])
        rows = self._by_array if rows is None else rows
        counts = np.zeros((rows.max() + 1, replay.GPU_COLUMNS), np.int64)
        words, memory = placement.rewritten(sample.words), (caches[:-3].reshape(-1, 2), caches[-3:])
        replay.replay_warps(
            words, sample.warm, placement.tables, self._sites, *memory, processors * each, rows, counts
        )
        if placement.footprints.sum() < l2.size / 2:
            counts[:, _IN_MEMORY] = 0  # L2 keeps the arrays between launches
        elif sample.launches > 1 and self._fetched_bytes(sample, counts) < l2.size / 2:
            counts[:, replay.MEMORY_WAITS] = 0  # small launches in a row mostly read what the last one wrote
        return counts

    def explain(self, plan: Plan) -> Explanation:
        """Sector misses. A GPU hashes addresses to sets, so none is put down to conflict."""
        if not self.accesses:
            return Explanation()
        plan = carried(plan, self._buffers)
        placement, rows = self.place(plan), self._lines.rows
        by_place = np.zeros((PLACES, replay.GPU_COLUMNS))
        for sample in self.trace.samples:
            by_place += self.count(sample, placement, np.arange(PLACES)) * sample.scale
        by_array = self._owners.totals(
            by_place.reshape(SITES, ARRAYS, -1).sum(axis=0)[: len(self.trace.arrays)]
        )
        by_array = {name: row for name, row in by_array.items() if not self._buffers[name].shared}
        l1, l2 = (cache.name for cache in self._machine.caches)
        columns = {l1: [replay.L2_SECTORS, replay.STORED_SECTORS], l2: [replay.MEMORY_SECTORS]}
        misses = [
            Misses(name, level, 0.0, float(row[own].sum()))
            for level, own in columns.items()
            for name, row in by_array.items()
        ]
        coalescing = [
            Coalescing(name, float(row[replay.SECTORS] / requests), float(row[replay.LANES] / requests / 32))
            for name, row in by_array.items()
            if (requests := row[replay.REQUESTS])
        ]
        lines = self._lines.counts(by_place, columns, placement, plan) if len(rows) else []
        costs = sum(unit_times(load, self._machine) for load in self.loads(plan))
        return Explanation(
            tuple(misses), tuple(coalescing), tuple(lines), dict(zip(UNITS, np.ravel(costs).tolist()))
        )

    def shares(self) -> dict[str, float]:
        requests = np.zeros(len(self.trace.arrays))
        for sample in self.trace.samples:
            requests += self.count(sample, self.place({}))[:, replay.REQUESTS] * sample.scale
        totals = self._owners.totals(requests / max(requests.sum(), 1))
        return {name: float(share) for name, share in totals.items()}

    @cached_property
    def _lines(self) -> GpuLines:
        return GpuLines(self.trace, self._buffers, self.banks)

    def _fetched_bytes(self, sample: Blocks, counts: np.ndarray) -> float:
        """By one launch, to judge from the `counts` of some of its blocks."""
        per_request = counts[:, replay.MEMORY_SECTORS].sum() / max(counts[:, replay.REQUESTS].sum(), 1)
        requests = sample.scale * (sample.counted >= 0).any(axis=3).sum() / sample.launches
        return float(SECTOR_BYTES * per_request * requests)

    def _shared_passes(self, plan: Plan) -> float:
        return sum(self.banks.passes(name, plan).total for name in self.banks.names) if self.banks else 0.0

    def _resident_blocks(self, sample: Blocks) -> int:
        """On each multiprocessor."""
        fit = max(min(self._gpu.resident_warps // sample.words.shape[1], _MOST_RESIDENT_BLOCKS), 1)
        return min(fit, -(-sample.grid // self._gpu.multiprocessors))


def _tags_and_sectors(cache: Cache, share: float) -> list[Cache]:
    sets = max(round(cache.size * share) // (128 * cache.ways), 1)
    return [replace(cache, sets=sets, line=128), replace(cache, sets=4 * sets, line=32)]
