"""What a simulator says about a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.simulate.explanation import Explanation

_GPU_LINE = 128
FIDELITIES = 3
"""Fidelity 0 screens, 1 ranks the promising, and 2 uses the whole trace. They are not comparable."""


def line_bytes(machine: Machine) -> int:
    """The unit in which neighbours come together. A GPU's machine file gives only the sector."""
    return _GPU_LINE if machine.gpu else machine.caches[0].line


@dataclass(frozen=True)
class Estimate:
    """`cost` is per access; the true cost lies within a relative `error` about 19 times in 20.

    `parts` has what each buffer is to blame for, if the model can tell.
    """

    cost: float
    error: float
    parts: dict[str, float] = field(default_factory=dict)


class Simulator(Protocol):
    """The trace of one call on one machine. It can be pickled, and used from many threads."""

    accesses: float

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        """A plan's estimate does not depend on the others."""

    def explain(self, plan: Plan) -> Explanation: ...

    def shares(self) -> dict[str, float]:
        """Each buffer's share of the accesses."""
