"""CUDA C with its threads' axes swapped or its pointers restricted, and where that keeps its answers."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from layoutevo.backends.gpu.ptx.assembly import Assembly
from layoutevo.backends.gpu.ptx.text import edited
from layoutevo.cuda.grids import BUILT_INS
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import SOURCE_NAME

_CAST = r"(?:\(\s*(?:(?:unsigned|long|int|size_t|ptrdiff_t|u?int(?:32|64)_t)\b\s*)+\)\s*)?"
_BLOCKS_BEFORE = (
    rf"(?:{_CAST}blockIdx\.A\s*\*\s*{_CAST}blockDim\.A|{_CAST}blockDim\.A\s*\*\s*{_CAST}blockIdx\.A)"
)
_START = rf"(?:{_BLOCKS_BEFORE}|\(\s*{_BLOCKS_BEFORE}\s*\))"
_ALL_THREADS = _BLOCKS_BEFORE.replace("blockIdx", "gridDim")
_GLOBAL = rf"{_START}\s*\+\s*threadIdx\.A|threadIdx\.A\s*\+\s*{_START}|{_ALL_THREADS}"
_GLOBAL_INDEX = re.compile(
    r"(?<=[=(,\[])\s*(?:" + "|".join(_GLOBAL.replace("A", axis) for axis in "xyz") + r")\s*(?=[;),\]]|[-+] )"
)
"""A thread's number among all on an axis, or their count, where no operator beside it binds more tightly."""
_HIDDEN_CODE = re.compile(r'#\s*include\s*(?:"|<cooperative|<cub/)|\b(?:__)?asm(?:__)?\b|##')
_HIDING_OPTION = re.compile(r"Idx|Dim|-include\b(?!-)")
_OTHER_HEADER = re.compile(
    r"#\s*include\s*<(?!(c?(std\w+|math|float|limits|assert|time|string)|cuda(_\w+)?|iostream|vector)(\.h)?>)"
)


def has_hidden_code(program: CudaProgram) -> bool:
    """Whether a thread could learn its place in other ways than the source shows."""
    options = " ".join(program.build.options)
    if re.search(r"(^| )(-I|--include-path)", options) and _OTHER_HEADER.search(program.code):
        return True
    return bool(_HIDDEN_CODE.search(program.code) or _HIDING_OPTION.search(options))


def sees_only_global_indices(program: CudaProgram) -> bool:
    """Then the same threads do the same in blocks of any shape."""
    rest = _GLOBAL_INDEX.sub("", program.code)
    return not has_hidden_code(program) and not any(name in rest for name in BUILT_INS)


def with_swapped_axes(program: CudaProgram) -> CudaProgram:
    """A macro is not expanded within itself."""
    macros = [f"#define {name} dim3({name}.y, {name}.x, {name}.z)" for name in BUILT_INS]
    return replace(program, source="\n".join([*macros, f'#line 1 "{SOURCE_NAME}"', program.source]))


def restrictable(assembly: Assembly) -> set[str]:
    """The arrays that only their own pointers reach, if no two arguments overlap.

    One that is written stays as it is where threads pass values through it, since a compiler may move
    a restricted access across a barrier.
    """
    if assembly.exposed or assembly.pointers.escapes.keys() & assembly.parameters.keys():
        return set()
    if any(len(access.arrays) > 1 or not access.is_sure for access in assembly.accesses):
        return set()
    passing_values = assembly.written if assembly.threads_cooperate else set()
    return assembly.parameters.keys() - assembly.contended - passing_values


def places_to_restrict(program: CudaProgram, names: Mapping[str, Collection[str]]) -> list[int]:
    """Before each of these parameters, by kernel, that is a plain pointer."""
    return [
        head.start(1) + found.start(1)
        for kernel, head in ((kernel, program.definition(kernel)) for kernel in names)
        for found in re.finditer(r"\*\s*(?:const\s+)?(\w+)\s*(?=,|$)", head[1])
        if found[1] in names[kernel]
    ]


def with_restrict_at(program: CudaProgram, places: Collection[int]) -> CudaProgram:
    return replace(program, source=edited(program.source, [(at, at, "__restrict__ ") for at in places]))
