"""Which stretches of a run are kept.

Short windows tell what the near caches do. The last cache needs tens of millions of accesses to
fill, so those stretches are kept as histories, with each access site's constant steps run-length coded.
Many tiny probes tell how the accesses divide among the phases of the run.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from layoutevo.compiling import cached_jit
from layoutevo.trace.model import CpuTrace, History, Window
from layoutevo.trace.words import CHUNK, PLACES, SITE_SHIFT, SITES, places_of

WINDOWS, HISTORIES = 32, 24
_LONGEST_WHOLE_RUN = 1 << 24
_MEASURED = 1 << 18
_MOST_WARM_UP = 1 << 20
_MOST_FAR_ELEMENTS = 1 << 24
_ROWS_IN_ALL, _ROWS_IN_ONE = 4 << 20, 2 << 20
_LONGEST_ROW = 4096
_PROBES, _PROBE = 2048, 256  # their number and length. They find a phase of 5% to within a tenth of that.
_SPARES, _SPARE = 24, 1 << 15  # their number, and the length of each half: short, since the phase may be
_WELL_SEEN = 1 / 8  # a place in a window, as a share of the visits to the window's commonest
_GLANCE = 61  # one in so many words tells a window's places. Few loops have such a period.
_NEVER = 1 << 62
GOLDEN = 0.6180339887498949


def spread(total: int, count: int, length: int) -> list[int]:
    """Where to start `count` stretches: one near the middle of each equal part of the run.

    They are shifted by different amounts, so that they do not all meet a loop in the same phase.
    """
    part = total / max(count, 1)
    shifts = [((n + 1) * GOLDEN % 1 - 0.5) / 2 for n in range(count)]
    slack = max(part - length, 0)
    return [int(n * part + slack * (0.5 + shift)) for n, shift in enumerate(shifts)]


@dataclass
class _Stretch:
    """Keeps the words from `start` to `end`; those before `middle` are warm-up.

    A window has them in `words`. A history has the `rows` and the `lengths` of each chunk.
    """

    start: int
    middle: int
    end: int
    words: np.ndarray = field(init=False)
    rows: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    first_row: int = 0


class Sampler:
    """Collects a trace from a run of `total` accesses. `near` and `far` are cache sizes in elements."""

    def __init__(self, total: int, near: int, far: int) -> None:
        self._total = total
        self._warm = min(max(2 * near, _MEASURED), _MOST_WARM_UP)
        room = _LONGEST_WHOLE_RUN // (self._warm + _MEASURED)  # windows take no more memory than a whole run
        count = min(WINDOWS, -(-total // (_MEASURED // 8)), room)
        length = min(_MEASURED, total // max(count, 1))
        self._whole = np.empty(total, np.int64) if total <= _LONGEST_WHOLE_RUN else None
        self._windows = [
            self._window(max(at - self._warm, 0), at, at + length) for at in spread(total, count, length)
        ]
        self._taken = 0
        far = min(far, _MOST_FAR_ELEMENTS)
        count = min(HISTORIES, -(-total // far)) if far else 0
        self._histories = (
            [_Stretch(max(at - 3 * far, 0), at, min(at + far, total)) for at in spread(total, count, far)]
            if count
            else []
        )
        self._spares: list[_Stretch] = []
        self._seen = np.zeros(PLACES, bool)
        self._open = sorted(self._windows + self._histories, key=attrgetter("start"))
        count = min(_PROBES, -(-total // _PROBE))
        part = max(total / max(count, 1), _PROBE)
        self._starts = [int(n * part + (part - _PROBE) * (n * GOLDEN % 1)) for n in range(count)]
        self._probes: list[np.ndarray] = []
        self._rows = 0
        # Histories that overlap share their rows here. Only the pages that are written take up memory.
        self._encoded = np.empty((_ROWS_IN_ALL + _ROWS_IN_ONE + 2 * CHUNK if count else 0, 4), np.int64)

    def _window(self, start: int, middle: int, end: int) -> _Stretch:
        window = _Stretch(start, middle, end)
        window.words = np.empty(end - start, np.int64) if self._whole is None else self._whole[start:end]
        return window

    def _spare(self, at: int) -> _Stretch:
        """Unless the whole run is kept, the words before are gone, and the warm-up can only begin here."""
        if self._whole is None:
            return self._window(at, at + _SPARE, at + 2 * _SPARE)
        return self._window(max(at - self._warm, 0), at, at + min(_SPARE, -(-self._total // _SPARES)))

    def wants(self, position: int) -> tuple[int, int] | None:
        """The next position of interest, and how many words to take from there."""
        if self._whole is not None:
            return position, CHUNK
        self._open = [one for one in self._open if one.end > position]
        start = max(self._open[0].start, position) if self._open else _NEVER
        n = bisect_left(self._starts, position - _PROBE + 1)
        probe = max(self._starts[n], position) if n < len(self._starts) else _NEVER
        if probe + _PROBE <= start:
            return probe, _PROBE
        return None if start == probe == _NEVER else (min(start, probe), CHUNK)

    def _take_probes(self, position: int, words: np.ndarray) -> None:
        """A probe that meets places which no window has had is followed by a spare window."""
        starts = self._starts
        for start in starts[
            bisect_left(starts, position - _PROBE + 1) : bisect_left(starts, position + len(words))
        ]:
            self._probes.append(probe := words[max(start - position, 0) : start + _PROBE - position].copy())
            is_free = len(self._spares) < _SPARES and not (self._spares and self._spares[-1].end > start)
            if is_free and 2 * np.count_nonzero(self._seen[places_of(probe)]) < len(probe):
                self._spares.append(self._spare(max(start, position)))
                self._note_places(self._spares[-1], position, words)
                insort(self._open, self._spares[-1], key=attrgetter("start"))

    def _note_places(self, window: _Stretch, position: int, words: np.ndarray) -> None:
        if window.middle < position + len(words):
            measured = words[max(window.middle - position, 0) : window.end - position : _GLANCE]
            places, visits = np.unique(places_of(measured), return_counts=True)
            self._seen[places[visits >= _WELL_SEEN * visits.max(initial=0)]] = True

    def take(self, position: int, words: np.ndarray) -> None:
        self._taken = end = position + len(words)
        self._take_probes(position, words)
        if self._whole is not None:
            self._whole[position:end] = words[: max(self._total - position, 0)]
            self._total = self._total if len(words) == CHUNK else min(self._total, end)
        elif not self._open or end <= self._open[0].start:
            return
        for window in self._windows + self._spares:
            if window.start < end and window.end > position:
                self._note_places(window, position, words)
                if self._whole is None:
                    part = words[max(window.start - position, 0) : window.end - position]
                    window.words[max(position - window.start, 0) :][: len(part)] = part
        rows = None
        for n, history in enumerate(self._histories):
            if not (history.start < end and history.end > position):
                continue
            # Irregular accesses do not compress. Such a run gets fewer and shorter histories.
            if not history.rows and self._rows > _ROWS_IN_ALL * n / len(self._histories):
                history.end = 0
                continue
            if rows is None:
                free = self._encoded[self._rows :]
                rows = free[: _encode(words, free)]
                self._rows += len(rows)
            if not history.rows:
                history.first_row = self._rows - len(rows)
            history.rows.append(len(rows))
            history.lengths.append(len(words))
            if sum(history.rows) > _ROWS_IN_ONE:
                history.end = end
                history.middle = min(history.middle, end - (end - history.start) // 3)

    def trace(self, arrays: tuple[str, ...], lines: tuple[str, ...]) -> CpuTrace:
        whole = None if self._whole is None else self._whole[: self._total]
        histories = []
        for history in self._histories:
            if history.rows:
                warm = min((history.middle - history.start) // CHUNK, len(history.rows) - 1)
                rows = sum(history.rows[:warm])
                kept_rows = self._encoded[history.first_row :][: sum(history.rows)]
                histories.append(History(kept_rows, rows, sum(history.lengths[warm:])))
        windows, spares = map(self._filled, (self._windows, self._spares))
        probes = np.concatenate([np.zeros(0, np.int64), *self._probes])
        return CpuTrace(arrays, self._total, windows, spares, probes, tuple(histories), whole, lines=lines)

    def _filled(self, stretches: list[_Stretch]) -> tuple[Window, ...]:
        """A run may end sooner than the one that was counted."""
        windows = [
            Window(*np.split(one.words[: max(self._taken - one.start, 0)], [one.middle - one.start]))
            for one in stretches
        ]
        return tuple(window for window in windows if len(window.measured))


@cached_jit(nogil=True)
def _encode(words: np.ndarray, rows: np.ndarray) -> int:
    """Run-length code each site's words. Repeats of a run share one row, and those of one word need none."""
    # first, step, count and next word; then the first, step, count and repeat row of the last run written
    state = np.zeros((SITES, 8), np.int64)
    filled = 0
    for n in range(len(words) + SITES):
        word = words[n] if n < len(words) else -1
        site = word >> SITE_SHIFT if n < len(words) else n - len(words)
        count = state[site, 2]
        if count > 1 and word == state[site, 3] and count < _LONGEST_ROW:
            state[site, 2] = count + 1
            state[site, 3] = word + state[site, 1]
            continue
        first = state[site, 0]
        if count == 1 and word >= 0:
            state[site, 1], state[site, 2], state[site, 3] = word - first, 2, 2 * word - first
            continue
        if count:
            step = state[site, 1] if count > 1 else 0
            count = count if step else 1
            repeat = first == state[site, 4] and step == state[site, 5] and count == state[site, 6]
            if repeat and state[site, 7]:
                rows[state[site, 7], 3] += 1
            elif not repeat or count > 1:
                rows[filled, 0], rows[filled, 1], rows[filled, 2], rows[filled, 3] = first, step, count, 1
                state[site, 4], state[site, 5], state[site, 6] = first, step, count
                state[site, 7] = filled if repeat else 0
                filled += 1
        state[site, 0], state[site, 2] = word, 1
    return filled
