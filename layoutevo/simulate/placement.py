"""From the words of a trace to addresses.

An offset is a sum over the bits of the coordinates, so four table look-ups of 11 bits each map any
word under any layout, with no compilation. A twist, or blocks that straddle rows, break that rule. The words
of such an array are rewritten first: with twisted coordinates, or with the element's number in their place.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.layout import Layout, Plan, index_bits
from layoutevo.layout.groups import Lane, group_starts, seats_of
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.program import Buffer
from layoutevo.program.buffer import members_of
from layoutevo.simulate import replay
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.trace.words import COORDINATE_BITS, shifts

TABLE_BITS = 11
_RUN_BITS = 15  # even small pages get their frames in runs
_HUGE_PAGES_FROM = 4 << 20


class Placement(NamedTuple):
    """For each array: its address tables and element size, and log2 of its contiguous stretches and pages.

    Each stretch goes to a pseudo-random place, as the operating system would put it. With 0,
    addresses are used as they are.

    `storages` has the first array that lies in the same allocation, and `footprints` the bytes that come
    from memory with the array. `rewrites` and the tables of `elements` are for `rewritten`.
    """

    tables: np.ndarray
    sizes: np.ndarray
    stretches: np.ndarray
    pages: np.ndarray
    storages: np.ndarray
    footprints: np.ndarray
    rewrites: np.ndarray
    elements: np.ndarray

    def rewritten(self, words: np.ndarray) -> np.ndarray:
        """The words for which `tables` hold."""
        if not self.rewrites[:, replay.KIND].any():
            return words
        words = words.copy()
        replay.rewrite_in_place(words.ravel(), self.rewrites, self.elements)
        return words

    def addresses(self, words: np.ndarray) -> np.ndarray:
        return replay.addresses_of(self.rewritten(words), self.tables)


class _Spot(NamedTuple):
    """Where an array of a trace lies: `start` bytes into a storage of `extent`, with a `lane` in bytes.

    The storage is named after the first buffer in it. Arrays of one storage and `group` share their lines.
    """

    storage: str
    group: int
    start: int
    lane: Lane
    extent: int

    @property
    def size(self) -> int:
        return self.lane.inner[0]


def place(names: Sequence[str], arrays: Mapping[str, Buffer], plan: Plan, page: int | None) -> Placement:
    """Place arrays as the allocator does or, with no `page`, as the paper does."""
    shape = (len(names), COORDINATE_BITS // TABLE_BITS, 1 << TABLE_BITS)
    tables, elements = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    pages, rewrites = np.full(len(names), replay.SMALL_PAGE_BITS), np.zeros((len(names), replay.REWRITE), int)
    owners = [buffer_and_field(name, arrays) for name in names]
    spots = [_spot(*owner, arrays, plan) for owner in owners]
    storages = [[other.storage for other in spots].index(spot.storage) for spot in spots]
    footprints = np.zeros(len(names))
    for n, ((name, _), spot) in enumerate(zip(owners, spots)):
        array = arrays[name]
        layout = plan.get(name, array.layout)
        weights = [weight for axis in reversed(layout.weights) for weight in axis]
        rewrites[n] = _twisting(layout)
        if not _is_additive(weights, spot.lane.block):
            rewrites[n, replay.KIND] |= replay.NUMBERED
            _fill(elements[n], weights)
            weights = [1 << bit for bit in range(index_bits(layout.size))]
        has_gaps = bool(array.strides) and name not in plan
        _fill(tables[n], _weights_of_view(array) if has_gaps else [*map(spot.lane.place, weights)])
        tables[n, 0] += spot.start
        if page is None:
            tables[n, 0] += storages[n] * (2**32 - 1)
        else:
            # Packed storage starts on a page. An array as given starts where it really does.
            tables[n, 0] += (storages[n] << replay.STORAGE_BITS) + (0 if name in plan else array.start)
            if spot.extent >= _HUGE_PAGES_FROM:
                pages[n] = page.bit_length() - 1
        footprints[n] = array.nbytes // array.itemsize * _bytes_fetched(spot, spots)
        footprints[n] *= spread_of(array) if has_gaps else 1
    sizes = np.array([spot.size for spot in spots], np.int64)
    stretches = np.maximum(pages, _RUN_BITS) * (page is not None)
    return Placement(
        tables.ravel(), sizes, stretches, pages, np.array(storages), footprints, rewrites, elements.ravel()
    )


def spread_of(array: Buffer) -> float:
    """How many bytes come from memory for each of an array's own, as it is given."""
    return max(min(array.spacing, replay.LINE_BYTES) / array.itemsize, 1)


def _weights_of_view(array: Buffer) -> list[int]:
    """In bytes, for each bit of the coordinates."""
    axes = reversed([*zip(array.strides, array.shape)])
    return [stride << bit for stride, extent in axes for bit in range(index_bits(extent))]


def _spot(name: str, field: str, arrays: Mapping[str, Buffer], plan: Plan) -> _Spot:
    array = arrays[name]
    layout, whole = plan.get(name, array.layout), array.itemsize
    if name in plan and (array.fields or layout.groups):
        members = members_of(name, layout, arrays)
        seats = seats_of(layout.groups, members)
        member, group, start, lane = seats[field or (members[0].name if array.fields else name)]
        starts = group_starts([*seats.values()], layout.size)
        in_bytes = Lane(lane.spacing * member.dtype.itemsize, lane.block, (member.nbytes,))
        return _Spot(
            name if array.fields else members[0].name, group, starts[group] + start, in_bytes, starts[-1]
        )
    parts = {one.name: (one.offset, one.member.nbytes) for one in array.fields}
    start, size = parts.get(field, (0, whole))
    return _Spot(name, 0, start, Lane(whole, 0, (size,)), layout.size * whole)


def _bytes_fetched(spot: _Spot, spots: Sequence[_Spot]) -> float:
    """For each element. The unused members of a group come along, as far as they share its lines."""
    used = [other.size for other in spots if (other.storage, other.group) == (spot.storage, spot.group)]
    unused = min(spot.lane.spacing - sum(used), len(used) * replay.LINE_BYTES >> spot.lane.block)
    return spot.size + unused / len(used)


def _is_additive(weights: Sequence[int], block: int) -> bool:
    """Whether no sum of these weights carries from one block of elements into the next."""
    return sum(weight % (1 << block) for weight in weights) < 1 << block


def _fill(tables: np.ndarray, weights: Sequence[int]) -> None:
    for part, table in enumerate(tables):
        # Entry n is the sum of the weights that the bits of n pick.
        for bit, weight in enumerate(weights[part * TABLE_BITS : (part + 1) * TABLE_BITS]):
            np.add(table[: 1 << bit], weight, out=table[1 << bit : 2 << bit])


def _twisting(layout: Layout) -> list[int]:
    """A row of `Placement.rewrites`."""
    twist, shape, at = layout.twist, layout.shape, shifts(layout.shape)
    if twist is None:
        return [0] * replay.REWRITE
    own, other = ((1 << index_bits(shape[axis])) - 1 for axis in (twist.axis, twist.by))
    if isinstance(twist, Swizzle):
        flipping = other & (1 << twist.width) - 1
        return [replay.SWIZZLED, at[twist.axis], own, at[twist.by], flipping, 1 << twist.shift, 0]
    assert isinstance(twist, Skew)
    return [replay.SKEWED, at[twist.axis], own, at[twist.by], other, twist.sign, shape[twist.axis]]
