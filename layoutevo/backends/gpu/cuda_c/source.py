"""The CUDA text around a user's kernel: accessors for a layout, and checks of arguments and indices.

`A(i, j)` is defined in one of two ways. Where it can, `A` becomes an object of array.cu, which is no pointer
and may carry run-time extents. Otherwise `A` stays a pointer to a plain array, and `A(i, j)` is a macro.
An array that has only flat subscripts, as in `A[i * n + j]`, can become an object too.
"""

import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.gpu.accessors import Accessor, plain_addressing
from layoutevo.backends.gpu.code import POISON_AXIS_SHIFT, POISONED, is_array
from layoutevo.backends.gpu.cuda_c.maps import map_struct
from layoutevo.backends.gpu.cuda_c.subscripts import extent_scalars, subscript_edits
from layoutevo.backends.gpu.ptx.text import Edit, edited
from layoutevo.errors import InputError
from layoutevo.layout.source import INDEX_NAMES
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import SOURCE_NAME, function_name

_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3, "c": 4}
_ANY_KIND = _ANY_SIZE = -1
_DEFINED_IN_OPTIONS = re.compile(r"^(?:-D|--define-macro=?)\s*(\w+)(\([^)]*\))?(?:=(.*))?$", re.MULTILINE)
_QUALIFIERS = r"(?:(?:const|__restrict__|__restrict)\s+)*"


@cache
def read_source(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cu").read_text()


def users_file(path: str) -> str:
    """The compiler puts the working folder before the name."""
    return SOURCE_NAME * (Path(path).name == SOURCE_NAME)


def accessed(program: CudaProgram, values: Mapping[str, Any]) -> list[str]:
    """The arrays whose accessors are ours to define."""
    return [
        name
        for name, value in values.items()
        if is_array(value) and 0 < value.ndim <= len(INDEX_NAMES) and program.has_accessor(name)
    ]


def with_accessors(
    program: CudaProgram,
    values: Mapping[str, Any],
    accessors: Mapping[str, Accessor],
    objects: Collection[str],
) -> str:
    """The program with these accessors. Each kernel also takes the numbers of its `objects`, last."""
    structs = [
        map_struct(name, one, used_fields(program, name, values[name])) for name, one in accessors.items()
    ]
    macros = [_macro(name) for name in accessors if name not in objects]
    scalars = extent_scalars(values, [one.flat_shape for one in accessors.values()])
    body = _with_objects(program, {name: accessors[name] for name in accessors if name in objects}, scalars)
    return _assemble(program, structs, macros, body, _checks(program, values))


def with_marks(program: CudaProgram, values: Mapping[str, Any], objects: Collection[str]) -> str:
    """The program, not to be run, with the address of each element of the `objects` marked in its PTX."""
    accessors = {name: Accessor.opaque(values[name], name in objects) for name in accessed(program, values)}
    for name in [name for name in objects if name not in accessors]:
        accessors[name] = Accessor.opaque(values[name], False)._replace(flat_shape=values[name].shape)
    structs = [
        map_struct(name, accessor, used_fields(program, name, values[name]), values[name].dtype)
        if name in objects
        else map_struct(name, accessor)
        for name, accessor in accessors.items()
    ]
    macros = [_macro(name) for name in accessors if name not in objects]
    body = _with_objects(program, {name: accessors[name] for name in objects}, {})
    return _assemble(program, structs, macros, body, [])


def used_fields(program: CudaProgram, name: str, array: Any) -> list[str]:
    """The fields of an array of records that the source names right after its accessor."""
    members = {access.member for access in program.accesses(name)}
    return [field for field in array.dtype.names or () if field in members]


def with_stubs(program: CudaProgram) -> str:
    """The program, not to be run, in a form that compiles with no knowledge of its arguments."""
    names = dict.fromkeys(name for kernel in program.kernel_names for name in program.parameters(kernel))
    stubs = [f"#define {name}(...) {name}[(__VA_ARGS__, 0)]" for name in names if program.has_accessor(name)]
    return _assemble(program, [], stubs, program.source, [])


def with_checked_indices(program: CudaProgram, values: Mapping[str, Any], checked: Collection[str]) -> str:
    """The program on plain arrays. An index out of range in a `checked` one gives a `POISONED` offset."""
    prelude, macros = [], []
    for name in accessed(program, values):
        prelude.append(map_struct(name, plain_addressing(values[name], constant=True).accessor))
        indices = INDEX_NAMES[: values[name].ndim]
        tests = "".join(
            f"{i} < 0 || {i} >= {extent} ? {POISONED + (axis << POISON_AXIS_SHIFT)}LL + {i} : "
            for axis, (i, extent) in enumerate(zip(indices, values[name].shape))
        )
        prelude.append(
            f"__device__ __forceinline__ long long le_checked_{name}"
            f"({', '.join(f'long long {i}' for i in indices)}) "
            f"{{ return {tests * (name in checked)}le_map_{name}()({', '.join(indices)}); }}"
        )
        macros.append(_macro(name, f"le_checked_{name}"))
    return _assemble(program, prelude, macros, program.source, _checks(program, values))


def _macro(name: str, offset: str = "") -> str:
    """A definition among the compiler's options comes first."""
    return f"#ifndef {name}\n#define {name}(...) {name}[{offset or f'le_map_{name}()'}(__VA_ARGS__)]\n#endif"


def _with_objects(program: CudaProgram, accessors: Mapping[str, Accessor], scalars: Mapping[str, int]) -> str:
    """The source with an object for each parameter of these names, and every line where it was.

    A declaration that this overlooks leaves a pointer, which cannot be called. So a miss fails to compile.
    The `scalars` are the values of those arguments that could be strides.
    """
    edits: list[Edit] = []
    heads: list[tuple[int, int]] = []
    for kernel in program.kernel_names:
        head = program.definition(kernel)
        own = {name: accessors[name] for name in program.parameters(kernel) if name in accessors}
        # An earlier declaration would no longer match, and becomes one that says nothing.
        earlier = rf"__global__[^;{{]*?\b{function_name(kernel)}\s*\([^{{;]*(?=;)"
        declarations = [*re.finditer(earlier, program.code)]
        for one in declarations if any(accessor.numbers for accessor in own.values()) else ():
            edits.append((*one.span(), 'static_assert(1, "")' + "\n" * one[0].count("\n")))
        known = [name for name in program.parameters(kernel) if name in scalars]
        edits += _kernel_edits(head, own, known)
        heads += [found.span() for found in (head, *declarations)]
    for name, accessor in accessors.items():
        if accessor.flat_shape:
            edits += subscript_edits(program, name, accessor.flat_shape, scalars)[0]
            continue
        pointer = rf"\*\s*{_QUALIFIERS}{name}|(?<=\s){name}\s*\[\s*\]"
        for found in re.finditer(rf"(?<=[(,])(\s*\w[\w\s:<>]*?)(?:{pointer})(?=\s*[,)])", program.code):
            if not any(start <= found.start() < end for start, end in heads):
                breaks = "\n" * found[0].count("\n", len(found[1]))
                edits.append((*found.span(), f"le_array<{found[1]}, le_map_{name}> {breaks}{name}"))
        edits += _field_edits(program, name, accessor)
    return edited(program.source, edits)


def _field_edits(program: CudaProgram, name: str, accessor: Accessor) -> list[Edit]:
    """`P(i).x` becomes `P(le_field<0>(), i)`. With no tag, packed records do not compile."""
    fields, edits = (accessor.records.names or ()) if accessor.records is not None else (), []
    for access in program.accesses(name):
        if access.member in fields:
            tag = f"le_field<{fields.index(access.member)}>(), "
            edits += [(access.opened, access.opened, tag), (access.closed, access.end, "")]
    return edits


def _kernel_edits(
    head: re.Match[str], accessors: Mapping[str, Accessor], scalars: Collection[str]
) -> list[Edit]:
    """A kernel keeps its pointers, so that `__restrict__` keeps its effect, and makes the objects first.

    It also keeps what the `scalars` were at its start, for `subscript_edits`. They never become constants,
    which could change how floating-point arithmetic with them is rounded.
    """
    places = {name: [*re.finditer(rf"\b{name}\b", head[1])][-1].start() for name in accessors}
    edits = [(head.start(1) + at, head.start(1) + at, "le_given_") for at in places.values()]
    parameters = ""
    objects = "".join(f" const auto le_given_{name} = {name};" for name in scalars)
    for name, accessor in accessors.items():
        numbers = [f"le_number{n}_{name}" for n in range(accessor.numbers)]
        parameters += "".join(f", {accessor.integer} {number}" for number in numbers)
        objects += (
            f" const auto {name} = le_array_of(le_given_{name}, le_map_{name}{{{', '.join(numbers)}}});"
        )
    return [*edits, (head.end(1), head.end(1), parameters), (head.end(), head.end(), objects)]


def _assemble(
    program: CudaProgram, prelude: list[str], macros: list[str], body: str, checks: list[str]
) -> str:
    """No macro of the user's can reach our text, and none of ours can reach it either.

    All that has ordinary names comes first, with the macros of the compiler's options put aside. What lies in
    or after the user's source has only names that begin with `le_`.
    """
    ours = "\n".join([read_source("array"), read_source("check"), *prelude])
    given = _DEFINED_IN_OPTIONS.finditer("\n".join(program.build.options))
    clashing = [one for one in given if re.search(rf"\b{one[1]}\b", ours)]
    before = [f"#undef {one[1]}" for one in clashing]  # NVRTC's pop_macro does not bring these back
    after = [f"#define {one[1]}{one[2] or ''} {1 if one[3] is None else one[3]}" for one in clashing]
    if _has_accessors(program):
        # Such a source runs only as we compile it. In any other, inlining could change the rounding.
        body = re.sub(r"\b__noinline__\b", "", body)
    lines = [*before, ours, *after, *macros, f'#line 1 "{SOURCE_NAME}"', body, '#line 1 "arguments"', *checks]
    return "\n".join([*lines, ""])


def _has_accessors(program: CudaProgram) -> bool:
    return any(
        program.has_accessor(name) for kernel in program.kernel_names for name in program.parameters(kernel)
    )


def _checks(program: CudaProgram, values: Mapping[str, Any]) -> list[str]:
    """A `RawKernel` without accessors has run with these arguments, and gets what leeway CuPy gives it."""
    checks = []
    is_lenient = hasattr(program.kernel, "file_path") and not accessed(program, values)
    for launch in {launch.name: launch for launch in program.launches}.values():
        for n, name in enumerate(program.parameters(launch.name)):
            checks.append(_check(launch.name, n, name, launch.values.get(name, values.get(name)), is_lenient))
    return checks


def _check(kernel: str, position: int, name: str, value: Any, is_lenient: bool) -> str:
    """The compiler knows the parameter's real type, typedefs and all, so it does the comparing."""
    if value is None:
        return (
            f'static_assert(le_takes<decltype({kernel}), {position}, 1, -1, -1>::le_value, "{name} is None");'
        )
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        dtype = np.dtype(type(value))
        given = (
            f"a Python {type(value).__name__}, which CuPy passes as {dtype}; wrap it, "
            "as in np.int32(n) or np.float32(x), or pass None for a null pointer"
        )
    elif hasattr(value, "dtype"):
        dtype = value.dtype
        given = (
            f"{'an array of' if is_array(value) else 'a scalar'} {dtype}; "
            "pass the type that the kernel declares"
        )
    else:
        raise InputError(f"The argument {name} is {type(value).__name__}. Pass an array or a NumPy scalar.")
    kind, size = _KINDS.get(dtype.kind, 0), dtype.itemsize
    if is_lenient and (is_array(value) or (dtype.kind in "iu" and size == 8)):
        kind, size = _ANY_KIND if is_array(value) else kind, _ANY_SIZE
    facts = f"{int(is_array(value))}, {kind}, {size}"
    return (
        f"static_assert(le_takes<decltype({kernel}), {position}, {facts}>::le_value, "
        f'"argument {name} of {kernel} is {given}");'
    )
