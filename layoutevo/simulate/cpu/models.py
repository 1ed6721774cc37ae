"""The default CPU fitness model: a replay that counts events, and the price of those events in cycles."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from layoutevo.machine import Cache, Machine
from layoutevo.simulate import replay
from layoutevo.simulate.explanation import ARITHMETIC, MISSES, PAGES, SCALAR_LOOPS
from layoutevo.simulate.placement import Placement
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.trace.words import SITES

# The cycles that each term of `DefaultSimulator.terms` costs, from `experiments.model fit`.
WEIGHTS = {
    "access": 0.125,
    "operation": 0.25,
    "division": 0.36,
    "scalar access": 0.26,
    "gather": 0.32,
    "scalar arithmetic": 0.26,
    "store line": 0.41,
    "alias": 0.27,
    "near miss": 0.27,
    "far miss": 0.91,
    "new page": 0.25,
    "leading miss": 1.3,
    "memory traffic": 0.16,
    "near tlb miss": 0.31,
    "tlb miss": 0.1,
}
GOES_INTO = dict.fromkeys(WEIGHTS, MISSES) | dict.fromkeys(("near tlb miss", "tlb miss"), PAGES)
GOES_INTO |= dict.fromkeys(("access", "operation", "division"), ARITHMETIC)
GOES_INTO |= dict.fromkeys(("scalar access", "gather", "scalar arithmetic"), SCALAR_LOOPS)
_LARGEST_NEAR_CACHE = 4 << 20
_NEAR_TLB = Cache("TLB 1", 16, 4, 4096, 1)
_IN_FLIGHT, _ACCESS = 80, 3  # instructions that a core runs ahead of a miss, and those of a plain access


def near_caches(machine: Machine) -> tuple[Cache, ...]:
    """The levels that short windows can warm up. A large last level needs histories."""
    far = len(machine.caches) > 1 and machine.caches[-1].size > _LARGEST_NEAR_CACHE
    return machine.caches[:-1] if far else machine.caches


def tlbs_of(machine: Machine) -> list[Cache]:
    """Timings fit half the nominal TLB: it is not true LRU, and code and a sibling thread use it too."""
    return [_NEAR_TLB, Cache("TLB 2", -(-machine.tlb_entries // 16), 8, 4096, 1)]


def prefetching(machine: Machine) -> int:
    """The level whose misses the prefetcher sees."""
    return min(len(near_caches(machine)) - 1, 1)


def in_flight(operations: float) -> int:
    """The more `operations` an access needs, the fewer are in flight, and the fewer misses overlap."""
    return round(_IN_FLIGHT / (_ACCESS + operations))


def no_newest_lines(first: Cache) -> np.ndarray:
    return np.full(first.sets & -first.sets, -1, np.int64)


def cold_core(first: Cache, arrays: int) -> tuple[np.ndarray, ...]:
    """What `replay_with_causes` keeps beside the caches. The counts come last."""
    return (
        no_newest_lines(first),
        np.zeros(replay.CORE_FIELDS, np.int64),
        np.full((SITES, replay.SITE_FIELDS), -1),
        np.full((replay.PAGE_SLOTS, replay.PAGE_FIELDS), -1),
        np.zeros((replay.STORE_SLOTS, replay.STORE_FIELDS), np.int64),
        np.zeros((arrays, replay.COLUMNS), np.int64),
    )


class Replay(ABC):
    """Caches that keep their state from one `feed` to the next."""

    def __init__(self, caches: Sequence[Cache], placement: Placement) -> None:
        self.hierarchy, self.placement, self._first = Hierarchy(caches), placement, caches[0]
        self._line_bits = self._first.line.bit_length() - 1

    @abstractmethod
    def feed(self, words: np.ndarray) -> None: ...

    @abstractmethod
    def counts(self) -> np.ndarray:
        """The events so far."""

    @staticmethod
    @abstractmethod
    def with_last_level(counts: np.ndarray, levels: int, missed: np.ndarray) -> np.ndarray:
        """Add the last level to counts that lack it, given each array's misses there."""

    @staticmethod
    @abstractmethod
    def cycles(machine: Machine, counts: np.ndarray) -> float: ...


class DefaultReplay(Replay):
    """Awkward stores, and misses of the TLBs and caches, by level and by whether the core waits for them."""

    def __init__(
        self, machine: Machine, caches: Sequence[Cache], placement: Placement, operations: float
    ) -> None:
        super().__init__(caches, placement)
        self._tlbs = Hierarchy(tlbs_of(machine))
        self._prefetching, self._in_flight, self._accesses = prefetching(machine), in_flight(operations), 0
        self._state = cold_core(self._first, len(placement.sizes))

    def feed(self, words: np.ndarray) -> None:
        tables, _, stretches, pages, *_ = self.placement
        words = self.placement.rewritten(words)
        memory = (tables, stretches, self.hierarchy.addresses, self._tlbs.addresses, pages, self._line_bits)
        replay.replay_with_causes(
            words, *memory, self._prefetching, self._in_flight, self._accesses, 0, *self._state
        )
        self._accesses += len(words)

    def warm_up(self, words: np.ndarray) -> None:
        self.feed(words)
        self._state[-1][:] = 0

    def counts(self) -> np.ndarray:
        """A row for each array, with the columns that `replay` names."""
        return self._state[-1].copy()

    @staticmethod
    def with_last_level(counts: np.ndarray, levels: int, missed: np.ndarray) -> np.ndarray:
        counts = counts.astype(float)
        above = misses_at(counts, levels - 2)
        share = np.minimum(missed / np.maximum(above.sum(axis=1), 1e-30), 1)
        misses_at(counts, levels - 1)[:] = above * share[:, None]
        return counts

    @staticmethod
    def cycles(machine: Machine, counts: np.ndarray) -> float:
        return sum(WEIGHTS[name] * amount for name, amount in delays(machine, counts).items())


def misses_at(counts: np.ndarray, level: int) -> np.ndarray:
    """A view of each array's misses at one level, by kind."""
    start = replay.MISSES + replay.KINDS * level
    return counts[:, start : start + replay.KINDS]


def delays(machine: Machine, counts: np.ndarray) -> dict[str, float]:
    """What the weights multiply. A latency counts by its root, since a core overlaps more of a long one."""
    missed = np.array([misses_at(counts, level).sum(axis=0) for level in range(len(machine.caches))])
    waits = np.sqrt([*(cache.latency for cache in machine.caches[1:]), machine.memory_latency])
    return {
        "store line": counts[:, replay.STORE_LINES].sum(),
        "alias": counts[:, replay.ALIASES].sum(),
        "near miss": missed[0].sum() * waits[0],
        "far miss": missed[1:2].sum(),
        "new page": counts[:, replay.NEW_PAGES].sum() * waits[prefetching(machine)],
        "leading miss": missed[-1, replay.LEADING] * waits[-1],
        "memory traffic": missed[-1].sum() * machine.stream_latency,
        "near tlb miss": counts[:, replay.NEAR_TLB_WAITS].sum(),
        "tlb miss": counts[:, replay.TLB_MISSES].sum() * machine.tlb_latency**0.5,
    }
