"""Timing a plan, and checking its output."""

import copy
import resource
from collections.abc import Callable, Hashable
from functools import cached_property, partial

import numpy as np

from layoutevo.backends.interface import BRIEF_SECONDS, RETURNED, Handover, Runner, Trial, Unusable
from layoutevo.backends.outputs import Outputs, is_within, leaves
from layoutevo.candidate import plan_key
from layoutevo.errors import KernelError
from layoutevo.layout import Plan
from layoutevo.measure.check import BIT_FOR_BIT, WrongOutput
from layoutevo.measure.reference import Reference
from layoutevo.program import Step
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.program.rewrite import RewriteKind, Rewrites, kinds_of

_SHORTEST_SECONDS = 1e-9  # times are divided, and a clock can give 0
# A hypervisor may have to fetch the pages that a first call touches, which can take many times the call.
_COLD_SHARE, _LONGEST_COLD_CALL = 0.15, 2.0  # of a call's time in the operating system; seconds
Prepare = Callable[[Runner, Step, Plan], Trial]


class Bench:
    """Each timing starts from newly allocated copies of the inputs.

    That restores what the kernel overwrote, and lets the luck of physical placement show as noise.
    """

    def __init__(self, runner: Runner, checks_losers: bool = True) -> None:
        """A search need not check a slow plan that has lost. Its proof would, should it ever get so far."""
        self._checks_losers, self._fastest = checks_losers, dict[str, float]()
        self.runner, self.program = runner, runner.analysis.program
        self.handover: Handover | None = None
        self.rewrites: Rewrites = ()
        self._prepare: Prepare = lambda runner, step, plan: runner.prepare(step, plan)
        self._references: dict[str, Reference] = {}
        self._written: dict[str, set[str]] = {}
        self._is_repeated: dict[Hashable, bool] = {}  # for each call and layouts that passed the check

    @cached_property
    def as_called(self) -> "Bench":
        """A bench that calls from Python, as the user will: through `wrap`, on arrays that were packed."""
        return self._through(partial(_as_called, packs=False))

    def packing_each_call(self) -> "Bench":
        """A bench that passes plain arrays to `wrap`."""
        return self._through(partial(_as_called, packs=True))

    def edited(self, handover: Handover) -> "Bench":
        """A bench that runs the edited text, for the plan that it was written for."""
        bench = self._through(lambda runner, step, plan: handover.trial(step))
        bench.handover = handover
        return bench

    def _through(self, prepare: Prepare) -> "Bench":
        """It checks against the same reference outputs."""
        other = copy.copy(self)
        other._prepare, other._is_repeated, other._checks_losers = prepare, {}, True
        return other

    @property
    def written(self) -> set[str]:
        """The buffers that the calls so far changed."""
        return {
            name
            for step in self.program.steps
            for place, name in step.arrays.items()
            if any(is_within(output, place) for output in self._written.get(step.name, ()))
        }

    def sample(self, plan: Plan, rewrites: Rewrites = ()) -> tuple[float, ...]:
        """The seconds that each call takes. A plan's first sample also checks its output."""
        if not rewrites:
            return tuple(self._sample(step, plan) for step in self.program.steps)
        bench = copy.copy(self)
        bench.runner, bench.rewrites = self.runner.rewritten(rewrites), rewrites
        bench.program = bench.runner.program
        try:
            return bench.sample(plan)
        except KernelError as error:  # the kernel as written ran on these inputs
            raise Unusable("it failed where the kernel as written runs", ObstacleKind.WRONG_OUTPUT) from error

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

    def _sample(self, step: Step, plan: Plan) -> float:
        layouts, buffers = step.layouts(plan), step.buffers
        needed = sum((one.overhead + 1) * buffers[step.arrays[at]].nbytes for at, one in layouts.items())
        if needed > self.runner.free_bytes():
            raise Unusable("it needs more memory than is free", ObstacleKind.MEMORY)
        key = step.name, plan_key(layouts), self.rewrites
        prepare = partial(self._prepare, self.runner, step, plan)
        if key not in self._is_repeated:
            seconds, was_cold = self._checked_call(prepare, step, plan)
            self.runner.note_compiled(step, plan)
            # The system can take far longer to find its first huge pages, and reuse needs a call before it.
            is_placed = RewriteKind.PLACEMENT in kinds_of(self.rewrites)
            self._is_repeated[key] = seconds < BRIEF_SECONDS or is_placed or was_cold
            if not self._is_repeated[key]:
                return seconds
        trial = prepare()
        work = partial(trial.back_to_back, self._written[step.name]) if self._is_repeated[key] else trial.call
        return max(trial.supervised(work), _SHORTEST_SECONDS)

    def _checked_call(self, prepare: Callable[[], Trial], step: Step, plan: Plan) -> tuple[float, bool]:
        """Its seconds, and whether it may have met cold memory."""
        trial, before = prepare(), _system_seconds()
        seconds = _call(trial)
        was_cold = seconds < _LONGEST_COLD_CALL and _system_seconds() - before > _COLD_SHARE * seconds
        outputs = trial.outputs()
        del trial  # its copies are not needed while the reference is made
        self._fastest[step.name] = min(self._fastest.get(step.name, seconds), seconds)
        if step.name not in self._references:
            assert not plan, "the arrays as given are timed first"
            self._expect(step, outputs)
        elif self._checks_losers or was_cold or seconds <= max(self._fastest[step.name], BRIEF_SECONDS):
            try:
                self._references[step.name].verify(outputs)
            except WrongOutput as error:
                raise Unusable(str(error), ObstacleKind.WRONG_OUTPUT) from None
        return seconds, was_cold

    def _expect(self, step: Step, outputs: Outputs) -> None:
        runner, inputs = self.runner, Outputs(leaves(self.runner.inputs(step)))
        # The function must not refer to the bench: in a cycle, the copies would outlive the run.
        reference = Reference(
            inputs, outputs, runner.reordering(step), lambda: _outputs_of(runner.prepare(step, {}))
        )
        self._references[step.name] = reference
        self._written[step.name] = {name for name in reference.changed if not name.startswith(RETURNED)}


def _as_called(runner: Runner, step: Step, plan: Plan, packs: bool) -> Trial:
    return runner.as_called(step, plan, packs)


def _call(trial: Trial) -> float:
    return max(trial.supervised(trial.call), _SHORTEST_SECONDS)


def _outputs_of(trial: Trial) -> Outputs:
    _call(trial)
    return trial.outputs()


def _system_seconds() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_stime
