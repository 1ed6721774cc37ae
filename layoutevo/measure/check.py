"""Checking that a layout leaves the kernel's answer as it was. Works on NumPy and CuPy arrays."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from layoutevo.measure.tolerance import agrees, chunks, relative_rounding, shows_rounding

BIT_FOR_BIT = "bit for bit"
_WITHIN_SPREAD = "to each element's own spread or rounding, because two runs of the original differ"


class WrongOutput(Exception):
    """A layout changed the answer. The message names what differs."""


def identical(a: Any, b: Any) -> bool:
    if not _alike(a, b):
        return False
    if a.dtype.names:  # the gaps between fields hold anything
        return all(identical(a[name], b[name]) for name in a.dtype.names)
    unit = np.uint32 if a.itemsize % 4 == 0 else np.uint8
    return all(bool((x.view(unit) == y.view(unit)).all()) for x, y in chunks(a, b))


class Check:
    """Compares outputs with the original's: bit for bit, unless that cannot be asked of this kernel.

    `reordering` names the kernel's flag that permits other rounding, if it has one. `rerun` runs the
    original again, at most once, and only when that flag cannot explain a difference. It is kept until
    then, so it must not refer to whatever holds this check.
    """

    def __init__(
        self, expected: Mapping[str, Any], reordering: str, rerun: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.expected, self.description = dict(expected), BIT_FOR_BIT
        self._reordering = reordering
        self._rerun: Callable[[], Mapping[str, Any]] | None = rerun
        self._unsteady: dict[str, Any] = {}  # those outputs of the second run that differ from the first

    def verify(self, outputs: Mapping[str, Any]) -> None:
        """Raise `WrongOutput`, or record in `description` how close the outputs came."""
        if set(outputs) != set(self.expected):
            raise WrongOutput("it returned something else")
        needed = [self.description]
        for name in self.expected:
            needed += self._compare(name, outputs[name])
        self.description = _WITHIN_SPREAD if _WITHIN_SPREAD in needed else needed[-1]

    def _compare(self, name: str, output: Any) -> list[str]:
        """The comparisons, other than bit for bit, that one output needed."""
        if not _alike(self.expected[name], output):
            raise WrongOutput(f"{name} came out with another shape or type")
        needed = []
        for path in _field_paths(output.dtype):
            expected, found = _field(self.expected[name], path), _field(output, path)
            if identical(expected, found):
                continue
            if self._reordering and agrees(expected, found, None, rounding=True):
                rounded = f"to a relative {relative_rounding(expected.dtype):.0e}"
                needed.append(f"{rounded}, because the kernel uses {self._reordering}")
                continue
            second = self._second_run(name)
            if second is None:
                raise WrongOutput(f"{name} came out different")
            second = _field(second, path)
            rounding = bool(self._reordering) or shows_rounding(expected, second)
            if not agrees(expected, found, second, rounding=rounding):
                raise WrongOutput(f"{name} came out different")
            needed.append(_WITHIN_SPREAD)
        return needed

    def _second_run(self, name: str) -> Any:
        if self._rerun:
            again, self._rerun = self._rerun(), None
            for key in set(again) & set(self.expected):
                value = again[key]
                if _alike(self.expected[key], value) and not identical(self.expected[key], value):
                    self._unsteady[key] = value
                del value  # before the next one is fetched
        return self._unsteady.get(name)


def _alike(a: Any, b: Any) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype


def _field_paths(dtype: np.dtype) -> Iterator[tuple[str, ...]]:
    """The way to each plain field of a record. Any other dtype has one, which is empty."""
    if not dtype.names:
        yield ()
    for name in dtype.names or ():
        yield from ((name, *path) for path in _field_paths(dtype[name].base))


def _field(array: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        array = array[name]
    return array
