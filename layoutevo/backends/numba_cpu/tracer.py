"""Tracing a numba kernel: which arrays can be recorded, and the runs that record them."""

import re
import time
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
from numba import types
from numba.core import ir

from layoutevo.arrays.dispatch import Twins, full_arguments
from layoutevo.backends.numba_cpu.copies import copy_arguments
from layoutevo.backends.numba_cpu.recording import Consumer, Recording, Tape
from layoutevo.backends.numba_cpu.running import KernelThread
from layoutevo.errors import KernelError, out_of_range
from layoutevo.program import Step
from layoutevo.trace.model import CpuTrace
from layoutevo.trace.sampling import Sampler

_MOST_ACCESSES_A_SECOND = 5e9
_ALLOCATORS = {"empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like", "copy"}


class Tracer:
    """Finds out on construction how the kernel uses its arrays.

    `groups` lists the parameters that can be recorded and interleaved; those in one group must share
    a layout. `strided` says, for each other array, where the kernel needs a plain `ndarray`.
    """

    def __init__(self, step: Step, plain: Twins) -> None:
        self._step, self._tape = step, Tape()
        self._twins = Twins(step.kernel, parallel=False, nogil=True, boundscheck=True)
        self._hollow = step.value_independent
        self._given = step.outline() if self._hollow else step.values()
        try:
            dense = {name: _like(v) if self._hollow else v for name, v in self._given.items()}
            plain.compile(full_arguments(step.kernel, dense))
        except Exception as error:
            raise KernelError(
                f"numba cannot compile {step.name} for these arguments. Make the plain call work first.\n"
                + _plain_text(error)
            ) from error
        self.vectorised = any(_is_vectorised(result) for result in plain.compiled())
        self.allocations = sorted({place for result in plain.compiled() for place in _allocations(result)})
        self.groups: list[tuple[str, ...]] = [(name,) for name in step.arrays]
        self.strided: dict[str, str] = {}
        if self._failure(self.groups) and self._hollow:
            self._hollow, self._given = False, step.values()
        if self._failure(self.groups):
            self._sort_out()

    def record(self, near: int, far: int, limit: float) -> CpuTrace:
        """Count the accesses, then run again to keep a sample. Cache sizes are in elements."""
        end = time.monotonic() + limit
        total = self._run(None, limit / 2)
        if total > limit * _MOST_ACCESSES_A_SECOND:
            raise KernelError(
                f"The kernel {self._step.name} makes {total:.1e} accesses: too slow for the budget. "
                "Use a smaller shape, or raise --budget."
            )
        sampler = Sampler(total, near, far)
        if total:
            self._run(Consumer(sampler.wants, sampler.take), max(end - time.monotonic(), limit / 2))
        return sampler.trace(self.arrays, self.vectorised)

    def stream(self, consumer: Consumer) -> int:
        """Hand a consumer every access, and return their number."""
        return self._run(consumer, float("inf"))

    @property
    def arrays(self) -> tuple[str, ...]:
        """The application's names for the arrays, by their number in a word."""
        return tuple(self._step.arrays.values())

    def _arguments(self, given: dict[str, Any], groups: list[tuple[str, ...]], counts: bool) -> list[Any]:
        numbers = {name: n for n, name in enumerate(self._step.arrays)}
        recorders = {
            name: Recording(given[name], numbers[name], numbers[group[0]], self._tape, self._hollow, counts)
            for group in groups
            for name in group
        }
        return full_arguments(self._step.kernel, given | recorders)

    def _failure(self, groups: list[tuple[str, ...]]) -> Exception | None:
        try:
            self._twins.compile(self._arguments(self._given, groups, False))
        except Exception as error:
            return error
        return None

    def _sort_out(self) -> None:
        """Admit the arrays one by one; then in sets, for kernels that swap arrays or choose among them."""
        self.groups = []
        for name in self._step.arrays:
            if error := self._failure([*self.groups, (name,)]):
                self.strided[name] = self._place(error)
            else:
                self.groups.append((name,))
        left = [*self.strided]
        for group in [*combinations(left, 2), *combinations(left, 3), tuple(left)]:
            alike = {(a.shape, a.dtype, a.strides) for a in map(self._given.__getitem__, group)}
            free = len(group) > 1 and len(alike) == 1 and self.strided.keys() >= set(group)
            if free and not self._failure([*self.groups, group]):
                self.groups.append(group)
                self.strided = {name: place for name, place in self.strided.items() if name not in group}

    def _place(self, error: Exception) -> str:
        """The innermost line of the user's code that an error of numba's points to."""
        ours = {function.py_func.__code__.co_filename for function in self._twins.functions}
        for path, line in re.findall(r" at (.+?) \((\d+)\)", _plain_text(error)):
            if path in ours:
                return f"{path}:{line}"
        code = self._step.kernel.py_func.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"

    def _run(self, consumer: Consumer | None, limit: float) -> int:
        real = {
            name: value
            for name, value in self._given.items()
            if not (self._hollow and name in self._step.arrays)
        }
        given = self._given | dict(zip(real, copy_arguments([*real.values()])))
        # With no data and nothing to record, the compiler reduces most loops to a sum.
        args = self._arguments(given, self.groups, counts=self._hollow and consumer is None)
        entry = self._twins.compile(args).entry_point
        try:
            total = KernelThread().run(
                self._step.name, lambda: self._tape.play(lambda: entry(*args), consumer), limit
            )
        except BaseException as error:
            self._tape.cancelled = True
            if isinstance(error.__cause__, IndexError) and self.strided:
                suspects = ", ".join(f"{name} {given[name].shape}" for name in self.strided)
                raise KernelError(f"{error} The index is into a local array, or into {suspects}.") from error
            raise
        if fault := self._tape.fault:
            name = [*self._step.arrays][fault[0]]
            raise out_of_range(self._step.name, name, given[name].shape, *fault[1:])
        return total


def _like(value: Any) -> Any:
    """A tiny array that numba types as it would the array that an outline stands for."""
    is_outline = isinstance(value, np.ndarray) and not any(value.strides)
    return np.zeros((2,) * value.ndim, value.dtype) if is_outline else value


def _plain_text(error: Exception) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()


def _is_vectorised(compiled: Any) -> bool:
    return "vector.body" in compiled.library.get_llvm_str()


def _allocations(compiled: Any) -> Iterator[str]:
    """The lines on which a compiled function allocates an array of two or more axes."""
    annotation = compiled.type_annotation
    for block in annotation.blocks.values():
        for statement in block.find_insts(ir.Assign):
            made = annotation.typemap.get(statement.target.name)
            if (
                getattr(statement.value, "op", "") == "call"
                and isinstance(made, types.Array)
                and made.ndim > 1
            ):
                key = annotation.typemap[statement.value.func.name].typing_key
                name = getattr(key, "__name__", str(key)).rpartition(".")[2]
                if name in _ALLOCATORS:
                    yield f"{statement.loc.filename}:{statement.loc.line}"
