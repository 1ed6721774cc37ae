"""The grid and the block of a launch."""

import operator
from typing import Any

from layoutevo.errors import InputError, brief

Extents = tuple[int, ...]
BUILT_INS = ("threadIdx", "blockIdx", "blockDim", "gridDim")
MOST_ROWS_OF_BLOCKS = 65535  # a grid may be longer only along x


def launch_extents(given: Any) -> Extents:
    try:
        extents = tuple(map(operator.index, given if isinstance(given, tuple | list) else [given]))
    except TypeError:
        extents = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 1:
        raise InputError(f"A grid or a block is one to three positive whole numbers, not {brief(given)}.")
    return extents


def grid_and_block(grid: Any, block: Any, preferred: Extents = ()) -> tuple[Extents, Extents]:
    """A grid that is a function of the block lets the `preferred` block be used, where that is safe."""
    block = launch_extents(block)
    if not callable(grid):
        return launch_extents(grid), block
    given = _grid_for(grid, block), block
    if len(preferred) != len(block) or preferred == block:
        return given
    try:
        other = _grid_for(grid, preferred), preferred
        is_alike = _threads(*other) == _threads(*given) or _covers_alike(grid, given, other)
    except InputError:
        return given
    return other if is_alike else given


def regrouped(grid: Any, block: Any, wanted: Extents) -> tuple[Any, Any]:
    """A launch of the very same threads in the wanted blocks, if those divide them. Or else the given one."""
    launch = [(*one, 1, 1)[:3] if isinstance(one, (tuple, list)) else (one, 1, 1) for one in (grid, block)]
    parts = [divmod(count * old, new) for count, old, new in zip(*launch, (*wanted, 1, 1))]
    counts, rests = zip(*parts)
    return (grid, block) if any(rests) or max(counts[1:]) > 65535 else (counts, wanted)


def exchanged(extents: Extents) -> Extents:
    """A grid or a block, with x and y in each other's place."""
    x, y, z = (*extents, 1, 1)[:3]
    return y, x, z


def _covers_alike(grid: Any, given: tuple[Extents, Extents], other: tuple[Extents, Extents]) -> bool:
    """Whether the other launch has every thread that is needed, and spare ones only where the given one has.

    Spare threads in the caller's own launch show that the kernel tests its index on that axis.
    """
    single = (1,) * len(given[1])
    axes = zip(_threads(_grid_for(grid, single), single), _threads(*given), _threads(*other))
    return all(ours == theirs or (theirs > needed and ours >= needed) for needed, theirs, ours in axes)


def _threads(grid: Extents, block: Extents) -> list[int]:
    """Along each of the three axes."""
    return [*map(operator.mul, (*grid, 1, 1)[:3], (*block, 1, 1)[:3])]


def _grid_for(grid: Any, block: Extents) -> Extents:
    try:
        extents = grid(block)
    except Exception as error:
        raise InputError(
            f"The grid's function raised {type(error).__name__} for the block {block}: {error}. "
            "It takes the block as one tuple, and returns the grid."
        ) from error
    return launch_extents(extents)
