"""Timing numba kernels."""

import time
from collections.abc import Callable
from typing import Any

import psutil
from numba.core.errors import NumbaError

from layoutevo.arrays.dispatch import Twins, full_arguments
from layoutevo.backends.numba_cpu.copies import copy_arguments
from layoutevo.backends.numba_cpu.running import KernelThread, reseed
from layoutevo.layout import Plan
from layoutevo.program import Application, Step
from layoutevo.timing.bench import Bench, Unusable


class CpuBench(Bench):
    """`limit` is how long one call may take, in seconds."""

    def __init__(self, application: Application, twins: dict[str, Twins], limit: float) -> None:
        super().__init__(application)
        self._twins, self.limit, self._thread = twins, limit, KernelThread()

    def inputs(self, step: Step) -> dict[str, Any]:
        return step.values()

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        given, layouts = step.values(), step.layouts(plan)
        others = {name: value for name, value in given.items() if name not in layouts}
        copies = dict(zip(others, copy_arguments([*others.values()])))
        return copies | {name: layout.pack(given[name]) for name, layout in layouts.items()}

    def run(
        self, step: Step, arguments: dict[str, Any], timer: Callable[[Callable[[], tuple[float, Any]]], Any]
    ) -> Any:
        twins, args = self._twins[step.name], full_arguments(step.kernel, arguments)
        start = time.monotonic()
        try:
            entry = twins.compile(args).entry_point
        except (NumbaError, TypeError, NotImplementedError) as error:
            raise Unusable("not timed: numba cannot compile the kernel for it") from error
        self.compiling += time.monotonic() - start

        def call() -> tuple[float, Any]:
            reseed()
            start = time.perf_counter()
            value = entry(*args)
            return time.perf_counter() - start, value

        return self._thread.run(step.name, lambda: timer(call), self.limit, parallel=twins.uses("parallel"))

    def reordering(self, step: Step) -> str:
        return next((flag for flag in ("fastmath", "parallel") if self._twins[step.name].uses(flag)), "")

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available
