"""From the words of a trace to addresses.

An offset is a sum over the bits of the coordinates, so four table look-ups of 11 bits each map any
word under any layout, with no compilation. A twist, or blocks that straddle rows, break that rule. The words
of such an array are rewritten first: with twisted coordinates, or with the element's number in their place.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.layout import Layout, Plan, index_bits
from layoutevo.layout.groups import Group, Lane, Seat, group_starts, seats_of
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.program import Buffer
from layoutevo.program.buffer import members_of
from layoutevo.simulate import replay
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.trace.words import shifts

_REMEMBERED = 4096  # layouts of single arrays; a mutation leaves most of them as they were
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


class Outline(NamedTuple):
    """A placement without its tables: a row for each array, with the columns that `replay` names."""

    rows: np.ndarray
    footprints: np.ndarray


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


class Placer:
    """Places a trace's arrays as the allocator does or, with no `page`, as the paper does."""

    def __init__(self, names: Sequence[str], arrays: Mapping[str, Buffer], page: int | None) -> None:
        self._owners = [buffer_and_field(name, arrays) for name in names]
        self._arrays, self._page = arrays, page
        self._known: dict[tuple[str, str, Layout | None], tuple[_Spot, np.ndarray, float]] = {}
        self._seats: dict[tuple[str, tuple[Group, ...]], tuple[str, dict[str, Seat]]] = {}

    def __call__(self, plan: Plan) -> Placement:
        rows, footprints = self.outline(plan)
        tables, elements = np.zeros((2, len(rows) * replay.TABLE), np.int64)
        replay.fill_tables(rows, tables, elements)
        sizes, stretches, pages, storages = rows[:, replay.SIZE :].T.copy()
        rewrites = rows[:, : replay.REWRITE].copy()
        return Placement(tables, sizes, stretches, pages, storages, footprints, rewrites, elements)

    def outline(self, plan: Plan) -> Outline:
        if len(self._known) > _REMEMBERED:
            self._known = {}
        known = self._known
        keys = [(name, field, plan.get(name)) for name, field in self._owners]
        found = [known.get(key) or known.setdefault(key, self._describe(*key)) for key in keys]
        rows = np.array([row for _, row, _ in found], np.int64).reshape(-1, replay.OUTLINE)
        firsts: dict[str, int] = {}
        groups: dict[tuple[str, int], list[int]] = {}
        for n, (spot, _, _) in enumerate(found):
            rows[n, replay.STORAGE] = firsts.setdefault(spot.storage, n)
            groups.setdefault((spot.storage, spot.group), []).append(spot.size)
        rows[:, replay.START] += rows[:, replay.STORAGE] * (
            1 << replay.STORAGE_BITS if self._page else 2**32 - 1
        )
        footprints = [
            count * _bytes_fetched(spot, groups[spot.storage, spot.group]) for spot, _, count in found
        ]
        return Outline(rows, np.array(footprints))

    def _describe(self, name: str, field: str, packed: Layout | None) -> tuple[_Spot, np.ndarray, float]:
        """An array's spot, its row of an outline, and how many elements come from memory with it."""
        array, row = self._arrays[name], np.full(replay.OUTLINE, -1)
        spot, layout = self._spot(name, field, packed), packed or array.layout
        weights = [weight for axis in reversed(layout.weights) for weight in axis]
        row[: replay.REWRITE] = _twisting(layout)
        if not _is_additive(weights, spot.lane.block):
            row[replay.KIND] |= replay.NUMBERED
            row[replay.ELEMENT_WEIGHTS :][: len(weights)] = weights
            weights = [1 << bit for bit in range(index_bits(layout.size))]
        has_gaps = bool(array.strides) and not packed
        weights = _weights_of_view(array) if has_gaps else [*map(spot.lane.place, weights)]
        row[replay.BYTE_WEIGHTS :][: len(weights)] = weights
        start, stretch, page = spot.start, 0, replay.SMALL_PAGE_BITS
        if self._page:
            # Packed storage starts on a page. An array as given starts where it really does.
            start += 0 if packed else array.start
            page = self._page.bit_length() - 1 if spot.extent >= _HUGE_PAGES_FROM else page
            stretch = max(page, _RUN_BITS)
        row[replay.START : replay.STORAGE] = start, spot.size, stretch, page
        return spot, row, array.nbytes // array.itemsize * (spread_of(array) if has_gaps else 1)

    def _spot(self, name: str, field: str, packed: Layout | None) -> _Spot:
        array = self._arrays[name]
        if not (packed and (array.fields or packed.groups)):
            parts = [(one.offset, one.member.nbytes) for one in array.fields if one.name == field]
            start, size = parts[0] if parts else (0, array.itemsize)
            extent = (packed or array.layout).size * array.itemsize
            return _Spot(name, 0, start, Lane(array.itemsize, 0, (size,)), extent)
        if (name, packed.groups) not in self._seats:
            members = members_of(name, packed, self._arrays)
            self._seats[name, packed.groups] = members[0].name, seats_of(packed.groups, members)
        first, seats = self._seats[name, packed.groups]
        member, group, start, lane = seats[field or (first if array.fields else name)]
        starts = group_starts([*seats.values()], packed.size)
        in_bytes = Lane(lane.spacing * member.dtype.itemsize, lane.block, (member.nbytes,))
        return _Spot(name if array.fields else first, group, starts[group] + start, in_bytes, starts[-1])


def place(names: Sequence[str], arrays: Mapping[str, Buffer], plan: Plan, page: int | None) -> Placement:
    return Placer(names, arrays, page)(plan)


def spread_of(array: Buffer) -> float:
    """How many bytes come from memory for each of an array's own, as it is given."""
    return max(min(array.spacing, replay.LINE_BYTES) / array.itemsize, 1)


def _weights_of_view(array: Buffer) -> list[int]:
    """In bytes, for each bit of the coordinates."""
    axes = reversed([*zip(array.strides, array.shape)])
    return [stride << bit for stride, extent in axes for bit in range(index_bits(extent))]


def _bytes_fetched(spot: _Spot, used: Sequence[int]) -> float:
    """For each element. `used` has the sizes of its group's used members. Others in its lines come too."""
    unused = min(spot.lane.spacing - sum(used), len(used) * replay.LINE_BYTES >> spot.lane.block)
    return spot.size + unused / len(used)


def _is_additive(weights: Sequence[int], block: int) -> bool:
    """Whether no sum of these weights carries from one block of elements into the next."""
    return sum(weight % (1 << block) for weight in weights) < 1 << block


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
