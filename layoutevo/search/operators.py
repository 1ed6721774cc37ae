"""Crossover and mutation. Every child is a valid layout of the space."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from layoutevo.layout import Layout
from layoutevo.layout.shapes import MAX_ELEMENTS, has_components
from layoutevo.search import form_operators
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded

_MIXING = 0.3  # the chance that one of several arrays gets a crossover, and not one parent's layout
_EVERYWHERE = 0.1  # the chance that a mutation goes to every array of that shape
_SEVERAL = 1.5  # the chance that an array is among several, as a multiple of its cost beside the costliest's
_REGROUPED, _PADDED = 0.5, 0.3  # the shares of random layouts that are
_GROUPED = 0.3  # the share of random layouts with merged arrays, where there can be some
_EXTRA_CUT = 0.2  # the chance that a stretch of one axis's bits is cut at a given place
_LOW_BIT_BIAS = 1.4  # low bits decide the most, so they come up more often
_NEIGHBOUR_SWAP = 0.6  # the chance that a swap is of neighbouring bits
_MOVED_BITS = (2, 5)  # the fewest and the most that move together
_PAD_LINES = (1, 2, 3, 5, 9, 17)
_MOST_PADDING = (
    4 * MAX_ELEMENTS
)  # in all, since a child with a smaller tile has that padding after many more runs


def crossover(rng: Randomness, space: Space, mother: Chromosome, father: Chromosome) -> Chromosome:
    """Each array takes one parent's layout, or an ordered crossover of both. Fields take groups of both."""
    mixing = 1 if len(mother) == 1 else _MIXING
    layouts = []
    for slot, a, b in zip(space.slots, mother, father):
        child = _ordered(rng, a, b) if rng.random() < mixing else rng.choice((a, b))
        if slot.forms.used and a.groups and b.groups:
            child = replace(child, groups=form_operators.mixed_fields(rng, a, b))
        layouts.append(child)
    return space.chromosome(layouts)


def mosaic(space: Space, parents: Sequence[Chromosome], blames: Sequence[Sequence[float]]) -> Chromosome:
    """A child of many parents: each array has its layout from the one in which it cost the least."""
    best = np.argmin(blames, axis=0)
    return space.chromosome([parents[parent][n] for n, parent in enumerate(best)])


def mutate_several(
    rng: Randomness, space: Space, chromosome: Chromosome, blame: Sequence[float]
) -> Chromosome:
    """Change several arrays at once, the costly ones above all. A `mosaic` can keep the changes that gain."""
    return space.chromosome(
        [
            _mutated(rng, space, slot, layout) if rng.random() * max(blame) < _SEVERAL * part else layout
            for slot, layout, part in zip(space.slots, chromosome, blame)
        ]
    )


def _mutated(rng: Randomness, space: Space, slot: Slot, layout: Layout) -> Layout:
    weights = space.mutations(slot)
    return _MUTATIONS[rng.choices([*weights], [*weights.values()])[0]](rng, slot, layout)


def mutate(rng: Randomness, space: Space, chromosome: Chromosome) -> Chromosome:
    """Change one array's layout. Sometimes, give its order of elements to every array of that shape."""
    n = rng.randrange(len(chromosome))
    slot = space.slots[n]
    changed = _mutated(rng, space, slot, chromosome[n])
    everywhere = rng.random() < _EVERYWHERE
    layouts = [
        replace(changed, groups=old.groups) if everywhere and old.shape == slot.shape else old
        for old in chromosome
    ]
    layouts[n] = changed
    return space.chromosome(layouts, first=n)


def random_chromosome(rng: Randomness, space: Space, in_stretches: bool = False) -> Chromosome:
    """Bits in any order or in a few stretches of one axis, as good layouts often have them."""
    layouts = []
    for slot in space.slots:
        layout = _reorder(
            rng, slot, _regroup(rng, slot, slot.given) if rng.random() < _REGROUPED else slot.given
        )
        bits = all_bits(layout)
        pieces = [[bit] for bit in bits]
        if in_stretches:
            cuts = [n for n in range(1, len(bits)) if bits[n] != bits[n - 1] or rng.random() < _EXTRA_CUT]
            pieces = [bits[start:end] for start, end in pairwise([0, *cuts, len(bits)])]
        rng.shuffle(pieces)
        bits = [bit for piece in pieces for bit in piece]
        layout = replace(layout, tile=tuple(bits if space.is_pure else bits[: rng.randint(0, len(bits))]))
        if slot.forms.used or (slot.forms.kin and rng.random() < _GROUPED):
            layout = form_operators.suggested_groups(rng, slot, layout)
        layouts.append(padded(layout, slot.line) if rng.random() < _PADDED else layout)
    return space.chromosome(layouts)


def _ordered(rng: Randomness, mother: Layout, father: Layout) -> Layout:
    """`cxOrdered` needs distinct genes, so each bit is labelled with its place among its axis's bits."""
    ours, theirs = all_bits(mother), all_bits(father)
    if mother.cell != father.cell or len(ours) < 2:
        return rng.choice((mother, father))
    axes = sorted(ours)
    labelled = [[axes.index(a) + bits[:n].count(a) for n, a in enumerate(bits)] for bits in (ours, theirs)]
    child = rng.ordered_crossover(*labelled)[0]
    depth = rng.choice((len(mother.tile), len(father.tile)))
    return replace(mother, tile=tuple(axes[label] for label in child[:depth]))


def _with_bits(layout: Layout, bits: Sequence[int]) -> Layout:
    """The layout with this bit order. Its tile grows just enough to hold what moved."""
    moved = [n + 1 for n, (old, new) in enumerate(zip(all_bits(layout), bits)) if old != new]
    return replace(layout, tile=tuple(bits[: max([len(layout.tile), *moved])]))


def _place(rng: Randomness, count: int) -> int:
    """A position among `count` bits."""
    return int(count * rng.random() ** _LOW_BIT_BIAS)


def _move_bit(rng: Randomness, slot: Slot, layout: Layout, length: int = 1) -> Layout:
    bits = all_bits(layout)
    start = rng.randrange(len(bits) or 1)
    moved, rest = bits[start : start + length], bits[:start] + bits[start + length :]
    target = _place(rng, len(rest) + 1)
    return _with_bits(layout, rest[:target] + moved + rest[target:])


def _move_bits(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    return _move_bit(rng, slot, layout, rng.randint(*_MOVED_BITS))


def _swap_bits(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    bits = all_bits(layout)
    if edges := [n for n in range(len(bits) - 1) if bits[n] != bits[n + 1]]:
        a = rng.choice(edges)
        b = a + 1 if rng.random() < _NEIGHBOUR_SWAP else _place(rng, len(bits))
        bits[a], bits[b] = bits[b], bits[a]
    return _with_bits(layout, bits)


def _invert(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    # `mutInversion` never moves the last gene, so a spare one goes there.
    return _with_bits(layout, rng.inversion([*all_bits(layout), -1])[0][:-1])


def _resize_tile(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    rest = all_bits(layout)[len(layout.tile) :]
    if rest and rng.random() < 0.5:
        return replace(layout, tile=(*layout.tile, rng.choice(rest)))
    return replace(layout, tile=layout.tile[: rng.randrange(len(layout.tile) or 1)])


def _reorder(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    layout = replace(layout, order=tuple(rng.sample(layout.order, len(layout.order))))
    return padded(layout, slot.line) if any(layout.pad) else layout


def _pad(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    if not any(layout.pad):
        return padded(layout, slot.line)
    # A whole tile more moves a row of tiles to other sets, and keeps every tile aligned.
    tile = min(layout.cell_size << len(layout.tile), _MOST_PADDING // math.prod(layout.shape))
    amount = rng.choice((0, 0, max(tile, slot.line), slot.line * rng.choice(_PAD_LINES)))
    axis = rng.choice([axis for axis, pad in enumerate(layout.pad) if pad])
    return replace(layout, pad=tuple(amount if a == axis else pad for a, pad in enumerate(layout.pad)))


def _transpose(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    """Exchange two axes that have the same number of bits."""
    bits, axes = all_bits(layout), range(len(layout.order))
    pairs = [(a, b) for a in axes for b in axes[:a] if bits.count(a) == bits.count(b)]
    if not pairs:
        return layout
    a, b = rng.choice(pairs)
    image = [{a: b, b: a}.get(axis, axis) for axis in axes]
    tile, order = (tuple(image[axis] for axis in part) for part in (layout.tile, layout.order))
    return replace(layout, tile=tile, order=order, pad=tuple(layout.pad[axis] for axis in image))


def _regroup(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    """Switch between keeping a cell's components adjacent and giving each a plane of its own."""
    last = len(slot.shape) - 1
    if layout.cell:
        return Layout(slot.shape, layout.tile, (last, *layout.order), (*layout.pad, 0), groups=layout.groups)
    if not has_components(slot.shape):
        return layout
    tile, order = (tuple(axis for axis in part if axis != last) for part in (layout.tile, layout.order))
    return Layout(slot.shape, tile, order, layout.pad[:-1], cell=True, groups=layout.groups)


_MUTATIONS: dict[str, Callable[[Randomness, Slot, Layout], Layout]] = {
    "move bit": _move_bit,
    "move bits": _move_bits,
    "swap bits": _swap_bits,
    "invert": _invert,
    "resize tile": _resize_tile,
    "reorder": _reorder,
    "pad": _pad,
    "transpose": _transpose,
    "regroup": _regroup,
    **form_operators.MUTATIONS,
}
