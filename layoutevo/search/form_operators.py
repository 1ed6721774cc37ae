"""Crossover and mutation of groups and twists. The space repairs what they give."""

from collections.abc import Callable
from dataclasses import replace

from layoutevo.layout import Layout, index_bits
from layoutevo.layout.groups import Group
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.search.forms import skewed, swizzled
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Slot

_BLOCKS = (0, 0, 1, 2, 3, 4, 5, 6)  # log2 of the elements in a block
_UNDO = 0.5  # the chance that a mutation takes a twist away, or an array out of its group
_SUGGESTED = 0.6  # the chance that it takes a form that the trace or the extents suggest


def mixed_fields(rng: Randomness, mother: Layout, father: Layout) -> tuple[Group, ...]:
    """Some of the father's groups, and the mother's without their fields."""
    his = [group for group in father.groups if rng.random() < 0.5]
    taken = {name for group in his for name in group.names}
    hers = [
        Group(tuple(name for name in names if name not in taken), block) for names, block in mother.groups
    ]
    return tuple(group for group in (*his, *hers) if group.names)


def suggested_groups(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    return replace(layout, groups=rng.choice(slot.forms.groupings(slot.names[0]) or [()]))


def _move_field(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    """To another group, or to a new one."""
    name = rng.choice(slot.forms.used)
    groups = [
        Group(tuple(other for other in names if other != name), block)
        for names, block in (*(layout.groups or slot.forms.together), Group(()))
    ]
    n = rng.randrange(len(groups))
    groups[n] = Group((*groups[n].names, name), groups[n].block)
    return replace(layout, groups=tuple(group for group in groups if group.names))


def _join_groups(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    if len(layout.groups) < 2:
        return suggested_groups(rng, slot, layout)
    first, second, *rest = rng.sample(layout.groups, len(layout.groups))
    return replace(layout, groups=(Group(first.names + second.names, first.block), *rest))


def _resize_blocks(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    shared = [group for group in layout.groups if len(group.names) > 1]
    if not shared:
        return suggested_groups(rng, slot, layout)
    chosen, block = rng.choice(shared), rng.choice(_BLOCKS)
    return replace(layout, groups=tuple(Group(g.names, block) if g == chosen else g for g in layout.groups))


def _merge(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    """Leave the group, or bring another array into it."""
    if layout.groups and rng.random() < _UNDO:
        return replace(layout, groups=())
    if not layout.groups and rng.random() < _SUGGESTED:
        return suggested_groups(rng, slot, layout)
    names, block = layout.groups[0] if layout.groups else Group(slot.names)
    return replace(
        layout, groups=(Group(tuple(dict.fromkeys((*names, rng.choice(slot.forms.kin).name))), block),)
    )


def _twist(rng: Randomness, slot: Slot, layout: Layout) -> Layout:
    axes = [axis for axis in layout.order if layout.shape[axis] > 1]
    if len(axes) < 2 or (layout.twist and rng.random() < _UNDO):
        return replace(layout, twist=None)
    suggested = [skewed(layout, skew) for skew in slot.forms.skews] or swizzled(layout, slot.line)
    if suggested and rng.random() < _SUGGESTED:
        return rng.choice(suggested)
    axis, by = rng.sample(axes, 2)
    if rng.random() < 0.5:
        return replace(layout, twist=Skew(axis, by, rng.choice((1, -1))))
    bits = index_bits(layout.shape[axis])
    shift = rng.randrange(bits)
    width = rng.randint(1, min(bits - shift, index_bits(layout.shape[by])))
    return replace(layout, twist=Swizzle(axis, by, shift, width))


MUTATIONS: dict[str, Callable[[Randomness, Slot, Layout], Layout]] = {
    "move field": _move_field,
    "join groups": _join_groups,
    "resize blocks": _resize_blocks,
    "merge": _merge,
    "twist": _twist,
}
