"""Checking that a layout leaves the kernel's answer as it was. Works on NumPy and CuPy arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Outputs = dict[str, Any]
BIT_FOR_BIT = "bit for bit"
_ROUNDING_STEPS = 1000


class WrongOutput(Exception):
    """A layout changed the answer. The message names what differs."""


def flatten(values: Mapping[str, Any]) -> Outputs:
    """Every array and number in some values, by a name that says where it is."""
    found: Outputs = {}
    for name, value in values.items():
        if isinstance(value, type | np.dtype):
            continue
        if hasattr(value, "unpack"):
            found[name] = value.unpack()
        elif hasattr(value, "dtype") or isinstance(value, int | float | complex | str | bytes | bytearray):
            found[name] = value if hasattr(value, "__cuda_array_interface__") else np.asarray(value)
        elif hasattr(value, "__len__") and hasattr(value, "__iter__"):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            found |= flatten({f"{name}[{key}]": item for key, item in items})
    return found


def identical(a: Any, b: Any) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.names:  # the gaps between fields hold anything
        return all(identical(a[name], b[name]) for name in a.dtype.names)
    unit = np.uint32 if a.itemsize % 4 == 0 else np.uint8
    return bool((a.ravel().view(unit) == b.ravel().view(unit)).all())


def _distance(a: Any, b: Any) -> float:
    """The largest difference, relative to the largest value. Infinite where they cannot be compared."""
    if identical(a, b):
        return 0.0
    if a.shape != b.shape or a.dtype != b.dtype or a.dtype.kind not in "biufc":
        return np.inf
    if a.dtype.kind in "biu":
        a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a)
    if not bool((np.where(finite, np.isfinite(b), (a == b) | ((a != a) & (b != b)))).all()):
        return np.inf
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    return float(abs(a - b).max()) / max(float(abs(a).max()), 1e-300)


class Check:
    """Compares outputs with the original's: bit for bit, unless that cannot be asked of this kernel.

    `reordering` names the kernel's flag that permits other rounding, if it has one. `rerun` runs the
    original again, and is called only once a difference has shown up.
    """

    def __init__(self, expected: Outputs, reordering: str, rerun: Callable[[], Outputs]) -> None:
        self.expected, self.description = expected, BIT_FOR_BIT
        self._reordering, self._rerun = reordering, rerun
        self._own_spread: dict[str, float] | None = None

    def verify(self, outputs: Outputs) -> None:
        if outputs.keys() != self.expected.keys():
            raise WrongOutput("it returned something else")
        for name, expected in self.expected.items():
            if identical(expected, outputs[name]):
                continue
            if self._own_spread is None:
                again = self._rerun()
                self._own_spread = {
                    key: _distance(value, again.get(key, value)) for key, value in self.expected.items()
                }
            spread = self._own_spread[name]
            rounding = (
                _ROUNDING_STEPS * float(np.finfo(expected.dtype).eps) if expected.dtype.kind in "fc" else 0
            )
            tolerance = max(rounding, 4 * spread) if spread or self._reordering else 0
            if not tolerance or not _distance(expected, outputs[name]) <= tolerance < np.inf:
                raise WrongOutput(f"{name} came out different")
            reason = "two runs of the original differ" if spread else f"the kernel uses {self._reordering}"
            self.description = f"to a relative {tolerance:.0e}, because {reason}"
