"""Asking the compiler what a program does with its arrays."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layoutevo.backends.cuda_c import ptx
from layoutevo.backends.cuda_c.source import SOURCE_NAME, accessed, is_array, with_marks
from layoutevo.device.library import CompileError, ptx_of
from layoutevo.errors import KernelError
from layoutevo.program import CudaProgram


@dataclass(frozen=True)
class Uses:
    """`objects` are the arrays that are reached only one element at a time, so any layout will do.

    `written` are those of them that a kernel may change. `plain` has the reason for each other array.
    """

    objects: tuple[str, ...]
    written: frozenset[str]
    plain: dict[str, str]
    variables: tuple[ptx.Variable, ...]


def find_uses(program: CudaProgram, values: Mapping[str, Any]) -> Uses:
    """Compile with objects for the pointers, and follow the address of each element in the result."""

    def assembly(objects: list[str]) -> str:
        return ptx_of(with_marks(program, values, objects), program.build)

    objects = accessed(program, values)
    plain = {
        name: program.missing_accessor(name) or f"it has {value.ndim} axes"
        for name, value in values.items()
        if is_array(value) and name not in objects
    }
    try:
        text = assembly(objects)
    except CompileError:
        assembly([])  # raises if the fault is not with the objects
        for name in objects:
            try:
                assembly([name])
            except CompileError as error:
                plain[name] = _reason(error.log, name, bool(values[name].dtype.names))
        objects = [name for name in objects if name not in plain]
        text = assembly(objects)
    if ".entry" not in text:
        raise KernelError(
            f"The options {program.build.options} leave no kernel to examine. Compile for a GPU."
        )
    written, escapes = ptx.element_uses(text)
    for name, line in escapes.items():
        plain[name] = f"the address of an element is used as a plain pointer on line {line}"
    objects = [name for name in objects if name not in plain]
    return Uses(tuple(objects), frozenset(written), plain, tuple(ptx.variables(text)))


def _reason(log: str, name: str, has_fields: bool) -> str:
    if failed := re.search(r'static assertion failed with "(.*)"', log):
        return failed[1]
    # An error inside a template names the user's line last.
    line = re.search(rf'(?:\b{SOURCE_NAME}\(|at line )(\d+)(?:\): error| of "?{SOURCE_NAME})', log)
    use = f"other than as {name}(i).field" if has_fields else "as a plain pointer"
    return f"it is used {use}" + (f" on line {line[1]}" if line else "")
