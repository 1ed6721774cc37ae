"""A program whose flat buffers have axes. Shaped copies are tuned, and timed against the user's kernels."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import Analysis, Backend, CacheSizes, Inspector, Terms, Trial
from layoutevo.backends.numba_cpu.flat_calls import Shaped, flattened
from layoutevo.backends.numba_cpu.runner import NumbaRunner
from layoutevo.errors import InputError, KernelError, brief
from layoutevo.handover.drafts import as_written
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import scope_of
from layoutevo.layout import Plan, Shape
from layoutevo.program import Program, Step
from layoutevo.program.axes import Axes, Stated
from layoutevo.program.fingerprint import Reach
from layoutevo.program.obstacle import Obstacle
from layoutevo.rewriting.flat.finding import find_axes
from layoutevo.rewriting.flat.loading import shaped_copies
from layoutevo.trace.model import CpuTrace

_SMALLEST_BYTES = 4096  # a smaller buffer stays in the first cache in any layout


def runner_for(backend: Backend, program: Program, terms: Terms) -> NumbaRunner:
    """It has axes for the flat buffers that can take some."""
    runner, start = NumbaRunner(backend, program, terms), time.monotonic()
    if terms.axes is None:
        return runner
    axes, obstacles = _axes_of(program, terms.axes)
    try:
        runner = ShapedRunner.of(runner, axes) if any(axes.values()) else runner
    except (NoEdit, KernelError) as error:
        why = Obstacle(
            getattr(error, "reason", "the kernel does not compile with them"), getattr(error, "line", "")
        )
        obstacles = dict.fromkeys(program.buffers, why) | obstacles
    for name in [name for name in terms.axes if len(runner.program.buffers[name].shape) == 1]:
        why = obstacles.get(name, Obstacle("it must be a contiguous argument that shares no memory"))
        raise InputError(f"{name} cannot be given axes: {why}.")
    runner.flat, runner.deadline = obstacles, runner.deadline + time.monotonic() - start
    stated = terms.axes
    runner.with_axes = lambda more: runner_for(
        backend, program, replace(terms, deadline=runner.deadline, axes={**stated, **more})
    )
    return runner


def _axes_of(program: Program, stated: Stated) -> tuple[dict[Any, Axes | None], dict[str, Obstacle]]:
    """By kernel, and what kept buffers flat. A buffer has the same number of axes in all its calls."""
    flat = [name for name, buffer in program.buffers.items() if len(buffer.shape) == 1]
    for name in stated.keys() - flat:
        raise InputError(f"{brief(name)} is no flat buffer. {program.name} has {', '.join(flat) or 'none'}.")
    wanted = {
        name
        for name, buffer in program.buffers.items()
        if buffer.dense and list(buffer.order) == sorted(buffer.order) and name not in program.aliases
        if buffer.nbytes >= _SMALLEST_BYTES or name in stated
    }
    obstacles: dict[str, Obstacle] = {}
    while True:
        axes, ranks = {}, defaultdict(set)
        for kernel in dict.fromkeys(step.kernel for step in program.steps):
            steps = [step for step in program.steps if step.kernel is kernel]
            axes[kernel] = found = _axes_in(steps, wanted, stated, obstacles)
            for place, name in [pair for step in steps for pair in step.arrays.items() if pair[1] in flat]:
                for tied in next((tie for tie in program.ties if name in tie), [name]):
                    ranks[tied].add(len(found.extents.get(place, ())) if found else 0)
        if not (unsettled := {name for name in wanted if len(ranks[name]) > 1}):
            return axes, obstacles
        obstacles = dict.fromkeys(unsettled, Obstacle("its calls do not show the same axes")) | obstacles
        wanted -= unsettled


def _axes_in(
    steps: list[Step], wanted: Collection[str], stated: Stated, obstacles: dict[str, Obstacle]
) -> Axes | None:
    """For the calls of one kernel. It adds to the `obstacles`."""
    first = steps[0]
    places = [place for place in first.parameters if all(one.arrays.get(place) in wanted for one in steps)]
    roots = {place: len(first.buffers[first.arrays[place]].shape) == 1 for place in places}
    words = {word for one in Reach(first.kernel).dispatchers for word in one.py_func.__code__.co_names}
    if not (any(roots.values()) or words & {"ravel", "reshape"}):
        return None
    texts = {place: stated[name] for step in steps for place, name in step.arrays.items() if name in stated}
    try:
        axes, refusals = find_axes(first.kernel, [step.outline() for step in steps], roots, texts)
    except NoEdit as error:
        axes, refusals = Axes(), dict.fromkeys(roots, error)
    obstacles |= {
        step.arrays[at]: Obstacle(why.reason, why.line) for step in steps for at, why in refusals.items()
    }
    return axes if axes.extents else None


class ShapedRunner(NumbaRunner):
    """Its calls and trials have their buffers with axes, whichever kernel runs on them."""

    _own: NumbaRunner | None = None
    """That of the user's kernels. The runner of rewritten copies has none."""

    @classmethod
    def of(cls, own: NumbaRunner, axes: dict[Any, Axes | None]) -> "ShapedRunner":
        copies = shaped_copies(axes)
        steps = tuple(_shaped(step, copies[step.kernel], axes[step.kernel]) for step in own.program.steps)
        terms = Terms(own.limit, own.deadline, own.only_counts)
        runner = cls(own.backend, replace(own.program, steps=steps), terms)
        runner._own, runner._thread = own, own._thread
        for step in steps:
            runner._compile_as_given(step)
        return runner

    def _as_given(self, step: Step) -> Step:
        assert self._own
        return next(one for one in self._own.program.steps if one.name == step.name)

    def analyse(self) -> Analysis:
        found = super().analyse()

        def placed(why: Obstacle) -> Obstacle:
            return replace(why, line=as_written(why.line))

        steps = [
            replace(
                step,
                buffers={name: replace(one, site=as_written(one.site)) for name, one in step.buffers.items()},
            )
            for step in found.program.steps
        ]
        return replace(
            found,
            program=replace(found.program, steps=tuple(steps)),
            fixed={name: placed(why) for name, why in found.fixed.items()},
            unreached={name: (placed(why), size) for name, (why, size) in found.unreached.items()},
        )

    def digests(self) -> dict[str, str]:
        return self._own.digests() if self._own else super().digests()

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[CpuTrace]:
        traces = super().traces(cache_sizes, seconds, folder)
        return [replace(one, lines=tuple(map(as_written, one.lines))) for one in traces]

    def inspector(self, step: Step) -> Inspector:
        return self._own.inspector(self._as_given(step)) if self._own else super().inspector(step)

    def prepare(self, step: Step, plan: Plan) -> Trial:
        if not self._own or step.layouts(plan):
            return super().prepare(step, plan)
        arguments = copy_arguments(step.values())
        own = self._own._trial(self._as_given(step), {}, self._passed(step, arguments))
        return self.supervised_trial(step, own.entry, arguments)  # type: ignore[attr-defined]

    def _passed(self, step: Step, arguments: dict[str, Any]) -> dict[str, Any]:
        return flattened(step.axes, arguments) if step.axes else arguments

    def _callable(self, step: Step, layouts: Plan) -> Callable[..., Any]:
        if self._own and not layouts:
            return self._own._callable(self._as_given(step), {})
        if not step.axes:
            return super()._callable(step, layouts)
        schemes = {place: layout.scheme for place, layout in layouts.items()}
        own = self._clones_for(replace(step, kernel=step.flat_kernel), {}).root
        return Shaped(own, schemes, (), step.axes, self._clones_for(step, {}).root)

    def supervised_trial(self, step: Step, entry: Callable[[], Any], arguments: dict[str, Any]) -> Trial:
        """A flat buffer that is returned is among the outputs anyway, and the copy returns nothing."""
        returns_one = step.axes and step.axes.returns and arguments
        return super().supervised_trial(
            step, (lambda: (entry(), None)[1]) if returns_one else entry, arguments
        )


def _shaped(step: Step, kernel: Any, axes: Axes | None) -> Step:
    if not axes:
        return replace(step, kernel=kernel)
    names = scope_of(step.kernel.py_func, with_defaults=True) | step.outline()
    shapes: dict[str, Shape] = axes.shapes(names)

    def viewed(values: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {name: one.reshape(shapes[name]) if name in shapes else one for name, one in values().items()}

    buffers = {
        step.arrays[place]: replace(
            step.buffers[step.arrays[place]], shape=shape, order=(*range(len(shape)),)
        )
        for place, shape in shapes.items()
    }
    return replace(
        step,
        kernel=kernel,
        values=partial(viewed, step.values),
        outline=partial(viewed, step.outline),
        buffers=step.buffers | buffers,
        axes=axes,
        flat_kernel=step.kernel,
    )
