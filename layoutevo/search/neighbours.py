"""Mutations that are all made at once: the plans one step from a fast one, which the hardware may prefer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, permutations, product

from layoutevo.layout import Layout, index_bits
from layoutevo.layout.shapes import is_flat
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.search.space import Chromosome, Slot, Space, padded

_TILE_BITS_OVER_A_LINE = (-1, 0, 2)
_STRIP_BITS = (2, 3)
_MOST_TILED_AXES = 3
_MOST_TILED_ALONE = 2  # of the hottest arrays


def flipped(slot: Slot) -> Layout:
    """F order for an array in C order, and the other way round."""
    return Layout.ordered(slot.shape, slot.given.order[::-1])


def simplifications(space: Space, start: Chromosome) -> Iterator[Chromosome]:
    """Each array as it was given, or with a smaller tile, no padding, no twist or simpler groups."""
    for n, (slot, layout) in enumerate(zip(space.slots, start)):
        tile, unblocked = layout.tile, tuple(group._replace(block=0) for group in layout.groups)
        options = [slot.given, replace(layout, pad=(0,) * len(layout.pad)), replace(layout, twist=None)]
        options += [replace(layout, tile=tile[:depth]) for depth in range(len(tile))]
        groupings = (layout.groups, unblocked, slot.forms.apart) if layout.groups else ()
        options += [replace(order, groups=groups) for order in (slot.given, layout) for groups in groupings]
        yield from (space.changed(start, n, option) for option in options if option != layout)
        yield space.chromosome([layout if m == n else one.given for m, one in enumerate(space.slots)], n)
    yield space.chromosome([replace(layout, pad=(0,) * len(layout.pad)) for layout in start])


def neighbours(space: Space, start: Chromosome, hot: Sequence[int]) -> Iterator[Chromosome]:
    """Simpler plans, strips, and each hot array in another strided layout or a small tile.

    Arrays that are alike also change together, since a loop may use vectors only once all of them have.
    """
    yield from simplifications(space, start)
    yield in_strips(space, start)
    for rank, n in enumerate(hot):
        slot, layout = space.slots[n], start[n]
        if is_flat(slot.shape):
            continue
        alike = [m for m in hot if len(space.slots[m].shape) == len(slot.shape)]
        unpadded = replace(layout, pad=(0,) * len(layout.pad))
        strides = [*space.strides(slot), unpadded, padded(unpadded, slot.line)]
        tiles = small_tiles(slot) if rank < _MOST_TILED_ALONE else []
        for option in (*strides, *tiles):
            yield space.changed(start, n, replace(option, groups=layout.groups))
            if n == alike[0] and len(alike) > 1 and not option.twist:
                yield space.chromosome(
                    [
                        replace(option.carried(old.shape), groups=old.groups) if m in alike else old
                        for m, old in enumerate(start)
                    ]
                )


def in_strips(space: Space, orders: Chromosome) -> Chromosome:
    """Each reordered array in its given order again, in strips one cache line long on its new innermost axis.

    A request then reads the same lines as in the other order, and a thread's next line lies beside its last.
    """
    strips = []
    for slot, layout in zip(space.slots, orders):
        axis = layout.order[-1]
        bits = min(index_bits(slot.line), index_bits(slot.shape[axis]))
        strips.append(
            layout
            if layout.cell or axis == slot.given.order[-1]
            else replace(slot.given, tile=(axis,) * bits)
        )
    return space.chromosome(strips)


def small_tiles(slot: Slot) -> list[Layout]:
    """Tiles of about a cache line, in each order of the axes. The innermost axis has any spare bit."""
    morton = parse_for_cells("morton", slot.shape)
    axes = sorted(set(morton.tile))
    if slot.strided_only or not 1 < len(axes) <= _MOST_TILED_AXES:
        return []
    tiles = []
    for inner_first in permutations(axes):
        order = (*(axis for axis in morton.order if axis not in axes), *inner_first[::-1])
        # A tile that leaves an axis out needs less arithmetic. A strip across the rows needs the least.
        depths = [max(index_bits(slot.line) + bits, 2) for bits in _TILE_BITS_OVER_A_LINE]
        shapes = [*product((inner_first, inner_first[:2]), depths), *product([inner_first[1:2]], _STRIP_BITS)]
        for tiled, depth in dict.fromkeys(shapes):
            tile = sorted(islice(cycle(tiled), depth), key=tiled.index)
            if all(tile.count(axis) <= morton.tile.count(axis) for axis in axes):
                tiles.append(replace(morton, tile=tuple(tile), order=order))
    return [*tiles, *(padded(tile, slot.line) for tile in tiles)]
