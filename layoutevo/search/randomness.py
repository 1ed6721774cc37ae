"""A private source of chance for DEAP's operators."""

import random
from types import FunctionType
from typing import Any

from deap import tools


class Randomness(random.Random):
    """A random generator, with copies of DEAP's operators that draw from it.

    The originals draw from the global `random`. Swapping its state in and out would not do: other
    threads, such as a Dask client's, draw from it too.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.ordered_crossover = self._own(tools.cxOrdered)
        self.inversion = self._own(tools.mutInversion)
        self.tournament = self._own(tools.selTournament, selRandom=self._own(tools.selRandom))

    def _own(self, operator: Any, **helpers: Any) -> Any:
        scope = operator.__globals__ | helpers | {"random": self}
        return FunctionType(operator.__code__, scope, operator.__name__, operator.__defaults__)
