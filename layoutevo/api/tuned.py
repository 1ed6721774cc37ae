"""`tuned`: a kernel that tunes itself on its first call, and remembers."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numba
from numba.core.registry import CPUDispatcher

from layoutevo.autotune.calls import Tuned
from layoutevo.autotune.store import Answer
from layoutevo.errors import InputError, brief
from layoutevo.program.callables import Looped, bound_like, kernel_of

BUDGET = 15.0


def tuned(kernel: Any = None, *, budget: float = BUDGET) -> Any:
    """A function that is called like a numba `kernel`, on plain arrays, in whichever layouts pay in one call.

    The first call for each set of types and sizes tunes, for at most `budget` seconds. The answer is kept in
    your cache folder for later processes. It also works as a decorator, above `@njit`.
    Set `LAYOUTEVO_TUNING` to `off` to run the original, or to `remembered` never to wait for tuning.
    """
    if not (isinstance(budget, int | float) and 0 < budget < math.inf):
        raise InputError(f"The budget is {brief(budget)}. Give a positive number of seconds.")
    if kernel is None:
        return partial(tuned, budget=budget)
    kernel = kernel._kernel if isinstance(kernel, Tuned) else kernel
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return kernel
    if not isinstance(kernel_of(kernel), CPUDispatcher | Looped):
        raise InputError(f"tuned takes an @njit function, not {brief(kernel)}. Put @tuned above @njit.")
    return bound_like(kernel, Tuned(kernel_of(kernel), float(budget), _tune))


def _tune(kernel: Any, values: Mapping[str, Any], blank: Answer) -> Answer:
    """A process with an answer never loads the search."""
    from layoutevo.api.single_call import best_for_one_call

    return best_for_one_call(kernel, values, blank)
