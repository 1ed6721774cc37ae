"""From the sites of a trace to the lines of the source, and how each access walks through its array."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from layoutevo.layout import index_bits
from layoutevo.program import Buffer
from layoutevo.simulate.explanation import Walk
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.simulate.placement import Placement
from layoutevo.trace.words import ARRAYS, PLACES, STORE, places_of, shifts

_USUAL = 0.55  # the share of its steps that an access must repeat; an inner loop of three turns has more
_FEW_STEPS = 24
_WORDS_OF_A_PLACE = 1 << 15


class Rows:
    """A row for each line and array that has accesses. `lines` has the `file:line` of each site.

    In each of the `stretches`, successive words of one place are successive turns of a loop, or lanes.
    """

    def __init__(
        self,
        arrays: Sequence[str],
        lines: Sequence[str],
        buffers: Mapping[str, Buffer],
        places: np.ndarray,
        stretches: Sequence[np.ndarray],
    ) -> None:
        self._arrays, self._buffers, self._stretches = arrays, buffers, stretches
        keys = {
            int(p): (lines[p // ARRAYS] if p // ARRAYS < len(lines) else "", int(p % ARRAYS)) for p in places
        }
        self._keys = sorted({*keys.values()}, key=lambda key: (_in_reading_order(key[0]), key[1]))
        self.of_place = np.full(PLACES, len(self._keys))
        """The row of each place. Those that never occur have one more."""
        self.of_place[[*keys]] = [*map(self._keys.index, keys.values())]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        """Each row's line, buffer and field."""
        return ((line, *buffer_and_field(self._arrays[array], self._buffers)) for line, array in self._keys)

    @property
    def arrays(self) -> np.ndarray:
        return np.array([array for _, array in self._keys], int)

    def totals(self, by_place: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_place, by_place, len(self) + 1)[:-1]

    def walks(self, row: int, placement: Placement, costs: np.ndarray) -> tuple[Walk, ...]:
        """The distinct ones, by the `costs` of their places."""
        places = sorted(np.flatnonzero(self.of_place == row), key=lambda place: -costs[place])
        found = [self._walk(int(place), placement) for place in places if place in self._visits]
        return tuple(
            {walk.stride: walk for walk in reversed(found)}[s] for s in dict.fromkeys(w.stride for w in found)
        )

    @cached_property
    def _visits(self) -> dict[int, list[np.ndarray]]:
        """Each place's words, by stretch. A store and a load at one place take turns, so only one counts."""
        visits: dict[int, list[np.ndarray]] = {}
        for words in self._stretches:
            words = words[np.argsort(places_of(words).astype(np.uint16), kind="stable")]
            for own in np.split(words, np.flatnonzero(np.diff(places_of(words))) + 1):
                if len(own := own[own & STORE == own[:1] & STORE][:_WORDS_OF_A_PLACE]) > 1:
                    visits.setdefault(int(places_of(own[0])), []).append(own)
        return visits

    def _walk(self, place: int, placement: Placement) -> Walk:
        shape = self._buffers[buffer_and_field(self._arrays[place % ARRAYS], self._buffers)[0]].shape
        before, after = (
            np.concatenate([own[part] for own in self._visits[place]]) for part in (np.s_[:-1], np.s_[1:])
        )
        moves = after - before
        usual, count = _commonest(moves)
        is_regular = _has_a_pattern(moves[moves != usual])
        if count < _USUAL * len(moves):
            return Walk(None, None, None, is_regular)
        masks = [(1 << index_bits(extent)) - 1 << at for extent, at in zip(shape, shifts(shape))]
        one = np.flatnonzero(moves == usual)[0]
        step = tuple(int((after[one] & m) - (before[one] & m)) >> at for m, at in zip(masks, shifts(shape)))

        def stride(starts: np.ndarray, ends: np.ndarray) -> int | None:
            if not len(starts) or _commonest(ends - starts)[1] < _USUAL * len(starts):
                return None
            return _commonest(placement.addresses(ends) - placement.addresses(starts))[0]

        # Where the inner loop starts again, the other indices show the step of the loop around it.
        inner, turns = sum(mask for mask, moved in zip(masks, step) if moved), moves != usual
        outer = stride(before[turns], after[turns] & ~inner | before[turns] & inner)
        return Walk(step, stride(before[~turns], after[~turns]), outer, is_regular)


def _has_a_pattern(jumps: np.ndarray) -> bool:
    """A few values make up most of them or, as in a triangle, of the changes from one to a later one."""

    def is_repetitive(values: np.ndarray) -> bool:
        counts = np.sort(np.unique(values, return_counts=True)[1])
        return bool(counts[-_FEW_STEPS:].sum() >= _USUAL * len(values))

    return is_repetitive(jumps) or any(is_repetitive(jumps[lag:] - jumps[:-lag]) for lag in range(1, 5))


def _commonest(values: np.ndarray) -> tuple[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), int(counts.max())


def _in_reading_order(line: str) -> tuple[str, int]:
    file, _, number = line.rpartition(":")
    return file, int(number or 0)
