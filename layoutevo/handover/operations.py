"""What a kernel may do with an array whose order in memory changes. All else prevents an edit."""

import math
from enum import Enum, auto
from operator import attrgetter
from typing import Any

import numpy as np


class Effect(Enum):
    BLIND = auto()  # it reads the values, and no order shows in its result
    INHERITS = auto()  # the same, but it gives an array in the order of its operands
    ALONG_ONE_AXIS = auto()  # it is blind for one axis, where there is only one order to go in
    FILLS = auto()  # it writes to every element


_BLIND = "all any amax amin array_equal count_nonzero max min ndim shape size"
_INHERITS = "clip copy empty_like full_like ones_like where zeros_like"
_ALONG_ONE_AXIS = """argmax argmin argsort convolve cross cumprod cumsum diff dot interp linalg.norm mean
    median nanmax nanmean nanmedian nanmin nanprod nanstd nansum nanvar nonzero outer percentile prod ptp
    quantile repeat roll searchsorted sort std sum unique var vdot"""
_WITH_OUTPUT = {np.clip: 3, np.dot: 2, np.outer: 2}  # the position of the argument that they would write to

_FUNCTIONS: dict[Any, Effect] = {
    attrgetter(name)(np): effect
    for effect, names in zip(Effect, (_BLIND, _INHERITS, _ALONG_ONE_AXIS))
    for name in names.split()
}
_FUNCTIONS |= {len: Effect.BLIND, abs: Effect.INHERITS}
_FUNCTIONS |= dict.fromkeys((min, max, sum, int, float, bool), Effect.ALONG_ONE_AXIS)
_FUNCTIONS |= dict.fromkeys(filter(callable, vars(math).values()), Effect.ALONG_ONE_AXIS)

METHODS = (
    dict.fromkeys(("all", "any", "copy", "flatten", "max", "min"), Effect.BLIND)  # numba copies into C order
    | dict.fromkeys(
        ("argmax", "argmin", "argsort", "cumprod", "cumsum", "mean", "nonzero", "prod", "std", "sum", "var"),
        Effect.ALONG_ONE_AXIS,
    )
    | {"astype": Effect.INHERITS, "fill": Effect.FILLS}
)
BLIND_ATTRIBUTES = ("dtype", "itemsize", "ndim", "shape", "size")
ALLOCATORS = {np.empty: "empty", np.zeros: "zeros", np.ones: "ones", np.full: "full"}
ALLOCATORS_LIKE = {np.empty_like: "empty", np.zeros_like: "zeros", np.ones_like: "ones", np.full_like: "full"}


def effect_of(function: Any, positional: int, keywords: list[str | None]) -> Effect | None:
    """None for a function that is not listed, and for a call that names an output."""
    if not callable(function) or {"out", None} & {*keywords}:
        return None
    if hasattr(function, "nin") and not getattr(function, "signature", None):  # NumPy's or from `@vectorize`
        return Effect.INHERITS if positional == function.nin else None
    return _FUNCTIONS.get(function) if positional <= _WITH_OUTPUT.get(function, positional) else None
