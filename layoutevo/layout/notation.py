"""The text form of a layout: `[TWIST/][cell/][TILE/]GRID[+PAD][@GROUPS]`.

A bare chromosome, or `morton`, may stand for the tile and the grid.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from layoutevo.errors import InputError, brief
from layoutevo.layout.groups import Group
from layoutevo.layout.shapes import MAX_RANK, Shape, format_shape, index_bits, parse_shape
from layoutevo.layout.twists import Skew, Swizzle, Twist

_NUMBERS = r"[0-9]{1,9}(?:,[0-9]{1,9})*"
_AXES = r"(?:[0-9](?:,[0-9])+|[0-9]+)"  # an axis is one digit, so ALEX lets the commas be left out
_FORM = re.compile(
    r"(?:skew=(?P<skew>[0-9][-+][0-9])/|xor=(?P<xor>[0-9],[0-9],[0-9]{1,2},[0-9]{1,2})/)?"
    rf"(?P<cell>cell/)?(?:(?P<morton>morton)|(?P<pure>{_AXES})|(?:(?P<tile>{_AXES})/)?"
    rf"(?P<grid>c|f|axes={_AXES})(?:\+(?P<pad>{_NUMBERS}))?)"
)
_LONGEST_TEXT, _LONGEST_GROUPS = 1000, 100_000
_LARGEST_BLOCK = 4096
_RECORDS_SHOWN = 256  # enough to fill the cache lines in a picture
_PLAIN_IN_NAMES = "[]#"


class Fields(NamedTuple):
    shape: Shape
    tile: tuple[int, ...]
    order: tuple[int, ...]
    pad: tuple[int, ...]
    cell: bool
    twist: Twist | None = None
    groups: tuple[Group, ...] = ()


def morton_bits(shape: Shape) -> tuple[int, ...]:
    """One bit of each axis in turn, last axis first, until every axis is used up."""
    bits = [index_bits(extent) for extent in shape]
    return tuple(axis for n in range(max(bits)) for axis in reversed(range(len(shape))) if n < bits[axis])


def read(text: str, shape: Shape | None) -> Fields:
    """The fields that `text` stands for. With no shape, the smallest that shows the layout is taken."""
    form = _match(text)
    twist, groups = _twist(form), groups_in(text)
    cell = bool(form["cell"])
    tile, pad = _axes(form["pure"] or form["tile"]), _numbers(form["pad"])
    order = _axes((form["grid"] or "").partition("=")[2])
    if shape is None:
        rank = max(
            max(tile + order + ((twist.axis, twist.by) if twist else ()), default=0) + 1,
            len(pad),
            1 if form["pure"] or (groups and form["grid"] == "c" and not pad) else 2,
        )
        if rank > MAX_RANK:
            raise InputError(f"The layout {brief(text)} names axis {rank - 1}. Axes are 0 to {MAX_RANK - 1}.")
        tiles = 1 if form["pure"] else 2 if tile else 16
        least = 1 << twist.shift + twist.width if isinstance(twist, Swizzle) else 1
        if groups and rank == 1 and not form["pure"]:
            least = max(_RECORDS_SHOWN, *(2 << group.block for group in groups))
        shape = parse_shape([max(tiles << tile.count(axis), least) for axis in range(rank)] + [3] * cell)
    extents = shape[: len(shape) - cell]
    if not extents:
        raise InputError(f"The layout {brief(text)} needs an axis besides the cell's. Leave out 'cell/'.")
    if form["morton"]:
        tile = morton_bits(extents)
    needed = [index_bits(extent) for extent in extents]
    if form["pure"] and sorted(tile) != [axis for axis, bits in enumerate(needed) for _ in range(bits)]:
        counts = " and ".join(f"{bits} of axis {axis}" for axis, bits in enumerate(needed))
        short = form["pure"].isdigit() and tile.count(0) < needed[0]
        raise InputError(
            f"The layout {brief(text)} does not fit the shape {format_shape(shape)}, which needs these "
            f"bits: {counts}. Change the shape, or append /C to use the bits as a tile."
            + " If a spreadsheet saved it, it may have lost its leading zeros."
            * short
        )
    axes = tuple(range(len(extents)))
    order = order or (axes[::-1] if form["grid"] == "f" else axes)
    if len(pad) <= 1:
        pad = tuple(sum(pad) if axis == order[-1] else 0 for axis in axes)
    return Fields(shape, tile, order, pad, cell, twist, groups)


def write(fields: Fields) -> str:
    twist, before = fields.twist, ""
    if isinstance(twist, Skew):
        before = f"skew={twist.axis}{'+' if twist.sign > 0 else '-'}{twist.by}/"
    elif isinstance(twist, Swizzle):
        before = f"xor={_joined((twist.axis, twist.by, twist.shift, twist.width))}/"
    groups = [
        ",".join(map(_encoded, names)) + f"*{1 << block}" * bool(block) for names, block in fields.groups
    ]
    return before + _write_order(fields) + "@" * bool(groups) + "|".join(groups)


def _encoded(name: str) -> str:
    return quote(name, _PLAIN_IN_NAMES)


def printable(name: str) -> str:
    """A name for a sentence or a label. A line break in it would end a comment in generated code."""
    return "".join(character if character.isprintable() else _encoded(character) for character in name)


def _write_order(fields: Fields) -> str:
    shape, tile, order, pad, cell = fields[:5]
    axes = tuple(range(len(order)))
    prefix = "cell/" if cell else ""
    covers = all(tile.count(axis) == index_bits(shape[axis]) for axis in axes)
    if tile and covers and order == axes and not any(pad):
        return prefix + _joined(tile)
    grid = "C" if order == axes else "F" if order == axes[::-1] else f"axes={_joined(order)}"
    if any(pad):
        grid += f"+{pad[order[-1]]}" if sum(pad) == pad[order[-1]] else f"+{_joined(pad)}"
    return prefix + (f"{_joined(tile)}/" if tile else "") + grid


def _match(text: str) -> re.Match[str]:
    if isinstance(text, str) and len(order := text.partition("@")[0]) <= _LONGEST_TEXT:
        bare = re.sub(r"""[][(){}"']""", " ", order.lower())
        bare = re.sub(r"(?<=[0-9])\s+(?=[0-9])", ",", bare)
        if form := _FORM.fullmatch(re.sub(r"\s", "", bare).removesuffix(",")):
            return form
    raise InputError(
        f"{brief(text)} is not a layout. Write C, F, morton, a chromosome such as 1,0,1,0, "
        "padded rows such as C+16, tiles such as 1,1,0,0/C, a skew such as skew=1+0/F, "
        "or fields such as C@x,y|mass."
    )


def _twist(form: re.Match[str]) -> Twist | None:
    if skew := form["skew"]:
        return Skew(int(skew[0]), int(skew[2]), 1 if skew[1] == "+" else -1)
    return Swizzle(*_numbers(form["xor"])) if form["xor"] else None


def groups_in(text: str) -> tuple[Group, ...]:
    if "@" not in text:
        return ()
    groups = []
    for part in text.partition("@")[2][:_LONGEST_GROUPS].strip().rstrip("\"'").split("|"):
        listed, star, size = (piece.strip() for piece in part.partition("*"))
        names = tuple(unquote(name.strip()) for name in listed.split(","))
        count = int(size) if re.fullmatch("[0-9]{1,4}", size) else int(not star)
        if not all(names) or count.bit_count() != 1 or count > _LARGEST_BLOCK:
            raise InputError(
                f"{brief(part)} in the layout {brief(text)} is not a group. Write names with commas, and for "
                f"blocks a power of two up to {_LARGEST_BLOCK}, as in C@x,y,z*8|mass."
            )
        groups.append(Group(names, count.bit_length() - 1))
    return tuple(groups)


def _axes(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, (text or "").replace(",", "")))


def _numbers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def _joined(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))
