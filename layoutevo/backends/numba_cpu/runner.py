"""One program of numba kernels on this machine: its analysis, its traces and its trials."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numba.core.errors import NumbaError

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import (
    Analysis,
    Backend,
    CacheSizes,
    Obstacle,
    Runner,
    Trial,
    Unusable,
)
from layoutevo.backends.memory import COPIES_TO_TIME
from layoutevo.backends.numba_cpu.deadline import compiling_until
from layoutevo.backends.numba_cpu.essence import essence
from layoutevo.backends.numba_cpu.machine_code import facts_of, vector_loops_in
from layoutevo.backends.numba_cpu.running import KernelThread, reseed
from layoutevo.backends.numba_cpu.survey import plain_text
from layoutevo.backends.numba_cpu.tape import Consumer
from layoutevo.backends.numba_cpu.tracer import Tracer
from layoutevo.backends.numba_cpu.wrapping import Packer, Round, twins_with_sites
from layoutevo.candidate import OUT_OF_TIME
from layoutevo.digests import digest
from layoutevo.errors import KernelError, OutOfTime
from layoutevo.layout import Plan
from layoutevo.machine import memory
from layoutevo.packed.clones import DEPENDS_ON_ORDER, Twins, full_arguments
from layoutevo.packed.containers import with_arrays
from layoutevo.packed.packing import packed_copy
from layoutevo.program import Program, Step
from layoutevo.trace.model import CpuTrace

T = TypeVar("T")
_BLAS_CALL = "numba_xx"  # how the names of numba's ways into BLAS and LAPACK begin


class NumbaTrial(Trial):
    def __init__(
        self, entry: Callable[[], Any], arguments: dict[str, Any], supervise: Callable[[Any], Any]
    ) -> None:
        self._entry, self.arguments, self._supervise = entry, arguments, supervise

    def call(self) -> float:
        self.returned = None
        reseed()
        start = time.perf_counter()
        self.returned = self._entry()
        return time.perf_counter() - start

    def supervised(self, work: Callable[[], T]) -> T:
        return self._supervise(work)


class NumbaRunner(Runner):
    def __init__(self, backend: Backend, program: Program, limit: float) -> None:
        super().__init__(backend, program, limit)
        self._twins: dict[Hashable, Twins] = {}
        self._libraries: dict[Hashable, Any] = {}  # by `code_key`
        self._thread = KernelThread()

    def _twins_for(self, step: Step, layouts: Plan) -> Twins:
        """The layouts of allocation sites are part of the code. All other plans share one set of twins."""
        sites = {place: layout.scheme for place, layout in layouts.items() if ":" in place}
        key = step.kernel, frozenset(sites.items())
        if key not in self._twins:
            self._twins[key] = twins_with_sites(step.kernel, sites, nogil=True)
        return self._twins[key]

    @cached_property
    def _tracers(self) -> dict[str, Tracer]:
        start = time.monotonic()
        for step in () if self.only_counts else self.program.steps:
            self._compile_as_given(step)
        self.deadline += time.monotonic() - start  # no answer is possible without this much
        return {
            step.name: Tracer(step, self.program.buffers_of(step), self.deadline)
            for step in self.program.steps
        }

    def _compile_as_given(self, step: Step) -> None:
        given = step.outline() if step.value_independent else step.values()
        values = {
            name: _with_memory(value) if step.value_independent else value for name, value in given.items()
        }
        try:
            compiled = self._twins_for(step, {}).compile(full_arguments(step.kernel, values))
            self._libraries[self.code_key(step, {})] = compiled.library
        except Exception as error:
            raise KernelError(
                f"numba cannot compile {step.name} for these arguments. Make the plain call work first.\n"
                + plain_text(error)
            ) from error

    def _code(self, step: Step) -> str:
        twins = self._tracers[step.name].twins if self.only_counts else self._twins_for(step, {})
        return "".join(result.library.get_llvm_str() for result in twins.compiled())

    def analyse(self) -> Analysis:
        program = self.program
        for step in self.program.steps:
            program = program.with_allocations(step.name, self._tracers[step.name].allocated(self.limit))
        found = Analysis(program)
        for step in program.steps:
            tracer, names = self._tracers[step.name], step.arrays
            found.fixed.update({names[p]: why for p, why in tracer.selection.fixed.items() if p in names})
            found.unreached.update({p.rpartition(":")[2]: (why, 0) for p, why in tracer.unreached.items()})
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
        return {s.name: digest(map(essence, self._twins_for(s, {}).functions)) for s in self.program.steps}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[CpuTrace]:
        program, traces = self.analysis.program, []
        for step in program.steps:
            sizes = cache_sizes([*program.buffers_of(step).values()])
            trace = self._tracers[step.name].record(step.arrays, *sizes, seconds / len(program.steps))
            traces.append(trace if self.only_counts else replace(trace, compiled=facts_of(self._code(step))))
        return traces

    def stream(self, step: Step, take: Callable[[np.ndarray], None]) -> int:
        return self._tracers[step.name].stream(Consumer(lambda at: at, lambda at, words: take(words)))

    def inputs(self, step: Step) -> dict[str, Any]:
        return step.values()

    def prepare(self, step: Step, plan: Plan) -> Trial:
        layouts = step.layouts(plan)
        schemes = {place: layout.scheme for place, layout in layouts.items()}
        arguments = copy_arguments(Packer(schemes, step.values()).arguments)
        return self._trial(step, layouts, arguments, self.code_key(step, plan))

    def code_key(self, step: Step, plan: Plan) -> Hashable:
        """Extents, masks and padding travel with an array. An allocation site has them in the code."""
        forms = {
            place: layout.scheme if ":" in place else (layout.scheme.formula(True).offset, layout.groups)
            for place, layout in step.layouts(plan).items()
        }
        return step.name, frozenset(forms.items())

    @contextmanager
    def compiling_ahead(self, plans: Sequence[Plan]) -> Iterator[None]:
        done = threading.Event()

        def compile_each() -> None:
            for plan, step in ((plan, step) for plan in plans for step in self.program.steps):
                is_wanted = not done.is_set() and self.code_key(step, plan) not in self._compiled
                if is_wanted and self.free_bytes() > COPIES_TO_TIME * self.program.nbytes:
                    with suppress(Exception):  # timing the plan will meet the same error, and report it
                        self.prepare(step, plan)
                        self.note_compiled(step, plan)

        thread = threading.Thread(target=compile_each, name="layoutevo-compiler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()  # Ctrl-C does not wait for it

    def prepare_plain(self, step: Step, plan: Plan) -> Trial:
        """A strided plan as the printed NumPy code gives it: in plain arrays, which no type protects."""
        layouts = step.layouts(plan)
        if risky := sorted(self._twins_for(step, {}).names & DEPENDS_ON_ORDER):
            raise Unusable(
                f"not safe: the kernel uses {risky[0]}, whose meaning can depend on an array's order"
            )

        def rearranged(place: str, array: Any) -> Any:
            return np.asarray(packed_copy(layouts[place].scheme, array)) if place in layouts else array

        try:
            values = {name: with_arrays(value, name, rearranged, []) for name, value in step.values().items()}
        except (AssertionError, NumbaError) as error:  # numba has no other word for a cast between orders
            raise Unusable("not possible: a jitclass or a typed container declares another order") from error
        return self._trial(step, layouts, copy_arguments(values, keep=layouts))

    def _trial(self, step: Step, layouts: Plan, arguments: dict[str, Any], key: Hashable = None) -> Trial:
        twins = self._twins_for(step, layouts)
        args, start = full_arguments(step.kernel, arguments), time.monotonic()
        try:
            with compiling_until(self.deadline):
                compiled = twins.compile(args)
        except OutOfTime:
            raise Unusable(OUT_OF_TIME) from None
        except Exception as error:
            raise Unusable("not timed: numba cannot compile the kernel for it") from error
        finally:
            self.compiling += time.monotonic() - start
        entry, self._libraries[key] = compiled.entry_point, compiled.library
        # `wrap` hands back plain arrays, so unpacking what a kernel allocates and returns is part of its
        # time.
        allocates = any(":" in place for place in layouts)
        return NumbaTrial(
            lambda: Round({}, {}).plain(entry(*args)) if allocates else entry(*args),
            arguments,
            lambda work: self._thread.run(step.name, work, self.limit, parallel=twins.uses("parallel")),
        )

    def vector_loops(self, plan: Plan) -> int | None:
        """The loops of a parallel kernel are compiled apart from it."""
        steps = self.program.steps
        libraries = [self._libraries.get(self.code_key(step, plan)) for step in steps]
        if None in libraries or any(self._twins_for(step, {}).uses("parallel") for step in steps):
            return None
        return sum(vector_loops_in(library.get_llvm_str()) for library in filter(None, libraries))

    def reordering(self, step: Step) -> str:
        return next((flag for flag in ("fastmath", "parallel") if self._twins_for(step, {}).uses(flag)), "")

    def free_bytes(self) -> int:
        return memory.free_bytes()


def _with_memory(value: Any) -> Any:
    """A tiny array that numba types as it would the array that an outline stands for."""
    is_outline = isinstance(value, np.ndarray) and not any(value.strides)
    return np.zeros((2,) * value.ndim, value.dtype) if is_outline else value
