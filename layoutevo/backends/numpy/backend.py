"""The back end for plain Python functions, and for the NumPy lines of scripts."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from layoutevo.backends.arguments import by_parameter
from layoutevo.backends.interface import Binding, Layouts, Runner, Terms
from layoutevo.backends.memory import COPIES_TO_TIME, require_memory
from layoutevo.backends.numba_cpu.backend import NumbaBackend
from layoutevo.backends.numpy.replay import Replay
from layoutevo.backends.numpy.runner import NumpyRunner, ReplayRunner
from layoutevo.backends.numpy.strides import laid_out, packable, wrapped
from layoutevo.errors import InputError
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.machine import memory
from layoutevo.packed.containers import with_leaves
from layoutevo.program import Buffer, Call, Program, Signature


class NumpyBackend(NumbaBackend):
    """Its arrays and its machine are those of numba's kernels."""

    name, kind, only_strides = "numpy", "a Python function", True

    def accepts(self, kernel: Any) -> bool:
        return isinstance(kernel, FunctionType) or (isinstance(kernel, Replay) and not kernel.on_gpu)

    def bind(self, call: Call) -> Binding:
        if isinstance(replay := call.kernel, Replay):
            return Binding(replay.__name__, replay, (*call.kwargs,), {**call.kwargs})
        return super().bind(call)

    def describe(self, array: Any) -> Buffer | None:
        is_numeric = type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype.isnative
        is_tunable = is_numeric and 1 <= array.ndim <= MAX_RANK and array.size and array.flags.aligned
        return Buffer.of(array, array.ctypes.data) if is_tunable else None

    def open(self, program: Program, timed: bool, terms: Terms, saved_trace: Path | None) -> Runner:
        if saved_trace is not None:
            raise InputError("--trace repeats a GPU search. NumPy code is traced anew, so leave it out.")
        require_memory(program, COPIES_TO_TIME, memory.free_bytes(), "main")
        is_replay = isinstance(program.steps[0].kernel, Replay)
        return (ReplayRunner if is_replay else NumpyRunner)(self, program, terms)

    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Layouts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        parameters = inspect.signature(kernel).parameters.values() if kernel else ()
        given = by_parameter(
            signature, args, kwargs, {p.name: p.default for p in parameters if p.default is not p.empty}
        )
        places = packable(given, layouts)

        def copy(place: str, value: Any) -> Any:
            layout = layouts.get(place)
            return (
                laid_out(value, layout)
                if layout and place in places
                else np.copy(value)
                if place in layouts and not layout
                else value
            )

        return tuple(with_leaves(given, copy, []).values())

    def wrap(self, kernel: Any, signature: Signature, layouts: Mapping[str, Any]) -> Callable[..., Any]:
        return wrapped(kernel, layouts)


BACKEND = NumpyBackend()
