"""A program that calls ufuncs or stencils. Their loops are written out for the trace, and nothing else."""

import time
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from layoutevo.backends.interface import Analysis, Inspector, Trial
from layoutevo.backends.numba_cpu.looped_calls import on_views, plain_views
from layoutevo.backends.numba_cpu.looping import fixed_operands, traceable
from layoutevo.backends.numba_cpu.runner import NumbaRunner
from layoutevo.layout import Plan
from layoutevo.packed.clones import full_arguments
from layoutevo.program import Place, Step
from layoutevo.program.callables import Looped
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import RewriteKind
from layoutevo.rewriting.interface import Survey


class LoopedRunner(NumbaRunner):
    """Its other calls are run as ever."""

    @cached_property
    def _traceable(self) -> Mapping[str, Step]:
        return {
            step.name: traceable(step, partial(self._thread.run, step.name, limit=self.limit))
            for step in self.program.steps
            if isinstance(step.kernel, Looped)
        }

    def _as_numba(self, step: Step) -> Step:
        return self._traceable[step.name] if isinstance(step.kernel, Looped) else step

    def _is_parallel(self, step: Step) -> bool:
        return step.kernel.is_parallel if isinstance(step.kernel, Looped) else super()._is_parallel(step)

    def analyse(self) -> Analysis:
        found = super().analyse()
        beside = Obstacle("the program calls a ufunc or a stencil", kind=ObstacleKind.PLAIN)
        self.flat = dict.fromkeys(found.program.buffers, beside)
        for step in (one for one in found.program.steps if isinstance(one.kernel, Looped)):
            fixed = fixed_operands(step.kernel)
            plain = Obstacle(f"{step.kernel_name} takes only plain arrays", kind=ObstacleKind.PLAIN)
            for place, name in step.arrays.items():
                found.strided[name] = plain
                if Place.of(place).is_site or step.buffers[name].fields:
                    found.fixed[name] = replace(plain, traced=True)
                elif place in fixed:
                    found.fixed[name] = fixed[place]
        return found

    def inspector(self, step: Step) -> Inspector | None:  # type: ignore[override]
        """The loops that are written out run on one thread, so they cannot stand for a parallel ufunc."""
        is_parallel_ufunc = isinstance(step.kernel, Looped) and step.kernel.is_parallel
        return None if is_parallel_ufunc else super().inspector(self._as_numba(step))

    def survey(self, step: Step, kinds: Collection[RewriteKind]) -> Survey:
        return Survey() if isinstance(step.kernel, Looped) else super().survey(step, kinds)

    def code_key(self, step: Step, plan: Plan) -> Hashable:
        is_ufunc = isinstance(step.kernel, Looped) and not step.kernel.is_stencil
        return step.name if is_ufunc else super().code_key(step, plan)

    def vector_loops(self, plan: Plan) -> int | None:
        return None

    def _callable(self, step: Step, layouts: Plan) -> Callable[..., Any]:
        if not isinstance(step.kernel, Looped):
            return super()._callable(step, layouts)
        return self.backend.wrap(step.kernel, step.signature, layouts) if layouts else step.kernel

    def _trial(self, step: Step, layouts: Plan, arguments: dict[str, Any], key: Hashable = None) -> Trial:
        if not isinstance(kernel := step.kernel, Looped):
            return super()._trial(step, layouts, arguments, key)
        if kernel.is_stencil and (views := plain_views(arguments)):
            start = time.monotonic()
            kernel.compiled._compile_for_args(*full_arguments(kernel, views))
            self.compiling += time.monotonic() - start
        return self.supervised_trial(step, partial(on_views, kernel, arguments), arguments)
