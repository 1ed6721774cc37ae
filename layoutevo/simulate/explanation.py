"""Why a plan helps: what the simulation counts under it, by array and by line of the source."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from layoutevo.diagnosis import Advice, Compiling, Diagnosis, Renumbering

WELL_USED = 0.75  # of a cache line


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
class Walk:
    """How one access in the source moves, from turn to turn of the inner loop or from lane to lane.

    `step` is the usual change of its indices, and `stride` that of its address in bytes. Both are None if it
    has no usual step. `outer_stride` is what it would have if the next loop out, or a block's y, came first.
    Unless it `is_regular`, its steps, or its jumps between runs, follow no pattern.
    """

    step: tuple[int, ...] | None
    stride: int | None
    outer_stride: int | None = None
    is_regular: bool = True


@dataclass(frozen=True)
class LineCounts:
    """The accesses of one `line`, a `file:number`, to an array or a `member` of its records. A GPU counts
    warp requests.

    `misses` and, among them, `conflicts` are by level. `used` is the share of the bytes that it brings into
    L1 that are used there. `walks` has the costliest first. On a GPU, a request takes so many `sectors`, or
    `passes` over the banks of shared memory, where the `fewest` would do. Its sectors lie in so many
    `cache_lines`, and its `page_misses` are the pages that memory must open. A line of NumPy code has the
    elements in its `inner_loop`, and its `time_share` of the measured run.
    """

    line: str
    array: str
    member: str
    accesses: float
    misses: dict[str, float]
    used: float | None
    walks: tuple[Walk, ...]
    conflicts: dict[str, float] = field(default_factory=dict)
    page_misses: float = 0.0
    sectors: float | None = None
    passes: float | None = None
    fewest: float | None = None
    parameter: str = ""
    cache_lines: float | None = None
    inner_loop: int = 0
    time_share: float = 0.0

    @property
    def label(self) -> str:
        """The array as its line calls it. Another kernel may have given it the name `array`."""
        return self.parameter or self.array

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.label, self.member)))

    def is_streamed(self, line: int) -> bool:
        """Whether it goes from each cache line of so many bytes to the next, as prefetchers expect."""
        is_near = all(walk.is_regular and abs(walk.stride or 0) < line for walk in self.walks)
        has_short_runs = any(
            walk.stride is None or abs(walk.outer_stride or 0) >= line for walk in self.walks
        )
        return is_near and not (has_short_runs and (self.used or 1) < WELL_USED)

    def times(self, weight: float) -> "LineCounts":
        return replace(
            self,
            accesses=self.accesses * weight,
            misses={level: count * weight for level, count in self.misses.items()},
            conflicts={level: count * weight for level, count in self.conflicts.items()},
            page_misses=self.page_misses * weight,
        )


MISSES, PAGES, SCALAR_LOOPS, ARITHMETIC = "cache misses", "page misses", "loops without vectors", "arithmetic"
"""What a CPU's `costs` go into."""


@dataclass(frozen=True)
class Explanation:
    """`costs` are a CPU's simulated cycles by what they go into, or the nanoseconds of each unit of a GPU.

    `vector_loops` counts those that the compiler really gave vector instructions, where that is known.
    If a CPU's run `is_sampled`, a short phase of it may be missing. The last three fields are only for
    the arrays as given, and the first two of them only for the machine that they were measured on.
    """

    misses: tuple[Misses, ...] = ()
    coalescing: tuple[Coalescing, ...] = ()
    lines: tuple[LineCounts, ...] = ()
    costs: dict[str, float] = field(default_factory=dict)
    vector_loops: int | None = None
    is_sampled: bool = False
    diagnosis: Diagnosis | None = None
    compiling: Compiling | None = None
    renumberings: tuple[Renumbering, ...] = ()

    @property
    def advice(self) -> list[Advice]:
        return [
            *(self.diagnosis.advice if self.diagnosis else ()),
            *(self.compiling.kernels if self.compiling else ()),
        ]

    @classmethod
    def total(cls, calls: Iterable[tuple[float, "Explanation"]]) -> "Explanation":
        """Of several calls, each with its weight. A line has a row for each call that reaches it."""
        counts: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
        costs: dict[str, float] = defaultdict(float)
        coalescing: list[Coalescing] = []
        lines: list[LineCounts] = []
        is_sampled = False
        for weight, call in calls:
            is_sampled |= call.is_sampled
            coalescing += call.coalescing
            lines += [row.times(weight) for row in call.lines]
            for row in call.misses:
                counts[row.array, row.level] += weight * np.array([row.conflict, row.capacity])
            for name, cost in call.costs.items():
                costs[name] += weight * cost
        misses = tuple(Misses(*key, *both.round(1).tolist()) for key, both in counts.items())
        return cls(misses, tuple(coalescing), tuple(lines), dict(costs), is_sampled=is_sampled)
