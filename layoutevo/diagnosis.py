"""What was measured of a kernel: where its time goes, and what its compiled loops are like."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from layoutevo.candidate import Speedup

# The shares of a loop's time that make something its limit. An overhead brings further work with it, such as
# filling the new array. The others are estimates of the least time, which overlap with the rest.
_OVERHEAD, _BOUND, _TIGHT_BOUND = 0.25, 0.5, 0.75
_CLEAR_GAIN = 1.1  # a change with a risk is not worth less


class Hindrance(StrEnum):
    """What a loop without vector instructions contains. The surest reason for that comes first."""

    ZERO_DIVISOR = "zero divisor"
    CALL = "call"
    FLAT_INDEX = "flat index"
    INNER_LOOP = "inner loop"
    SHORT = "short loop"
    OVERLAP = "overlap"
    EARLY_EXIT = "early exit"
    SUM_ORDER = "order of a sum"
    CARRIED = "carried value"
    UNKNOWN_STRIDES = "unknown strides"
    NEGATIVE_INDEX = "negative index"
    BRANCHES = "branches"


class Limit(StrEnum):
    MEMORY = "memory"
    SCALAR = "scalar code"
    CHAIN = "chain"
    BRANCHES = "branches"
    ALLOCATION = "allocation"
    REFERENCES = "reference counts"
    PAGE_FAULTS = "page faults"
    CALL = "library calls"
    ARITHMETIC = "arithmetic"
    ARGUMENTS = "arguments"


@dataclass(frozen=True)
class Pace:
    """Of one core: the seconds of a `cycle` and of a page `fault`, and the bytes a second into each cache."""

    cycle: float
    fault: float
    bandwidth: dict[str, float]


@dataclass(frozen=True)
class Loop:
    """A compiled loop, as it ran. Each start of it made so many `turns`.

    One that `gathers` has vector instructions, but fills them an element at a time, and `is_vector` is false.
    `chain` has the cycles, in all calls, of the operations that wait for each other from turn to turn.
    `guessing` has those that its branches would cost if they had no pattern, and `issuing` those that its
    instructions need at the least. One that `is_numbas` lies in a function of numba's, such as its sort.
    """

    is_vector: bool = False
    gathers: bool = False
    hindrances: tuple[Hindrance, ...] = ()
    turns: float = 0.0
    chain: float = 0.0
    guessing: float = 0.0
    issuing: float = 0.0
    is_numbas: bool = False


@dataclass(frozen=True)
class Hotspot:
    """The `lines` of one loop, slowest first. An empty line stands for taking the arguments from Python.

    All amounts are for all calls. Of the `seconds`, some go into `allocating` and freeing, some into
    `referring`, which is counting references, and some into `calling` a library, above all the `callees`.
    By the simulation, each cache fetches the bytes in `traffic`, and misses that no prefetcher foresees cost
    the cycles of `stalls`.
    """

    lines: tuple[str, ...]
    seconds: float
    loop: Loop = Loop()
    allocations: float = 0.0
    allocating: float = 0.0
    referring: float = 0.0
    calling: float = 0.0
    callees: tuple[str, ...] = ()
    faults: float = 0.0
    traffic: dict[str, float] = field(default_factory=dict)
    stalls: float = 0.0

    def bandwidth(self, pace: Pace) -> tuple[str, float]:
        """The cache whose supply comes nearest to what the machine can do, and how near."""
        rates = [(name, pace.bandwidth.get(name), moved) for name, moved in self.traffic.items()]
        shares = [(name, moved / self.seconds / most) for name, most, moved in rates if most]
        return max(shares, key=lambda pair: pair[1], default=("", 0.0))

    def limit(self, pace: Pace) -> Limit:
        if not self.lines[0]:
            return Limit.ARGUMENTS
        overheads = {
            Limit.PAGE_FAULTS: self.faults * pace.fault,
            Limit.ALLOCATION: self.allocating * bool(self.allocations),
            Limit.REFERENCES: self.referring,
            Limit.CALL: self.calling / 2,  # unlike the others, that is work which was asked for
        }
        if overheads[largest := max(overheads, key=overheads.__getitem__)] >= _OVERHEAD * self.seconds:
            return largest
        chain, stalls = (cycles * pace.cycle / self.seconds for cycles in (self.loop.chain, self.stalls))
        memory = max(self.bandwidth(pace)[1], stalls)
        if max(chain, memory) >= _BOUND:  # the stalls are the rougher estimate
            return Limit.CHAIN if chain >= min(memory, _TIGHT_BOUND) else Limit.MEMORY
        if not self.loop.is_vector:
            guessing, issuing = (
                n * pace.cycle / self.seconds for n in (self.loop.guessing, self.loop.issuing)
            )
            # Branches that would cost far more than the loop takes must have a pattern.
            return Limit.BRANCHES if issuing < _OVERHEAD and _BOUND <= guessing < 2 else Limit.SCALAR
        return Limit.MEMORY if stalls >= _OVERHEAD else Limit.ARITHMETIC


class Change(StrEnum):
    ERROR_MODEL = "error_model"
    FASTMATH = "fastmath"
    CACHE = "cache"
    RECORDS = "records"


@dataclass(frozen=True)
class Advice:
    """A change that could alter behaviour, and so is never in a patch. `text` is what to write on the `line`.

    It has a `speedup` if it was tried. `is_exact` says whether the results then stayed the same.
    It `affects` the hot lines of its kernel.
    """

    change: Change
    line: str
    text: str
    speedup: Speedup | None = None
    is_exact: bool | None = None
    affects: tuple[str, ...] = ()

    @property
    def gains(self) -> bool:
        return bool(self.speedup and self.speedup.low > 1 and self.speedup.value > _CLEAR_GAIN)


@dataclass(frozen=True)
class Compiling:
    """The `seconds` of compiling, of a program's `whole`. A cache for the `kernels` has `saved` some."""

    whole: float
    seconds: float
    in_kernels: float
    saved: float
    kernels: tuple[Advice, ...]


@dataclass(frozen=True)
class Diagnosis:
    """`seconds` has each line's time in all calls. A kernel that `is_parallel` ran on one thread for that."""

    seconds: dict[str, float]
    hotspots: tuple[Hotspot, ...]
    pace: Pace
    advice: tuple[Advice, ...] = ()
    is_parallel: bool = False

    def with_lines(self, renamed: Callable[[str], str]) -> "Diagnosis":
        return replace(
            self,
            seconds={renamed(line): seconds for line, seconds in self.seconds.items()},
            hotspots=tuple(replace(one, lines=(*map(renamed, one.lines),)) for one in self.hotspots),
            advice=tuple(
                replace(one, line=renamed(one.line), affects=(*map(renamed, one.affects),))
                for one in self.advice
            ),
        )

    def share(self, *lines: str) -> float:
        return sum(self.seconds.get(line, 0) for line in lines) / (sum(self.seconds.values()) or 1)


@dataclass(frozen=True)
class Renumbering:
    """A `line` gathers from an `array` by the numbers in `indices`, which describe a mesh or a graph.

    Renumbered, the gather's misses of this `level` would fall by the share `saved`.
    """

    line: str
    array: str
    indices: str
    level: str
    saved: float
