"""What an expression may evaluate to. The analysis gives each expression a set of these."""

import ast
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

Values = set[Any]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

Shape = tuple[int | None, ...] | None
"""None for an extent that is not known, and in place of all if their number is not."""


class Opaque(Enum):
    """`UNKNOWN` comes from code that is not followed, so it may be anything that such code was given."""

    NUMBER = auto()
    TEXT = auto()
    UNKNOWN = auto()


NUMBER, TEXT, UNKNOWN = Opaque


@dataclass(frozen=True)
class Constant:
    value: int | str | None


NONE = Constant(None)


class Elements(Enum):
    """`FLOATS` are float32 or float64, and `WIDE` ones may be complex too.

    `ANY` may be records, of which one is a view of its array.
    """

    FLOATS = auto()
    WIDE = auto()
    INTEGERS = auto()
    BOOLEANS = auto()
    NUMBERS = auto()
    ANY = auto()


class Order(Enum):
    """An array's order in the unpatched program. A slice of an array in C order has `GAPS`."""

    C = auto()
    GAPS = auto()
    ANY = auto()


@dataclass(frozen=True)
class Array:
    """`memory` is the expression that allocates it, and is shared by its views.

    `shape` has None for an extent that is not known, and is None if the rank is not.
    It `is_reordered` if the patch may change its strides.
    It `is_temporary` until a variable or a container holds it. The last expression at which it was so is its
    `birthplace`: a copy made there leaves no alias behind. A view with other axes has none.
    One that is not `is_certain` may be something else that holds arrays, such as an open `.npz` file.
    One that is not `is_whole` may be a part of its memory.
    """

    memory: Any
    shape: Shape = None
    elements: Elements = Elements.ANY
    order: Order = Order.ANY
    is_reordered: bool = False
    is_temporary: bool = False
    birthplace: ast.expr | None = None
    library: str = "numpy"
    is_certain: bool = True
    is_whole: bool = True

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)


class Kind(Enum):
    """`DATA` was parsed from text, and holds numbers, text and more of itself. A `GENERATOR` runs code."""

    TUPLE = auto()
    LIST = auto()
    DICT = auto()
    GENERATOR = auto()
    OBJECT = auto()
    DATA = auto()


@dataclass(frozen=True)
class Class:
    """`node` is its statement, or its call of `namedtuple`. `fields` are those of a named tuple."""

    node: Any
    fields: tuple[str, ...] = ()


UNPICKLED = "unpickled"
"""The role of a dict that comes from a file, and may lack any key."""


@dataclass(frozen=True)
class Container:
    """All the containers or objects that one expression makes. Only a tuple may have a `length`."""

    site: Any
    kind: Kind
    length: int | None = None
    of_class: Class | None = None


@dataclass(frozen=True)
class Options:
    """numba refuses other strides if a function `has_signature`, and rounds by them if it `has_fastmath`.

    For a ufunc or a stencil, `loops` is the name of its decorator. `cores` is a text such as `(n)->()`.
    A kernel of `cupyx.jit` `takes_a_launch`, as in `kernel(grid, block, args)`.
    """

    has_signature: bool = False
    has_fastmath: bool = False
    loops: str = ""
    cores: str = ""
    takes_a_launch: bool = False


@dataclass(frozen=True)
class Code:
    """A function of the user's."""

    node: Function
    options: Options = Options()


@dataclass(frozen=True)
class Method:
    """`function` is the user's, or the name of a method of an array or a container."""

    receiver: Any
    function: Code | str


@dataclass(frozen=True)
class Descriptor:
    """`kind` is `property`, `staticmethod` or `classmethod`."""

    kind: str
    function: Code


@dataclass(frozen=True)
class Module:
    """One of the user's. `path` is its file, or the folder of a package."""

    path: Path


@dataclass(frozen=True)
class Library:
    """Something of a library, by its dotted name, such as `numpy.zeros`. A decorator may have `options`.

    A `RawKernel` has the `site` that makes it.
    """

    name: str
    options: Options = Options()
    site: Any = None

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class LibraryKernel:
    """It is blind to the order of the parameters in `ranks`, if they have so many axes."""

    parameters: tuple[str, ...]
    ranks: tuple[tuple[str, int], ...]
    written: frozenset[str]


class Argument(NamedTuple):
    """`node` is None where no single expression gives the values."""

    node: Any
    values: Values


@dataclass
class Call:
    """`spread` has what `*` and `**` pass, and the positional arguments after a `*`."""

    node: Any
    positional: list[Argument]
    keywords: dict[str, Argument]
    spread: Values | None = None

    @property
    def arguments(self) -> list[Argument]:
        return [
            *self.positional,
            *self.keywords.values(),
            *[Argument(None, self.spread or set())] * self.spreads,
        ]

    @property
    def spreads(self) -> bool:
        return self.spread is not None

    @property
    def values(self) -> Values:
        return set().union(*(one.values for one in self.arguments))

    def given(self, position: int | None, keyword: str = "") -> Values | None:
        if position is not None and position < len(self.positional):
            return self.positional[position].values
        return self.keywords[keyword].values if keyword in self.keywords else None

    def on(self, receiver: Argument) -> "Call":
        return Call(self.node, [receiver, *self.positional], self.keywords, self.spread)


def arrays_among(values: Values) -> list[Array]:
    return [one for one in values if isinstance(one, Array)]


def are_arrays(values: Values) -> bool:
    return all(isinstance(one, Array) for one in values)


def is_of(value: Any, *kinds: Kind) -> bool:
    return isinstance(value, Container) and value.kind in kinds


def is_collection(value: Any) -> bool:
    return isinstance(value, Container) and value.kind is not Kind.OBJECT


def is_number(value: Any) -> bool:
    return value is NUMBER or (isinstance(value, Constant) and isinstance(value.value, int))


def is_scalar(value: Any) -> bool:
    """Whether it is a number, a text or None, which hold nothing and run no code."""
    return value in (NUMBER, TEXT) or isinstance(value, Constant)


def constant_of(values: Values | None) -> Any:
    """The one number or text that they all are, or None."""
    one = next(iter(values)) if values and len(values) == 1 else None
    return one.value if isinstance(one, Constant) else None
