"""Places: where a call has an array. Their text is the key in plans, and in result files."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

EACH = "[*]"
"""The items of a list or a dict have one type, and so one place and one layout."""


class PlaceKind(Enum):
    PARAMETER = auto()  # `A`
    PART = auto()  # of a tuple or a jitclass: `pair[0]`, `bodies.position`
    ITEMS = auto()  # of a list or a dict, at any depth: `frames[*]`, `steps[*].grid`
    SITE = auto()  # what a function allocates, or declares in a GPU's shared memory: `helper:table`


@dataclass(frozen=True)
class Place:
    """A `path` into the parameter `variable`, or the `variable` that a `function` allocates.

    >>> place = Place.of("steps[*].grid")
    >>> place.kind.name, place.variable, place.path
    ('ITEMS', 'steps', '[*].grid')
    >>> Place.of("filters::blur:tile") == Place("tile", function="filters::blur")
    True
    """

    variable: str
    path: str = ""
    function: str = ""

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(text: str) -> "Place":
        function, _, rest = text.rpartition(":")
        variable = rest if function else rest.partition(".")[0].partition("[")[0]
        return Place(variable, rest.removeprefix(variable), function)

    @property
    def kind(self) -> PlaceKind:
        if self.function:
            return PlaceKind.SITE
        return PlaceKind.ITEMS if EACH in self.path else PlaceKind.PART if self.path else PlaceKind.PARAMETER

    @property
    def is_site(self) -> bool:
        return self.kind is PlaceKind.SITE

    def __str__(self) -> str:
        return f"{self.function}:{self.variable}" if self.function else self.variable + self.path
