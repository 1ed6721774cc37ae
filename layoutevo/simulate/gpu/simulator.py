"""The fitness of a plan on a GPU: coalescing, L1 and L2 with resident warps interleaved, and arithmetic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from layoutevo.layout import Layout, Plan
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
from layoutevo.trace.words import ARRAYS, PLACES, SITES, places_of

_SCREENED_REQUESTS = 2048  # in all samples: a millisecond or two
_FEWEST_BLOCKS = 2  # in screening, so that a block has a neighbour
_SCREENING_ERROR = 0.25  # so few blocks show little of what they share in L2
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
        self._requests = [one.requests for one in trace.samples]
        self.accesses = float(sum(self._requests))
        self._arithmetic = [GpuArithmetic(trace.arrays, buffers, sample) for sample in trace.samples]
        self.banks = Banks(trace, buffers) if trace.shared else None
        self._passes: dict[tuple[str, Layout | None], float] = {}
        self._screened = [
            _first_blocks(
                one, _SCREENED_REQUESTS * requests / max(self.accesses, 1) / one.words[0, ..., 0].size
            )
            for one, requests in zip(trace.samples, self._requests)
        ]

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        return [self.estimate(plan, fidelity) for plan in plans]

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        """The cost is in nanoseconds of the device's time for each warp request."""
        if not self.accesses:
            return Estimate(1.0, 0.0)

        def cost(samples: Sequence[Blocks]) -> float:
            return (
                float(sum(nanoseconds(load, self._machine) for load in self.loads(plan, samples)))
                / self.accesses
            )

        if not fidelity:
            return Estimate(cost(self._screened), _SCREENING_ERROR)
        # The blocks are consecutive, so the error is judged by how far half of them would be off.
        samples = self.trace.samples
        whole = cost(samples)
        half = (
            cost([_first_blocks(one, len(one.words) / 2) for one in samples])
            if fidelity == FIDELITIES - 1
            else whole
        )
        return Estimate(whole, max(abs(half / whole - 1), _LEAST_ERROR))

    def loads(self, plan: Plan, parts: Sequence[Blocks] = ()) -> Iterator[Load]:
        """For each sample, what it stands for, from all of it or from one of `parts`."""
        plan, samples = carried(plan, self._buffers), self.trace.samples
        placement, shared = self.place(plan), self._shared_passes(plan) / self.accesses
        for sample, part, requests, arithmetic in zip(
            samples, parts or samples, self._requests, self._arithmetic
        ):
            counts = self.count(part, placement).sum(axis=0)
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
        rows, count = (self._by_array, len(self.trace.arrays)) if rows is None else (rows, rows.max() + 1)
        counts = np.zeros((count, replay.GPU_COLUMNS), np.int64)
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
            words = sample.counted.max(axis=3)
            requests += (
                np.bincount(self._by_array[places_of(words[words >= 0])], minlength=len(requests))
                * sample.scale
            )
        totals = self._owners.totals(requests / max(requests.sum(), 1))
        return {name: float(share) for name, share in totals.items()}

    @cached_property
    def _lines(self) -> GpuLines:
        return GpuLines(self.trace, self._buffers, self.banks)

    def _fetched_bytes(self, sample: Blocks, counts: np.ndarray) -> float:
        """By one launch, to judge from the `counts` of some of its blocks."""
        per_request = counts[:, replay.MEMORY_SECTORS].sum() / max(counts[:, replay.REQUESTS].sum(), 1)
        return float(SECTOR_BYTES * per_request * sample.requests / sample.launches)

    def _shared_passes(self, plan: Plan) -> float:
        keys = [(name, plan.get(name)) for name in self.banks.names] if self.banks else []
        for key in keys:
            if self.banks and key not in self._passes:
                self._passes[key] = self.banks.passes(key[0], plan).total
        return sum(self._passes[key] for key in keys)

    def _resident_blocks(self, sample: Blocks) -> int:
        """On each multiprocessor."""
        fit = max(min(self._gpu.resident_warps // sample.words.shape[1], _MOST_RESIDENT_BLOCKS), 1)
        return min(fit, -(-sample.grid // self._gpu.multiprocessors))


def _first_blocks(sample: Blocks, count: float) -> Blocks:
    """They stand for as many requests as all did."""
    part = replace(sample, words=sample.words[: max(math.ceil(count), _FEWEST_BLOCKS)])
    return replace(part, scale=sample.scale * sample.requests / part.requests) if part.requests else sample


def _tags_and_sectors(cache: Cache, share: float) -> list[Cache]:
    sets = max(round(cache.size * share) // (128 * cache.ways), 1)
    return [replace(cache, sets=sets, line=128), replace(cache, sets=4 * sets, line=32)]
