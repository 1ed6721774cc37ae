"""Arguments that are structs of pointers. Each pointer becomes a parameter, such as `fields_u`."""

import gc
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from layoutevo.backends.gpu.ptx.text import edited
from layoutevo.cuda.library import cupy
from layoutevo.errors import InputError
from layoutevo.packed.gpu.plain import is_whole_allocation
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import Member

_POINTER_BYTES = 8
_LOWEST_ADDRESS = 1 << 32  # a smaller number is a count
_arrays_at: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Struct:
    """What `pack` gives for a struct. `struct["u"]` is the array that a member leads to, or its value."""

    record: np.void
    arrays: Mapping[str, Any]

    def __getitem__(self, field: str) -> Any:
        return self.arrays[field] if field in self.arrays else self.record[field]

    def as_record(self, are_null: bool = False) -> np.void:
        """With the addresses of its arrays, which must be plain."""
        record: Any = np.array(self.record).copy()
        for field, array in self.arrays.items():
            record[field] = 0 if are_null else array.data.ptr
        return record[()]


def opened(value: Any) -> Struct | None:
    """With the CuPy array that starts at each address in it, where that array is a whole allocation."""
    if isinstance(value, Struct) or not (isinstance(value, np.void) and value.dtype.names):
        return value if isinstance(value, Struct) else None
    kinds = {field: value.dtype[field] for field in value.dtype.names}
    numbers = {
        f: int(value[f]) for f, kind in kinds.items() if kind.kind in "iu" and kind.itemsize == _POINTER_BYTES
    }
    if unknown := {one for one in numbers.values() if one >= _LOWEST_ADDRESS and one not in _arrays_at}:
        arrays = [one for one in gc.get_objects() if issubclass(type(one), cupy().ndarray)]
        found = [one for one in arrays if one.data.ptr in unknown and one.size and is_whole_allocation(one)]
        _arrays_at.update({one.data.ptr: one for one in sorted(found, key=lambda one: one.ndim)})
    known = {field: _arrays_at.get(address) for field, address in numbers.items()}
    return Struct(value, {field: one for field, one in known.items() if one is not None})


def members_in(values: Mapping[str, Any], places: Collection[str] | None = None) -> tuple[Member, ...]:
    """Those that lead to an array now, or those with these `places`."""
    structs = {name: found for name, value in values.items() if (found := opened(value))}
    members = [
        Member(name, field, struct.record.dtype.fields[field][1])  # type: ignore[index]
        for name, struct in structs.items()
        for field in struct.arrays
    ]
    for one in (one for one in members if one.place in values):
        raise InputError(f"{one.place} is a parameter, and the name for {one.struct}.{one.field}. Rename it.")
    return tuple(one for one in members if places is None or one.place in places)


def taken_apart(values: Mapping[str, Any], members: Collection[Member]) -> dict[str, Any]:
    """The structs keep no address of a member, so no trial can reach the caller's arrays."""
    structs: dict[str, Any] = {one.struct: opened(values[one.struct]) for one in members}
    arrays = {one.place: structs[one.struct].arrays[one.field] for one in members}
    for name, struct in structs.items():
        own = {one.field: None for one in members if one.struct == name}
        structs[name] = Struct(struct.record, own).as_record(are_null=True)
    return {**values} | structs | arrays


def put_together(values: Mapping[str, Any], members: Collection[Member]) -> dict[str, Any]:
    """The reverse of `taken_apart`."""
    structs = {
        name: Struct(values[name], {one.field: values[one.place] for one in members if one.struct == name})
        for name in {one.struct for one in members}
    }
    places = {one.place for one in members}
    return {name: structs.get(name, value) for name, value in values.items() if name not in places}


def with_members(program: CudaProgram, members: tuple[Member, ...]) -> CudaProgram:
    """The kernel puts each new parameter into its own copy of the struct, first of all."""
    if not members:
        return program
    (kernel,), structs = program.kernel_names, dict.fromkeys(one.struct for one in members)
    head, (start, end) = program.definition(kernel), program.body(kernel)
    statements = [f"const auto le_struct_{name} = {name};" for name in structs]
    statements += ["{", *(f"auto {name} = le_struct_{name};" for name in structs)]
    statements += [
        f"memcpy((char*)&{one.struct} + {one.offset}, &{one.place}, {_POINTER_BYTES});" for one in members
    ]
    parameters = "".join(f", void* {one.place}" for one in members)
    edits = [
        (head.end(1), head.end(1), parameters),
        (start, start, " ".join([*statements, "{"])),
        (end, end, "}}"),
    ]
    return replace(program, source=edited(program.source, edits), members=members)
