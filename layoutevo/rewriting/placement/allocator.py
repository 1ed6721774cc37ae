"""Compiling a kernel with another allocator, which also serves what numba's own functions allocate."""

import mmap
from functools import cache
from typing import Any

from llvmlite import binding
from numba import cfunc, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

LARGE = 4 << 20
"""From this many bytes on, NumPy asks for huge pages."""
ALWAYS_FRESH = 32 << 20
"""From this many bytes on, glibc maps each block afresh. Aligning a smaller one could push it over."""
HUGE_PAGE = 2 << 20
ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)  # only Linux has it

SIGNATURE = types.intp(types.intp, types.uint32)  # the address of a `MemInfo`, or 0 if memory ran out
allocate = types.ExternalFunction("NRT_MemInfo_alloc_aligned", SIGNATURE)
address_of = types.ExternalFunction("NRT_MemInfo_data", types.intp(types.intp))
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


class _Library(JITCodeLibrary):
    allocator: Any

    def _optimize_final_module(self) -> None:
        """By now it has a copy of each callee. Those become private, or other kernels would share them."""
        for function in [*self._final_module.functions]:
            if function.name == allocate.symbol:
                function.name = f"layoutevo_allocator_{self.allocator.address}"
                # If a callee has brought that name along, LLVM has chosen another.
                binding.add_symbol(function.name, self.allocator.address)
            elif function.linkage is binding.Linkage.linkonce_odr and function.name[:4].upper() != "NRT_":
                # LLVM may change its parameters, and the linker would give it to later callers of that name.
                function.name, function.linkage = f"{function.name}.placed", "internal"
        super()._optimize_final_module()


def pipeline_with(allocator: Any, base: Any = Compiler) -> Any:
    """`allocator` is a `cfunc` that takes the place of `allocate`."""

    class Pipeline(base):
        def __init__(self, *args: Any) -> None:
            super().__init__(*args)
            library = self.state.library = _Library(self.state.targetctx.codegen(), "placed")
            library.allocator = allocator
            library.enable_object_caching()

    return Pipeline


@cache
def huge_pipeline(aligns: bool) -> Any:
    """It asks for huge pages for each large array. One that it `aligns` has no small pages at its ends."""
    if not ADVICE:
        return Compiler

    @cfunc(SIGNATURE)
    def on_huge_pages(size: int, alignment: int) -> Any:
        # numba takes twice the alignment more than it is asked for, so the last huge page is ours too.
        is_aligned = aligns and size >= ALWAYS_FRESH
        memory = allocate(size, types.uint32(HUGE_PAGE if is_aligned else alignment))
        if size >= LARGE and memory:
            start = address_of(memory)
            skipped = -start % mmap.PAGESIZE
            _madvise(start + skipped, size + (-size % HUGE_PAGE if is_aligned else -skipped), ADVICE)
        return memory

    return pipeline_with(on_huge_pages)
