"""Bank conflicts in a GPU's shared memory, and the layouts that cure them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.interface import Analysis
from layoutevo.layout import Layout, Plan, index_bits
from layoutevo.layout.twists import Swizzle
from layoutevo.machine.spec import BANK_BYTES, BANKS
from layoutevo.program import Buffer
from layoutevo.trace.model import GpuTrace
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, places_of, shifts

_PADDINGS = (1, 2, 3, 4, 5, 6, 8, 16)
_WORTH_A_CURE = 0.9  # of the passes as given


class Passes(NamedTuple):
    """For each sampled request: its place, how many it stands for, its passes, and the fewest possible."""

    places: np.ndarray
    weights: np.ndarray
    taken: np.ndarray
    fewest: np.ndarray

    @property
    def total(self) -> float:
        return float(self.weights @ self.taken)


class Banks:
    """The requests of one call to its arrays in shared memory."""

    def __init__(self, trace: GpuTrace, buffers: Mapping[str, Buffer]) -> None:
        self._buffers, self._requests = buffers, {}
        parts = [sample.counted.reshape(-1, BANKS) for sample in trace.shared]
        words = np.concatenate([np.empty((0, BANKS), np.int64), *parts])
        weights = np.repeat([sample.scale for sample in trace.shared], [*map(len, parts)])
        arrays = np.where(words.max(axis=1) >= 0, words.max(axis=1) >> ARRAY_SHIFT & ARRAYS - 1, -1)
        for number, name in enumerate(trace.arrays):
            if (own := arrays == number).any():
                distinct, which = np.unique(words[own], axis=0, return_inverse=True)
                self._requests[name] = distinct, np.bincount(which.ravel(), weights[own])
        self.names = [*self._requests]

    def passes(self, name: str, plan: Plan) -> Passes:
        """A request takes one for each distinct word that it wants of its busiest bank."""
        (words, weights), buffer = self._requests[name], self._buffers[name]
        index = [words >> at & (1 << index_bits(n)) - 1 for n, at in zip(buffer.shape, shifts(buffer.shape))]
        first = plan.get(name, buffer.layout).geometry.offset(index) * buffer.itemsize // BANK_BYTES
        each = np.arange(max(buffer.itemsize // BANK_BYTES, 1))
        wanted = np.where(words[..., None] >= 0, first[..., None] + each, -1).reshape(len(words), -1)
        wanted.sort(axis=1)
        is_new = (np.diff(wanted, axis=1, prepend=-1) != 0) & (wanted >= 0)
        cells = (np.arange(len(words))[:, None] * BANKS + wanted % BANKS)[is_new]
        by_bank = np.bincount(cells, minlength=len(words) * BANKS).reshape(-1, BANKS)
        fewest = -(-is_new.sum(axis=1) // BANKS)
        return Passes(places_of(words.max(axis=1)), weights, by_bank.max(axis=1), fewest)


def bank_cures(simulators: Sequence[Any], analysis: Analysis, chosen: Collection[str]) -> list[Plan]:
    """The best padding of every array with conflicts, and the best swizzles, within the block's limit."""
    every = [
        (step.weight, getattr(one, "banks", None)) for step, one in zip(analysis.program.steps, simulators)
    ]
    calls = [(weight, banks) for weight, banks in every if banks]
    names = dict.fromkeys(name for _, banks in calls for name in banks.names if name not in analysis.fixed)

    def passes(name: str, plan: Plan) -> float:
        return sum(weight * banks.passes(name, plan).total for weight, banks in calls if name in banks.names)

    cures: list[Plan] = []
    for options in (_paddings, _swizzles):
        plan, room = {}, analysis.shared_room
        for name in sorted(
            (name for name in names if name in (chosen or names)), key=lambda n: -passes(n, {})
        ):
            buffer = analysis.program.buffers[name]
            extra = {one: one.size * buffer.itemsize - buffer.nbytes for one in options(buffer)}
            ranked = sorted(
                (passes(name, {name: one}), more, str(one), one)
                for one, more in extra.items()
                if more <= room
            )
            if ranked and ranked[0][0] < _WORTH_A_CURE * passes(name, {}):
                plan[name], room = ranked[0][-1], room - ranked[0][1]
        cures += [plan] * bool(plan)
    return cures


def _paddings(buffer: Buffer) -> Iterator[Layout]:
    for pad in _PADDINGS if len(buffer.shape) > 1 else ():
        yield replace(buffer.layout, pad=(0,) * (len(buffer.shape) - 1) + (pad,))


def _swizzles(buffer: Buffer) -> Iterator[Layout]:
    """Those that keep each element in its row, and so take no more memory."""
    last, columns = len(buffer.shape) - 1, buffer.shape[-1]
    for width in range(1, min(columns & -columns, BANKS).bit_length()) if last else ():
        yield replace(buffer.layout, twist=Swizzle(last, last - 1, 0, width))
