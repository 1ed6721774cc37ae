"""The fitness of a plan on a GPU: coalescing, L1 and L2 with resident warps interleaved, and arithmetic."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from layoutevo.fitness import replay
from layoutevo.fitness.backend import Hierarchy
from layoutevo.fitness.banks import Banks
from layoutevo.fitness.estimate import Estimate
from layoutevo.fitness.explanation import Coalescing, Explanation, Misses
from layoutevo.fitness.fields import Owners
from layoutevo.fitness.gpu_arithmetic import GpuArithmetic
from layoutevo.fitness.placement import Placement, place
from layoutevo.layout import Plan
from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.program.model import carried
from layoutevo.trace.model import GpuTrace

_PART_OF_BLOCKS = (4, 1, 1)
_INSTRUCTIONS_PER_REQUEST = 8
# Units work side by side, so the busiest sets the pace: their times add up as a norm of this order.
_OVERLAP = 3.0
_OPEN_PAGES = 8192
_COPIES_IN_L2 = 2  # each half of a large L2 keeps its own copy of a line
_MOST_RESIDENT_BLOCKS = 32


class GpuSimulator:
    def __init__(self, trace: GpuTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        assert machine.gpu is not None
        self.trace, self._buffers, self._machine, self._gpu = trace, buffers, machine, machine.gpu
        self._owners = Owners(trace.arrays, buffers)
        self.banks = Banks(trace, buffers) if trace.shared else None
        self._requests = [s.scale * int((s.words >= 0).any(axis=3).sum()) for s in trace.samples]
        self.accesses = float(sum(self._requests))
        self._arithmetic = [GpuArithmetic(trace.arrays, buffers, sample) for sample in trace.samples]

    def estimate(self, plan: Plan, fidelity: int) -> Estimate:
        """The cost is in nanoseconds of the device's time for each warp request."""
        if not self.accesses:
            return Estimate(1.0, 0.0)
        plan = carried(plan, self._buffers)
        placement = self.place(plan)
        halves = np.zeros(2)
        for sample, requests, arithmetic in zip(self.trace.samples, self._requests, self._arithmetic):
            operations = arithmetic.operations(plan)
            blocks = sample.words[: -(-len(sample.words) // _PART_OF_BLOCKS[fidelity])]
            parts = [blocks, blocks[: -(-len(blocks) // 2)]] if fidelity == 2 else [blocks]
            times = [
                self._time(self.count(part, sample.grid, placement), operations, sample.grid)
                for part in parts
            ]
            halves += np.array(times) * requests / self.accesses
        # The blocks are consecutive, so the error is judged by how far half of them would be off.
        return Estimate(float(halves[0]), max(float(abs(halves[1] / halves[0] - 1)), 0.01))

    def count(self, words: np.ndarray, grid: int, placement: Placement) -> np.ndarray:
        """Replay consecutive blocks on as large a share of the device as they would fill."""
        gpu, (l1, l2) = self._gpu, self._machine.caches
        fit = max(min(gpu.resident_warps // words.shape[1], _MOST_RESIDENT_BLOCKS), 1)
        each = min(fit, -(-grid // gpu.multiprocessors))
        processors = min(-(-len(words) // each), gpu.multiprocessors)
        share = processors / gpu.multiprocessors
        pages = Cache("pages", max(round(_OPEN_PAGES * share) // 16, 1), 16, 4096, 1)
        caches = [
            *_tags_and_sectors(l1, 1) * processors,
            *_tags_and_sectors(l2, share / _COPIES_IN_L2),
            pages,
        ]
        simulated = [Hierarchy([cache]) for cache in caches]
        addresses = np.concatenate([cache.addresses for cache in simulated])
        counts = np.zeros((len(self.trace.arrays), replay.GPU_COLUMNS), np.int64)
        words = placement.rewritten(words)
        replay.replay_warps(
            words, placement.tables, addresses[:-3].reshape(-1, 2), addresses[-3:], processors * each, counts
        )
        if placement.footprints.sum() < l2.size / 2:
            counts[:, [replay.MEMORY_PAGES, replay.MEMORY_SECTORS]] = 0  # L2 keeps them between launches
        return counts

    def explain(self, plan: Plan) -> Explanation:
        """Sector misses. A GPU hashes addresses to sets, so none is put down to conflict."""
        levels = zip(self._machine.caches, (replay.L2_SECTORS, replay.MEMORY_SECTORS))
        counts = self._owners.totals(self._totals(carried(plan, self._buffers)))
        misses = tuple(
            Misses(name, cache.name, 0.0, float(row[column]))
            for cache, column in levels
            for name, row in counts.items()
        )
        coalescing = tuple(
            Coalescing(name, float(row[replay.SECTORS] / requests), float(row[replay.LANES] / requests / 32))
            for name, row in counts.items()
            if (requests := row[replay.REQUESTS])
        )
        return Explanation(misses, coalescing)

    def shares(self) -> dict[str, float]:
        requests = self._totals({})[:, replay.REQUESTS]
        totals = self._owners.totals(requests / max(requests.sum(), 1))
        return {name: float(share) for name, share in totals.items()}

    def place(self, plan: Plan) -> Placement:
        return place(self.trace.arrays, self._buffers, plan, self._machine.page)

    def _totals(self, plan: Plan) -> np.ndarray:
        totals = np.zeros((len(self.trace.arrays), replay.GPU_COLUMNS))
        for sample in self.trace.samples:
            totals += self.count(sample.words, sample.grid, self.place(plan)) * sample.scale
        return totals

    def _time(self, counts: np.ndarray, operations: float, grid: int) -> float:
        gpu, each = self._gpu, counts.sum(axis=0) / max(counts[:, replay.REQUESTS].sum(), 1)
        idle = max(gpu.multiprocessors / grid, 1)  # a small grid has fewer L1s and cores to work with
        units = (
            idle * gpu.instruction * (_INSTRUCTIONS_PER_REQUEST + operations),
            idle * gpu.l1_pass * each[replay.CONFLICTS],
            gpu.l2_span * each[replay.L2_SPANS] + gpu.l2_sector * each[replay.L2_SECTORS],
            gpu.memory_page * each[replay.MEMORY_PAGES] + gpu.memory_sector * each[replay.MEMORY_SECTORS],
        )
        return float(np.linalg.norm(units, _OVERLAP)) / 1000


def _tags_and_sectors(cache: Cache, share: float) -> list[Cache]:
    sets = max(round(cache.size * share) // (128 * cache.ways), 1)
    return [replace(cache, sets=sets, line=128), replace(cache, sets=4 * sets, line=32)]
