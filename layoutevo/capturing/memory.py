"""Which of a program's arrays are the same memory, and which stand in for each other."""

import itertools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np


def owner_of(array: Any) -> Any:
    """An array of numba's on a GPU counts as its own."""
    while isinstance(getattr(array, "base", None), np.ndarray | type(array)):
        array = array.base
    return array


def kind_of(array: np.ndarray) -> Hashable:
    """Equal for arrays that can take one layout."""
    return array.ndim, array.dtype.names


def variables_of(array: np.ndarray, frame: FrameType) -> Iterator[Any]:
    """The variables of a frame, and the attributes of its `self`, that hold an array."""
    variables = frame.f_locals.copy()
    yield from ((frame.f_code, name) for name, value in variables.items() if value is array)
    holder = variables.get("self")
    yield from (
        (type(holder), name) for name, value in getattr(holder, "__dict__", {}).items() if value is array
    )


class Roles:
    """A role is a place of a call, or a variable. Those that have held the same memory belong together.

    Nothing here keeps an array alive, or grows with the number of arrays that have died.
    """

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._living: dict[int, tuple[Any, int, dict[Hashable, Hashable]]] = {}
        self._numbers = itertools.count(1)

    def number(self, array: np.ndarray) -> int:
        """Equal for views of one block of memory, and never used again."""
        return self._entry(array)[1]

    def add(self, array: np.ndarray, roles: Iterable[Hashable]) -> None:
        firsts, kind = self._entry(array)[2], kind_of(array)
        for role in roles:
            self._parents[self.root((role, kind))] = self.root(firsts.setdefault(kind, (role, kind)))

    def root(self, role_and_kind: Hashable) -> Hashable:
        """Equal for those that belong together."""
        while (parent := self._parents.get(role_and_kind, role_and_kind)) != role_and_kind:
            role_and_kind = parent
        return role_and_kind

    def _entry(self, array: np.ndarray) -> tuple[Any, int, dict[Hashable, Hashable]]:
        owner, living = owner_of(array), self._living
        if (key := id(owner)) not in living:
            living[key] = weakref.ref(owner, lambda _: living.pop(key, None)), next(self._numbers), {}
        return living[key]
