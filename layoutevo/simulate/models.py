"""The two CPU fitness models: a replay that counts events, and the price of those events in cycles."""

from collections.abc import Sequence

import numpy as np

from layoutevo.machine import Cache, Machine
from layoutevo.simulate import replay
from layoutevo.simulate.backend import Hierarchy
from layoutevo.simulate.placement import Placement

MODELS = ("default", "paper")

# The share of each event's latency that a kernel really waits for, and the cycles that an access,
# an index instruction and a lost vector lane take. `experiments/model.py fit` gives these.
WEIGHTS = {
    "access": 1.0,
    "operation": 0.12,
    "scattered": 0.16,
    "near random": 0.067,
    "near strided": 0.066,
    "near streamed": 0.063,
    "far random": 0.062,
    "far strided": 0.19,
    "far streamed": 0.11,
    "memory random": 0.095,
    "memory strided": 0.037,
    "memory streamed": 0.1,
    "near tlb": 0.028,
    "far tlb": 0.11,
}
_KIND_NAMES = ("random", "strided", "streamed")


class Replay:
    """Caches that keep their state from one `feed` to the next."""

    def __init__(self, caches: Sequence[Cache], placement: Placement) -> None:
        self.hierarchy, self.placement, self._first = Hierarchy(caches), placement, caches[0]
        self._line_bits = self._first.line.bit_length() - 1
        self._newest = np.full(self._first.sets & -self._first.sets, -1, np.int64)


class PaperReplay(Replay):
    """The published fitness: each hit costs its level's latency, as pycachesim counts hits."""

    def __init__(self, machine: Machine, caches: Sequence[Cache], placement: Placement) -> None:
        super().__init__(caches, placement)
        self.skipped = np.zeros(2, np.int64)

    def feed(self, words: np.ndarray) -> None:
        tables, sizes, _ = self.placement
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
        """Add the last level to counts that lack it, given each array's misses there."""
        memory = min(missed.sum(), counts[-1])
        return np.append(counts[:-1], [counts[-1] - memory, memory])

    @staticmethod
    def cycles(machine: Machine, counts: np.ndarray) -> float:
        """Cycles for each of the first level's requests, of which a store that misses makes two."""
        prices = [*(cache.latency for cache in machine.caches), machine.memory_latency]
        return float(counts[1:] @ prices / counts[0])


class DefaultReplay(Replay):
    """Misses by level and by whether a prefetcher could hide them, and TLB misses."""

    def __init__(self, machine: Machine, caches: Sequence[Cache], placement: Placement) -> None:
        super().__init__(caches, placement)
        self._tlbs = Hierarchy(
            [Cache("near", 8, 8, 4096, 1), Cache("far", machine.tlb_entries // 8, 8, 4096, 1)]
        )
        self._streams = np.zeros((replay.STREAM_SLOTS + 1, 2), np.int64)
        self._strides = np.zeros((replay.SITES, 3), np.int64)
        self._counts = np.zeros((len(placement.sizes), replay.COLUMNS), np.int64)

    def feed(self, words: np.ndarray) -> None:
        tables, _, pages = self.placement
        caches, state = self.hierarchy.addresses, (self._newest, self._streams, self._strides, self._counts)
        replay.replay_with_causes(
            words,
            tables,
            pages,
            caches,
            self.hierarchy.counter("MISS"),
            self._tlbs.addresses,
            self._line_bits,
            *state,
        )

    def counts(self) -> np.ndarray:
        """A row for each array, with the columns that `replay` names."""
        return self._counts.copy()

    @staticmethod
    def with_last_level(counts: np.ndarray, levels: int, missed: np.ndarray) -> np.ndarray:
        counts = counts.astype(float)
        above = misses_at(counts, levels - 2)
        share = np.minimum(missed / np.maximum(above.sum(axis=1), 1e-30), 1)
        misses_at(counts, levels - 1)[:] = above * share[:, None]
        return counts

    @staticmethod
    def cycles(machine: Machine, counts: np.ndarray) -> float:
        return sum(WEIGHTS[name] * amount for name, amount in latencies(machine, counts).items())


def misses_at(counts: np.ndarray, level: int) -> np.ndarray:
    """A view of each array's misses at one level, by kind."""
    start = replay.MISSES + replay.KINDS * level
    return counts[:, start : start + replay.KINDS]


def latencies(machine: Machine, counts: np.ndarray) -> dict[str, float]:
    """The cycles that each kind of event would take if nothing overlapped it."""
    terms = {f"{place} {kind}": 0.0 for place in ("near", "far", "memory") for kind in _KIND_NAMES}
    for level in range(len(machine.caches)):
        last = level == len(machine.caches) - 1
        latency = machine.memory_latency if last else machine.caches[level + 1].latency
        place = "memory" if last else "far" if level else "near"
        for kind, count in zip(_KIND_NAMES, misses_at(counts, level).sum(axis=0)):
            terms[f"{place} {kind}"] += count * (
                machine.stream_latency if last and kind == "streamed" else latency
            )
    terms["near tlb"] = counts[:, replay.NEAR_TLB].sum() * machine.tlb_latency
    terms["far tlb"] = counts[:, replay.FAR_TLB].sum() * machine.tlb_latency
    return terms
