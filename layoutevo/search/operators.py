"""Crossover and mutation. Every child is a valid layout of the space."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from layoutevo.layout import Layout
from layoutevo.layout.shapes import has_components
from layoutevo.search.dice import Dice
from layoutevo.search.space import Chromosome, Slot, Space, all_bits, padded


def crossover(dice: Dice, space: Space, mother: Chromosome, father: Chromosome) -> Chromosome:
    """Each array takes one parent's layout, or an ordered crossover of both."""
    mixing = 1 if len(mother) == 1 else 0.3
    return space.chromosome(
        [
            _ordered(dice, a, b) if dice.random() < mixing else dice.choice((a, b))
            for a, b in zip(mother, father)
        ]
    )


def mutate(dice: Dice, space: Space, chromosome: Chromosome) -> Chromosome:
    """Change one array's layout. Sometimes, give the result to every array of that shape."""
    n = dice.randrange(len(chromosome))
    slot, layout = space.slots[n], chromosome[n]
    changes = (_move_bit, _move_run, _swap_bits, _invert, _resize_tile, _reorder, _pad, _transpose, _regroup)
    weights = (6, 3, 3, 1, 3, 2, 3, 1, int(has_components(slot.shape)))
    if slot.strided_only:
        weights = (0, 0, 0, 0, 0, 1, 1, 0, 0)
    elif space.shared:
        weights = (12, 6, 6, 2, 0, 0, 0, 1, 0)
    changed = dice.choices(changes, weights)[0](dice, slot, layout)
    everywhere = dice.random() < 0.1
    return space.chromosome(
        [
            changed if m == n or (everywhere and old.shape == slot.shape) else old
            for m, old in enumerate(chromosome)
        ]
    )


def random_chromosome(dice: Dice, space: Space, runs: bool = False) -> Chromosome:
    """Bits in any order or, with `runs`, in a few stretches of one axis, as good layouts often have them."""
    layouts = []
    for slot in space.slots:
        layout = _reorder(dice, slot, _regroup(dice, slot, slot.given) if dice.random() < 0.5 else slot.given)
        bits = all_bits(layout)
        pieces = [[bit] for bit in bits]
        if runs:
            cuts = [n for n in range(1, len(bits)) if bits[n] != bits[n - 1] or dice.random() < 0.2]
            pieces = [bits[start:end] for start, end in pairwise([0, *cuts, len(bits)])]
        dice.shuffle(pieces)
        bits = [bit for piece in pieces for bit in piece]
        layout = replace(layout, tile=tuple(bits if space.shared else bits[: dice.randint(0, len(bits))]))
        layouts.append(padded(layout, slot.line) if dice.random() < 0.3 else layout)
    return space.chromosome(layouts)


def _ordered(dice: Dice, mother: Layout, father: Layout) -> Layout:
    """`cxOrdered` needs distinct genes, so each bit is labelled with its place among its axis's bits."""
    ours, theirs = all_bits(mother), all_bits(father)
    if mother.cell != father.cell or len(ours) < 2:
        return dice.choice((mother, father))
    axes = sorted(ours)
    labelled = [[axes.index(a) + bits[:n].count(a) for n, a in enumerate(bits)] for bits in (ours, theirs)]
    child = dice.ordered_crossover(*labelled)[0]
    depth = dice.choice((len(mother.tile), len(father.tile)))
    return replace(mother, tile=tuple(axes[label] for label in child[:depth]))


def _with_bits(layout: Layout, bits: Sequence[int]) -> Layout:
    """The layout with this bit order. Its tile grows just enough to hold what moved."""
    moved = [n + 1 for n, (old, new) in enumerate(zip(all_bits(layout), bits)) if old != new]
    return replace(layout, tile=tuple(bits[: max([len(layout.tile), *moved])]))


def _place(dice: Dice, count: int) -> int:
    """A position among `count` bits. Low bits decide the most, so they come up more often."""
    return int(count * dice.random() ** 1.4)


def _move_bit(dice: Dice, slot: Slot, layout: Layout, length: int = 1) -> Layout:
    bits = all_bits(layout)
    start = dice.randrange(len(bits) or 1)
    moved, rest = bits[start : start + length], bits[:start] + bits[start + length :]
    target = _place(dice, len(rest) + 1)
    return _with_bits(layout, rest[:target] + moved + rest[target:])


def _move_run(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    return _move_bit(dice, slot, layout, dice.randint(2, 5))


def _swap_bits(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    bits = all_bits(layout)
    if edges := [n for n in range(len(bits) - 1) if bits[n] != bits[n + 1]]:
        a = dice.choice(edges)
        b = a + 1 if dice.random() < 0.6 else _place(dice, len(bits))
        bits[a], bits[b] = bits[b], bits[a]
    return _with_bits(layout, bits)


def _invert(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    # `mutInversion` never moves the last gene, so a spare one goes there.
    return _with_bits(layout, dice.inversion([*all_bits(layout), -1])[0][:-1])


def _resize_tile(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    rest = all_bits(layout)[len(layout.tile) :]
    if rest and dice.random() < 0.5:
        return replace(layout, tile=(*layout.tile, dice.choice(rest)))
    return replace(layout, tile=layout.tile[: dice.randrange(len(layout.tile) or 1)])


def _reorder(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    layout = replace(layout, order=tuple(dice.sample(layout.order, len(layout.order))))
    return padded(layout, slot.line) if any(layout.pad) else layout


def _pad(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    if not any(layout.pad):
        return padded(layout, slot.line)
    # A whole tile more moves a row of tiles to other sets, and keeps every tile aligned.
    tile = layout.cell_size << len(layout.tile)
    amount = dice.choice((0, 0, max(tile, slot.line), slot.line * dice.choice((1, 2, 3, 5, 9, 17))))
    axis = dice.choice([axis for axis, pad in enumerate(layout.pad) if pad])
    return replace(layout, pad=tuple(amount if a == axis else pad for a, pad in enumerate(layout.pad)))


def _transpose(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    """Exchange two axes that have the same number of bits."""
    bits, axes = all_bits(layout), range(len(layout.order))
    pairs = [(a, b) for a in axes for b in axes[:a] if bits.count(a) == bits.count(b)]
    if not pairs:
        return layout
    a, b = dice.choice(pairs)
    image = [{a: b, b: a}.get(axis, axis) for axis in axes]
    tile, order = (tuple(image[axis] for axis in part) for part in (layout.tile, layout.order))
    return replace(layout, tile=tile, order=order, pad=tuple(layout.pad[axis] for axis in image))


def _regroup(dice: Dice, slot: Slot, layout: Layout) -> Layout:
    """Switch between keeping a cell's components adjacent and giving each a plane of its own."""
    last = len(slot.shape) - 1
    if layout.cell:
        return Layout(slot.shape, layout.tile, (last, *layout.order), (*layout.pad, 0))
    if not has_components(slot.shape):
        return layout
    tile, order = (tuple(axis for axis in part if axis != last) for part in (layout.tile, layout.order))
    return Layout(slot.shape, tile, order, layout.pad[:-1], cell=True)
