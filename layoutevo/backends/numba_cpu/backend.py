"""The back end for numba kernels on the CPU."""

import inspect
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numba.core.errors import NumbaError

from layoutevo.arrays.dispatch import Twins, full_arguments, prepare
from layoutevo.arrays.packing import is_packable
from layoutevo.backends.arguments import by_parameter, refuse_packed
from layoutevo.backends.interface import (
    Analysis,
    Backend,
    Binding,
    CacheSizes,
    Obstacle,
    Runner,
    Trial,
    Unusable,
)
from layoutevo.backends.memory import COPIES_TO_TIME, COPIES_TO_TRACE, require_memory
from layoutevo.backends.numba_cpu.calibrate import calibrate_cpu
from layoutevo.backends.numba_cpu.copies import arrays_in, copy_arguments, overlapping
from layoutevo.backends.numba_cpu.essence import essence
from layoutevo.backends.numba_cpu.recording import Consumer
from layoutevo.backends.numba_cpu.running import KernelThread, reseed
from layoutevo.backends.numba_cpu.tracer import Tracer
from layoutevo.digests import digest
from layoutevo.errors import InputError
from layoutevo.layout import Plan, Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.machine import Machine, memory
from layoutevo.machine.host import detect_cpu
from layoutevo.program import Buffer, Builtin, Call, Program, Signature, Step
from layoutevo.program.buffer import MALLOC_START
from layoutevo.trace.model import CpuTrace

T = TypeVar("T")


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
        self._twins = {step.name: Twins(step.kernel, nogil=True) for step in program.steps}
        self._thread = KernelThread()

    @cached_property
    def _tracers(self) -> dict[str, Tracer]:
        return {step.name: Tracer(step, self._twins[step.name]) for step in self.program.steps}

    def analyse(self) -> Analysis:
        traced = [(step, self._tracers[step.name]) for step in self.program.steps]
        needs_plain = "it is used in a way that needs a plain array, such as a slice or a whole-array call"
        return Analysis(
            self.program,
            strided={
                step.arrays[place]: Obstacle(needs_plain, line)
                for step, tracer in traced
                for place, line in tracer.strided.items()
            },
            ties=tuple(
                frozenset(step.arrays[place] for place in group)
                for step, tracer in traced
                for group in tracer.groups
            ),
            unreached={
                f"the array of {line}": (Obstacle("it is made in the kernel; allocate it outside", line), 0)
                for _, tracer in traced
                for line in tracer.allocations
            },
        )

    def digests(self) -> dict[str, str]:
        return {name: digest(map(essence, twins.functions)) for name, twins in self._twins.items()}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[CpuTrace]:
        steps = self.program.steps
        return [
            self._tracers[step.name].record(
                *cache_sizes([*self.program.buffers_of(step).values()]), seconds / len(steps)
            )
            for step in steps
        ]

    def stream(self, step: Step, take: Callable[[np.ndarray], None]) -> int:
        return self._tracers[step.name].stream(Consumer(lambda at: at, lambda at, words: take(words)))

    def inputs(self, step: Step) -> dict[str, Any]:
        return step.values()

    def prepare(self, step: Step, plan: Plan) -> Trial:
        given, layouts, twins = step.values(), step.layouts(plan), self._twins[step.name]
        others = {name: value for name, value in given.items() if name not in layouts}
        arguments = dict(zip(others, copy_arguments([*others.values()])))
        arguments |= {name: layout.pack(given[name]) for name, layout in layouts.items()}
        args, start = full_arguments(step.kernel, arguments), time.monotonic()
        try:
            entry = twins.compile(args).entry_point
        except (NumbaError, TypeError, NotImplementedError) as error:
            raise Unusable("not timed: numba cannot compile the kernel for it") from error
        self.compiling += time.monotonic() - start
        return NumbaTrial(
            lambda: entry(*args),
            arguments,
            lambda work: self._thread.run(step.name, work, self.limit, parallel=twins.uses("parallel")),
        )

    def reordering(self, step: Step) -> str:
        return next((flag for flag in ("fastmath", "parallel") if self._twins[step.name].uses(flag)), "")

    def free_bytes(self) -> int:
        return memory.free_bytes()


class NumbaBackend(Backend):
    name, device, kind = "numba_cpu", "cpu", "a numba kernel"
    export, fresh_start = ("python", "layouts.py"), MALLOC_START

    def accepts(self, kernel: Any) -> bool:
        return hasattr(kernel, "py_func") and getattr(kernel, "targetoptions", {}).get("nopython", False)

    def call_from(self, kernel: Any, given: Any) -> Call:
        """A dict holds the arguments by name, and may serve several kernels."""
        if not isinstance(given, dict):
            return super().call_from(kernel, given)
        names = inspect.signature(kernel.py_func).parameters
        return Call(kernel, (), {name: given[name] for name in names if name in given})

    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        return app.kernel

    def bind(self, call: Call) -> Binding:
        name, signature = call.kernel.__name__, inspect.signature(call.kernel.py_func)
        if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
            raise InputError(f"{name} takes *args, so its arrays have no names. Give each a parameter.")
        if not isinstance(call.args, tuple | list):
            raise InputError(f"The arguments of {name} must be a tuple. For a single one, write (A,).")
        try:
            values = dict(signature.bind(*call.args, **call.kwargs).arguments)
        except TypeError as error:
            raise InputError(f"The arguments do not suit {name}{signature}: {error}.") from None
        refuse_packed(values)
        return Binding(name, call.kernel, tuple(signature.parameters), values)

    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        # The place of a container's arrays holds a view of no elements first, so that it gets no layout.
        return {
            name: [value] if isinstance(value, np.ndarray) else [np.empty(0), *arrays_in(value)]
            for name, value in values.items()
        }

    def describe(self, array: Any) -> Buffer | None:
        tunable = 1 <= array.ndim <= MAX_RANK and array.size > 0 and is_packable(array.dtype)
        return Buffer.of(array, array.ctypes.data) if tunable else None

    def open(self, program: Program, timed: bool, limit: float, saved_trace: Path | None) -> Runner:
        if saved_trace is not None:
            raise InputError("--trace repeats a GPU search. A CPU kernel is traced anew, so leave it out.")
        needs_no_data = all(step.value_independent for step in program.steps)
        copies = COPIES_TO_TIME if timed else 0 if needs_no_data else COPIES_TO_TRACE
        require_memory(program, copies, memory.free_bytes(), "main")
        return NumbaRunner(self, program, limit)

    def pack(
        self, kernel: Any, signature: Signature, layouts: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        parameters = inspect.signature(kernel.py_func).parameters.values() if kernel else ()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        given = by_parameter(signature, args, kwargs, defaults)
        # Separate copies of arrays that share memory would change the answer.
        shared = overlapping([*given.values()])
        packed = tuple(
            layouts[name].pack(value) if name in layouts and n not in shared else value
            for n, (name, value) in enumerate(given.items())
        )
        if kernel and layouts:
            prepare(kernel, *packed)
        return packed

    def wrap(self, kernel: Any, signature: Signature, layouts: Plan) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(signature.parameters, args)) | kwargs
            plain = {name: one for name, one in layouts.items() if isinstance(given.get(name), np.ndarray)}
            packed = self.pack(kernel, signature, plain, args, kwargs)
            returned = kernel(*packed)
            for name, value in zip(signature.parameters, packed):
                if name in plain and given[name].flags.writeable:
                    given[name][...] = np.asarray(value)
            return returned

        return wrapped

    def detect_machine(self) -> Machine:
        return detect_cpu()

    def calibrate(self, detected: Machine) -> Machine:
        return calibrate_cpu(detected)


BACKEND = NumbaBackend()
