"""Why a plan helps: its simulated misses and, on a GPU, how well its requests coalesce."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Misses:
    """An array's misses at one level in one call. First touches count as capacity."""

    array: str
    level: str
    conflict: float
    capacity: float


@dataclass(frozen=True)
class Coalescing:
    array: str
    sectors_per_request: float
    active_lanes: float


@dataclass(frozen=True)
class Explanation:
    misses: tuple[Misses, ...] = ()
    coalescing: tuple[Coalescing, ...] = ()

    @classmethod
    def total(cls, calls: Iterable[tuple[float, "Explanation"]]) -> "Explanation":
        """Of several calls, each with its weight."""
        counts: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
        coalescing: list[Coalescing] = []
        for weight, call in calls:
            coalescing += call.coalescing
            for row in call.misses:
                counts[row.array, row.level] += weight * np.array([row.conflict, row.capacity])
        return cls(
            tuple(Misses(*key, *both.round(1).tolist()) for key, both in counts.items()), (*coalescing,)
        )
