"""The CUDA struct that holds an accessor's numbers, and turns indices into an element."""

from collections.abc import Collection
from typing import Any

import numpy as np

from layoutevo.backends.gpu.accessors import Accessor
from layoutevo.layout.expression import INDEX, NUMBER
from layoutevo.layout.groups import Member, fields_of
from layoutevo.layout.source import INDEX_NAMES, Language

ELEMENT_MARK = "le_element"
"""In PTX, a comment of this word, an array's name and a size in bytes follows each address of an element."""
_INLINE = "__device__ __forceinline__"
_STORAGE_ALIGNMENT = 256  # what CUDA gives every allocation; knowing it, the compiler joins loads of fields


def map_struct(
    name: str, accessor: Accessor, fields: Collection[str] = (), marked: np.dtype | None = None
) -> str:
    """Of packed records, it reaches these `fields`.

    With the array's dtype as `marked`, it checks the pointer's type, and marks each element's address.
    """
    lines = [f"{accessor.integer} c{n};" for n in range(accessor.numbers)]
    if accessor.records is None:
        lines += _offset_function("operator()", accessor, accessor.offsets[0])
        address = f"data + (*this)({', '.join(INDEX_NAMES[: accessor.rank])})"
        checks = [] if marked is None else [_same_size(marked), _mark(name, marked.itemsize)]
        lines += _at_function(accessor, "", "*data", f"T* address = {address};", checks)
        lines += _flat_functions(name, accessor) if accessor.flat_shape else []
    else:
        for n, (field, offset) in enumerate(zip(fields_of(accessor.records), accessor.offsets)):
            if field.name in fields:
                lines += _offset_function(f"byte{n}", accessor, offset)
                checks = [] if marked is None else _field_checks(name, marked, field)
                lines += _at_function(
                    accessor,
                    f"le_field<{n}>, ",
                    f"data->{field.name}",
                    _field_address(accessor, n, field),
                    checks,
                )
    return "\n    ".join([f"struct le_map_{name} {{", *lines]) + "\n};"


def _offset_function(name: str, accessor: Accessor, offset: Any) -> list[str]:
    names = {INDEX: INDEX_NAMES[: accessor.rank], NUMBER: [f"c{n}" for n in range(accessor.numbers)]}
    body = Language(accessor.integer).body(offset, names)
    head = f"{_INLINE} {accessor.integer} {name}({_parameters(accessor)}) const {{"
    return [head, *(f"    {line}" for line in body), "}"]


def _at_function(accessor: Accessor, tag: str, like: str, address: str, checks: list[str]) -> list[str]:
    """It returns a reference to the type of the expression `like`."""
    parameters = f"T* data, {tag}{_parameters(accessor)}"
    head = f"template <class T> {_INLINE} auto at({parameters}) const -> decltype(({like})) {{"
    return [head, *(f"    {line}" for line in (address, *checks, "return *address;")), "}"]


def _flat_functions(name: str, accessor: Accessor) -> list[str]:
    """`le_split` takes an element's number in C order, and perhaps guesses at all indices but the last."""
    integer = "int" if accessor.integer == "int" else "long long"
    indices, extents = f"le_indices<{integer}, {accessor.rank}>", ", ".join(map(str, accessor.flat_shape))
    subscript = f"le_subscript<le_map_{name}, {integer}, {accessor.rank}>"
    each = ", ".join(f"index.at[{axis}]" for axis in range(accessor.rank))
    return [
        f"typedef {integer} le_integer;",
        f"template <class... Guess> static {_INLINE} {subscript} le_split({integer} k, Guess... guesses) {{",
        f"    return {{le_carried(k, {indices}{{{{{extents}}}}}, {indices}{{{{({integer})guesses...}}}})}};",
        "}",
        f"template <class T> {_INLINE} T& at(T* data, {indices} index) const {{ return at(data, {each}); }}",
    ]


def _parameters(accessor: Accessor) -> str:
    return ", ".join(f"{accessor.integer} {i}" for i in INDEX_NAMES[: accessor.rank])


def _field_address(accessor: Accessor, number: int, field: Member) -> str:
    storage = f"(char*)__builtin_assume_aligned(data, {_STORAGE_ALIGNMENT})"
    byte = f"byte{number}({', '.join(INDEX_NAMES[: accessor.rank])})"
    return f"auto* address = (decltype(&data->{field.name}))({storage} + {byte});"


def _field_checks(name: str, records: np.dtype, field: Member) -> list[str]:
    """NVRTC has no `offsetof`, and `__INTADDR__` is what NVIDIA's own headers use for it."""
    facts = (
        f"__INTADDR__(&((T*)0)->{field.name}) == {records.fields[field.name][1]}",  # type: ignore[index]
        f"sizeof(*address) == {field.nbytes}",
        f"alignof(decltype(*address)) <= {field.dtype.itemsize}",
    )
    problem = f"its struct and its dtype differ in the place, size or alignment of {field.name}"
    return [
        _same_size(records),
        f'static_assert({" && ".join(facts)}, "{problem}");',
        _mark(name, field.nbytes),
    ]


def _same_size(dtype: np.dtype) -> str:
    problem = "its pointer is to another type than its elements have"
    return f'static_assert(sizeof(T) == {dtype.itemsize}, "{problem}");'


def _mark(name: str, size: int) -> str:
    return f'LE_MARK(address, "{ELEMENT_MARK} {name} {size}");'
