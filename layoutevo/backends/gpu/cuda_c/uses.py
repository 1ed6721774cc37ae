"""Asking the compiler which arrays can be objects, whose accessors then give each element's place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layoutevo.backends.gpu.cuda_c import marks
from layoutevo.backends.gpu.cuda_c.source import with_marks
from layoutevo.cuda.library import CompileError, ptx_of
from layoutevo.errors import KernelError
from layoutevo.program import CudaProgram


@dataclass(frozen=True)
class Uses:
    """`objects` are reached only one element at a time. `written` are those that a kernel may change."""

    objects: tuple[str, ...]
    written: frozenset[str]
    variables: tuple[marks.Variable, ...]


def find_uses(program: CudaProgram, values: Mapping[str, Any], names: Sequence[str]) -> Uses:
    """Compile with objects for these pointers, and follow the address of each element in the result."""

    def assembly(objects: Sequence[str]) -> str:
        return ptx_of(with_marks(program, values, objects), program.build, program.kernel_names)[0]

    def compiles(name: str) -> bool:
        try:
            return bool(assembly([name]))
        except CompileError:
            return False

    try:
        text = assembly(names)
    except CompileError:
        assembly([])  # raises if the fault is not with the objects
        names = [*filter(compiles, names)] if len(names) > 1 else []
        text = assembly(names)
    if ".entry" not in text:
        raise KernelError(
            f"The options {program.build.options} leave no kernel to examine. Compile for a GPU."
        )
    written, escapes = marks.element_uses(text)
    objects = tuple(name for name in names if name not in escapes)
    return Uses(objects, frozenset(written), tuple(marks.variables(text)))
