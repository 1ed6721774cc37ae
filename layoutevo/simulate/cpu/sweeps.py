"""Tables that take a history's replay straight to the few elements that can lie in the sampled sets.

An address is a sum over the bits of a word. So a history's row whose step is a power of two, as along any
axis, meets the same offsets wherever it starts. Which of them reach a sampled line depends on that alone.
"""

import numpy as np

from layoutevo.compiling import cached_jit
from layoutevo.simulate.placement import Placement
from layoutevo.simulate.replay import SWEEP, addresses_of
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, COORDINATE_BITS

_SHORTEST_ROW, _FEWEST_ELEMENTS = 16, 1 << 17  # that repay a look-up, and a table


class Sweeps:
    """A sweep is an array and a step. `of_row` has each row's, or -1 where it must be walked."""

    def __init__(self, rows: np.ndarray) -> None:
        first, step, count, _ = rows.T
        size = abs(step)
        fits = (count >= _SHORTEST_ROW) & (size & size - 1 == 0) & (size <= (1 << COORDINATE_BITS) // SWEEP)
        keys, kind = np.unique(
            (step * ARRAYS + (first >> ARRAY_SHIFT & ARRAYS - 1))[fits], return_inverse=True
        )
        common = np.bincount(kind, count[fits]) >= _FEWEST_ELEMENTS
        self.of_row = np.full(len(rows), -1, np.int16)
        self.of_row[fits] = np.where(common, np.cumsum(common) - 1, -1)[kind]
        steps, arrays = np.divmod(keys[common, None], ARRAYS)
        self._shifts = np.log2(abs(steps[:, 0])).astype(np.int64)
        self._words = arrays << ARRAY_SHIFT | steps * np.arange(SWEEP) - np.minimum(steps, 0) * (SWEEP - 1)

    def tables(self, placement: Placement, line_bits: int, groups: int) -> tuple[np.ndarray, ...]:
        """For each sweep: its step's logarithm, its offsets in the order met, and `_following` of those."""
        offsets = addresses_of(self._words.ravel(), placement.tables).reshape(-1, SWEEP)
        return self._shifts, offsets, _following(offsets >> line_bits, groups)


@cached_jit(nogil=True)
def _following(lines: np.ndarray, groups: int) -> np.ndarray:
    """By sweep, group of the start, and place: the first place from there within a line of group 0."""
    sweeps, places = lines.shape
    following = np.empty((sweeps, groups, places + 1), np.int16)
    for sweep, group in np.ndindex(sweeps, groups):
        following[sweep, group, places] = found = places
        for at in range(places - 1, -1, -1):
            found = at if group + lines[sweep, at] + 1 & groups - 1 < 3 else found
            following[sweep, group, at] = found
    return following
