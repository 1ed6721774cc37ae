"""What the traces show of a program's habits, from which the search takes its seeds."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from layoutevo.layout.twists import Skew
from layoutevo.program import Program
from layoutevo.search.forms import Partition
from layoutevo.simulate.fields import buffer_and_field
from layoutevo.simulate.gpu.arithmetic import some_threads
from layoutevo.trace.model import CpuTrace, GpuTrace
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, STORE, indices_by_array

Part = tuple[str, str]
"""A buffer and one of its fields, or no field."""
Members = Mapping[str, Sequence[Part]]

_WORDS = 2048  # of each stretch: enough to see a loop body many times
_WARPS = 32
_MOMENT = 256  # accesses within which two to the same index count as made together
_NEARLY_ALWAYS, _OFTEN = 0.75, 0.5
_DIAGONAL_SHARE = 0.2  # of a buffer's steps


@dataclass(frozen=True)
class Habits:
    """`meetings` counts how often two parts are accessed at one index, and so a part's accesses by itself.

    `gathers` counts the same, at indices that are no part of a walk through the array.
    `used` has every part that a kernel can touch, and `written` the buffers that were seen to change.
    `steps` counts each buffer's steps between accesses, and `diagonals` those that a skew straightens.
    """

    used: set[Part] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    meetings: Counter[tuple[Part, Part]] = field(default_factory=Counter)
    gathers: Counter[tuple[Part, Part]] = field(default_factory=Counter)
    steps: Counter[str] = field(default_factory=Counter)
    diagonals: Counter[tuple[str, Skew]] = field(default_factory=Counter)

    def skews(self, names: Sequence[str]) -> tuple[Skew, ...]:
        """For the diagonals that these buffers are often walked along, the commonest first."""
        common = [
            skew
            for (name, skew), count in self.diagonals.most_common()
            if name in names and count > _DIAGONAL_SHARE * self.steps[name]
        ]
        return tuple(dict.fromkeys(common))

    def clusters(self, members: Members) -> tuple[Partition, Partition, Partition]:
        """The members that are gathered together, that nearly always come together, and that often do.

        A walk loses nothing by reading its members from separate arrays, and a gather loses a line for each.
        """
        return (
            _joined(members, self.gathers, max, _NEARLY_ALWAYS),
            _joined(members, self.meetings, max, _NEARLY_ALWAYS),
            _joined(members, self.meetings, min, _OFTEN),
        )


def _joined(
    members: Members, meetings: Counter[tuple[Part, Part]], pick: Callable[[int, int], int], share: float
) -> Partition:
    """Joins two members that meet in this share of the accesses of the one that is picked."""

    def met(a: str, b: str) -> int:
        return sum(meetings[x, y] for x in members[a] for y in members[b])

    sets = {name: {name} for name in members}
    for a, b in combinations(members, 2):
        if met(a, b) > share * pick(met(a, a), met(b, b)):
            union = sets[a] | sets[b]
            sets |= dict.fromkeys(union, union)
    return tuple(dict.fromkeys(tuple(name for name in members if name in one) for one in sets.values()))


def habits_of(program: Program, traces: Sequence[CpuTrace | GpuTrace]) -> Habits:
    habits = Habits()
    for step, trace in zip(program.steps, traces):
        parts = [buffer_and_field(name, step.buffers) for name in trace.arrays]
        habits.used.update(parts)
        for words in _all_words(trace):
            stores = words[(words >= 0) & (words & STORE != 0)] >> ARRAY_SHIFT & ARRAYS - 1
            habits.written.update(parts[n][0] for n in np.flatnonzero(np.bincount(stores)))
        stretches = _in_program_order(trace)
        scattered = _off_any_walk(stretches, _all_words(trace) if isinstance(trace, GpuTrace) else stretches)
        for counter, counted in ((habits.meetings, stretches), (habits.gathers, scattered)):
            found = sum((_meetings(words, len(parts)) for words in counted), np.zeros((len(parts),) * 2))
            counter.update({(parts[a], parts[b]): int(found[a, b]) for a, b in np.argwhere(found)})
        shapes = {name: step.buffers[part[0]].shape for name, part in zip(trace.arrays, parts)}
        for words in _side_by_side(trace):
            for (name, _), (_, sites, indices) in zip(parts, indices_by_array(words, shapes)):
                _count_diagonals(habits, name, sites, indices)
    return habits


def _all_words(trace: CpuTrace | GpuTrace) -> list[np.ndarray]:
    if isinstance(trace, GpuTrace):
        return [sample.words for sample in trace.samples]
    windows = [window.measured for window in (*trace.windows, *trace.spares)]
    return [trace.probes, *windows, *(history.rows[:, 0] for history in trace.histories)]


def _in_program_order(trace: CpuTrace | GpuTrace) -> list[np.ndarray]:
    """Stretches of what one thread does."""
    if isinstance(trace, GpuTrace):
        return [thread for sample in trace.samples for thread in some_threads(sample)]
    return [window.measured[:_WORDS] for window in (*trace.windows, *trace.spares)]


def _side_by_side(trace: CpuTrace | GpuTrace) -> Iterator[np.ndarray]:
    """Stretches in which one site's accesses had best be neighbours. On a GPU, those of a warp's lanes."""
    if isinstance(trace, CpuTrace):
        yield from _in_program_order(trace)
        return
    for sample in trace.samples:
        warps = sample.words.reshape(-1, *sample.words.shape[2:])
        yield from (warp[warp >= 0][:_WORDS] for warp in warps[:: len(warps) // _WARPS + 1])


def _off_any_walk(stretches: list[np.ndarray], nearby: list[np.ndarray]) -> list[np.ndarray]:
    """The accesses at an index whose neighbours no `nearby` access has."""
    seen = np.unique(np.concatenate([[0], *(words.ravel() % STORE for words in nearby)]))

    def is_seen(index: np.ndarray) -> np.ndarray:
        return seen[np.searchsorted(seen, index) % len(seen)] == index

    return [words[~(is_seen(words % STORE - 1) | is_seen(words % STORE + 1))] for words in stretches]


def _meetings(words: np.ndarray, arrays: int) -> np.ndarray:
    """For each two arrays, the occasions on which both are accessed: an index, within a moment."""
    occasions, occasion = np.unique(
        np.arange(len(words)) // _MOMENT * STORE + words % STORE, return_inverse=True
    )
    present = np.zeros((len(occasions), arrays), np.int32)  # floats would wake the threads of BLAS
    present[occasion, words >> ARRAY_SHIFT & ARRAYS - 1] = 1
    return present.T @ present


def _count_diagonals(habits: Habits, name: str, sites: np.ndarray, indices: Sequence[np.ndarray]) -> None:
    """The rows of a skewed layout run along the axis that counts up, so that the walk goes forwards."""
    by_site = np.argsort(sites, kind="stable")
    steps = np.diff(np.array(indices)[:, by_site])[:, np.diff(sites[by_site]) == 0]
    habits.steps[name] += steps.shape[1]
    steps = steps[:, ((steps != 0).sum(axis=0) == 2) & (abs(steps).sum(axis=0) == 2)]
    for step, count in zip(*np.unique(steps.T, axis=0, return_counts=True)):
        axis, by = sorted(map(int, np.flatnonzero(step)), key=lambda one: step[one])
        habits.diagonals[name, Skew(axis, by, -int(step[axis] * step[by]))] += int(count)
