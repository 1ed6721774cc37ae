"""Crossover and mutation. Every child is a valid layout of the space.

They draw from the global `random`, as DEAP's own do. `genetic` swaps a private state in around them.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from deap import tools

from layoutevo.layout import Layout
from layoutevo.layout.shapes import has_components
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded


def crossover(space: Space, mother: Chromosome, father: Chromosome) -> Chromosome:
    """Each array takes one parent's layout, or an ordered crossover of both."""
    mixing = 1 if len(mother) == 1 else 0.3
    return space.chromosome(
        [
            _ordered(a, b) if random.random() < mixing else random.choice((a, b))
            for a, b in zip(mother, father)
        ]
    )


def mutate(space: Space, chromosome: Chromosome) -> Chromosome:
    """Change one array's layout. Sometimes, give the result to every array of that shape."""
    n = random.randrange(len(chromosome))
    slot, layout = space.slots[n], chromosome[n]
    changes = (_move_bit, _move_run, _swap_bits, _invert, _resize_tile, _reorder, _pad, _transpose, _regroup)
    weights = (6, 3, 3, 1, 3, 2, 3, 1, int(has_components(slot.shape)))
    if slot.strided_only:
        weights = (0, 0, 0, 0, 0, 1, 1, 0, 0)
    elif space.shared:
        weights = (12, 6, 6, 2, 0, 0, 0, 1, 0)
    changed = random.choices(changes, weights)[0](slot, layout)
    everywhere = random.random() < 0.1
    return space.chromosome(
        [
            changed if m == n or (everywhere and old.shape == slot.shape) else old
            for m, old in enumerate(chromosome)
        ]
    )


def random_chromosome(space: Space, runs: bool = False) -> Chromosome:
    """Bits in any order or, with `runs`, in a few stretches of one axis, as good layouts often have them."""
    layouts = []
    for slot in space.slots:
        layout = _reorder(slot, _regroup(slot, slot.given) if random.random() < 0.5 else slot.given)
        bits = all_bits(layout)
        pieces = [[bit] for bit in bits]
        if runs:
            cuts = [n for n in range(1, len(bits)) if bits[n] != bits[n - 1] or random.random() < 0.2]
            pieces = [bits[start:end] for start, end in pairwise([0, *cuts, len(bits)])]
        random.shuffle(pieces)
        bits = [bit for piece in pieces for bit in piece]
        layout = replace(layout, tile=tuple(bits if space.shared else bits[: random.randint(0, len(bits))]))
        layouts.append(padded(layout, slot.line) if random.random() < 0.3 else layout)
    return space.chromosome(layouts)


def _ordered(mother: Layout, father: Layout) -> Layout:
    """`cxOrdered` needs distinct genes, so each bit is labelled with its place among its axis's bits."""
    ours, theirs = all_bits(mother), all_bits(father)
    if mother.cell != father.cell or len(ours) < 2:
        return random.choice((mother, father))
    axes = sorted(ours)
    labelled = [[axes.index(a) + bits[:n].count(a) for n, a in enumerate(bits)] for bits in (ours, theirs)]
    child = tools.cxOrdered(*labelled)[0]
    depth = random.choice((len(mother.tile), len(father.tile)))
    return replace(mother, tile=tuple(axes[label] for label in child[:depth]))


def _with_bits(layout: Layout, bits: Sequence[int]) -> Layout:
    """The layout with this bit order. Its tile grows just enough to hold what moved."""
    moved = [n + 1 for n, (old, new) in enumerate(zip(all_bits(layout), bits)) if old != new]
    return replace(layout, tile=tuple(bits[: max([len(layout.tile), *moved])]))


def _place(count: int) -> int:
    """A position among `count` bits. Low bits decide the most, so they come up more often."""
    return int(count * random.random() ** 1.4)


def _move_bit(slot: Slot, layout: Layout, length: int = 1) -> Layout:
    bits = all_bits(layout)
    start = random.randrange(len(bits) or 1)
    moved, rest = bits[start : start + length], bits[:start] + bits[start + length :]
    target = _place(len(rest) + 1)
    return _with_bits(layout, rest[:target] + moved + rest[target:])


def _move_run(slot: Slot, layout: Layout) -> Layout:
    return _move_bit(slot, layout, random.randint(2, 5))


def _swap_bits(slot: Slot, layout: Layout) -> Layout:
    bits = all_bits(layout)
    if edges := [n for n in range(len(bits) - 1) if bits[n] != bits[n + 1]]:
        a = random.choice(edges)
        b = a + 1 if random.random() < 0.6 else _place(len(bits))
        bits[a], bits[b] = bits[b], bits[a]
    return _with_bits(layout, bits)


def _invert(slot: Slot, layout: Layout) -> Layout:
    # `mutInversion` never moves the last gene, so a spare one goes there.
    return _with_bits(layout, tools.mutInversion([*all_bits(layout), -1])[0][:-1])


def _resize_tile(slot: Slot, layout: Layout) -> Layout:
    rest = all_bits(layout)[len(layout.tile) :]
    if rest and random.random() < 0.5:
        return replace(layout, tile=(*layout.tile, random.choice(rest)))
    return replace(layout, tile=layout.tile[: random.randrange(len(layout.tile) or 1)])


def _reorder(slot: Slot, layout: Layout) -> Layout:
    layout = replace(layout, order=tuple(random.sample(layout.order, len(layout.order))))
    return padded(layout, slot.line) if any(layout.pad) else layout


def _pad(slot: Slot, layout: Layout) -> Layout:
    if not any(layout.pad):
        return padded(layout, slot.line)
    # A whole tile more moves a row of tiles to other sets, and keeps every tile aligned.
    tile = layout.cell_size << len(layout.tile)
    amount = random.choice((0, 0, max(tile, slot.line), slot.line * random.choice((1, 2, 3, 5, 9, 17))))
    axis = random.choice([axis for axis, pad in enumerate(layout.pad) if pad])
    return replace(layout, pad=tuple(amount if a == axis else pad for a, pad in enumerate(layout.pad)))


def _transpose(slot: Slot, layout: Layout) -> Layout:
    """Exchange two axes that have the same number of bits."""
    bits, axes = all_bits(layout), range(len(layout.order))
    pairs = [(a, b) for a in axes for b in axes[:a] if bits.count(a) == bits.count(b)]
    if not pairs:
        return layout
    a, b = random.choice(pairs)
    image = [{a: b, b: a}.get(axis, axis) for axis in axes]
    tile, order = (tuple(image[axis] for axis in part) for part in (layout.tile, layout.order))
    return replace(layout, tile=tile, order=order, pad=tuple(layout.pad[axis] for axis in image))


def _regroup(slot: Slot, layout: Layout) -> Layout:
    """Switch between keeping a cell's components adjacent and giving each a plane of its own."""
    last = len(slot.shape) - 1
    if layout.cell:
        return Layout(slot.shape, layout.tile, (last, *layout.order), (*layout.pad, 0))
    if not has_components(slot.shape):
        return layout
    tile, order = (tuple(axis for axis in part if axis != last) for part in (layout.tile, layout.order))
    return Layout(slot.shape, tile, order, layout.pad[:-1], cell=True)
