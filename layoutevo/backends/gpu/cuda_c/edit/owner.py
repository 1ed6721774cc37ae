"""Where a program's CUDA text is written down: in a Python module, or in a file that the module reads."""

import ast
import sys
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Sources
from layoutevo.handover.source import PythonSource, Source
from layoutevo.program import CudaProgram

_HAVE_CODE = ("RawKernel", "RawModule", "CudaKernel")
_SUFFIXES = (".cu", ".cuh")


class SourceOwner:
    """The `module` whose global `name` holds the source, as a string or in a kernel.

    A string may lack a `prefix` that is put before it later. `statements` assign each such global.
    """

    def __init__(self, program: CudaProgram, sources: Sources) -> None:
        self.program = program
        found = [*_holders(program, sources)]
        if not found:
            raise NoEdit(f"no global of a Python file holds the source of {program.kernel_names[0]}")
        # The module that has the kernel itself is the one that its user knows.
        self.module = max(reversed(found), key=lambda one: vars(one[0])[one[1]] is program.kernel)[0]
        self.file: PythonSource = sources[Path(self.module.__file__ or "").resolve()]
        own = [(name, statement) for module, name, statement in found if module is self.module]
        self.statements = dict(sorted(own, key=lambda one: one[1].lineno))
        self.name = max(self.statements, key=lambda name: len(_code_in(vars(self.module)[name])))
        self.prefix = program.source.removesuffix(_code_in(vars(self.module)[self.name]))

    @property
    def expression(self) -> str:
        """For the source without its prefix."""
        return self.name + ".code" * (not isinstance(vars(self.module)[self.name], str))

    def name_of(self, value: Any) -> str | None:
        return next((name for name in self.statements if vars(self.module)[name] is value), None)

    def add_after_the_source(self, text: str) -> None:
        last = [*self.statements.values()][-1]
        end = self.file.lines_of(last)[1]
        rest = self.file.text[end:]
        breaks = rest[: len(rest) - len(rest.lstrip())].count("\n")
        needs_a_gap = "def " in text and bool(rest.strip())
        self.file.insert(end, f"\n\n{text}" + "\n" * (3 - breaks) * needs_a_gap)

    def texts(self) -> Iterator[tuple[Source, int, int]]:
        """The stretches that may be the source: each string, and each CUDA file that a string names."""
        for node in ast.walk(self.file.tree):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if (is_text or isinstance(node, ast.JoinedStr)) and not self._is_in_a_format(node):
                yield self.file, *self.file.range_of(node)
                name = getattr(node, "value", "")
                if name.endswith(_SUFFIXES) and "\n" not in name:
                    paths = [Path(name), *self.file.path.parent.glob(f"*/{Path(name).name}")]
                    for path in filter(Path.is_file, [self.file.path.parent / name, *paths]):
                        text = path.read_bytes().decode(errors="replace")
                        yield Source(path.resolve(), text), 0, len(text)

    def _is_in_a_format(self, node: ast.AST) -> bool:
        outer = self.file.parents.get(node)
        return outer is not None and (isinstance(outer, ast.JoinedStr) or self._is_in_a_format(outer))


class CudaSource(Source):
    """The text of a program. Each edit is also made in the `file` where that part of it is written."""

    def __init__(self, owner: SourceOwner, sources: Sources) -> None:
        super().__init__(owner.file.path, owner.program.source)
        self._owner, lines = owner, {line.strip() for line in self.text.splitlines()}

        def likeness(text: tuple[Source, int, int]) -> tuple[int, int]:
            own = [line.strip() for line in text[0].text[text[1] : text[2]].splitlines()]
            return sum(len(line) for line in own if line in lines), text[2] - text[1]

        file, self._start, self._end = max(owner.texts(), key=likeness, default=(owner.file, 0, 0))
        self.file = sources.setdefault(file.path, file)  # type: ignore[arg-type]

    def line_of(self, position: int) -> str:
        """As `file:line`. For a part that is filled in from elsewhere, it is the line before that."""
        before = [there + min(position - here, size) for here, there, size in self._same if here <= position]
        return f"{self.file.path}:{self.file.text.count(chr(10), 0, [self._start, *before][-1]) + 1}"

    def quoted(self, start: int, end: int) -> str:
        """A stretch that may be repeated in the file, since nothing is filled into it."""
        self._in_file(start, end)
        return self.text[start:end]

    def replace_range(self, start: int, end: int, text: str) -> None:
        super().replace_range(start, end, text)
        self.file.replace_range(*self._in_file(start, end), text)

    def insert(self, position: int, text: str) -> None:
        super().insert(position, text)
        self.file.insert(self._in_file(position, position)[0], text)

    def surround_range(self, start: int, end: int, before: str, after: str) -> None:
        super().surround_range(start, end, before, after)
        self.file.surround_range(self._in_file(start, start)[0], self._in_file(end, end)[0], before, after)

    def add_at_the_top(self, text: str) -> None:
        """Before the first line of what the file has of the source."""
        for here, _, size in self._same:
            for at in range(here, here + size):
                if self.text[at - 1 : at] in ("", "\n") and self.text[at] != "\n":
                    return self.insert(at, text)
        raise self._put_together(0)

    def edited_global(self, python: bytes) -> Any:
        """What the owner's global is in the edited Python file. Only the statements that make it are run."""
        owner = self._owner
        given = vars(owner.module)[owner.name]
        if not self.is_edited:
            return given
        expected = self.edited_text().removeprefix(owner.prefix)
        if self.file is not owner.file:
            if _code_in(given) != self.file.text.replace("\r\n", "\n"):
                raise self._put_together(0)
            return expected if isinstance(given, str) else SimpleNamespace(code=expected)
        old = [one for one in owner.file.tree.body if owner.file.range_of(one)[0] <= self._start][-1]
        names = {owner.name, *names_set_by(old)}
        scope = {**vars(owner.module)}
        try:
            body = [one for one in ast.parse(python).body if names & names_set_by(one)]
            exec(compile(ast.Module(body, []), str(self.file.path), "exec"), scope)
        except Exception:
            raise self._put_together(0) from None
        if _code_in(scope[owner.name]) != expected:
            raise self._put_together(0)
        return scope[owner.name]

    def _in_file(self, start: int, end: int) -> tuple[int, int]:
        for here, there, size in self._same:
            if here <= start and end <= here + size:
                return there + start - here, there + end - here
        raise self._put_together(start)

    def _put_together(self, position: int) -> NoEdit:
        return NoEdit(
            "the CUDA source is put together from parts, and cannot be edited there", self.line_of(position)
        )

    @cached_property
    def _same(self) -> list[tuple[int, int, int]]:
        """What the file has letter for letter: where each stretch starts here and there, and its length."""
        ours, theirs = self.text.splitlines(True), self.file.text[self._start : self._end].splitlines(True)
        same = []
        for kind, first, last, other_first, other_last in SequenceMatcher(
            None, ours, theirs, False
        ).get_opcodes():
            here, there = sum(map(len, ours[:first])), self._start + sum(map(len, theirs[:other_first]))
            text, other = "".join(ours[first:last]), "".join(theirs[other_first:other_last])
            blocks = (
                [(0, 0, len(text))]
                if kind == "equal"
                else SequenceMatcher(None, text, other, False).get_matching_blocks()
            )
            same += [(here + start, there + other_start, size) for start, other_start, size in blocks if size]
        return same


def names_set_by(statement: ast.stmt) -> set[str]:
    """For a definition or a plain assignment."""
    match statement:
        case (
            ast.FunctionDef(name=name)
            | ast.Assign(targets=[ast.Name(id=name)])
            | ast.AnnAssign(ast.Name(id=name))
        ):
            return {name}
    return set()


def _code_in(value: Any) -> str:
    return value if type(value) is str else (type(value).__name__ in _HAVE_CODE and value.code) or ""


def _holders(program: CudaProgram, sources: Sources) -> Iterator[tuple[ModuleType, str, ast.stmt]]:
    first_kernel = min(program.definition(name).start() for name in program.kernel_names)
    for module in [*sys.modules.values()]:
        members = {**vars(module)} if isinstance(module, ModuleType) else {}
        if not str(members.get("__file__")).endswith(".py"):
            continue
        for name, value in members.items():
            code = _code_in(value)
            if len(code) >= len(program.source) - first_kernel and program.source.endswith(code):
                path = Path(members["__file__"]).resolve()
                statements = sources[path].tree.body if path.is_file() else []
                yield from [(module, name, one) for one in statements if name in names_set_by(one)][-1:]
