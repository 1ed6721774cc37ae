"""One program of numba kernels on this machine: its analysis, its traces and its trials."""

import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import (
    Analysis,
    Backend,
    CacheSizes,
    Handover,
    Inspector,
    Runner,
    Terms,
    Trial,
    Unusable,
)
from layoutevo.backends.memory import COPIES_TO_TIME
from layoutevo.backends.numba_cpu.deadline import compiling_until
from layoutevo.backends.numba_cpu.handover import handovers_of
from layoutevo.backends.numba_cpu.machine_code import facts_of, vector_loops_in
from layoutevo.backends.numba_cpu.packer import PACKER, Unpacker
from layoutevo.backends.numba_cpu.preparing import changed_globals
from layoutevo.backends.numba_cpu.probing.inspector import NumbaInspector
from layoutevo.backends.numba_cpu.probing.line_tables import line_tables
from layoutevo.backends.numba_cpu.running import KernelThread, outlasts, reseed
from layoutevo.backends.numba_cpu.survey import plain_text
from layoutevo.backends.numba_cpu.tracer import Tracer
from layoutevo.backends.numba_cpu.wrapping import clones_with_sites
from layoutevo.candidate import plan_key
from layoutevo.errors import KernelError, OutOfTime
from layoutevo.handover.edit import NoEdit
from layoutevo.layout import Plan
from layoutevo.machine import memory
from layoutevo.packed.clones import Clone, Clones, as_passed, full_arguments
from layoutevo.program import Place, Program, Step
from layoutevo.program.fingerprint import fingerprint
from layoutevo.program.obstacle import OUT_OF_TIME, Obstacle, ObstacleKind
from layoutevo.program.rewrite import RewriteKind, Rewrites
from layoutevo.rewriting.applying import Rewritten, rewritten, survey
from layoutevo.rewriting.interface import Survey
from layoutevo.trace.model import CpuTrace

T = TypeVar("T")
_BLAS_CALL = "numba_xx"  # how the names of numba's ways into BLAS and LAPACK begin
_COMPILING_PATIENCE = 600.0  # seconds; a slow compiler must not pass for a kernel that never ends


class NumbaTrial(Trial):
    def __init__(
        self, entry: Callable[[], Any], arguments: dict[str, Any], supervise: Callable[[Any], Any]
    ) -> None:
        self.entry, self.arguments, self._supervise = entry, arguments, supervise

    def call(self) -> float:
        self.returned = None
        reseed()
        start = time.perf_counter()
        self.returned = self.entry()
        return time.perf_counter() - start

    def supervised(self, work: Callable[[], T]) -> T:
        return self._supervise(work)


class NumbaRunner(Runner):
    def __init__(self, backend: Backend, program: Program, terms: Terms) -> None:
        super().__init__(backend, program, terms)
        self._wrappers: dict[Hashable, Callable[..., Any]] = {}
        self._clones: dict[Hashable, Clones] = {}
        self._libraries: dict[Hashable, Any] = {}  # by `code_key`
        self._ready: dict[Hashable, Trial] = {}
        self._thread = KernelThread()
        self._rewritten: dict[Rewrites, NumbaRunner] = {}
        self._written = Rewritten([step.kernel for step in program.steps])

    def survey(self, step: Step, kinds: Collection[RewriteKind]) -> Survey:
        def prepare(clones: Clones) -> Callable[[], Any]:
            arguments = copy_arguments(step.values())
            args = full_arguments(step.kernel, arguments)
            with compiling_until(self.deadline):
                entry = clones.compile(args).entry_point

            def call() -> Any:
                return entry(*args), *arguments.values()

            return partial(self.supervised_trial(step, call, arguments).supervised, call)

        try:
            return survey(step.kernel, step.values(), self._clones_for(step, {}), kinds, prepare)
        except OutOfTime:
            return survey(step.kernel, step.values(), self._clones_for(step, {}), kinds)

    def rewritten(self, rewrites: Rewrites) -> "NumbaRunner":
        if rewrites and rewrites not in self._rewritten:
            try:
                written = rewritten(self._written.kernels, rewrites)
            except NoEdit as error:
                raise Unusable(error.reason, ObstacleKind.SOURCE) from None
            steps = [replace(step, kernel=new) for step, new in zip(self.program.steps, written.kernels)]
            terms = Terms(self.limit, self.deadline)
            runner = type(self)(self.backend, replace(self.program, steps=tuple(steps)), terms)
            runner._thread, runner._written, self._rewritten[rewrites] = self._thread, written, runner
        return self._rewritten.get(rewrites, self)

    def _as_numba(self, step: Step) -> Step:
        """The step that is compiled and traced in its place."""
        return step

    def _is_parallel(self, step: Step) -> bool:
        return self._clones_for(step, {}).uses("parallel")

    def _clones_for(self, step: Step, layouts: Plan) -> Clones:
        """The layouts of allocation sites are part of the code. All other plans share one set of clones."""
        step = self._as_numba(step)
        sites = {place: layout.scheme for place, layout in layouts.items() if Place.of(place).is_site}
        key = step.kernel, frozenset(sites.items())
        if key not in self._clones:
            self._clones[key] = clones_with_sites(step.kernel, sites, nogil=True)
        return self._clones[key]

    @cached_property
    def _tracers(self) -> dict[str, Tracer]:
        start = time.monotonic()
        for step in () if self.only_counts else self.program.steps:
            self._compile_as_given(self._as_numba(step))
        self.deadline += time.monotonic() - start  # no answer is possible without this much
        return {
            step.name: Tracer(self._as_numba(step), step.buffers, self.deadline)
            for step in self.program.steps
        }

    def _compile_as_given(self, step: Step) -> Any:
        given = step.outline() if step.value_independent else step.values()
        values = {
            name: _with_memory(value) if step.value_independent else value for name, value in given.items()
        }
        try:
            with line_tables((clones := self._clones_for(step, {})).functions):
                compiled = clones.compile(full_arguments(step.kernel, values))
            self._libraries[self.code_key(step, {})] = compiled.library
        except Exception as error:
            raise KernelError(
                f"numba cannot compile {step.name} for these arguments. Make the plain call work first.\n"
                + plain_text(error)
            ) from error
        return compiled

    def inspector(self, step: Step) -> Inspector:
        return NumbaInspector(step, self._clones_for(step, {}), self._compile_as_given(step), self.limit)

    def _code(self, step: Step) -> str:
        clones = self._tracers[step.name].clones if self.only_counts else self._clones_for(step, {})
        return "".join(result.library.get_llvm_str() for result in clones.compiled())

    def analyse(self) -> Analysis:
        program = self.program
        for step in self.program.steps:
            program = program.with_allocations(step.name, self._tracers[step.name].allocated(self.limit))
        found = Analysis(program)
        for step in program.steps:
            tracer, names = self._tracers[step.name], step.arrays
            found.fixed.update({names[p]: why for p, why in tracer.selection.fixed.items() if p in names})
            found.unreached.update({Place.of(p).variable: (why, 0) for p, why in tracer.unreached.items()})
            ties = [frozenset(names[place] for place in tie if place in names) for tie in tracer.ties]
            found = replace(
                found, ties=(*found.ties, *sorted((tie for tie in ties if len(tie) > 1), key=sorted))
            )
            if _BLAS_CALL in self._code(step):
                found.untraced.update(
                    dict.fromkeys(names.values(), Obstacle("the kernel calls BLAS or LAPACK"))
                )
        return found

    def digests(self) -> dict[str, str]:
        return {step.name: fingerprint(step.kernel) for step in self.program.steps}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[CpuTrace]:
        program, traces = self.analysis.program, []
        for step in program.steps:
            sizes = cache_sizes([*step.buffers.values()])
            trace = self._tracers[step.name].record(step.arrays, *sizes, seconds / len(program.steps))
            traces.append(trace if self.only_counts else replace(trace, compiled=facts_of(self._code(step))))
        return traces

    def stream(self, step: Step, take: Callable[[np.ndarray], None]) -> int:
        return self._tracers[step.name].stream(take)

    def inputs(self, step: Step) -> dict[str, Any]:
        return step.values()

    def prepare(self, step: Step, plan: Plan) -> Trial:
        if ready := self._ready.pop((step.name, plan_key(plan)), None):
            return ready
        layouts = step.layouts(plan)
        schemes = {place: layout.scheme for place, layout in layouts.items()}
        arguments = copy_arguments(PACKER.copies(schemes, step.values()).arguments)
        return self._trial(step, layouts, arguments, self.code_key(step, plan))

    def as_called(self, step: Step, plan: Plan, packs: bool) -> Trial:
        layouts = {place: plan[name] for place, name in step.arrays.items() if name in plan}
        schemes, key = {place: one.scheme for place, one in layouts.items()}, (step.name, plan_key(layouts))
        is_new = key not in self._wrappers
        if is_new:
            self._wrappers[key] = self._callable(step, layouts)

        def trial() -> Trial:
            arguments = step.values() if packs else PACKER.pack(schemes, step.values())
            arguments = copy_arguments(arguments)
            args, kwargs = as_passed(step.kernel, self._passed(step, arguments))
            return self.supervised_trial(step, partial(self._wrappers[key], *args, **kwargs), arguments)

        if is_new and (layouts or isinstance(step.kernel, Clone)):  # the first call may compile
            parallel, limit = self._is_parallel(step), self.limit + _COMPILING_PATIENCE
            self._thread.run(step.name, lambda: trial().call(), limit, parallel=parallel)
        return trial()

    def _passed(self, step: Step, arguments: dict[str, Any]) -> dict[str, Any]:
        """A trial's arguments, as the user has them."""
        return arguments

    def _callable(self, step: Step, layouts: Plan) -> Callable[..., Any]:
        """A clone stands in wherever the call would compile the user's own kernel and write to its cache."""
        kernel, clones = step.kernel, self._clones_for(step, {})
        if not layouts:
            if isinstance(kernel, Clone):  # a rewritten one, which `wrap` would call
                return self.backend.wrap(clones.root, step.signature, {})
            kinds = tuple(map(clones.root.typeof_argument, full_arguments(kernel, step.values())))
            has_its_code = clones.root.declared or kinds in kernel.overloads
            return kernel if has_its_code and not changed_globals(kernel) else clones.root
        return self.backend.wrap(clones.root, step.signature, layouts)

    def supervised_trial(self, step: Step, entry: Callable[[], Any], arguments: dict[str, Any]) -> Trial:
        """`entry` makes the call on these arguments. It runs on the kernels' thread, within the limit."""
        parallel = self._is_parallel(step)
        return NumbaTrial(
            entry, arguments, lambda work: self._thread.run(step.name, work, self.limit, parallel=parallel)
        )

    def code_key(self, step: Step, plan: Plan) -> Hashable:
        """Extents, masks and padding travel with an array. An allocation site has them in the code."""
        forms = {
            place: layout.scheme
            if Place.of(place).is_site
            else (layout.scheme.bind(layout.shape).narrowest_scheme.formula(True).offset, layout.groups)
            for place, layout in step.layouts(plan).items()
        }
        return step.name, frozenset(forms.items())

    def compile_ahead(self, plan: Plan) -> threading.Thread:
        """The first call's trial is kept for its timing, since packing takes time too."""

        def compile_each() -> None:
            with suppress(Exception):  # timing the plan will meet the same error, and report it
                for step in reversed(self.program.steps):
                    self._ready.clear()
                    self._ready[step.name, plan_key(plan)] = self.prepare(step, plan)
                    self.note_compiled(step, plan)

        has_room = self.free_bytes() > COPIES_TO_TIME * self.program.nbytes
        thread = threading.Thread(
            target=compile_each if has_room else None, name="layoutevo-compiler", daemon=True
        )
        thread.start()
        return thread

    def outlasts(self, plan: Plan, seconds: float) -> bool:
        """The trial is kept for its timing, since the calls are made on another process's copy of it."""
        for step in (one for one in self.program.steps if not self._is_parallel(one)):
            trial, key = self.prepare(step, plan), (step.name, plan_key(plan))
            self._ready = {key: trial}
            if outlasts(trial.call, seconds / step.weight):
                self._ready.clear()
                return True
        return False

    def handovers(self, plan: Plan) -> Iterator[Handover]:
        def supervised(step: Step, work: Callable[[], Any]) -> Any:
            return self.supervised_trial(step, work, {}).supervised(work)

        return handovers_of(self.program, plan, supervised, self._written)

    def _trial(self, step: Step, layouts: Plan, arguments: dict[str, Any], key: Hashable = None) -> Trial:
        clones = self._clones_for(step, layouts)
        args, start = full_arguments(step.kernel, arguments), time.monotonic()
        try:
            with compiling_until(self.deadline):
                compiled = clones.compile(args)
        except OutOfTime:
            raise Unusable(OUT_OF_TIME.reason, OUT_OF_TIME.kind) from None
        except Exception as error:
            raise Unusable("numba cannot compile the kernel for it") from error
        finally:
            self.compiling += time.monotonic() - start
        entry, self._libraries[key] = compiled.entry_point, compiled.library
        # `wrap` hands back plain arrays, so unpacking what a kernel allocates and returns is part of its
        # time.
        allocates = any(Place.of(place).is_site for place in layouts)
        return self.supervised_trial(
            step, lambda: Unpacker().plain(entry(*args)) if allocates else entry(*args), arguments
        )

    def vector_loops(self, plan: Plan) -> int | None:
        """The loops of a parallel kernel are compiled apart from it."""
        steps = self.program.steps
        libraries = [self._libraries.get(self.code_key(step, plan)) for step in steps]
        if None in libraries or any(self._is_parallel(step) for step in steps):
            return None
        return sum(vector_loops_in(library.get_llvm_str()) for library in filter(None, libraries))

    def reordering(self, step: Step) -> str:
        return next((flag for flag in ("fastmath", "parallel") if self._clones_for(step, {}).uses(flag)), "")

    def free_bytes(self) -> int:
        return memory.free_bytes()


def _with_memory(value: Any) -> Any:
    """A tiny array that numba types as it would the array that an outline stands for."""
    is_outline = isinstance(value, np.ndarray) and not any(value.strides)
    return np.zeros((2,) * value.ndim, value.dtype) if is_outline else value
