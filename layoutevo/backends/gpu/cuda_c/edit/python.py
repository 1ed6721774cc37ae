"""The Python side of an edit: the functions that pack and unpack, and a second entry for each kernel."""

import ast
import json
import keyword
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import takewhile
from typing import NamedTuple

from layoutevo.backends.gpu.cuda_c.edit.arrays import Array
from layoutevo.backends.gpu.cuda_c.edit.forms import Form
from layoutevo.backends.gpu.cuda_c.edit.indexing import TEMPLATES, Indexing, Names
from layoutevo.backends.gpu.cuda_c.edit.owner import SourceOwner
from layoutevo.backends.gpu.cuda_c.kernel import CudaKernel
from layoutevo.backends.gpu.cuda_c.state import ATTRIBUTES, runs_alone
from layoutevo.backends.gpu.handover import Helpers
from layoutevo.backends.gpu.variants import Variant
from layoutevo.cuda.grids import BUILT_INS, MOST_ROWS_OF_BLOCKS, exchanged
from layoutevo.cuda.library import Build
from layoutevo.handover.storage import as_tuple, transposition
from layoutevo.program import CudaProgram
from layoutevo.program.cuda import function_name

_LINE = 100  # characters


class Packer(NamedTuple):
    """The names of the functions for a form. With `flat`, the kernel counts on the plain array's order."""

    form: Form
    pack: str
    unpack: str
    places: str
    columns: str
    flat: bool


class Rewritten(NamedTuple):
    """By kernel: its variant, and whether it writes each array. `restrict` is the macro for that word."""

    variants: Mapping[str, Variant]
    restrict: str
    written: Mapping[str, Mapping[str, bool]]


class Entry(NamedTuple):
    name: str
    kernel: str
    packed: str
    parameters: list[str]
    checks: list[str]
    lines: list[str]


class PythonFile:
    """What all the edits in one file share. `imports` are the statements that they need."""

    def __init__(self, owner: SourceOwner) -> None:
        self.source, self.names = owner.file, Names(owner.file.words)
        self.packers: dict[Form, Packer] = {}
        self.holder = self.are_apart = ""
        self.helpers = Helpers(self.names)
        self.imports: list[str] = []
        self.texts: list[str] = []

    def imported(self, module: str, member: str = "", short: str = "") -> str:
        name, statement = self.source.name_for(module, member, short)
        self.imports += [statement] * bool(statement and statement not in self.imports)
        return name

    def add_imports(self) -> None:
        """Those of the standard library go with their like, or else first."""
        opening = [
            *takewhile(
                lambda one: isinstance(one, ast.Import | ast.ImportFrom | ast.Expr), self.source.tree.body
            )
        ]
        present = [one for one in opening if not isinstance(one, ast.Expr)]
        standard = sorted(filter(_is_standard, self.imports)) if present else []
        for statement in [one for one in self.imports if one not in standard]:
            self.source.add_import(statement)
        if earlier := [one for one in present if standard and _is_standard(ast.unparse(one))]:
            self.source.add_after(earlier[-1], "\n".join(standard))
        elif standard:
            self.source.add_before(present[0], "\n".join([*standard, ""]))


def kernel_name(owner: SourceOwner, kernel: str) -> str:
    """What the Python file calls it, or else the CUDA source."""
    return (len(owner.program.kernel_names) == 1 and owner.name_of(owner.program.kernel)) or function_name(
        kernel
    )


def attributes_of(program: CudaProgram) -> dict[str, int]:
    """The settings of the user's kernel, which matter only to a launch with dynamic shared memory."""
    can_tell = runs_alone(program.kernel) or isinstance(program.kernel, CudaKernel)
    names = ATTRIBUTES if can_tell and any(one.shared_mem for one in program.launches) else ()
    return {name: value for name in names if (value := getattr(program.kernel, name)) not in (None, -1)}


class Entries:
    """`text` defines an entry for each kernel, by the `names` here, and the function `compiler` for them."""

    def __init__(
        self,
        owner: SourceOwner,
        file: PythonFile,
        indexing: Indexing,
        arrays: Sequence[Array],
        symbols: Mapping[str, str],
        layouts: str,
        rewritten: Rewritten,
    ) -> None:
        self._file, self._rewritten = file, rewritten
        has_packed, swaps = (
            any(one.is_packed for one in arrays),
            any(one.swaps for one in rewritten.variants.values()),
        )
        self._owner, self._indexing, new = owner, indexing, file.names.new
        self._cp = file.imported("cupy", short="cp")
        self._is_named_by_expression = owner.program.build.backend == "nvrtc" and any(
            symbol != name for name, symbol in symbols.items()
        )
        self._symbols = {name: name if self._is_named_by_expression else symbols[name] for name in symbols}
        self.compiler, suffix = (
            (new("compiled_for_packed"), "packed") if has_packed else (new("compiled"), "fast")
        )
        self.names = {one: new(f"{kernel_name(owner, one)}_{suffix}") for one in owner.program.kernel_names}
        packers, holder_is_new = [], has_packed and not file.holder
        test_is_new = rewritten.restrict and not file.are_apart
        file.holder = new("Packed") if holder_is_new else file.holder
        file.are_apart = new("are_apart") if test_is_new else file.are_apart
        for array in arrays:
            if array.is_packed and array.form not in file.packers:
                own = indexing.functions[array.form]
                stem, is_flat = own.stem, bool(own.flat or own.by_row)
                names = map(new, (f"pack_{stem}", f"unpack_{stem}", f"{stem}_places", f"{stem}_columns"))
                packers.append(file.packers.setdefault(array.form, Packer(array.form, *names, is_flat)))  # type: ignore[call-arg,arg-type]
        verb = "runs" if len(self.names) == 1 else "run"
        why = f"{' and '.join(self.names.values())} {verb} faster with {layouts}."
        self.text = TEMPLATES.get_template("python.j2").render(
            why=textwrap.wrap(why + " Pack once, launch many times, and then unpack." * has_packed, _LINE),
            are_apart=test_is_new and file.are_apart,
            restrict=rewritten.restrict,
            swaps=swaps,
            built_ins=f"({', '.join(map(_quoted, BUILT_INS))})",
            indexing_name=indexing.shapes and new("PACKED_INDEXING"),
            indexing=indexing.text,
            integer=indexing.integer,
            cp=self._cp,
            holder=file.holder,
            holder_is_new=holder_is_new,
            named_tuple=holder_is_new and file.imported("typing", "NamedTuple"),
            cache=file.imported("functools", "cache"),
            packers=packers,
            compiler=self.compiler,
            source=", ".join(
                [*[_quoted(owner.prefix.removesuffix("\n"))] * bool(owner.prefix), owner.expression]
            ),
            making=self._making(),
            entries=[*map(self._entry, self.names)],
            transposition=transposition,
            quoted=_quoted,
        )

    def _making(self) -> list[str]:
        """The lines that make a kernel of `source`, with the settings of the user's own."""
        owner, program, usual = self._owner, self._owner.program, asdict(Build())
        own = owner.name_of(program.kernel)
        settings = {key: repr(value) for key, value in asdict(program.build).items() if value != usual[key]}
        settings |= {"options": f"{own}.options"} if own and "options" in settings else {}
        more = "".join(f", {key}={value}" for key, value in settings.items())
        kernel = f"{self._cp}.RawKernel(source, name{more})"
        if self._is_named_by_expression:
            kernel = f"{self._cp}.RawModule(code=source, name_expressions=[name]{more}).get_function(name)"
        lines = [f"kernel.{name} = {value}" for name, value in attributes_of(program).items()]
        return [f"kernel = {kernel}", *lines, "return kernel"] if lines else [f"return {kernel}"]

    def _entry(self, kernel: str) -> Entry:
        taken = Names({*keyword.kwlist, "grid", "block", "args", "options", "kernel", "max", "is_large"})
        taken |= {self.compiler, self._file.are_apart, "is_apart", "swaps", "exchanged"}
        names = {one: taken.new(one) for one in self._owner.program.parameters(kernel)}
        arrays = {
            names[one.parameters[kernel]]: one for one in self._indexing.shapes if kernel in one.parameters
        }
        stored = {name: name + ".storage" * one.is_packed for name, one in arrays.items()}
        checks = [
            f"{name}{transposition(one.form.given)}.flags.c_contiguous"
            for name, one in arrays.items()
            if not one.is_packed
        ]
        for length, array in self._indexing.row_lengths.get(function_name(kernel), ()):
            checks.append(
                f"{names[length]} == {names[array.parameters[kernel]]}.shape[{array.form.given[1]}]"
            )
        # An array of another kernel's needs some shape, so that the source compiles.
        shapes = {
            macro: f"{names[one.parameters[kernel]]}.shape"
            if kernel in one.parameters
            else str((1,) * len(one.form.given))
            for one, macro in self._indexing.shapes.items()
            if one.form in self._indexing.functions
        }
        sizes = [f"{one}.size" for one in stored.values()] or ["0"]
        lines, settings, variant = [], [], self._rewritten.variants[kernel]
        if self._indexing.shapes:
            lines += (
                _call("is_large = max", sizes, " >= 2**30")
                if sizes[1:]
                else [f"is_large = {sizes[0]} >= 2**30"]
            )
            settings.append("is_large")
        if variant.restricts:
            is_written = self._rewritten.written[kernel]
            sides = [
                ", ".join(stored.get(names[one], names[one]) for one in is_written if is_written[one] == side)
                for side in (True, False)
            ]
            lines += _call(f"is_apart = {self._file.are_apart}", [f"[{one}]" for one in sides])
            settings.append("is_apart=is_apart")
        if variant.swaps:
            exchange = self._file.helpers.name_of(exchanged)
            lines += [
                f"if swaps := grid[0] <= {MOST_ROWS_OF_BLOCKS}:  # a grid can be longer only along x",
                f"    grid, block = {exchange}(grid), {exchange}(block)",
            ]
            settings.append("swaps=swaps")
        settings += map("=".join, shapes.items())
        lines += _call(f"kernel = {self.compiler}", [_quoted(self._symbols[kernel]), *settings])
        args = [stored.get(one, one) for one in names.values()]
        if len(launch := _call("kernel", ["grid", "block", as_tuple(args), "**options"])) > 1:
            launch = [*_call("args = ", args), "kernel(grid, block, args, **options)"]
        lines += launch
        packed = ", ".join(name for name, one in arrays.items() if one.is_packed)
        return Entry(
            self.names[kernel], kernel_name(self._owner, kernel), packed, [*names.values()], checks, lines
        )


def _call(function: str, arguments: Sequence[str], after: str = "") -> list[str]:
    """On one line if it fits."""
    inside = ", ".join(arguments)
    if len(function + inside + after) < _LINE:
        return [f"{function}({inside}){after}"]
    return [f"{function}(", *(f"    {line}" for line in textwrap.wrap(inside, _LINE)), f"){after}"]


def _is_standard(statement: str) -> bool:
    return statement.split()[1].partition(".")[0] in sys.stdlib_module_names


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
