"""A layout in plain words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from layoutevo.layout.notation import morton_bits
from layoutevo.layout.shapes import Shape, format_shape

if TYPE_CHECKING:
    from layoutevo.layout.mapping import Layout

_MOST_LEVELS_LISTED = 3


def describe(layout: Layout) -> str:
    """Describe a simplified layout from its smallest unit outwards."""
    axes = tuple(range(len(layout.order)))
    order = f"axis order {','.join(map(str, layout.order))}"
    order = {axes[::-1]: "column order", axes: "row order"}.get(layout.order, order)
    parts = [f"{_tiles(layout)}, in {order}" if layout.tile else order]
    morton = layout.parse("cell/morton" if layout.cell else "morton", layout.shape)
    if layout.complexity > 4 and layout.runs == morton.runs:
        parts = ["Morton order"]
    if layout.cell:
        parts.append(f"each cell's {layout.cell_size} values adjacent")
    if any(layout.pad):
        amounts = [str(layout.pad[axis]) for axis in reversed(layout.order) if layout.pad[axis]]
        parts.append(f"padded by {' and '.join(amounts)}")
    return ", ".join(parts)


def _tiles(layout: Layout) -> str:
    levels = _levels(layout.tile, len(layout.order))
    if len(levels) > 1 and layout.tile == morton_bits(levels[-1]):
        return f"Morton order inside {format_shape(levels[-1])} tiles"
    names = [f"{format_shape(level)} tiles" for level in levels]
    first = [*dict.fromkeys(layout.tile)]
    if len(first) > 1 and first[0] < first[1] and sum(extent > 1 for extent in levels[0]) > 1:
        names[0] += f" (axis {first[0]} fastest)"
    if len(names) > _MOST_LEVELS_LISTED:
        return f"{names[0]} nested {len(names)} deep up to {names[-1]}"
    return " inside ".join(names)


def _levels(tile: tuple[int, ...], rank: int) -> list[Shape]:
    """The shapes of the nested tiles. One ends where an axis comes up for the second time."""
    ends, seen = [], set[int]()
    for place, axis in enumerate(tile):
        if axis in seen and tile[place - 1] != axis:
            ends.append(place)
            seen = set()
        seen.add(axis)
    return [tuple(1 << tile[:end].count(axis) for axis in range(rank)) for end in [*ends, len(tile)]]
