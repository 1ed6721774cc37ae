"""A candidate: a plan, with a fitness and timings once it has them. One value from search to report."""

import math
import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import RewriteKind, Rewrites, block_in, without_kind

AS_GIVEN, AXIS_ORDER, PADDED, MORTON, EVOLVED = "as given", "axis order", "padded", "Morton", "evolved"
FIELDS_APART, FIELDS_TOGETHER, SKEWED = "fields apart", "fields together", "skewed"
GUESS = "guess"  # a plan that the search started from. Only one that it bred is `EVOLVED`.
BLOCK_SHAPE, SHARED_MEMORY = "block shape", "shared memory"

LEAST_GAIN = 1.03  # a smaller gain is not worth a change to a program
LEAST_TILED_GAIN = 1.05  # over the best strided plan, which needs nothing but NumPy
_WASTE = 0.08  # the price of storage of twice the size
_COMPLICATION, _MOST_COMPLICATIONS = 0.005, (3, 4)  # the price of each; of layouts, and of changed arrays


def plan_key(plan: Plan) -> Hashable:
    """Equal for plans that put every element in the same place."""
    return tuple(sorted((name, layout.key) for name, layout in plan.items()))


class Status(Enum):
    NEW = auto()
    TIMED = auto()
    NOT_TIMED = auto()
    REJECTED = auto()  # it changed the answer


@dataclass(frozen=True)
class Speedup:
    """A ratio of times with its 95% interval."""

    value: float
    low: float
    high: float

    def __post_init__(self) -> None:
        if self.value <= 0:
            raise InputError(f"it has a speed-up of {self.value}")

    def __str__(self) -> str:
        return f"{self.value:.2f}× ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Candidate:
    """`label` says where the plan came from. One that is not `eligible` is only there for comparison.

    The simulation adds `fitness` with its relative error, its `fidelity`, and each call's cost per access.
    For the search alone, it also shares the cost out among the buffers, in `parts`.
    The race adds the `seconds` of each timing, and the `speedup` over the arrays as given, or an `obstacle`.
    `overhead` is the storage of the tuned arrays, as a multiple of their own size.
    `rewrites` change the kernel's code, and the layouts are for the code that they give.
    An evolved plan was bred in a `generation`.
    """

    label: str
    plan: Plan
    overhead: float = 1.0
    eligible: bool = True
    fitness: float | None = None
    fitness_error: float | None = None
    fidelity: int | None = None
    costs: tuple[float, ...] = ()
    seconds: tuple[float, ...] = ()
    speedup: Speedup | None = None
    obstacle: Obstacle | None = None
    generation: int | None = None
    rewrites: Rewrites = ()
    parts: dict[str, float] = field(default_factory=dict, compare=False, repr=False)

    @property
    def layouts(self) -> dict[str, str]:
        """The plan as text."""
        return {name: str(layout) for name, layout in self.plan.items()}

    @cached_property
    def key(self) -> Hashable:
        return (plan_key(self.plan), self.rewrites) if self.rewrites else plan_key(self.plan)

    @property
    def block(self) -> tuple[int, ...]:
        """On a GPU, the block shape to launch with, unless that is the given one."""
        return block_in(self.rewrites)

    @property
    def keeps_the_code(self) -> bool:
        return not without_kind(self.rewrites, RewriteKind.BLOCK)

    @property
    def status(self) -> Status:
        if self.obstacle and self.obstacle.kind == ObstacleKind.WRONG_OUTPUT:
            return Status.REJECTED
        return Status.TIMED if self.seconds else Status.NOT_TIMED if self.obstacle else Status.NEW

    @property
    def was_run(self) -> bool:
        return self.status in (Status.TIMED, Status.REJECTED)

    @property
    def is_change(self) -> bool:
        return bool(self.plan or self.rewrites)

    @property
    def loops(self) -> Rewrites:
        """Those of its rewrites that change the order of the accesses."""
        return tuple(one for one in self.rewrites if one.reorders)

    @property
    def has_new_loops(self) -> bool:
        return bool(self.loops)

    @property
    def cost(self) -> float:
        """The simulated cost of an access, over all calls."""
        assert self.fitness, "only a scored candidate has a cost"
        return 1 / self.fitness

    @property
    def time(self) -> float:
        return statistics.median(self.seconds)

    @property
    def complexity(self) -> tuple[int, int]:
        """Lower is simpler: the complexity of its layouts, then the number of things that it changes."""
        changes = len(self.plan) + len(self.rewrites)
        return sum(layout.complexity for layout in self.plan.values()), changes

    @cached_property
    def handicap(self) -> float:
        """What it must gain over the arrays as given, as a logarithm. Simpler plans win ties."""
        complications = _COMPLICATION * sum(map(min, self.complexity, _MOST_COMPLICATIONS))
        least = math.log(LEAST_GAIN if self.is_small_edit else LEAST_GAIN * LEAST_TILED_GAIN)
        memory = _WASTE * max((layout.overhead - 1 for layout in self.plan.values()), default=0)
        return (least + complications + memory - _COMPLICATION) * self.is_change

    @property
    def is_small_edit(self) -> bool:
        """Whether the kernel's subscripts and loops can stay as they are."""
        return self.is_strided and not self.has_new_loops

    @property
    def is_strided(self) -> bool:
        """Whether NumPy itself can express every layout."""
        return all(layout.strides is not None for layout in self.plan.values())

    @property
    def is_contiguous(self) -> bool:
        """Whether every layout is plain C or F order."""
        return all(
            layout.key in (Layout.parse(order, layout.shape).key for order in "CF")
            for layout in self.plan.values()
        )
