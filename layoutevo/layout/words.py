"""A layout in plain words."""

from layoutevo.layout.groups import Group
from layoutevo.layout.notation import Fields, morton_bits, printable
from layoutevo.layout.shapes import Shape, format_shape
from layoutevo.layout.twists import Skew, Swizzle, Twist

_MOST_LEVELS_LISTED = 3
_MOST_NAMES_LISTED = 6


def describe(layout: Fields, is_morton: bool) -> str:
    """Describe a simplified layout from its smallest unit outwards."""
    axes = tuple(range(len(layout.order)))
    order = f"axis order {','.join(map(str, layout.order))}"
    order = {axes[::-1]: "column order", axes: "row order"}.get(layout.order, order)
    parts = ["Morton order" if is_morton else f"{_tiles(layout)}, in {order}" if layout.tile else order]
    if layout.twist:
        parts.append(_twist(layout.twist))
    if layout.cell:
        parts.append(f"each cell's {layout.shape[-1]} values adjacent")
    if any(layout.pad):
        amounts = [str(layout.pad[axis]) for axis in reversed(layout.order) if layout.pad[axis]]
        parts.append(f"padded by {' and '.join(amounts)}")
    if not layout.groups:
        return ", ".join(parts)
    return "; ".join([*_groups(layout.groups), *[", ".join(parts)] * (len(layout.shape) > 1)])


def _twist(twist: Twist) -> str:
    if isinstance(twist, Skew):
        lines = f"{'anti-' * (twist.sign > 0)}diagonal of axes {twist.by} and {twist.axis}"
        return f"skewed so that each {lines} has one index on axis {twist.axis}"
    assert isinstance(twist, Swizzle)
    runs = f"runs of {1 << twist.shift}" if twist.shift else "elements"
    bits = f"{twist.width} bit{'s' * (twist.width > 1)} of axis {twist.by}"
    return f"{runs} along axis {twist.axis} swizzled by {bits}"


def _groups(groups: tuple[Group, ...]) -> list[str]:
    parts = [
        f"{_listed(names)} {f'in blocks of {1 << block}' if block else 'side by side'}"
        for names, block in groups
        if len(names) > 1
    ]
    alone = tuple(names[0] for names, _ in groups if len(names) == 1)
    return parts + [f"{_listed(alone)} {'each ' * (len(alone) > 1)}in an array of its own"] * bool(alone)


def _listed(names: tuple[str, ...]) -> str:
    shown = names if len(names) <= _MOST_NAMES_LISTED + 1 else names[:_MOST_NAMES_LISTED]
    return ", ".join(map(printable, shown)) + f" and {len(names) - len(shown)} more" * (
        len(shown) < len(names)
    )


def _tiles(layout: Fields) -> str:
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
