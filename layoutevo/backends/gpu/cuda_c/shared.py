"""The `__shared__` arrays of a CUDA C program: their names, shapes and lines."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from layoutevo.backends.gpu.cuda_c.source import users_file, with_marks
from layoutevo.backends.gpu.ptx.assembly import SharedArray, shared_array
from layoutevo.backends.gpu.ptx.text import edited, functions_in
from layoutevo.cuda.library import CompileError, ptx_of
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import SOURCE_NAME, function_name

_STATEMENT = re.compile(r"\b__shared__\b[^;]*;")
_SHAPE_MARK = "le_shared"


class Declaration(NamedTuple):
    """`extents` are the stretches between its brackets, and its statement ends at `end`."""

    name: str
    extents: list[tuple[int, int]]
    end: int
    line: int


def shared_arrays(program: CudaProgram, values: Mapping[str, Any]) -> dict[str, SharedArray]:
    """Extents may be macros or a template's parameters, so the compiler is asked for them."""
    if not (declarations := [*_declarations(program)]):
        return {}
    marks = [(one.end, one.end, _shape_mark(number, one)) for number, one in enumerate(declarations)]
    marked = CudaProgram(edited(program.source, marks), program.launches, program.build)
    try:
        text, symbols = ptx_of(with_marks(marked, values, ()), program.build, program.kernel_names)
    except CompileError:  # a mark can stand only inside a function
        return {}
    found, functions = {}, {one.name: one for one in functions_in(text, users_file)}
    for kernel, symbol in zip(program.kernel_names, symbols):
        for mark in (one for one in functions[symbol].instructions if one.comment.startswith(_SHAPE_MARK)):
            number, *sizes = map(int, mark.comment.split()[1:])
            name, _, _, line = declarations[number]
            used = {
                name for one in functions[symbol].instructions for name in (*one.values, *(one.address or ()))
            }
            declared = re.findall(rf"\.shared .* (\w*{len(name)}{name}\w*)\[{sizes[0]}\];", text)
            if len(own := used.intersection(declared)) == 1:
                shape = tuple(outer // inner for outer, inner in pairwise(sizes))
                array = shared_array(own.pop(), shape, sizes[-1], f"{SOURCE_NAME}:{line}")
                found[f"{function_name(kernel)}:{name}"] = array
    return found


def _declarations(program: CudaProgram) -> Iterator[Declaration]:
    for statement in _STATEMENT.finditer(program.code):
        for found in re.compile(r"(\w+)\s*(?=\[)").finditer(program.code, *statement.span()):
            extents = _brackets(program, found.end())
            if all(program.code[start:end].strip() for start, end in extents):
                yield Declaration(
                    found[1], extents, statement.end(), program.code.count("\n", 0, found.end()) + 1
                )


def _brackets(program: CudaProgram, at: int) -> list[tuple[int, int]]:
    """What lies inside each pair of square brackets that follows a place."""
    inside = []
    while opening := re.compile(r"\s*\[").match(program.code, at):
        inside.append((opening.end(), program.closing(opening.end(), "[]")))
        at = inside[-1][1] + 1
    return inside


def _shape_mark(number: int, declaration: Declaration) -> str:
    """An instruction whose comment has the size of the array, of its first row, and so on to an element."""
    sizes = [
        f'"n"(sizeof({declaration.name}{"[0]" * depth}))' for depth in range(len(declaration.extents) + 1)
    ]
    slots = " ".join(f"%{n}" for n in range(len(sizes)))
    return f' asm volatile("pmevent 0; // {_SHAPE_MARK} {number} {slots}" :: {", ".join(sizes)});'
