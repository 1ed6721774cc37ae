"""The back end for numba kernels on the CPU."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from numba.core.errors import NumbaError

from layoutevo.backends.arguments import by_parameter, refuse_packed
from layoutevo.backends.interface import Backend, Binding, Runner, Terms
from layoutevo.backends.memory import COPIES_TO_TIME, COPIES_TO_TRACE, require_memory
from layoutevo.backends.numba_cpu.calibrate import calibrate_cpu
from layoutevo.backends.numba_cpu.flat_calls import packed_flat, wrapped
from layoutevo.backends.numba_cpu.flat_runner import runner_for
from layoutevo.backends.numba_cpu.looped_runner import LoopedRunner
from layoutevo.backends.numba_cpu.packer import PACKER
from layoutevo.backends.numba_cpu.preparing import changed_globals, prepare_rewritten
from layoutevo.backends.numba_cpu.probing.advice import caching
from layoutevo.backends.wrapping import Schemes
from layoutevo.diagnosis import Advice
from layoutevo.errors import InputError
from layoutevo.handover.functions import scope_of
from layoutevo.layout import Layout, Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.machine import Machine, memory
from layoutevo.machine.host import detect_cpu
from layoutevo.packed.containers import memory_in
from layoutevo.packed.objects import is_sealed, sealed
from layoutevo.packed.storage import is_packable
from layoutevo.program import Buffer, Builtin, Call, Device, Program, Signature
from layoutevo.program.buffer import MALLOC_START
from layoutevo.program.callables import Looped, bound_like, kernel_of, owners_of
from layoutevo.program.parallel_ufuncs import is_parallel_ufunc
from layoutevo.program.rewrite import Rewrites

_RECOMPILED = "from a jitted function. numba compiles a stencil anew for each call from Python."


class NumbaBackend(Backend):
    name, kind = "numba_cpu", "a numba kernel"
    device: Device = "cpu"
    export, fresh_start = ("python", "layouts.py"), MALLOC_START

    def __init__(self, rewrites: Rewrites = ()) -> None:
        self._rewrites = rewrites

    def rewritten(self, rewrites: Rewrites) -> Backend:
        return type(self)(rewrites)

    def accepts(self, kernel: Any) -> bool:
        if is_parallel_ufunc(kernel):
            return True
        kernel = kernel_of(kernel)
        return hasattr(kernel, "py_func") and getattr(kernel, "targetoptions", {}).get("nopython", False)

    def name_of(self, kernel: Any) -> str:
        return kernel_of(kernel).__name__

    def call_from(self, kernel: Any, given: Any) -> Call:
        """A dict holds the arguments by name, and may serve several kernels."""
        if not isinstance(given, dict):
            return super().call_from(kernel, given)
        names = _signature(kernel_of(kernel)).parameters
        return Call(kernel, (), {name: given[name] for name in names if name in given})

    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        return app.kernel

    def bind(self, call: Call) -> Binding:
        kernel = kernel_of(call.kernel)
        name, signature = kernel.__name__, _signature(kernel)
        if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
            raise InputError(f"{name} takes *args, so its arrays have no names. Give each a parameter.")
        if not isinstance(call.args, tuple | list):
            raise InputError(f"The arguments of {name} must be a tuple. For a single one, write (A,).")
        if isinstance(kernel, Looped):
            values = _operands(kernel, call.args, call.kwargs)
            refuse_packed(values)
            count = max([*signature.parameters].index(one) for one in (*values, *kernel.inputs)) + 1
            return Binding(name, kernel, tuple(signature.parameters)[:count], values)
        try:
            values = dict(signature.bind(*owners_of(call.kernel), *call.args, **call.kwargs).arguments)
        except TypeError as error:
            raise InputError(f"The arguments do not suit {name}{signature}: {error}.") from None
        values = {parameter: sealed(value) for parameter, value in values.items()}
        refuse_packed(values)
        return Binding(name, kernel, tuple(signature.parameters), values)

    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        found = defaultdict(list)
        for name, value in values.items():
            for place, array in memory_in(value, name):
                found[place].append(array)
        return dict(found)

    def describe(self, array: Any) -> Buffer | None:
        tunable = 1 <= array.ndim <= MAX_RANK and array.size > 0 and is_packable(array.dtype)
        in_step = not any(stride % array.itemsize for stride in array.strides) if tunable else False
        return Buffer.of(array, array.ctypes.data) if in_step else None

    def open(self, program: Program, timed: bool, terms: Terms, saved_trace: Path | None) -> Runner:
        if saved_trace is not None:
            raise InputError("--trace repeats a GPU search. A CPU kernel is traced anew, so leave it out.")
        for step in () if terms.only_counts else program.steps:
            if lists := [name for name, value in step.outline().items() if is_sealed(value)]:
                raise InputError(
                    f"{lists[0]} is a long list of objects with arrays of their own, which no layout can "
                    "bring together. Pass one array of records: `layoutevo explain` measures what that gains."
                )
        needs_no_data = all(step.value_independent for step in program.steps)
        copies = COPIES_TO_TIME if timed else 0 if needs_no_data else COPIES_TO_TRACE
        require_memory(program, copies, memory.free_bytes(), "main")
        for step in program.steps if timed else ():
            if getattr(step.kernel, "is_stencil", False):
                warnings.warn(
                    f"{step.name} is timed as wrap and the patch call it: {_RECOMPILED}", stacklevel=1
                )
            if why := changed_globals(step.kernel):
                warnings.warn(f"{step.name} is tuned, but wrap will run it as it is: {why}", stacklevel=1)
        if any(isinstance(step.kernel, Looped) for step in program.steps):
            if terms.axes:
                raise InputError("A program with a ufunc or a stencil takes no axes. Reshape its buffers.")
            return LoopedRunner(self, program, terms)
        return runner_for(self, program, terms)

    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Mapping[str, Layout | None],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        if isinstance(kernel := kernel_of(kernel), Looped):
            args, kwargs = (), _operands(kernel, args, kwargs)
            signature = replace(signature, parameters=(*inspect.signature(kernel.py_func).parameters,))
        parameters = inspect.signature(kernel.py_func).parameters.values() if kernel else ()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        given = by_parameter(signature, args, kwargs, defaults)
        if kernel and any(layouts.values()) and (why := changed_globals(kernel)):
            warnings.warn(f"The copies for {signature.name} keep their layouts: {why}", stacklevel=1)
            layouts = dict.fromkeys(layouts)
        try:
            if signature.axes:
                scope = scope_of(kernel.py_func, with_defaults=True) if kernel else signature.axes.constants
                return tuple(packed_flat(signature.axes, _schemes(layouts), given, scope).values())
            packed = tuple(PACKER.pack(_schemes(layouts), given).values())
        except (ValueError, TypeError) as error:
            raise InputError(str(error)) from None
        if kernel and any(layouts.values()):
            with suppress(NumbaError) if self._rewrites else nullcontext():  # `wrap` has a way out
                prepare_rewritten(kernel, self._rewrites, packed, {})
        return packed

    def wrap(
        self, kernel: Any, signature: Signature, layouts: Mapping[str, Layout | None]
    ) -> Callable[..., Any]:
        if not self.accepts(kernel):
            raise InputError(f"{signature.name} was tuned as a numba kernel. Pass the @njit function itself.")
        return bound_like(
            kernel, wrapped(kernel_of(kernel), _schemes(layouts), self._rewrites, signature.axes)
        )

    def caching(self, kernels: Sequence[Any]) -> Iterable[tuple[Advice, float]]:
        return caching(kernels)

    def detect_machine(self) -> Machine:
        return detect_cpu()

    def calibrate(self, detected: Machine) -> Machine:
        return calibrate_cpu(detected)


def _signature(kernel: Any) -> inspect.Signature:
    return inspect.signature(getattr(kernel, "py_func", kernel))


def _operands(kernel: Looped, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    name = kernel.__name__
    if kernel.runs_python:
        raise InputError(f"{name} runs in object mode, which cannot be traced. Leave out forceobj=True.")
    known = ["out", *kernel.options]
    for keyword in sorted(kwargs.keys() - {*known, *kernel.inputs, *kernel.outputs}):
        raise InputError(f"{name} is not tuned with {keyword}=. Leave it out, or use {'=, '.join(known)}=.")
    if (values := kernel.bound(args, kwargs)) is None:
        raise InputError(
            f"The arguments do not suit {name}({kernel.parameters_text}). "
            "Pass each input, as a plain NumPy array or a number."
        )
    return values


def _schemes(layouts: Mapping[str, Layout | None]) -> Schemes:
    return {place: layout.scheme if layout else None for place, layout in layouts.items()}


BACKEND = NumbaBackend()
