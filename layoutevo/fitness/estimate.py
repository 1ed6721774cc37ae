"""What a simulator says about a plan."""

from dataclasses import dataclass
from typing import Protocol

from layoutevo.layout import Plan
from layoutevo.result.parts import Misses

FIDELITIES = 3
"""Fidelity 0 screens, 1 ranks the promising, and 2 uses the whole trace. They are not comparable."""


@dataclass(frozen=True)
class Estimate:
    """`cost` is per access; the true cost lies within a relative `error` about 19 times in 20."""

    cost: float
    error: float


class Simulator(Protocol):
    """The trace of one call on one machine. It can be pickled, and used from many threads."""

    accesses: float

    def estimate(self, plan: Plan, fidelity: int) -> Estimate: ...

    def explain(self, plan: Plan) -> tuple[Misses, ...]: ...
