"""The records that a result is made of. Their fields are the keys of the result file."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["switch", "keep", "simulated"]
AS_GIVEN, AXIS_ORDER, PADDED, MORTON, EVOLVED = "as given", "axis order", "padded", "Morton", "evolved"


@dataclass(frozen=True)
class Speedup:
    """A ratio of times with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Candidate:
    """A row of the table. `layouts` names the arrays that it changes; `seconds` has each timing."""

    label: str
    layouts: dict[str, str]
    overhead: float
    fitness: float | None = None
    fitness_error: float | None = None
    seconds: tuple[float, ...] = ()
    speedup: Speedup | None = None
    remark: str = ""


@dataclass(frozen=True)
class KernelTimes:
    """One call's confirmation: fresh timings in pairs, taken after the winner was chosen."""

    name: str
    weight: float
    given: tuple[float, ...]
    winner: tuple[float, ...]
    speedup: Speedup


@dataclass(frozen=True)
class Proof:
    """What the hardware said of the challenger, the best candidate other than the arrays as given."""

    challenger: int
    speedup: Speedup
    kernels: tuple[KernelTimes, ...]
    check: str
    pack_seconds: float
    unpack_seconds: float
    break_even: int | None


@dataclass(frozen=True)
class Generation:
    generation: int
    fidelity: int
    evaluations: int
    best: float
    mean: float
    worst: float
    seconds: float


@dataclass(frozen=True)
class Ranked:
    """A plan that the search scored. `costs` has each call's own cost per access."""

    layouts: dict[str, str]
    fidelity: int
    fitness: float
    error: float
    costs: tuple[float, ...]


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


@dataclass(frozen=True)
class Settings:
    """The options that shape a search."""

    model: str = "default"
    family: str = "full"
    seed: int = 0
    budget: float | None = None
    generations: int | None = None
    max_overhead: float | None = None
    arrays: tuple[str, ...] = ()
    reserve: dict[str, tuple[int, ...]] = field(default_factory=dict)
