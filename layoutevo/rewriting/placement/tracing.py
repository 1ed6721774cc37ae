"""Watching a call: its page faults, and each large array that it allocates, temporaries included."""

import ctypes
import mmap
import resource
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from numba import cfunc
from numba.core import cgutils, ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.ir_utils import get_definition, guard
from numba.core.lowering import Lower
from numba.core.runtime.nrt import MemInfo
from numba.core.typed_passes import NativeLowering

from layoutevo.packed.clones import Clones
from layoutevo.rewriting.interface import Prepare
from layoutevo.rewriting.placement.allocator import LARGE, SIGNATURE, allocate, pipeline_with

_PROBED_PAGES = 1024


@dataclass(frozen=True)
class Origin:
    """What allocates. `callee` names a function, or the last operation of an array expression.

    `variables` are the named ones that such an expression reads.
    """

    file: str
    line: int
    callee: str
    variables: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Allocation:
    """A large array of `size` bytes. It `escapes` if it outlives the call.

    `beside` has the positions of the earlier ones that are still in use when it is made.
    """

    origin: Origin
    size: int
    beside: tuple[int, ...]
    escapes: bool = False


def page_faults(call: Callable[[], Any]) -> tuple[int, float, float]:
    """Their number in a call, its seconds on all cores, and those of them in the operating system."""
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.process_time()
    returned = call()
    del returned  # giving its pages back is part of their price
    seconds, after = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF)
    return after.ru_minflt - before.ru_minflt, seconds, after.ru_stime - before.ru_stime


@cache
def seconds_per_fault() -> float:
    """Several times more in a virtual machine than on bare metal."""

    def touch() -> None:
        with mmap.mmap(-1, _PROBED_PAGES * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
            with suppress(AttributeError, OSError):  # a system that has no huge pages
                memory.madvise(mmap.MADV_NOHUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(_PROBED_PAGES)

    return page_faults(touch)[1] / _PROBED_PAGES


class _MarkingLower(Lower):
    """Each call and each array expression first says that it is the one running."""

    def lower_inst(self, statement: Any) -> None:
        value: Any = getattr(statement, "value", None)
        if isinstance(statement, ir.SetItem | ir.StaticSetItem) or isinstance(value, ir.Expr):
            origins, running = self.metadata["tape"]
            cell = cgutils.intp_t(ctypes.addressof(running)).inttoptr(cgutils.intp_t.as_pointer())
            self.builder.store(cgutils.intp_t(len(origins)), cell)
            origins.append(Origin(statement.loc.filename, statement.loc.line, *self._operation(value)))
        super().lower_inst(statement)

    def _operation(self, value: Any) -> tuple[str, frozenset[str]]:
        kind, callee = getattr(value, "op", ""), None
        if kind == "arrayexpr":
            names = (one.unversioned_name for one in value.list_vars() if not one.is_temp)
            return value.expr[0].__name__, frozenset(name.partition(".")[0] for name in names)
        if kind == "call":
            callee = guard(get_definition, self.func_ir, value.func)
        if isinstance(callee, ir.Global | ir.FreeVar):
            return getattr(callee.value, "__name__", ""), frozenset()
        return callee.attr if isinstance(callee, ir.Expr) and callee.op == "getattr" else "", frozenset()


@register_pass(mutates_CFG=True, analysis_only=False)
class _MarkingLowering(NativeLowering):
    _name = "layoutevo_origin_lowering"
    lowering_class = _MarkingLower


def large_allocations(kernel: Any, prepare: Prepare) -> list[Allocation]:
    """In their order. It compiles the kernel once more, for one thread, and runs it."""
    origins, running = list[Origin](), ctypes.c_ssize_t()
    allocations: list[Allocation] = []
    held: dict[int, Any] = {}  # a reference to each, so that its count tells when the kernel has let it go

    def still_in_use() -> tuple[int, ...]:
        for n in [n for n, memory in held.items() if memory.refcount == 1]:
            del held[n]
        return (*held,)

    @ctypes.CFUNCTYPE(None, ctypes.c_ssize_t, ctypes.c_ssize_t)
    def note(memory: int, size: int) -> None:
        allocations.append(Allocation(origins[running.value], size, still_in_use()))
        held[len(allocations) - 1] = reference = MemInfo(memory)
        reference.acquire()

    @cfunc(SIGNATURE)
    def noting(size: int, alignment: int) -> Any:
        memory = allocate(size, alignment)
        if size >= LARGE and memory:
            note(memory, size)
        return memory

    class Marking(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            self.state.metadata["tape"] = origins, running
            manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
            manager.passes = [
                (_MarkingLowering if one is NativeLowering else one, text) for one, text in manager.passes
            ]
            manager.finalize()
            return [manager]

    left = prepare(Clones(kernel, None, pipeline_with(noting, Marking), parallel=False, nogil=True))()
    escaping = still_in_use()
    del left
    held.clear()
    return [replace(one, escapes=n in escaping) for n, one in enumerate(allocations)]
