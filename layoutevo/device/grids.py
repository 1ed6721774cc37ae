"""The grid and the block of a launch."""

import operator
from typing import Any

from layoutevo.errors import InputError, brief

Extents = tuple[int, ...]


def launch_extents(given: Any) -> Extents:
    try:
        extents = tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 1:
        raise InputError(f"A grid or a block is one to three positive whole numbers, not {brief(given)}.")
    return extents


def grid_and_block(grid: Any, block: Any, preferred: Extents = ()) -> tuple[Extents, Extents]:
    """A grid that is a function of the block lets the `preferred` block, if it has as many axes, be used."""
    block = launch_extents(block)
    if not callable(grid):
        return launch_extents(grid), block
    block = preferred if len(preferred) == len(block) else block
    try:
        extents = grid(block)
    except Exception as error:
        raise InputError(
            f"The grid's function raised {type(error).__name__} for the block {block}: {error}. "
            "It takes the block as one tuple, and returns the grid."
        ) from error
    return launch_extents(extents), block
