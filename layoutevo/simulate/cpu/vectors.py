"""Which loops a compiler turns into vector instructions, under any layout.

The trace shows the innermost loops, and how each access steps through its array. A loop can have vectors if
its steps are regular and no turn needs the one before. It gets them if the layout makes each step a distance
that the compiler knows: 1 for a vector load, or a few for a gather.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.layout import Layout, Plan
from layoutevo.layout.twists import Skew
from layoutevo.program import Buffer
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.trace.model import Compiled
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, SITE_SHIFT, STORE, indices_by_array

_LEAST_VISITS = 8
_REGULAR = 0.85  # the share of visits with the usual step; a loop of fewer than 8 turns has less
_LONGEST_BODY = 256  # accesses
_FOLLOWS = 0.4  # the share of one place's visits that another must follow, to be in its loop
_TURNS_IN_A_VECTOR = 8
STILL, ADJACENT, GATHERED, SCALAR = range(4)
"""What a compiler can make of an access."""


class Access(NamedTuple):
    """A place in a loop. `step` is how its indices change from one turn to the next."""

    buffer: str
    field: str
    step: tuple[int, ...]
    share: float


class Shares(NamedTuple):
    """Of all accesses: those in loops without vectors, and those that a loop with vectors has to gather.

    `blamed` has each buffer's accesses that keep their loop from having vectors.
    """

    scalar: float
    gathered: float
    blamed: dict[str, float]


class Vectors:
    def __init__(
        self,
        arrays: Sequence[str],
        buffers: Mapping[str, Buffer],
        streams: Sequence[np.ndarray],
        compiled: Compiled,
        weights: Iterable[float],
    ) -> None:
        self._buffers = buffers
        owners = [buffer_and_field(name, buffers) for name in arrays]
        shapes = {name: buffers[buffer].shape for name, (buffer, _) in zip(arrays, owners)}
        shares: dict[tuple[tuple[int, tuple[int, ...]], ...], np.ndarray] = {}
        for stream, weight in zip(streams, weights):
            for places, visits in _free_loops(stream, shapes, compiled.reorders):
                shares[places] = shares.get(places, 0) + visits * weight / len(stream)
        self._loops = [
            [Access(*owners[array], step, share) for (array, step), share in zip(places, of_places.tolist())]
            for places, of_places in shares.items()
        ]
        if not compiled.vectorised:  # a loop that had its chance has some obstacle that no trace shows
            self._loops = [loop for loop in self._loops if max(self._kinds(loop, {})) > ADJACENT]
        self._names = [*dict.fromkeys(one.buffer for loop in self._loops for one in loop)]
        self._shares = [sum(one.share for one in loop) for loop in self._loops]
        self._effects: dict[Hashable, list[tuple[float, ...]]] = {}

    def shares(self, plan: Plan) -> Shares:
        effects = {name: self._effect(name, plan.get(name)) for name in self._names}
        scalar, gathered = 1.0, 0.0
        for share, of_loop in zip(self._shares, zip(*effects.values())):
            if not any(blamed for blamed, _ in of_loop):
                scalar -= share
                gathered += sum(part for _, part in of_loop)
        blamed = {name: sum(part for part, _ in effect) for name, effect in effects.items()}
        return Shares(max(scalar, 0), gathered, blamed)

    def _effect(self, name: str, layout: Layout | None) -> list[tuple[float, ...]]:
        """For each loop, the shares of a buffer's accesses that are scalar and that are gathered."""
        # Every tiled layout has the same effect, and padding has none.
        key = name, layout and (bool(layout.tile) or (layout.order, layout.cell, layout.twist, layout.groups))
        if key not in self._effects:
            buffer = self._buffers[name]
            self._effects[key] = [
                tuple(
                    sum(
                        one.share for one in loop if one.buffer == name and _kind(one, buffer, layout) == kind
                    )
                    for kind in (SCALAR, GATHERED)
                )
                for loop in self._loops
            ]
        return self._effects[key]

    def _kinds(self, loop: Sequence[Access], plan: Plan) -> list[int]:
        return [_kind(one, self._buffers[one.buffer], plan.get(one.buffer)) for one in loop]


def _kind(access: Access, buffer: Buffer, layout: Layout | None) -> int:
    if not any(access.step):
        return STILL
    if layout is None:
        is_adjacent = buffer.is_typed_contiguous and _is_adjacent(buffer.layout, access.step)
        return (GATHERED if buffer.fields else ADJACENT) if is_adjacent else SCALAR
    if not _is_adjacent(layout, access.step):
        return SCALAR
    if not layout.groups:
        return ADJACENT
    name = access.field or access.buffer
    group = next((group for group in layout.groups if name in group.names), None)
    if group and len(group.names) == 1:
        return ADJACENT
    return SCALAR if group and group.block else GATHERED  # in blocks, the step is no constant


def _is_adjacent(layout: Layout, step: tuple[int, ...]) -> bool:
    """Whether the step is one along the innermost axis. A twist must leave its own axis standing still."""
    steps = [*step]
    if twist := layout.twist:
        own, other = steps[twist.axis], steps[twist.by]
        if own + twist.sign * other if isinstance(twist, Skew) else own or other:
            return False
        steps[twist.axis] = 0
    innermost = len(steps) - 1 if layout.cell else layout.order[-1]
    return not layout.tile and abs(steps[innermost]) == sum(map(abs, steps)) == 1


def _free_loops(
    stream: np.ndarray, shapes: Mapping[str, tuple[int, ...]], reorders: bool
) -> Iterator[tuple[tuple[tuple[int, tuple[int, ...]], ...], np.ndarray]]:
    """The loops whose turns could run side by side: each place's array and step, and its visits."""
    arrays = stream >> ARRAY_SHIFT & ARRAYS - 1
    _, places, visits = np.unique(
        stream >> SITE_SHIFT << 7 | arrays << 1 | (stream & STORE > 0), False, True, True
    )
    indices = np.zeros((len(stream), max(map(len, shapes.values()), default=0)), np.int64)
    for number, (_, _, along) in enumerate(indices_by_array(stream, shapes)):
        indices[arrays == number, : len(along)] = np.column_stack(along)
    ranks = [*map(len, shapes.values())]
    for loop in _loops(places, visits):
        whens = [np.flatnonzero(places == place) for place in loop]
        found = [_usual_step(indices[when], when) for when in whens]
        if len(steps := [step for step in found if step]) < len(loop):
            continue
        stored = [step for step, when in zip(steps, whens) if stream[when[0]] & STORE]
        # A loop that stores nothing new in each turn is a sum, whose order must be free.
        is_sum = not stored or not all(map(any, stored))
        if (reorders or not is_sum) and not _carries(stream[np.isin(places, loop)], len(loop)):
            owners = [int(arrays[when[0]]) for when in whens]
            yield tuple((n, step[: ranks[n]]) for n, step in zip(owners, steps)), visits[loop]


def _loops(places: np.ndarray, visits: np.ndarray) -> list[list[int]]:
    """The places that follow each other, turn after turn."""
    loops = {place: [place] for place in np.flatnonzero(visits >= _LEAST_VISITS).tolist()}
    pairs, counts = np.unique(places[:-1] * len(visits) + places[1:], return_counts=True)
    for first, second, count in zip(*map(np.ndarray.tolist, (*divmod(pairs, len(visits)), counts))):
        if {first, second} <= loops.keys() and count > _FOLLOWS * max(visits[first], visits[second]):
            joined = sorted({*loops[first], *loops[second]})
            loops |= dict.fromkeys(joined, joined)
    return [loop for place, loop in loops.items() if place == loop[0]]


def _usual_step(indices: np.ndarray, when: np.ndarray) -> tuple[int, ...] | None:
    steps = np.diff(indices, axis=0)
    usual = np.median(steps, axis=0)
    is_regular = ((steps == usual).all(axis=1) & (np.diff(when) <= _LONGEST_BODY)).mean() > _REGULAR
    return tuple(map(int, usual)) if is_regular else None


def _carries(words: np.ndarray, body: int) -> bool:
    """Whether a turn usually loads what one of the last few stored."""
    elements, is_store = words & (1 << SITE_SHIFT) - 1 & ~STORE, words & STORE > 0
    stores = np.flatnonzero(is_store)
    order = np.argsort(elements, kind="stable")
    earlier, later = order[:-1], order[1:]
    is_again = (elements[earlier] == elements[later]) & is_store[earlier] & ~is_store[later]
    is_soon = later - earlier <= _TURNS_IN_A_VECTOR * body
    # The places of a turn have rising numbers, so a load from no later place is in a later turn.
    is_later_turn = (later - earlier >= body) | (words[later] >> SITE_SHIFT <= words[earlier] >> SITE_SHIFT)
    return bool((is_again & is_soon & is_later_turn).sum() > len(stores) / (2 * body))
