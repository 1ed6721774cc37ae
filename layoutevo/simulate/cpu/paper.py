"""The fitness of Swatman et al.: each hit costs its level's latency, as pycachesim counts hits."""

from collections.abc import Sequence

import numpy as np

from layoutevo.layout import Plan
from layoutevo.machine import Cache, Machine
from layoutevo.simulate import replay
from layoutevo.simulate.cpu.models import Replay, no_newest_lines
from layoutevo.simulate.cpu.simulator import CpuSimulator, DefaultSimulator
from layoutevo.simulate.estimate import Estimate
from layoutevo.simulate.explanation import Explanation
from layoutevo.simulate.placement import Placement

_LEAST_COST = 1e-9  # fitness is its inverse


class PaperReplay(Replay):
    def __init__(self, caches: Sequence[Cache], placement: Placement) -> None:
        super().__init__(caches, placement)
        self._newest, self.skipped = no_newest_lines(self._first), np.zeros(2, np.int64)

    def feed(self, words: np.ndarray) -> None:
        tables, sizes, *_ = self.placement
        words = self.placement.rewritten(words)
        holds_stores = self._first.write_back and self._first.write_allocate
        first = self.hierarchy.addresses[0]
        replay.replay_plainly(
            words, tables, sizes, first, self._line_bits, holds_stores, self._newest, self.skipped
        )

    def counts(self) -> np.ndarray:
        """The first level's loads and stores, the hits of each level, and the misses of the last."""
        counter = self.hierarchy.counter
        counts = np.array([counter("LOAD")[0] + counter("STORE")[0], *counter("HIT"), counter("MISS")[-1]])
        counts[:2] += self.skipped.sum(), self.skipped[replay.SKIPPED_LOADS]
        return counts

    @staticmethod
    def with_last_level(counts: np.ndarray, levels: int, missed: np.ndarray) -> np.ndarray:
        memory = min(missed.sum(), counts[-1])
        return np.append(counts[:-1], [counts[-1] - memory, memory])

    @staticmethod
    def cycles(machine: Machine, counts: np.ndarray) -> float:
        """Cycles for each of the first level's requests, of which a store that misses makes two."""
        prices = [*(cache.latency for cache in machine.caches), machine.memory_latency]
        return float(counts[1:] @ prices / counts[0])


class PaperSimulator(CpuSimulator):
    replay_type = PaperReplay

    def explain(self, plan: Plan) -> Explanation:
        """The paper's counts are not by array, so the default model explains."""
        return DefaultSimulator(self.trace, self._buffers, self.machine).explain(plan)

    def _replay(self, plan: Plan, caches: Sequence[Cache], placement: Placement) -> PaperReplay:
        return PaperReplay(caches, placement)

    def _estimate(self, plan: Plan, counts: np.ndarray, error: float) -> Estimate:
        return Estimate(max(PaperReplay.cycles(self.machine, counts), _LEAST_COST), error)
