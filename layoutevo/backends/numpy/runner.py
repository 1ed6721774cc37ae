"""One program of NumPy code on this machine: plain functions, or the replay of a script's lines."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import (
    BRIEF_SECONDS,
    Analysis,
    CacheSizes,
    Handover,
    Runner,
    Trial,
    Unusable,
)
from layoutevo.backends.numba_cpu.running import KernelThread
from layoutevo.backends.numpy.replay import Replay, operations_of, trace_of
from layoutevo.backends.numpy.strides import as_keywords, laid_out, summary_for
from layoutevo.backends.numpy.tape import Tape, is_large
from layoutevo.backends.numpy.watching import watch_numpy
from layoutevo.backends.outputs import Outputs
from layoutevo.digests import digest
from layoutevo.errors import InputError
from layoutevo.handover.edit import Edit
from layoutevo.layout import Plan
from layoutevo.machine import memory
from layoutevo.packed.containers import leaves_of, with_leaves
from layoutevo.program import Step
from layoutevo.program.fingerprint import fingerprint
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.trace.operations import NumpyTrace, Way

T = TypeVar("T")
_MOST_PLAYS = 30


class FunctionTrial(Trial):
    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any], supervise: Any) -> None:
        self._function, self.arguments, self._supervise = function, arguments, supervise

    def call(self) -> float:
        self.returned, start = None, time.perf_counter()
        self.returned = self._function(self.arguments)
        return time.perf_counter() - start

    def supervised(self, work: Callable[[], T]) -> T:
        return self._supervise(work)


class _ReplayTrial(Trial):
    """Its time is that of the whole program's operations, with the `copying` that a patch would add.

    It shows no outputs: the flow of the script says what may change, and the whole run is checked.
    """

    def __init__(
        self, replay: Replay, arguments: dict[str, Any], copying: float, working: np.ndarray
    ) -> None:
        self._replay, self.arguments, self._copying, self._working = replay, arguments, copying, working

    def call(self) -> float:
        start, plays = time.perf_counter(), [self._replay.play(self.arguments)]
        has_kernels = self._replay.on_gpu or any(
            one.contents for one in self._replay.entries
        )  # they may compile
        while len(plays) <= has_kernels or (
            len(plays) < _MOST_PLAYS and time.perf_counter() - start < BRIEF_SECONDS
        ):
            start = time.perf_counter() if len(plays) == has_kernels else start
            plays.append(self._replay.play(self.arguments))
        times = np.min(plays, axis=0)[self._working]
        if not np.isfinite(times).all():
            raise Unusable("an operation refuses the layout", ObstacleKind.USE)
        return self._copying + times @ np.array([one.count for one in self._replay.operations])[self._working]

    def back_to_back(self, written: Collection[str]) -> float:
        return self.call()

    def outputs(self) -> Outputs:
        return Outputs({})


class _Strides(Handover):
    """A function needs no edit. Its callers make their arrays with the plan's strides."""

    edit, usage, only_strides = Edit({}), (), True

    def __init__(self, runner: Runner, plan: Plan) -> None:
        self._runner, self._plan = runner, plan

    def trial(self, step: Step) -> Trial:
        return self._runner.prepare(step, self._plan)


class NumpyRunner(Runner):
    """Its trials call a function on plain arrays with other strides."""

    @cached_property
    def _thread(self) -> KernelThread:
        return KernelThread()

    @cached_property
    def _tapes(self) -> dict[str, Tape]:
        return {step.name: self._recorded(step) for step in self.program.steps}

    def _recorded(self, step: Step) -> Tape:
        tape, arguments = Tape(is_replayed=False), copy_arguments(step.values())
        for place, array in leaves_of(arguments):
            if place in step.arrays and is_large(array) and not tape.part_of(array):
                tape.name(array, place, None)
                tape.add_source(array)

        def watched() -> None:
            with watch_numpy(tape, lambda file: file == step.kernel.__code__.co_filename):
                as_keywords(step.kernel)(arguments)

        self._thread.run(step.name, watched, self.limit)
        if tape.sources and not tape.entries:
            raise InputError(
                f"{step.name} is not a numba kernel, and no work of NumPy on whole arrays was seen in it. "
                "Decorate the function with @numba.njit if it has loops over elements. "
                "If it has no source file, give it one."
            )
        return tape

    def _obstacles(self, may_round: bool) -> dict[str, Obstacle]:
        found = {}
        for step in self.program.steps:
            exact = [span for span, length in self._tapes[step.name].short_sums.items() if length < math.inf]
            for place, name in step.arrays.items():
                if obstacle := summary_for(step.kernel, step.values(), [place], exact).obstacle(may_round):
                    found[name] = obstacle
        return found

    def analyse(self) -> Analysis:
        return Analysis(self.program, self._obstacles(self.program.may_round))

    @property
    def keeps_sums(self) -> bool:
        return any(one.kind == ObstacleKind.ROUNDING for one in self._obstacles(False).values())

    def largest_difference(self, plan: Plan) -> float:
        pairs = [zip(self._results(step, {}), self._results(step, plan)) for step in self.program.steps]
        with np.errstate(all="ignore"):
            return max(
                (
                    float(
                        np.nan_to_num(abs(old - new), posinf=0).max()
                        / (abs(old[np.isfinite(old)]).max(initial=0) or 1)
                    )
                    for some in pairs
                    for old, new in some
                    if old.dtype.kind in "fc" and old.size and old.shape == new.shape
                ),
                default=0.0,
            )

    def _results(self, step: Step, plan: Plan) -> Iterable[np.ndarray]:
        trial = self.prepare(step, plan)
        trial.supervised(trial.call)
        return trial.outputs().values()

    def digests(self) -> dict[str, str]:
        return {step.name: fingerprint(step.kernel) for step in self.program.steps}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[NumpyTrace]:
        pairs = [(self._tapes[step.name], step.arrays) for step in self.program.steps]
        return [trace_of(tape, operations_of(tape, tape.entries), names) for tape, names in pairs]

    def inputs(self, step: Step) -> dict[str, Any]:
        return step.values()

    def _arguments(self, step: Step, layouts: Plan) -> dict[str, Any]:
        def copy(place: str, value: Any) -> Any:
            return laid_out(value, layouts[place]) if place in layouts else value

        return copy_arguments(with_leaves(step.values(), copy, []), keep=layouts)

    def _trial(self, step: Step, function: Any, arguments: dict[str, Any]) -> Trial:
        supervise = partial(self._thread.run, step.name, limit=self.limit)
        return FunctionTrial(as_keywords(step.kernel, function), arguments, supervise)

    def prepare(self, step: Step, plan: Plan) -> Trial:
        return self._trial(step, step.kernel, self._arguments(step, step.layouts(plan)))

    def as_called(self, step: Step, plan: Plan, packs: bool) -> Trial:
        if not (layouts := step.layouts(plan)):
            return self.prepare(step, {})
        wrapped = self.backend.wrap(step.kernel, step.signature, layouts)
        return self._trial(step, wrapped, self._arguments(step, {} if packs else layouts))

    def is_compiled(self, plan: Plan) -> bool:
        return True

    def handovers(self, plan: Plan) -> Iterable[Handover]:
        return [_Strides(self, plan)]

    def reordering(self, step: Step) -> str:
        return "sums that may go in another order" if self.program.may_round else ""

    def free_bytes(self) -> int:
        return memory.free_bytes()

    def packing_seconds(self, step: Step, layouts: Plan, written: Collection[str]) -> tuple[float, float]:
        seconds = self._clocked(partial(self._arguments, step, layouts))[0]
        return seconds, seconds * bool(written)


class ReplayRunner(NumpyRunner):
    """A script's patch is written and proved afterwards, so it has no hand-over of its own."""

    @cached_property
    def _replay(self) -> Replay:
        replay: Replay = self.program.steps[0].kernel
        return replay.rounding if replay.rounding and self.program.may_round else replay

    @cached_property
    def _working(self) -> np.ndarray:
        """Which operations can be done again."""
        return np.isfinite(self._replay.play(self._arguments(self.program.steps[0], {})))

    def analyse(self) -> Analysis:
        (step,), entries = self.program.steps, self._replay.entries
        passed = {
            self._replay.tape.stored[p.slot].buffer
            for one in entries
            if one.operation.way is Way.UNSEEN
            for p in one.operation.operands
        }
        untraced = dict.fromkeys(sorted(passed & step.arrays.keys()), Obstacle("a kernel uses it too"))
        return Analysis(self.program, self._replay.fixed, untraced=untraced)

    @property
    def keeps_sums(self) -> bool:
        return bool(self.program.steps[0].kernel.rounding)

    def _results(self, step: Step, plan: Plan) -> Iterable[np.ndarray]:
        self._replay.play(self._arguments(step, step.layouts(plan)), results := list[Any]())
        return results

    def digests(self) -> dict[str, str]:
        return {self.program.name: digest(one.line for one in self._replay.operations)}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[NumpyTrace]:
        return [trace_of(self._replay.tape, self._replay.operations, self.program.steps[0].arrays)]

    def prepare(self, step: Step, plan: Plan) -> Trial:
        arguments: Mapping[str, Any] = step.values()
        copies, copying = {}, 0.0
        for name, layout in step.layouts(plan).items():
            for _ in range(1 + self._replay.on_gpu):  # CuPy compiles its copy the first time
                seconds, copies[name] = self._clocked(partial(laid_out, arguments[name], layout))
            copying += seconds * self._replay.copies.get(name, 0)
        copies |= {name: one.copy(order="K") for name, one in arguments.items() if name not in copies}
        return _ReplayTrial(self._replay, copies, copying, self._working)

    def as_called(self, step: Step, plan: Plan, packs: bool) -> Trial:
        return self.prepare(step, plan)
