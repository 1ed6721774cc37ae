"""The accesses in a GPU kernel's code."""

from typing import NamedTuple


class Site(NamedTuple):
    """One access in the code, of `width` bytes a lane. `work` counts the instructions since the one before.

    A load `waits` unless the compiler can issue it together with the load before it.
    """

    line: str
    width: int = 4
    is_atomic: bool = False
    waits: bool = False
    work: int = 0
