"""Timing CUDA kernels."""

import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c import runtime
from layoutevo.backends.cuda_c.kernel import Compiled, elapsed
from layoutevo.backends.cuda_c.source import is_array, with_layouts
from layoutevo.layout import Plan
from layoutevo.program import Application, Step
from layoutevo.timing.bench import Bench


class GpuBench(Bench):
    def __init__(self, application: Application, limit: float) -> None:
        super().__init__(application)
        self._cp, self.limit = runtime.cupy(), limit
        self._inputs: dict[str, dict[str, Any]] = {}

    def inputs(self, step: Step) -> dict[str, Any]:
        if step.name not in self._inputs:
            self._inputs[step.name] = _each_array_once(
                step.values(), lambda a: self._cp.asarray(a, order="K")
            )
        return self._inputs[step.name]

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        given, layouts = self.inputs(step), step.layouts(plan)
        others = {name: value for name, value in given.items() if name not in layouts}
        copies = _each_array_once(others, lambda array: array.copy(order="K"))
        return copies | {name: layout.pack(given[name]) for name, layout in layouts.items()}

    def run(
        self, step: Step, arguments: dict[str, Any], timer: Callable[[Callable[[], tuple[float, Any]]], Any]
    ) -> Any:
        start = time.monotonic()
        compiled = Compiled(step.kernel, with_layouts(step.kernel, arguments))
        self.compiling += time.monotonic() - start
        launches = [compiled.bound(launch, arguments) for launch in step.kernel.launches]
        return timer(lambda: (elapsed(lambda: [launch() for launch in launches], self.limit), None))

    def reordering(self, step: Step) -> str:
        if any("fast" in option for option in step.kernel.options):
            return "fast math"
        return "atomics" if re.search(r"\batomic[A-Z]", step.kernel.code) else ""

    def free_bytes(self) -> int:
        return runtime.free_bytes()

    def wait(self) -> None:
        self._cp.cuda.get_current_stream().synchronize()


def _each_array_once(values: dict[str, Any], convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """An array that is passed twice stays one array."""
    distinct = {id(value): value for value in values.values() if is_array(value)}
    converted = {key: convert(value) for key, value in distinct.items()}
    return {name: converted.get(id(value), value) for name, value in values.items()}
