"""Timing a plan, and checking its output."""

import copy
import time
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from layoutevo.backends.interface import RETURNED, Runner, Trial, Unusable
from layoutevo.backends.outputs import Outputs, is_within, leaves
from layoutevo.candidate import NOT_TIMED, REJECTED, plan_key
from layoutevo.layout import Plan
from layoutevo.measure.check import BIT_FOR_BIT, WrongOutput
from layoutevo.measure.reference import Reference
from layoutevo.program import Step

# A call that is briefer than this is repeated, until so much time has gone or so many calls are made.
_ENOUGH_SECONDS, _MOST_CALLS = 0.03, 100
_SHORTEST_SECONDS = 1e-9  # times are divided, and a clock can give 0


class Bench:
    """Each timing starts from newly allocated copies of the inputs.

    That restores what the kernel overwrote, and lets the luck of physical placement show as noise.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.program = runner, runner.analysis.program
        self.is_plain = False
        self._references: dict[str, Reference] = {}
        self._written: dict[str, set[str]] = {}
        self._is_brief: dict[Hashable, bool] = {}  # for each call and layouts that passed the check

    def in_plain_arrays(self) -> "Bench":
        """A bench with the same reference outputs, which lays strided plans out as NumPy would."""
        plain = copy.copy(self)
        plain.is_plain, plain._is_brief = True, {}
        return plain

    @property
    def written(self) -> set[str]:
        """The buffers that the calls so far changed."""
        return {
            name
            for step in self.program.steps
            for place, name in step.arrays.items()
            if any(is_within(output, place) for output in self._written.get(step.name, ()))
        }

    def sample(self, plan: Plan, block: tuple[int, ...] = ()) -> tuple[float, ...]:
        """The seconds that each call takes. A plan's first sample also checks its output."""
        return tuple(self._sample(step, plan, block) for step in self.program.steps)

    @property
    def check(self) -> str:
        """The weakest comparison that any output needed."""
        descriptions = [reference.description for reference in self._references.values()]
        return next((text for text in descriptions if text != BIT_FOR_BIT), BIT_FOR_BIT)

    def packing_seconds(self, plan: Plan) -> tuple[float, float]:
        """The time to pack the plan's arrays, and to unpack those that a kernel writes. Each counts once."""
        slowest: dict[Hashable, np.ndarray] = {}
        for step in self.program.steps:
            for place, layout in step.layouts(plan).items():
                seconds = self.runner.packing_seconds(step, {place: layout}, self._written[step.name])
                key = step.arrays[place], layout.shape
                slowest[key] = np.maximum(slowest.get(key, 0), seconds)
        packing, unpacking = sum(slowest.values(), np.zeros(2))
        return float(packing), float(unpacking)

    def _prepare(self, block: tuple[int, ...], step: Step, plan: Plan) -> Trial:
        trial = (self.runner.prepare_plain if self.is_plain else self.runner.prepare)(step, plan)
        trial.use_block(block)
        return trial

    def _sample(self, step: Step, plan: Plan, block: tuple[int, ...]) -> float:
        layouts, buffers = step.layouts(plan), self.program.buffers_of(step)
        needed = sum((one.overhead + 1) * buffers[step.arrays[at]].nbytes for at, one in layouts.items())
        if needed > self.runner.free_bytes():
            raise Unusable(f"{NOT_TIMED}: it needs more memory than is free")
        key, prepare = (step.name, plan_key(layouts), block), partial(self._prepare, block)
        if key not in self._is_brief:
            seconds = self._checked_call(prepare, step, plan)
            self.runner.note_compiled(step, plan)
            self._is_brief[key] = seconds < _ENOUGH_SECONDS
            if not self._is_brief[key]:
                return seconds
        trial = prepare(step, plan)
        if self._is_brief[key]:
            return trial.supervised(partial(_repeated, trial, self._written[step.name]))
        return trial.supervised(trial.call)

    def _checked_call(self, prepare: Callable[[Step, Plan], Trial], step: Step, plan: Plan) -> float:
        seconds, outputs = _call_once(prepare, step, plan)
        if step.name not in self._references:
            assert not plan, "the arrays as given are timed first"
            self._expect(step, outputs)
            return seconds
        try:
            self._references[step.name].verify(outputs)
        except WrongOutput as error:
            raise Unusable(f"{REJECTED}: {error}") from None
        return seconds

    def _expect(self, step: Step, outputs: Outputs) -> None:
        runner, inputs = self.runner, Outputs(leaves(self.runner.inputs(step)))
        # The function must not refer to the bench: in a cycle, the copies would outlive the run.
        reference = Reference(
            inputs, outputs, runner.reordering(step), lambda: _call_once(runner.prepare, step, {})[1]
        )
        self._references[step.name] = reference
        self._written[step.name] = {name for name in reference.changed if not name.startswith(RETURNED)}


def _call_once(prepare: Callable[[Step, Plan], Trial], step: Step, plan: Plan) -> tuple[float, Outputs]:
    trial = prepare(step, plan)
    return max(trial.supervised(trial.call), _SHORTEST_SECONDS), trial.outputs()


def _repeated(trial: Trial, written: set[str]) -> float:
    """The median of several calls from restored inputs, after one that warms the caches up."""
    storages = trial.storages(written)
    if storages is None:
        return max(trial.call(), _SHORTEST_SECONDS)
    saved = [storage.copy(order="K") for storage in storages]
    start, times = time.perf_counter(), [trial.call()]
    while len(times) < 2 or (len(times) < _MOST_CALLS and time.perf_counter() - start < _ENOUGH_SECONDS):
        for storage, values in zip(storages, saved):
            storage[...] = values
        times.append(trial.call())
    return max(float(np.median(times[1:])), _SHORTEST_SECONDS)
