"""The exports for C, C++ and CUDA."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layoutevo.export.contents import TEMPLATES, ExportedArray, exported_arrays, header_lines
from layoutevo.export.text import identifier
from layoutevo.layout.source import Code, Language, Names, cuda_integer
from layoutevo.result.record import Record
from layoutevo.runtime.expression import EXTENT, INDEX, NUMBER, Expression, in_order, leaves
from layoutevo.runtime.scheme import Padding

_C_TYPES = {
    "bool": "unsigned char",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}
_DEPOSIT = "_pdep_u64"


@dataclass(frozen=True)
class _Arithmetic:
    """One array's functions. A list of bodies has one with shifts, then any with bit deposit."""

    array: ExportedArray
    cuda: bool

    @property
    def item(self) -> str:
        return _C_TYPES.get(self.array.dtype, f"{self.array.dtype}_t")

    @property
    def wide(self) -> str:
        """The type of extents and sizes."""
        return "long long" if self.cuda else "size_t"

    @property
    def tuned_integer(self) -> str:
        """The type of indices and offsets at the tuned shape."""
        return cuda_integer(self.array.layout.size) if self.cuda else self.wide

    @property
    def any_integer(self) -> str:
        """The type of indices and offsets at any extents."""
        return "LAYOUTEVO_INDEX" if self.cuda else self.wide

    @property
    def always_strided(self) -> bool:
        return not self.array.layout.scheme.tile

    @property
    def always_exhaustive(self) -> bool:
        return self.always_strided and set(self.array.layout.scheme.padding) == {Padding()}

    @cached_property
    def fields(self) -> dict[Expression, str]:
        """Those of both formulas, so that files compiled with and without deposit can share a geometry."""
        numbers = [n for kind in self._kinds for n in self.array.layout.scheme.formula(kind).numbers]
        return {number: f"c{n}" for n, number in enumerate(dict.fromkeys(numbers))}

    @property
    def binding(self) -> Code:
        """The size of the storage, and then each field."""
        size = self.array.layout.scheme.formula(False).size
        return Language(self.wide).code([size, *self.fields], {EXTENT: self.array.extents})

    @property
    def tuned_offsets(self) -> list[list[str]]:
        offset = self.array.layout.geometry.offset(leaves(INDEX, len(self.array.indices)))
        return _distinct([self._body(self.tuned_integer, kind, offset, {}) for kind in self._kinds])

    @property
    def any_offsets(self) -> list[list[str]]:
        bodies = []
        for kind in self._kinds:
            formula = self.array.layout.scheme.formula(kind)
            names = {NUMBER: [f"g.{self.fields[number]}" for number in formula.numbers]}
            unused = [] if formula.numbers else ["(void)g;"]
            bodies.append(unused + self._body(self.any_integer, kind, formula.offset, names))
        return _distinct(bodies)

    @property
    def _kinds(self) -> tuple[bool, ...]:
        """Without bit deposit and with it. A GPU has none."""
        return (False,) if self.cuda else (False, True)

    def _body(self, integer: str, with_deposit: bool, offset: Any, names: Names) -> list[str]:
        indices, parts = self.array.indices, set(in_order([offset]))
        unused = [f"(void){i};" for i, leaf in zip(indices, leaves(INDEX, len(indices))) if leaf not in parts]
        language = Language(integer, _DEPOSIT if with_deposit else None)
        return unused + language.body(offset, {INDEX: indices, **names})


def _distinct(bodies: Sequence[list[str]]) -> list[list[str]]:
    return [bodies[0], *(body for body in bodies[1:] if _DEPOSIT in "".join(body))]


def header_file(result: Record, language: str) -> str:
    header, prefix = header_lines(result), identifier(result.name)
    arrays = exported_arrays(result)
    return TEMPLATES.get_template(f"{language}.j2").render(
        header=header,
        guard=f"LAYOUTEVO_{language.upper()}_{hashlib.sha256(str(header).encode()).hexdigest()[:8].upper()}",
        arrays={f"{prefix}_{array.id}": _Arithmetic(array, language == "cuda") for array in arrays},
    )
