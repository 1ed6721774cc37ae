"""The C side of an edit: macros in the subscripts, and the text that defines them for packed arrays."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from layoutevo.backends.gpu.cuda_c.edit.arrays import Array
from layoutevo.backends.gpu.cuda_c.edit.forms import Form
from layoutevo.backends.gpu.cuda_c.edit.owner import CudaSource
from layoutevo.backends.gpu.cuda_c.edit.pointers import Uses
from layoutevo.backends.gpu.cuda_c.edit.subscripts import Subscripts
from layoutevo.backends.gpu.cuda_c.edit.syntax import Syntax
from layoutevo.handover.functions import free_name

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Names(set[str]):
    """Those that are taken."""

    def new(self, wanted: str) -> str:
        self.add(name := free_name(wanted, self))
        return name


@dataclass
class _Functions:
    """The names of the C functions for a form. Those that no subscript needs are empty."""

    form: Form
    stem: str
    index: str
    flat: str = ""
    by_row: str = ""
    record: str = ""
    struct: str = ""
    macro: str = ""
    members: Sequence[str] = ()
    used_fields: set[str] = field(default_factory=set)
    copies_records: bool = False

    @property
    def scalars(self) -> list[str]:
        """Each scalar of a record, in the order of its struct."""
        dtype: Any = self.form.records
        names = sorted(dtype.names, key=lambda name: dtype.fields[name][1])
        return [
            name + "".join(f"[{i}]" for i in at) for name in names for at in np.ndindex(dtype[name].shape)
        ]


class Indexing:
    """Making one edits the `source`. `scalars` are the parameters that may be an array's row length.

    `shapes` has the macro that must list each array's extents, and `integer` that for the type of an offset.
    `row_lengths` has, by kernel, the parameters that must equal the length of an array's rows.
    """

    def __init__(
        self,
        syntax: Syntax,
        source: CudaSource,
        arrays: Sequence[Array],
        scalars: Mapping[Array, Sequence[str]],
    ) -> None:
        self._syntax, self._source, self._arrays = syntax, source, arrays
        self._names = Names({*source.words, *re.findall(r"\w+", " ".join(syntax.program.build.options))})
        self.integer = self._names.new("INDEX")
        self.shapes: dict[Array, str] = {}
        self.row_lengths: dict[str, list[tuple[str, Array]]] = {}
        self.functions: dict[Form, _Functions] = {}
        self.checks: dict[str, list[str]] = {}
        """By kernel, conditions for the compiler, which hold if its pointers have the arrays' dtypes."""
        self._macros: list[str] = []
        self._plain_macros: list[str] = []
        for array in arrays:
            if array.is_packed:
                self._edit(array, scalars.get(array, ()))
            elif names := [*filter(syntax.program.has_accessor, dict.fromkeys(array.parameters.values()))]:
                self._define_accessors(array, names)
        if self._plain_macros:
            condition = f"#ifndef {self.integer}  // For packed arrays, these say where an element lies."
            source.add_at_the_top("\n".join([condition, *self._plain_macros, "#endif", ""]))

    @property
    def text(self) -> str:
        return TEMPLATES.get_template("indexing.j2").render(
            integer=self.integer, forms=self.functions.values(), macros=self._macros
        )

    def _edit(self, array: Array, scalars: Sequence[str]) -> None:
        syntax, names = self._syntax, self._names
        launched = [*map(syntax.kernel, syntax.program.kernel_names)]
        parameters = [(syntax.kernel(kernel), name) for kernel, name in array.parameters.items()]
        uses = Uses(syntax, array.name, array.dtype, parameters, launched)
        flat, by_row, start = (names.new(f"{array.name}_{word}") for word in ("AT", "IN_ROW", "start"))
        subscripts = Subscripts(uses, self._source, flat, by_row, start, scalars)
        subscripts.edit()
        own, shape = self._functions_for(array), self._shape_of(array)
        own.used_fields |= uses.elements.fields
        own.copies_records |= uses.elements.copies_records
        self._define_accessors(array, [*dict.fromkeys(one.name for one in uses.accessors.values())])
        if len(uses.accesses) > subscripts.count_by_row:
            own.flat = own.flat or names.new(f"{own.stem}_from_flat")
        if uses.accesses and own.record:
            self._plain_macros.append(f"#define {flat}(records, at) records[at]")
            self._macros.append(
                f"#define {flat}(records, at) {own.record}(records, {own.flat}(at, {shape}), {shape})"
            )
        elif len(uses.accesses) > subscripts.count_by_row:
            self._plain_macros.append(f"#define {flat}(at) (at)")
            self._macros.append(f"#define {flat}(at) {own.flat}(at, {shape})")
        if subscripts.assumed:
            own.by_row = own.by_row or names.new(f"{own.stem}_from_row")
            self._plain_macros.append(f"#define {by_row}(i, j, n) ((i) * (n) + (j))")
            self._macros.append(f"#define {by_row}(i, j, n) {own.by_row}((i) * (n) + (j), i, j, n, {shape})")
        for kernel, length in sorted(subscripts.assumed):
            self.row_lengths.setdefault(kernel, []).append((length, array))
        for kernel, name in array.parameters.items():
            self.checks.setdefault(kernel, []).extend(_type_checks(name, array.dtype, uses.elements.fields))

    def _define_accessors(self, array: Array, names: Sequence[str]) -> None:
        for name in names:
            if not array.is_packed and array.form.storage.rank == 1:
                self._macros.append(f"#define {name}(...) {name}[__VA_ARGS__]")
                self._shape_of(array)
                continue
            own, shape = self._functions_for(array), self._shape_of(array)
            place = f"{own.index}(__VA_ARGS__, {shape})"
            element = f"{own.record}({name}, {place}, {shape})" if own.record else f"{name}[{place}]"
            self._macros.append(f"#define {name}(...) {element}")

    def _shape_of(self, array: Array) -> str:
        if array not in self.shapes:
            self.shapes[array] = self._names.new(f"{array.name}_SHAPE")
        return self.shapes[array]

    def _functions_for(self, array: Array) -> _Functions:
        if array.form not in self.functions:
            stem, new = stem_of(array, self._arrays), self._names.new
            own = self.functions[array.form] = _Functions(array.form, stem, new(f"{stem}_index"))
            if array.form.fields:
                own.record, own.struct, own.macro = (
                    new(f"{stem}_record"),
                    new(f"{stem}_Fields"),
                    new(f"{stem}_FIELD"),
                )
                taken = Names({*array.form.fields, "name", "byte"})
                own.members = [*map(taken.new, ("bytes", "place", "count", "Record", "record"))]
        return self.functions[array.form]


def stem_of(array: Array, arrays: Sequence[Array]) -> str:
    """What the functions for its form are named after: the array, unless others have that form too."""
    is_alone = array.is_packed and sum(one.form == array.form for one in arrays) == 1
    return array.name if is_alone else array.form.kind


def _type_checks(pointer: str, dtype: Any, fields: set[str]) -> list[str]:
    checks = [f"sizeof(*{pointer}) == {dtype.itemsize}"]
    for name in sorted(fields):
        member, (kind, offset) = f"{pointer}->{name}", dtype.fields[name][:2]
        checks += [
            f"sizeof({member}) == {kind.itemsize}",
            f"alignof(decltype({member})) <= {kind.base.itemsize if kind.base.kind in 'biufc' else 1}",
            f"__INTADDR__(&((decltype(+{pointer}))0)->{name}) == {offset}",
        ]
    return checks
