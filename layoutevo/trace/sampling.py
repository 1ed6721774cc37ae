"""Which stretches of a run are kept.

Short windows tell what the near caches do. The last cache needs tens of millions of accesses to
fill, so those stretches are kept as histories, with each access site's constant steps run-length coded.
"""

from dataclasses import dataclass, field

import numpy as np

from layoutevo.compiling import cached_jit
from layoutevo.trace.model import CpuTrace, History, Window
from layoutevo.trace.words import CHUNK, SITE_SHIFT, SITES

WINDOWS, HISTORIES = 32, 24
_LONGEST_WHOLE_RUN = 1 << 24
_MEASURED = 1 << 18
_MOST_WARM_UP = 1 << 20
_MOST_FAR_ELEMENTS = 1 << 24
_ROWS_IN_ALL, _ROWS_IN_ONE = 4 << 20, 2 << 20
_LONGEST_ROW = 4096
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
    """Keeps the words from `start` to `end`; those before `middle` are warm-up."""

    start: int
    middle: int
    end: int
    parts: list[np.ndarray] = field(default_factory=list)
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
        self._windows = [
            _Stretch(max(at - self._warm, 0), at, at + length) for at in spread(total, count, length)
        ]
        self._whole = np.empty(total, np.int64) if total <= _LONGEST_WHOLE_RUN else None
        far = min(far, _MOST_FAR_ELEMENTS)
        count = min(HISTORIES, -(-total // far)) if far else 0
        self._histories = (
            [_Stretch(max(at - 3 * far, 0), at, min(at + far, total)) for at in spread(total, count, far)]
            if count
            else []
        )
        self._rows = 0
        # Histories that overlap share their rows here. Only the pages that are written take up memory.
        self._encoded = np.empty((_ROWS_IN_ALL + _ROWS_IN_ONE + 2 * CHUNK if count else 0, 4), np.int64)

    def wants(self, position: int) -> int | None:
        if self._whole is not None:
            return position
        return min(
            (max(s.start, position) for s in self._windows + self._histories if s.end > position),
            default=None,
        )

    def take(self, position: int, words: np.ndarray) -> None:
        end = position + len(words)
        if self._whole is not None:
            self._whole[position:end] = words[: max(self._total - position, 0)]
            self._total = self._total if len(words) == CHUNK else min(self._total, end)
        else:
            for window in self._windows:
                if window.start < end and window.end > position:
                    window.parts.append(words[max(window.start - position, 0) : window.end - position].copy())
        rows = None
        for n, history in enumerate(self._histories):
            if not (history.start < end and history.end > position):
                continue
            # Irregular accesses do not compress. Such a run gets fewer and shorter histories.
            if not history.parts and self._rows > _ROWS_IN_ALL * n / len(self._histories):
                history.end = 0
                continue
            if rows is None:
                free = self._encoded[self._rows :]
                rows = free[: _encode(words, free)]
                self._rows += len(rows)
            if not history.parts:
                history.first_row = self._rows - len(rows)
            history.parts.append(rows)
            history.lengths.append(len(words))
            if sum(map(len, history.parts)) > _ROWS_IN_ONE:
                history.end = end
                history.middle = min(history.middle, end - (end - history.start) // 3)

    def trace(self, arrays: tuple[str, ...], lines: tuple[str, ...]) -> CpuTrace:
        whole = None if self._whole is None else self._whole[: self._total]
        windows = []
        for window in self._windows:
            if whole is not None or window.parts:
                words = np.concatenate(window.parts) if whole is None else whole[window.start : window.end]
                window.parts = []
                windows.append(Window(*np.split(words, [window.middle - window.start])))
        histories = []
        for history in self._histories:
            if history.parts:
                warm = min((history.middle - history.start) // CHUNK, len(history.parts) - 1)
                rows = sum(map(len, history.parts[:warm]))
                kept_rows = self._encoded[history.first_row :][: sum(map(len, history.parts))]
                histories.append(History(kept_rows, rows, sum(history.lengths[warm:])))
        kept = tuple(window for window in windows if len(window.measured))
        return CpuTrace(arrays, self._total, kept, tuple(histories), whole, lines=lines)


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
