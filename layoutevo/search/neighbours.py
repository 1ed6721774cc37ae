"""The plans around a fast one that the hardware may like better than the simulation can tell."""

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


def neighbours(space: Space, start: Chromosome, hot: Sequence[int], with_tiles: bool) -> Iterator[Chromosome]:
    """Each hot array in another strided layout or a small tile, and all that are alike in the same one."""
    for rank, n in enumerate(hot):
        slot, layout = space.slots[n], start[n]
        if is_flat(slot.shape):
            continue
        alike = [m for m in hot if len(space.slots[m].shape) == len(slot.shape)]
        unpadded = replace(layout, pad=(0,) * len(layout.pad))
        strides = [*space.strides(slot), unpadded, padded(unpadded, slot.line)]
        tiles = small_tiles(slot) if with_tiles and rank < _MOST_TILED_ALONE else []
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
        strips.append(layout if axis == slot.given.order[-1] else replace(slot.given, tile=(axis,) * bits))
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
