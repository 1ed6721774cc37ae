"""The CUDA text around a user's kernel: accessors for a layout, argument checks, and recording.

`A(i, j)` is defined in one of two ways. Where it can, `A` becomes an object of array.cu, which is no pointer
and may carry run-time extents. Otherwise `A` stays a pointer to a plain array, and `A(i, j)` is a macro.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c.accessors import Accessor, addressing
from layoutevo.backends.cuda_c.maps import map_struct
from layoutevo.errors import InputError
from layoutevo.layout.source import INDEX_NAMES
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import Access
from layoutevo.trace import words

SOURCE_NAME = "kernel"
"""What the compiler calls the user's source."""
_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3, "c": 4}
_QUALIFIERS = r"(?:(?:const|__restrict__|__restrict)\s+)*"
_NEARBY = 80  # characters in which to look for the operator beside an access
_Edit = tuple[int, int, str]


def read_source(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cu").read_text()


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def accessed(program: CudaProgram, values: Mapping[str, Any]) -> list[str]:
    """The arrays whose accessors are ours to define."""
    return [
        name
        for name, value in values.items()
        if is_array(value) and 0 < value.ndim <= len(INDEX_NAMES) and not program.missing_accessor(name)
    ]


def with_accessors(
    program: CudaProgram,
    values: Mapping[str, Any],
    accessors: Mapping[str, Accessor],
    objects: Collection[str],
) -> str:
    """The program with these accessors. Each kernel also takes the numbers of its `objects`, last."""
    prelude = [read_source("array")]
    prelude += [
        map_struct(name, one, used_fields(program, name, values[name])) for name, one in accessors.items()
    ]
    prelude += [_macro(name) for name in accessors if name not in objects]
    body = _with_objects(program, {name: accessors[name] for name in accessors if name in objects})
    return _assemble(prelude, body, _checks(program, values))


def with_marks(program: CudaProgram, values: Mapping[str, Any], objects: Collection[str]) -> str:
    """The program, not to be run, with the address of each element of the `objects` marked in its PTX."""
    accessors = {name: Accessor.opaque(values[name], name in objects) for name in accessed(program, values)}
    prelude = [read_source("array")]
    for name, accessor in accessors.items():
        if name in objects:
            prelude += [
                map_struct(name, accessor, used_fields(program, name, values[name]), values[name].dtype)
            ]
        else:
            prelude += [map_struct(name, accessor), _macro(name)]
    return _assemble(prelude, _with_objects(program, {name: accessors[name] for name in objects}), [])


def used_fields(program: CudaProgram, name: str, array: Any) -> list[str]:
    """The fields of an array of records that the source names right after its accessor."""
    members = {access.member for access in program.accesses(name)}
    return [field for field in array.dtype.names or () if field in members]


def with_stubs(program: CudaProgram) -> str:
    """The program, not to be run, in a form that compiles with no knowledge of its arguments."""
    names = dict.fromkeys(name for kernel in program.kernel_names for name in program.parameters(kernel))
    stubs = [
        f"#define {name}(...) {name}[(__VA_ARGS__, 0)]"
        for name in names
        if not program.missing_accessor(name)
    ]
    return _assemble(stubs, program.source, [])


def with_recording(program: CudaProgram, values: Mapping[str, Any], traced: Sequence[tuple[str, str]]) -> str:
    """The program with each accessor of some arrays also checking and recording its indices.

    `traced` has an array's name with each of its fields, or with an empty one. An access to a whole record
    counts as one to the first of them.
    """
    prelude, plain = [read_source("array"), read_source("record")], accessed(program, values)
    for name in plain:
        prelude += [map_struct(name, addressing(values[name], constant=True).accessor), _macro(name)]
    names = [name for name in dict(traced) if name in plain]
    for name in names:
        shape = values[name].shape
        indices = INDEX_NAMES[: len(shape)]
        checks = " && ".join(f"le_inside(array, {n}, {i}, {shape[n]})" for n, i in enumerate(indices))
        word = " | ".join(f"{i} << {shift}" for i, shift in zip(indices, words.shifts(shape)))
        prelude += [
            f"__device__ long long le_note_{name}(long long site, int uses, long long array, "
            f"{', '.join(f'long long {i}' for i in indices)}) {{\n"
            f"    if (!({checks})) return 0;\n"
            f"    long long word = site << {words.SITE_SHIFT} | array << {words.ARRAY_SHIFT} | {word};\n"
            f"    if (uses & 1) le_record(word, site);\n"
            f"    if (uses & 2) le_record(word | {words.STORE}LL, site);\n"
            f"    return le_map_{name}()({', '.join(indices)});\n}}",
            f"#define le_at_{name}(...) {name}[le_note_{name}(__VA_ARGS__)]",
        ]
    edits = []
    accesses = sorted((access, name) for name in names for access in program.accesses(name))
    for site, (access, name) in enumerate(accesses):
        numbers = {field: n for n, (owner, field) in enumerate(traced) if owner == name}
        number = numbers.get(access.member or "", min(numbers.values()))
        call = f"le_at_{name}({site % words.SITES}, {_uses(program.code, access)}, {number}, "
        edits.append((access.start, access.opened, call))
    return _assemble(prelude, _edited(program.source, edits), _checks(program, values))


def _uses(code: str, access: Access) -> int:
    """1 for a load, 2 for a store or an atomic, 3 for both."""
    after = re.sub(r"^(\s|\[[^\]]*\]|\.\w+)*", "", code[access.end : access.end + _NEARBY])
    before = code[: access.start].rstrip()
    if re.match(r"=(?!=)", after) or re.search(r"atomic\w*\s*\(\s*&$", before[-_NEARBY:]):
        return 2
    return 3 if re.match(r"([-+*/%&|^]|<<|>>)=|\+\+|--", after) or before.endswith(("++", "--")) else 1


def _macro(name: str) -> str:
    """A definition among the compiler's options comes first."""
    return f"#ifndef {name}\n#define {name}(...) {name}[le_map_{name}()(__VA_ARGS__)]\n#endif"


def _with_objects(program: CudaProgram, accessors: Mapping[str, Accessor]) -> str:
    """The source with an object for each parameter of these names, and every line where it was.

    A declaration that this overlooks leaves a pointer, which cannot be called. So a miss fails to compile.
    """
    edits: list[_Edit] = []
    heads: list[tuple[int, int]] = []
    for kernel in program.kernel_names:
        head = program.definition(kernel)
        own = {name: accessors[name] for name in program.parameters(kernel) if name in accessors}
        # An earlier declaration would no longer match, and becomes one that says nothing.
        declarations = [*re.finditer(rf"__global__[^;{{]*?\b{kernel}\s*\([^{{;]*(?=;)", program.code)]
        edits += [(*one.span(), 'static_assert(1, "")' + "\n" * one[0].count("\n")) for one in declarations]
        edits += _kernel_edits(head, own)
        heads += [found.span() for found in (head, *declarations)]
    for name in accessors:
        pointer = rf"\*\s*{_QUALIFIERS}{name}|(?<=\s){name}\s*\[\s*\]"
        for found in re.finditer(rf"(?<=[(,])(\s*\w[\w\s:<>]*?)(?:{pointer})(?=\s*[,)])", program.code):
            if not any(start <= found.start() < end for start, end in heads):
                breaks = "\n" * found[0].count("\n", len(found[1]))
                edits.append((*found.span(), f"le_array<{found[1]}, le_map_{name}> {breaks}{name}"))
        edits += _field_edits(program, name, accessors[name])
    return _edited(program.source, edits)


def _field_edits(program: CudaProgram, name: str, accessor: Accessor) -> list[_Edit]:
    """`P(i).x` becomes `P(le_field<0>(), i)`. With no tag, packed records do not compile."""
    fields, edits = (accessor.records.names or ()) if accessor.records is not None else (), []
    for access in program.accesses(name):
        if access.member in fields:
            tag = f"le_field<{fields.index(access.member)}>(), "
            edits += [(access.opened, access.opened, tag), (access.closed, access.end, "")]
    return edits


def _edited(source: str, edits: list[_Edit]) -> str:
    for start, end, text in sorted(edits, reverse=True):
        source = source[:start] + text + source[end:]
    return source


def _kernel_edits(head: re.Match[str], accessors: Mapping[str, Accessor]) -> list[_Edit]:
    """A kernel keeps its pointers, so that `__restrict__` keeps its effect, and makes the objects first."""
    edits, parameters, objects = [], "", ""
    for name, accessor in accessors.items():
        at = head.start(1) + [*re.finditer(rf"\b{name}\b", head[1])][-1].start()
        numbers = [f"le_number{n}_{name}" for n in range(accessor.numbers)]
        edits.append((at, at, "le_data_"))
        parameters += "".join(f", {accessor.integer} {number}" for number in numbers)
        objects += f" const auto {name} = le_array_of(le_data_{name}, le_map_{name}{{{', '.join(numbers)}}});"
    return [*edits, (head.end(1), head.end(1), parameters), (head.end(), head.end(), objects)]


def _assemble(prelude: list[str], body: str, checks: list[str]) -> str:
    return "\n".join([*prelude, f'#line 1 "{SOURCE_NAME}"', body, '#line 1 "arguments"', *checks, ""])


def _checks(program: CudaProgram, values: Mapping[str, Any]) -> list[str]:
    checks = [read_source("check")]
    for launch in {launch.name: launch for launch in program.launches}.values():
        for n, name in enumerate(program.parameters(launch.name)):
            checks.append(_check(launch.name, n, name, launch.values.get(name, values.get(name))))
    return checks


def _check(kernel: str, position: int, name: str, value: Any) -> str:
    """The compiler knows the parameter's real type, typedefs and all, so it does the comparing."""
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        dtype = np.dtype(type(value))
        given = (
            f"a Python {type(value).__name__}, which CuPy passes as {dtype}; wrap it, "
            "as in np.int32(n) or np.float32(x)"
        )
    elif hasattr(value, "dtype"):
        dtype = value.dtype
        given = (
            f"{'an array of' if is_array(value) else 'a scalar'} {dtype}; "
            "pass the type that the kernel declares"
        )
    else:
        raise InputError(f"The argument {name} is {type(value).__name__}. Pass an array or a NumPy scalar.")
    facts = f"{int(is_array(value))}, {_KINDS.get(dtype.kind, 0)}, {dtype.itemsize}"
    return (
        f"static_assert(le_takes<decltype({kernel}), {position}, {facts}>::value, "
        f'"argument {name} of {kernel} is {given}");'
    )
