"""Why something cannot be done, as a value. Decisions and remedies go by its kind, never by its words."""

from dataclasses import dataclass
from enum import StrEnum

from layoutevo.program.cuda import SOURCE_NAME


class ObstacleKind(StrEnum):
    USE = "use"  # the kernel uses an array in a way that needs it as it is
    ROUNDING = "rounding"  # another order of an array in memory would change how a sum rounds
    ALIAS = "alias"  # an array shares memory with another
    TYPE = "type"  # an array's elements or number of axes have no layouts
    PLAIN = "plain"  # a ufunc or a stencil takes only what strides can express
    AXES = "axes"  # the axes of a flat buffer were not found
    FLAT_SCRIPT = "flat in a script"  # nor were they looked for
    FAMILY = "family"  # the family that was asked for lacks the layouts
    BUDGET = "budget"
    MEMORY = "memory"
    COMPILER = "compiler"  # the kernel does not compile for a layout
    WRONG_OUTPUT = "wrong output"
    SOURCE = "source"  # no edit of the source can be written
    UNSTEADY = "unsteady"  # a script's results differ from run to run
    RUNS = "runs"  # a script may not run often enough
    SLOW = "slow"
    OTHER = "other"  # no remedy is known


@dataclass(frozen=True)
class Obstacle:
    """`reason` is a clause such as "it is reshaped", and `line` is the `file:line` if there is one.

    `traced` says that the trace has the array's accesses all the same, so that none means that it is cold.
    """

    reason: str
    line: str = ""
    traced: bool = False
    kind: ObstacleKind = ObstacleKind.USE

    def __str__(self) -> str:
        file, _, number = self.line.rpartition(":")
        if file == SOURCE_NAME:  # CUDA C lies in no file
            return f"{self.reason} on line {number}"
        return f"{self.reason} ({self.line})" if self.line else self.reason


OUT_OF_TIME = Obstacle("the budget ran out", kind=ObstacleKind.BUDGET)
LOST = 3
"""A trial that has taken so many times as long as the arrays as given has lost."""
GIVEN_UP = Obstacle(f"it was given up at over {LOST} times the original's time", kind=ObstacleKind.SLOW)
