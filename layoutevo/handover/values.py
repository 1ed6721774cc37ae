"""What an edit knows of the values in a kernel that stem from an array with a new layout."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layoutevo.handover.storage import Storage, as_tuple
from layoutevo.program import Buffer


def identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "array"


@dataclass(eq=False)
class Array:
    """A buffer with a new layout. A kernel gets it as a strided view, or else `is_edited` for its storage.

    Following the kernels fills in which fields are `used` and `written`. An array of numbers has one field,
    with an empty name. `wrapping` has the axes on which some subscript may be negative.
    """

    name: str
    buffer: Buffer
    storage: Storage
    is_edited: bool
    groups: tuple[tuple[str, ...], ...] = ()
    shares_functions: bool = False
    used: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    wrapping: set[int] = field(default_factory=set)

    @property
    def fields(self) -> list[str]:
        """Those that are packed, in the order of the record."""
        names = [one.name for one in self.buffer.fields]
        return [name for name in names if name in self.used] or names[:1] or [""]

    @property
    def label(self) -> str:
        """What its functions are named after: the layout, if other arrays use them too."""
        return (
            self.storage.word if self.shares_functions and not self.buffer.fields else identifier(self.name)
        )

    def tie(self, other: "Array") -> None:
        """They take turns in one variable, so all that holds for one holds for the other."""
        for ours, theirs in zip(self.findings, other.findings):
            ours |= theirs
            theirs |= ours

    @property
    def findings(self) -> tuple[set[Any], ...]:
        return self.used, self.written, self.wrapping

    @property
    def needs_shape(self) -> bool:
        return self.is_edited and not self.storage.is_dense


@dataclass(frozen=True)
class Plain:
    """An ordinary array whose order in memory may have changed. `views` has the fields that it may alias."""

    rank: int
    views: frozenset[tuple[Array, str]] = frozenset()

    @property
    def may_go_stale(self) -> bool:
        """Whether it is only a copy of a part of an array, which something writes to."""
        return any(name in array.written and not array.storage.is_strided for array, name in self.views)

    def note_written(self) -> None:
        for array, name in self.views:
            array.written.add(name)


@dataclass(frozen=True)
class Subscript:
    """The code for one axis: an integer, or the start, stop and step of a slice."""

    code: str = ""
    is_nonnegative: bool = False
    bounds: tuple[str, ...] = ()
    is_proved_integer: bool = False

    @property
    def is_integer(self) -> bool:
        return bool(self.code)

    @property
    def is_surely_integer(self) -> bool:
        """Other code is only taken for an integer, and may turn out to be a slice or an array."""
        return self.is_nonnegative or self.is_proved_integer or self.code.removeprefix("-").isdecimal()

    @property
    def is_whole(self) -> bool:
        return not self.code and not any(self.bounds)


@dataclass(frozen=True)
class Stored:
    """An edited array, or the part of it that `index` and `field` pick. No code for that is written yet.

    Its storage and shape are in variables that are named after `base`.
    """

    array: Array
    base: str
    index: tuple[Subscript, ...]
    field: str = ""

    @classmethod
    def whole(cls, array: Array, base: str) -> "Stored":
        return cls(array, base, (Subscript(),) * array.storage.rank)

    @property
    def free_axes(self) -> list[int]:
        return [axis for axis, one in enumerate(self.index) if not one.is_integer]

    @property
    def fixed(self) -> list[Subscript]:
        return [one for one in self.index if one.is_integer]

    @property
    def is_whole(self) -> bool:
        return not self.field and all(one.is_whole for one in self.index)

    @property
    def is_cut(self) -> bool:
        """Whether a slice leaves out part of an axis."""
        return any(any(one.bounds) for one in self.index)

    @property
    def is_records(self) -> bool:
        return bool(self.array.buffer.fields) and not self.field

    @property
    def fixed_code(self) -> str:
        """What a variable holds in place of a row or a record: where that lies."""
        codes = [one.code for one in self.fixed]
        return codes[0] if len(codes) == 1 else as_tuple(codes)

    def picking(self, subscripts: Sequence[Subscript]) -> "Stored":
        """With these on its first free axes."""
        picked = dict(zip(self.free_axes, subscripts))
        return replace(self, index=tuple(picked.get(axis, one) for axis, one in enumerate(self.index)))

    def held_in(self, variable: str) -> "Stored":
        """The same part, once `variable` holds its `fixed_code`."""
        names = iter(
            [variable] if len(self.fixed) == 1 else [f"{variable}[{n}]" for n in range(len(self.fixed))]
        )
        return replace(
            self, index=tuple(replace(s, code=next(names)) if s.is_integer else s for s in self.index)
        )


@dataclass(frozen=True)
class Holder:
    """A tuple, a list or an object with such arrays in it, by paths such as `.position` and `[*]`."""

    items: frozenset[tuple[str, Plain]]

    @classmethod
    def of(cls, items: Mapping[str, Plain]) -> "Holder":
        return cls(frozenset(items.items()))


Value = Plain | Stored | Holder | None
"""None is a value that no layout has any effect on."""


def merged(first: Plain, second: Plain) -> Plain:
    return Plain(max(first.rank, second.rank), first.views | second.views)
