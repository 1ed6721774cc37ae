"""A plan as an edit of CUDA C and of the Python file that holds it.

The kernel stays what it was for plain arrays. Its second entry compiles the same source, with macros that
lead each subscript to the element's place in a packed array. Shared arrays are edited for both.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.code import is_array
from layoutevo.backends.gpu.cuda_c.edit.arrays import Array, arrays_of, merged_places
from layoutevo.backends.gpu.cuda_c.edit.indexing import Indexing
from layoutevo.backends.gpu.cuda_c.edit.owner import CudaSource, SourceOwner
from layoutevo.backends.gpu.cuda_c.edit.python import (
    Entries,
    PythonFile,
    Rewritten,
    attributes_of,
    kernel_name,
)
from layoutevo.backends.gpu.cuda_c.edit.shared import SharedArrayEdit
from layoutevo.backends.gpu.cuda_c.edit.syntax import Syntax
from layoutevo.backends.gpu.cuda_c.kernel import CudaKernel
from layoutevo.backends.gpu.cuda_c.source import with_stubs
from layoutevo.backends.gpu.cuda_c.state import runs_alone
from layoutevo.backends.gpu.handover import EditedTrial, Host, Packed, TunedBlock
from layoutevo.backends.gpu.packing import by_memory
from layoutevo.backends.gpu.ptx.text import edited
from layoutevo.backends.interface import Handover, Trial
from layoutevo.cuda.grids import Extents
from layoutevo.cuda.library import CompileError, compile_module, ptx_of
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forms import distinct
from layoutevo.handover.functions import Sources, free_name
from layoutevo.handover.storage import as_tuple
from layoutevo.layout import Layout, Plan
from layoutevo.program import CudaProgram, Launch, Place, Step
from layoutevo.program.axes import Axes

_OWN_HEADER = re.compile(r'#\s*include\s*"')
_ANY_HEADER = re.compile(r"#\s*include\b")
_FOLDER_OPTIONS = ("-I", "--include-path")


class Way(NamedTuple):
    """One that `names_rows` spares a loop's flat subscripts their division. For `as_tuned`, see `Form`."""

    names_rows: bool = False
    as_tuned: bool = False


def handovers(host: Host, plan: Plan) -> Iterator[Handover]:
    """A kernel that waits for memory can gain or lose a third by how the compiler orders its loads."""
    ways = Way(), Way(names_rows=True), Way(names_rows=True, as_tuned=True)
    return distinct(partial(CudaHandover, host, plan), ways)


class CudaHandover(Handover):
    def __init__(self, host: Host, plan: Plan, way: Way, sources: Sources | None = None) -> None:
        """A script's patch has its own `sources`, in which it goes on to edit the launches."""
        self._host, self._plan, self._block = host, plan, host.block
        sources, files, steps = (
            Sources() if sources is None else sources,
            dict[Path, PythonFile](),
            host.program.steps,
        )
        for step in (step for step in steps if step.kernel.members):
            reason = f"the kernel gets its arrays in the struct {step.kernel.members[0].struct}"
            raise NoEdit(reason, host.code(step).line)
        self.parts: dict[str, EditedSource] = {}
        for text in dict.fromkeys(step.kernel.source for step in steps):
            own = [step for step in steps if step.kernel.source == text]
            if any(
                step.layouts(plan) or any(host.variant(step)) or _changes_launches(step, host.block)
                for step in own
            ):
                owner = SourceOwner(_as_one_program(own), sources)
                file = files.setdefault(owner.file.path, PythonFile(owner))
                self.parts[text] = EditedSource(host, own, plan, owner, file, sources, way)
        for file in files.values():
            file.add_imports()
        self.edit = Edit(sources.edited())
        self._globals = {
            part: part.source.edited_global(self.edit.files.get(part.owner.file.path, b""))
            for part in self.parts.values()
        }
        self.usage = tuple(dict.fromkeys(line for part in self.parts.values() for line in part.usage()))

    def trial(self, step: Step) -> Trial:
        part = self.parts.get(step.kernel.source)
        if not part or not (part.entries or part.source.is_edited):
            return self._host.with_block_alone(step)
        code, arguments = self._host.code(step), self._host.arguments(step, {})
        if not part.entries:
            kernel = _kernel_like(step.kernel, part.source.edited_text())
            return EditedTrial(partial(code.called, kernel), code, arguments, self._block, self._host.limit)
        scope = self._scopes[part.owner.file.path]
        for place in by_memory(step.layouts(self._plan))[0]:
            if not isinstance(arguments[place], Packed):
                packer, places = part.packer_of(step, place), merged_places(step, place, self._plan)
                packed = scope[packer.pack](*(arguments[one] for one in places))
                for name, one in zip(places, packed if places[1:] else [packed]):
                    arguments[name] = Packed(
                        one, [one.storage], arguments[name], partial(scope[packer.unpack], one)
                    )
        entries = {kernel: scope[name] for kernel, name in part.entries.names.items()}

        def bound(launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
            args = tuple(values[name] for name in step.kernel.parameters(launch.name))
            options = {"shared_mem": launch.shared_mem} if launch.shared_mem else {}
            return partial(entries[launch.name], launch.grid, launch.block, args, **options)

        return EditedTrial(bound, code, arguments, self._block, self._host.limit)

    @cached_property
    def _scopes(self) -> dict[Path, dict[str, Any]]:
        """The globals of each edited file. Only what the edit adds or changes is run."""
        scopes: dict[Path, dict[str, Any]] = {}
        for part in self.parts.values():
            owner, path = part.owner, part.owner.file.path
            if path not in scopes:
                scopes[path] = {**vars(owner.module)}
                exec(
                    compile("\n".join([*part.file.imports, *part.file.texts]), str(path), "exec"),
                    scopes[path],
                )
            scopes[path][owner.name] = self._globals[part]
        return scopes


class EditedSource:
    """One CUDA source, with the calls that use it. It has `entries` if its kernels are compiled otherwise."""

    def __init__(
        self,
        host: Host,
        steps: Sequence[Step],
        plan: Plan,
        owner: SourceOwner,
        file: PythonFile,
        sources: Sources,
        way: Way,
    ) -> None:
        self.owner, self.file, self._steps, self._plan, self._host = owner, file, steps, plan, host
        self.source = CudaSource(owner, sources)
        self._syntax = Syntax(owner.program, self.source.line_of)
        self._arrays = arrays_of(steps, plan, way.as_tuned)
        self.entries: Entries | None = None
        if any(step.layouts(plan) for step in steps):
            self._refuse_hidden_macros()
        self._edit_shared_arrays()
        texts = []
        variants = {kernel: host.variant(step) for step in steps for kernel in step.kernel.kernel_names}
        if any(one.is_packed for one in self._arrays) or any(map(any, variants.values())):
            self._refuse_variables()
            lengths = {one: self._row_lengths(one) for one in self._arrays if way.names_rows}
            indexing = Indexing(self._syntax, self.source, self._arrays, lengths)
            rewrites = Rewritten(variants, self._restricted(), self._written())
            self.entries = Entries(
                owner, file, indexing, self._arrays, self._symbols(indexing), self._in_words(), rewrites
            )
            texts.append(self.entries.text.rstrip())
        if self.source.is_edited:
            self._compiled(with_stubs(replace(owner.program, source=self.source.edited_text())))
        self.blocks: dict[str, TunedBlock] = {}
        for kernel in owner.program.kernel_names:
            name = file.names.new(f"{kernel_name(owner, kernel).upper()}_BLOCK")
            launches = [one for one in owner.program.launches if one.name == kernel]
            if block := TunedBlock.of(name, kernel_name(owner, kernel), launches, host.block, file.helpers):
                self.blocks[kernel] = block
        texts += file.helpers.new_texts()
        texts += ["\n".join(one.definition for one in self.blocks.values())] * bool(self.blocks)
        if texts:
            file.texts += texts
            owner.add_after_the_source("\n\n\n".join(texts))

    def packer_of(self, step: Step, place: str) -> Any:
        kernels = step.kernel.kernel_names
        array = next(one for one in self._arrays if place in map(one.parameters.get, kernels))
        return self.file.packers[array.form]

    def usage(self) -> Iterator[str]:
        for step in self._steps:
            places, view = [*by_memory(step.layouts(self._plan))[0]], (step.axes or Axes()).view
            for place in places:
                together = merged_places(step, place, self._plan)
                packed = ", ".join(f"{one}_packed" for one in together)
                yield f"{packed} = {self.packer_of(step, place).pack}({', '.join(map(view, together))})"
            for kernel in step.kernel.kernel_names:
                name = self.entries.names[kernel] if self.entries else kernel_name(self.owner, kernel)
                args = [one + "_packed" * (one in places) for one in step.kernel.parameters(kernel)]
                block = self.blocks.get(kernel)
                launch = (
                    "*" * bool(block.regrouping) + block.launch("grid", "block") if block else "grid, block"
                )
                yield f"{name}({launch}, {as_tuple(args)})"
            for place in filter(self._host.code(step).is_written, places):
                yield f"{self.packer_of(step, place).unpack}({place}_packed, {view(place)})"

    def _restricted(self) -> str:
        """Edits the parameters, and gives the macro that stands before them, or nothing."""
        codes: list[Any] = [
            self._host.code(step) for step in self._steps if self._host.variant(step).restricts
        ]
        if not codes:
            return ""
        macro = free_name("RESTRICT", self.source.words)
        for place in sorted({place for code in codes for place in code.places_to_restrict}):
            self.source.insert(place, f"{macro} ")
        condition = f"#ifndef {macro}  // It is __restrict__ for arrays that do not overlap."
        self.source.add_at_the_top(f"{condition}\n#define {macro}\n#endif\n")
        return macro

    def _written(self) -> dict[str, dict[str, bool]]:
        return {
            kernel: {
                name: self._host.code(step).is_written(name)
                for name in step.kernel.parameters(kernel)
                if is_array(step.outline().get(name))
            }
            for step in self._steps
            for kernel in step.kernel.kernel_names
        }

    def _edit_shared_arrays(self) -> None:
        layouts: dict[tuple[str, int], Layout] = {}
        for step in self._steps:
            for place, layout in by_memory(step.layouts(self._plan))[1].items():
                line = int(self._host.code(step).shared[place].line.rpartition(":")[2])
                if layouts.setdefault((Place.of(place).variable, line), layout) != layout:
                    raise NoEdit(f"{Place.of(place).variable} would need two layouts")
        for (name, line), layout in layouts.items():
            SharedArrayEdit(self._syntax, self.source, name, line, layout).edit()

    def _row_lengths(self, array: Array) -> list[str]:
        """The whole-number arguments that are the length of a matrix's rows in every call."""
        found: list[set[str]] = []
        for step in self._steps if len(array.form.given) == 2 else ():
            for launch in step.kernel.launches:
                values = step.outline() | launch.values
                if launch.name in array.parameters:
                    length = values[array.parameters[launch.name]].shape[array.form.given[1]]
                    numbers = {name: one for name, one in values.items() if isinstance(one, int | np.integer)}
                    found.append({name for name, one in numbers.items() if one == length})
        return sorted(set.intersection(*found)) if found else []

    def _refuse_hidden_macros(self) -> None:
        """They could use an array where no edit can follow."""
        program = self.owner.program
        has_folders = any(option.startswith(_FOLDER_OPTIONS) for option in program.build.options)
        if header := (_ANY_HEADER if has_folders else _OWN_HEADER).search(program.code):
            raise self._syntax.refusal("a header of your own could use the arrays too", header.start())
        names = {name for one in self._arrays if one.is_packed for name in one.parameters.values()}
        for option in program.build.options:
            is_code = option.startswith(("-D", "--define")) and re.search(r"[\[(*&]", option)
            if (
                is_code
                or option.startswith(("-include", "--pre-include"))
                or names & {*re.findall(r"=(\w+)", option)}
            ):
                raise NoEdit(f"the option {option} could use the arrays too")

    def _refuse_variables(self) -> None:
        """The second entry is a module of its own. `__constant__` data can differ only if Python sets it."""
        can_set = any(hasattr(type(one), "get_global") for one in vars(self.owner.module).values())
        can_set |= "get_global" in self.owner.file.words
        for declaration in self._syntax.variables():
            if can_set or "__constant__" not in self._syntax.text(declaration):
                raise self._syntax.refusal(
                    "a second entry would not share this variable with the kernel", declaration
                )

    def _symbols(self, indexing: Indexing) -> dict[str, str]:
        """What the compiler calls each kernel, once it has checked the source for packed arrays."""
        program = replace(self.owner.program, source=self.source.edited_text())
        lines = [f"#define {indexing.integer} int"]
        lines += [
            f"#define {macro} {', '.join('8' * len(one.form.given))}"
            for one, macro in indexing.shapes.items()
        ]
        symbols = self._compiled("\n".join([*lines, indexing.text, program.source]))
        checks = [
            (start, start, f"static_assert({' && '.join(conditions)});")
            for kernel, conditions in indexing.checks.items()
            for start, _ in [program.body(kernel)]
        ]
        try:
            ptx_of(
                with_stubs(replace(program, source=edited(program.source, checks))),
                program.build,
                program.kernel_names,
            )
        except CompileError:
            reason = "a pointer's type does not have the size or the members of its array's dtype"
            raise self._syntax.refusal(
                reason, self.owner.program.definition(program.kernel_names[0]).start()
            ) from None
        return dict(zip(program.kernel_names, symbols))

    def _compiled(self, text: str) -> tuple[str, ...]:
        try:
            return ptx_of(text, self.owner.program.build, self.owner.program.kernel_names)[1]
        except CompileError as error:
            message = [*str(error).splitlines(), ""][1].partition("error")[2].lstrip(": ")
            raise NoEdit(f"the edit does not compile: {message}") from None

    def _in_words(self) -> str:
        by_words: dict[str, list[str]] = {}
        for array in self._arrays:
            if array.is_packed:
                by_words.setdefault(array.form.words, []).append(array.name)
        variants = [*map(self._host.variant, self._steps)]
        parts = [f"{', '.join(names)} {words}" for words, names in by_words.items()]
        parts += ["its warps along y"] * any(one.swaps for one in variants)
        return " and ".join(parts + ["__restrict__ pointers"] * any(one.restricts for one in variants))


def _kernel_like(program: CudaProgram, source: str) -> Any:
    """A kernel of the user's kind and settings. Its variables start afresh."""
    (name,), build = program.kernel_names, program.build
    if runs_alone(program.kernel):
        symbol = name if build.backend == "nvrtc" else ptx_of(source, build, (name,))[1][0]
        kernel = compile_module(source, (name,), build).get_function(symbol)
    else:
        kernel = CudaKernel(source, name, **asdict(build))
    for attribute, value in attributes_of(program).items():
        setattr(kernel, attribute, value)
    return kernel


def _as_one_program(steps: Sequence[Step]) -> CudaProgram:
    programs: list[CudaProgram] = [step.kernel for step in steps]
    if len({one.build for one in programs}) > 1:
        raise NoEdit("one source is compiled with two sets of options")
    return replace(programs[0], launches=tuple(launch for one in programs for launch in one.launches))


def _changes_launches(step: Step, block: Extents) -> bool:
    return any(one.with_block(block).block != one.block for one in step.kernel.launches)
