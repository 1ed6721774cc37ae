"""The small functions that an edit adds to a file: for subscripts, for packing and for unpacking."""

import json
import keyword
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from textwrap import dedent

from layoutevo.handover.functions import free_name
from layoutevo.handover.source import PythonSource
from layoutevo.handover.storage import as_tuple, transposition
from layoutevo.handover.values import Array, identifier
from layoutevo.layout.source import EXTENT_NAMES, INDEX_NAMES

LINE_WIDTH = 100  # a line of ours that would be longer is broken
INTEGER, WHOLE, SLICE = "i", ":", "s"
"""The letters of a pattern, which says what a subscript has on each axis."""


@dataclass(frozen=True)
class Style:
    """`on_gpu` writes for numba.cuda and CuPy. `unsigned` subscripts spare numba its test for negative ones.

    A kernel that packs for itself needs `jitted_packing`. With `orders_as_tuned`, a packed array stands for
    one in the order that was tuned. That does not hold in a script, whose other branches may pass another.
    """

    on_gpu: bool = False
    unsigned: bool = False
    jitted_packing: bool = False
    orders_as_tuned: bool = False


class Support:
    """Each method gives the name of a function, and writes it when it is first asked for.

    `imports` has the statements that the file needs for them.
    """

    def __init__(self, source: PythonSource, style: Style) -> None:
        self._source, self.style = source, style
        self._names: dict[Hashable, str] = {}
        self.texts: list[str] = []
        self.imports: list[str] = []

    def imported(self, module: str, member: str = "", short: str = "") -> str:
        """What the file calls a module, or a member of one."""
        name, statement = self._source.name_for(module, member, short)
        self.imports += [statement] * bool(statement and statement not in self.imports)
        return name

    @property
    def np(self) -> str:
        return self.imported("numpy", short="np")

    @property
    def xp(self) -> str:
        """The module of the arrays that are packed."""
        return self.imported("cupy", short="cp") if self.style.on_gpu else self.np

    @property
    def njit(self) -> str:
        return self.imported("numba", "njit")

    @property
    def _for_kernels(self) -> str:
        return f"@{self.imported('numba', 'cuda')}.jit(device=True)" if self.style.on_gpu else f"@{self.njit}"

    def _add(self, key: Hashable, wanted: str, write: Callable[[str], str]) -> str:
        if key not in self._names:
            name = self._names[key] = free_name(wanted, {*self._source.words, *self._names.values()})
            self.texts.append(write(name).strip("\n"))
        return self._names[key]

    def _fixed(self, name: str, text: str) -> str:
        """A function that is the same in every patch."""
        return self._add(name, name, lambda free: dedent(text).replace(f"def {name}(", f"def {free}("))

    @property
    def on_gpu(self) -> bool:
        return self.style.on_gpu

    def from_start(self) -> str:
        return self._fixed(
            "from_start",
            f'''
            {self._for_kernels}
            def from_start(i, extent):
                """A negative index counts from the end of the array, and not from that of its padding."""
                return int(i) + extent * (i < 0)
            ''',
        )

    def at(self, array: Array, index: list[str], shape: str) -> str:
        """The subscript of an element in storage that is not strided."""
        storage = array.storage
        names, extents = INDEX_NAMES[: storage.rank], [f"shape[{axis}]" for axis in range(storage.rank)]
        lines = [
            f"{names[a]} = int({names[a]}) + {extents[a]} * ({names[a]} < 0)" for a in sorted(array.wrapping)
        ]
        lines += [" = ".join(twisted)] if (twisted := storage.twisted(names, extents)) else []
        takes_shape = any("shape[" in line for line in lines)
        subscripts = storage.subscripts(names)
        if self.style.unsigned:
            subscripts = [f"{self.np}.uintp({one})" for one in subscripts]
        parameters = [*names, *["shape"] * takes_shape]
        # Only in its caller can LLVM see that a skew's remainder is constant along a diagonal.
        decorator = self._for_kernels + '(inline="always")' * (storage.is_skewed and not self.on_gpu)
        name = self._add(
            ("at", storage, frozenset(array.wrapping)),
            f"{array.label}_at",
            lambda name: _function(decorator, name, parameters, [*lines, _returned(subscripts)]),
        )
        return f"{name}({', '.join([*index, *[shape] * takes_shape])})"

    def part(self, array: Array, pattern: str, assignment: str = "") -> str:
        """It copies a row or a slice out of storage that is not strided, or assigns to one by `=` or `+=`.

        An update is not written as `part + values`, which numba would fuse with the expression for
        `values`, and so round otherwise.
        """
        names, stores = INDEX_NAMES[: len(pattern)], bool(assignment)
        free = [(axis, names[axis]) for axis, kind in enumerate(pattern) if kind != INTEGER]
        parameters = ["packed", "shape"]
        parameters += [
            name + "_slice" * (kind == SLICE) for name, kind in zip(names, pattern) if kind != WHOLE
        ]
        lines = [
            f"{name}_range = range(*{name}_slice.indices(shape[{axis}]))"
            if pattern[axis] == SLICE
            else f"{name}_range = range(shape[{axis}])"
            for axis, name in free
        ]
        lengths = as_tuple([f"len({name}_range)" for _, name in free])
        if assignment in ("", "="):
            verb = "set" if stores else "get"
            lines += [f"part = {self.np}.empty({lengths}, packed.dtype)", *["part[:] = values"] * stores]
        else:
            verb, old = "update", f"{self.part(array, pattern)}({', '.join(parameters)})"
            lines += [f"part = {old}", f"part {assignment} values"]
        lines += [
            "    " * n + f"for at_{name}, {name} in enumerate({name}_range):"
            for n, (_, name) in enumerate(free)
        ]
        sides = [
            f"part[{', '.join(f'at_{name}' for _, name in free)}]",
            f"packed[{self.at(array, [*names], 'shape')}]",
        ]
        lines += [
            "    " * len(free) + " = ".join(sides[:: -1 if stores else 1]),
            *["return part"] * (not stores),
        ]
        parameters += ["values"] * stores
        return self._add(
            ("part", array.storage, frozenset(array.wrapping), pattern, assignment),
            f"{verb}_{array.label}_part",
            lambda name: _function(self._for_kernels, name, parameters, lines),
        )

    def pack(self, array: Array, in_kernel: bool = False) -> str:
        """It gives the storage, or for an array that is not edited a view of that."""
        return self._copier("pack", array, in_kernel)

    def unpack(self, array: Array, in_kernel: bool = False) -> str:
        """It writes into an array of the original shape, and returns that."""
        return self._copier("unpack", array, in_kernel)

    def _copier(self, verb: str, array: Array, in_kernel: bool) -> str:
        """`verb` is "pack" or "unpack"."""
        is_jitted, wanted = in_kernel or self.style.jitted_packing, f"{verb}_{array.label}"
        if not array.buffer.fields:
            return self._copier_of_numbers(verb, array, wanted, is_jitted)
        lines = self._packing_of_records(array) if verb == "pack" else self._unpacking_of_records(array)
        return self._add((verb, array), wanted, self._copier_text(verb, "records", lines, is_jitted))

    def _copier_of_numbers(self, verb: str, array: Array, wanted: str, is_jitted: bool) -> str:
        is_jitted = is_jitted or not (array.storage.is_strided or self.on_gpu)
        lines = self._packing(array, is_jitted) if verb == "pack" else self._unpacking(array, is_jitted)
        text = self._copier_text(verb, "array", self._through_cupy(verb, lines), is_jitted)
        return self._add((verb, array.storage, array.is_edited, is_jitted), wanted, text)

    def _copier_text(self, verb: str, plain: str, lines: list[str], is_jitted: bool) -> Callable[[str], str]:
        parameters = [plain] if verb == "pack" else ["packed", plain]
        return lambda name: _function(f"@{self.njit}" if is_jitted else "", name, parameters, lines)

    def _through_cupy(self, verb: str, lines: list[str]) -> list[str]:
        """On a GPU, CuPy does the copying. The result is numba's kind of array, which launches faster."""
        if not self.on_gpu:
            return lines
        if verb == "unpack":
            return [f"packed, array = {self._as_cupy()}(packed), {self._as_cupy()}(array)", *lines[:-1]]
        returned = f"return {self._as_numba}({lines[-1].removeprefix('return ')})"
        return [f"array = {self._as_cupy()}(array)", *lines[:-1], returned]

    @property
    def _as_numba(self) -> str:
        return f"{self.imported('numba', 'cuda')}.as_cuda_array"

    def _as_cupy(self) -> str:
        return self._fixed(
            "as_cupy",
            f'''
            def as_cupy(array):
                """A view. An array on the host is refused, since only a copy of it would be filled."""
                return {self.xp}.asarray({self._as_numba}(array))
            ''',
        )

    def _field(self, name: str) -> str:
        """The code for a view of one field of `records`."""
        if not self.on_gpu:
            return f"records[{quoted(name)}]"
        function = self._fixed(
            "field_of",
            f"""
            def field_of(records, name):
                kind, start = records.dtype.fields[name][:2]
                raw = {self._as_cupy()}(records)[..., None].view({self.xp}.uint8)
                own = raw[..., start : start + kind.itemsize]
                return own.view(kind.base).reshape(records.shape + kind.shape)
            """,
        )
        return f"{function}(records, {quoted(name)})"

    def _packing(self, array: Array, is_jitted: bool) -> list[str]:
        storage, extents = array.storage, EXTENT_NAMES[: array.storage.rank]
        if storage.is_f_order and not (array.is_edited or is_jitted):
            return ['return array.copy(order="F")']
        if storage.is_dense and array.is_edited and not storage.is_c_order:
            # `.T` would let an array with more axes through.
            return [f"return array.transpose({storage.order}).copy()"]
        if storage.is_dense:
            return [f"return array{transposition(storage.order)}.copy(){storage.view('')}"]
        return [
            _unpacked_shape(extents),
            f"packed = {self.xp}.zeros({as_tuple(storage.extents(extents))}, array.dtype)",
            *self._copying(array, is_jitted, packs=True),
            f"return {'packed' if array.is_edited else storage.view('packed')}",
        ]

    def _unpacking(self, array: Array, is_jitted: bool) -> list[str]:
        storage = array.storage
        if storage.is_strided and not is_jitted:
            return [f"array[...] = {storage.view('packed') if array.is_edited else 'packed'}", "return array"]
        shape = _unpacked_shape(EXTENT_NAMES[: storage.rank])
        return [shape, *self._copying(array, is_jitted, packs=False), "return array"]

    def _copying(self, array: Array, is_jitted: bool, packs: bool) -> list[str]:
        """Jitted code gets loops, since numba takes seconds to compile an assignment to a slice."""
        storage = array.storage
        names, extents = INDEX_NAMES[: storage.rank], EXTENT_NAMES[: storage.rank]
        if storage.is_strided and not is_jitted:
            return [_assignment(storage.view("packed"), "array", packs)]
        if not is_jitted:
            grids = f"{self.xp}.ix_(*map({self.xp}.arange, {as_tuple(extents)}))"
            twisted = storage.twisted(names, extents)
            return [
                f"{', '.join(names)}{',' * (len(names) == 1)} = {grids}",
                *([" = ".join(twisted)] if twisted else []),
                _assignment(f"packed[{', '.join(storage.subscripts(names))}]", "array", packs),
            ]
        if storage.is_strided:
            at = ", ".join(storage.subscripts(names) if packs or array.is_edited else names)
        else:
            at = self.at(array, [*names], as_tuple(extents))
        return [
            *(
                "    " * n + f"for {name} in range({extent}):"
                for n, (name, extent) in enumerate(zip(names, extents))
            ),
            "    " * len(names) + _assignment(f"packed[{at}]", f"array[{', '.join(names)}]", packs),
        ]

    def _of_a_field(self, verb: str, array: Array) -> str:
        return self._copier_of_numbers(verb, array, f"{verb}_field", self.style.jitted_packing)

    def _packing_of_records(self, array: Array) -> list[str]:
        def packed(name: str) -> str:
            field = self._field(name)
            return (
                f"{field}.copy()"
                if array.storage.is_c_order and not self.on_gpu
                else f"{self._of_a_field('pack', array)}({field})"
            )

        variables = field_variables(array)
        lines = [f"{variables[name]} = {packed(name)}" for name in array.fields]
        for group in array.groups:
            if len(together := [variables[name] for name in group if name in variables]) > 1:
                lines.append(f"{', '.join(together)} = {self.side_by_side()}({', '.join(together)})")
        return [*lines, _returned([*variables.values()])]

    def _unpacking_of_records(self, array: Array) -> list[str]:
        variables = field_variables(array)
        lines = [f"{', '.join(variables.values())}{',' * (len(variables) == 1)} = packed"]
        for name in (name for name in array.fields if name in array.written):
            field = self._field(name)
            if array.storage.is_c_order and not self.on_gpu:
                lines.append(f"{field}[...] = {variables[name]}")
            else:
                lines.append(f"{self._of_a_field('unpack', array)}({variables[name]}, {field})")
        return [*lines, "return records"]

    def side_by_side(self) -> str:
        arrays, part = "arrays", "cells[..., n]"
        if self.on_gpu:
            arrays, part = f"[*map({self._as_cupy()}, arrays)]", f"{self._as_numba}({part})"
        return self._fixed(
            "side_by_side",
            f'''
            def side_by_side(*arrays):
                """Copies of like arrays, whose elements take turns in memory."""
                cells = {self.xp}.stack({arrays}, axis=-1, casting="no")
                return [{part} for n in range(len(arrays))]
            ''',
        )

    def are_apart(self) -> str:
        # numba finds no globals for an `objmode` block in a module that was loaded by its path.
        is_mapped = self._fixed(
            "is_mapped",
            f"""
            @{self.njit}
            def is_mapped(array):
                with {self.imported("numba", "objmode")}(mapped="boolean"):
                    owner = array
                    while hasattr(owner.base, "base"):
                        owner = owner.base
                    mapped = type(owner.base).__name__ in ("mmap", "memoryview")
                return mapped
            """,
        )
        return self._fixed(
            "are_apart",
            f'''
            @{self.njit}
            def are_apart(a, b):
                """For a contiguous `a`. Two maps of one file can overlap although their addresses differ."""
                b = {self.np}.asarray(b)
                if not (b.flags.c_contiguous or b.flags.f_contiguous) or ({is_mapped}(a) and {is_mapped}(b)):
                    return False
                return a.ctypes.data + a.nbytes <= b.ctypes.data or b.ctypes.data + b.nbytes <= a.ctypes.data
            ''',
        )

    def write_back(self) -> str:
        return self._fixed(
            "write_back",
            f'''
            @{self.njit}
            def write_back(new, old, array):
                """Only the elements whose bits changed, since other threads may be filling the rest."""
                pair = {self.np}.empty(2, array.dtype)
                bits = pair.view({self.np}.uint8)
                for at in {self.np}.ndindex(array.shape):
                    pair[0], pair[1] = new[at], old[at]
                    for n in range(array.itemsize):
                        if bits[n] != bits[array.itemsize + n]:
                            array[at] = new[at]
                            break
            ''',
        )


def field_variables(array: Array) -> dict[str, str]:
    """The variable for each packed field, inside the functions that pack and unpack."""
    variables: dict[str, str] = {}
    for name in array.fields:
        wanted = identifier(name)
        variables[name] = free_name(wanted if _is_free(wanted) else f"field_{wanted}", variables.values())
    return variables


def _is_free(name: str) -> bool:
    return (
        name.isidentifier() and not keyword.iskeyword(name) and name not in ("records", "packed", "np", "cp")
    )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unpacked_shape(extents: tuple[str, ...]) -> str:
    return f"{', '.join(extents)}{',' * (len(extents) == 1)} = array.shape"


def _assignment(packed: str, plain: str, packs: bool) -> str:
    target, source = (packed, plain) if packs else (plain, packed)
    return f"{target}{'[...]' * (not target.endswith(']'))} = {source}"


def _returned(values: list[str]) -> str:
    line = f"return {', '.join(values)}" if len(values) > 1 else f"return {as_tuple(values)}"
    return (
        line
        if len(line) < LINE_WIDTH
        else "".join(["return (\n", *(f"        {one},\n" for one in values), "    )"])
    )


def _function(decorator: str, name: str, parameters: list[str], lines: list[str]) -> str:
    return "\n".join([decorator, f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in lines)])
