"""One patch's edits to the user's files, addressed by the nodes that the analysis knows."""

import ast
from collections.abc import Mapping
from pathlib import Path
from textwrap import wrap
from typing import Any

from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.handover.merging import merged
from layoutevo.handover.source import PythonSource
from layoutevo.script.flow.files import Files, names_bound_by
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import Module
from layoutevo.script.launch import is_own

_COMMENT_WIDTH = 100
_SHORT_NAMES = {"numpy": "np", "cupy": "cp"}


class Editor:
    """The analysed files stay as they are, so that several patches can be made of them."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.sources = Sources()
        self.sources.update({path: one.draft() for path, one in files.sources.items()})
        self._imports: set[tuple[Path, str]] = set()
        self._edited: list[Any] = []

    def source_of(self, node: ast.AST) -> PythonSource:
        return self.sources[self.files.home_of(node).path]

    def module(self, node: ast.AST, name: str) -> str:
        """What a node's file calls NumPy or CuPy. It is imported if need be."""
        source = self.source_of(node)
        called, statement = source.name_for(name, short=_SHORT_NAMES[name])
        if self._is_rebound(node, called):
            raise NoEdit(f"`{called}` may not be {name} there", self.files.line_of(node))
        self._imports |= {(source.path, statement)} if statement else set()
        return called

    def _is_rebound(self, node: ast.AST, name: str) -> bool:
        """Whether a name that the file imports may mean something else at a node."""
        files, tree = self.files, self.files.home_of(node).tree
        binders = [
            one for one in ast.walk(tree) if name in names_bound_by(one) and not isinstance(one, ast.alias)
        ]
        owner, *others = (files.variable(files.scope_of(one), name)[0] for one in (node, *binders))
        return owner is not tree or tree in others

    def note(self, node: ast.AST) -> None:
        """The comment goes above the first node that is noted."""
        self._edited.append(node)

    def surround(self, node: ast.expr, before: str, after: str) -> None:
        self.note(node)
        self.source_of(node).surround_range(*self._range(node, before + after), before, after)

    def replace(self, node: ast.expr, text: str) -> None:
        self.note(node)
        self.source_of(node).replace_range(*self._range(node, text), text)

    def _range(self, node: ast.expr, new: str) -> tuple[int, int]:
        """In an f-string, Python 3.11 may not know the place, and `{u=}` would print the edit."""
        source = self.source_of(node)
        fields = [one for one in self.files.ancestors(node) if isinstance(one, ast.FormattedValue)]
        if not fields:
            return source.range_of(node)
        start, end = (
            self._offset(source, *one)
            for one in ((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))
        )
        literals = [
            str(one.value)
            for field in fields
            for one in self.files.parents[field].values
            if isinstance(one, ast.Constant)
        ]
        is_printed = any(text.rstrip().endswith("=") and source.text[start:end] in text for text in literals)
        if (
            source.text[start:end].replace(" ", "") != ast.unparse(node).replace(" ", "")
            or is_printed
            or '"' in new
        ):
            raise NoEdit(
                f"`{ast.unparse(node)}` cannot be edited inside its f-string", self.files.line_of(node)
            )
        return start, end

    def _offset(self, source: PythonSource, line: Any, column: Any) -> int:
        start, end = source.line_range(line, line)
        return start + len(source.text[start:end].encode()[:column].decode(errors="ignore"))

    def finished(self, comment: str = "") -> Edit:
        for path, statement in sorted(self._imports):
            self.sources[path].add_import(statement)
        if comment and self._edited:
            self._explain(min(self._edited, key=self.files.position_of), comment)
        return self.with_own_files(self.sources.edited(), Edit({}))

    def with_own_files(self, files: Mapping[Path, bytes], other: Edit) -> Edit:
        """Both edits together, if the new `files` are the script's own."""
        if foreign := [path for path in files if not is_own(str(path), self.files.folder)]:
            raise NoEdit("a file outside the script's folder would have to be edited", f"{foreign[0]}:1")
        return merged(Edit(files), other)

    def _explain(self, node: Any, comment: str) -> None:
        source = self.source_of(node)
        statements = [one for one in (node, *self.files.ancestors(node)) if isinstance(one, ast.stmt)]
        first = next(
            (one for one in statements if len(source.indentation_of(one)) == one.col_offset), statements[-1]
        )
        lines = [f"{source.indentation_of(first)}# {line}\n" for line in wrap(comment, _COMMENT_WIDTH)]
        start = source.lines_of(first)[0]
        source.surround_range(start, start, "", "".join(lines))  # ahead of all that is inserted there


class Naming:
    """How the call of a `kernel` can name something that the patch puts beside that kernel."""

    def __init__(self, editor: Editor, reach: Reach) -> None:
        self._editor, self._reach, self._files = editor, reach, editor.files
        self._imports: set[tuple[Any, str]] = set()

    def beside(self, function: Function, kernel: ast.expr, name: str) -> str:
        files, home = self._files, function.source.path
        if isinstance(kernel, ast.Name) and kernel.id == function.name and files.home_of(kernel).path == home:
            if files.variable(files.scope_of(kernel), kernel.id)[0] is files.scope_of(function.node):
                return name
        elif function.node.col_offset == 0 and files.home_of(kernel).path != home:
            return self.in_module(home, kernel, name)
        raise NoEdit(
            f"what is added beside {function.name} could not be reached from here", files.line_of(kernel)
        )

    def in_module(self, home: Path, kernel: ast.expr, name: str) -> str:
        """For a new global of the file `home`."""
        here = self._files.home_of(kernel)
        if here.path == home:
            return name
        if isinstance(kernel, ast.Attribute):
            is_its_module = self._reach.facts.values[kernel.value] == {Module(home)}
            if is_its_module and self._reach.is_bound_before(kernel.value, here.statement_of(kernel)):
                return f"{ast.unparse(kernel.value)}.{name}"
        elif name not in here.words:
            for statement in here.tree.body:
                if (
                    isinstance(statement, ast.ImportFrom)
                    and (statement.module or "").rpartition(".")[2] == home.stem
                ):
                    if (statement, name) not in self._imports:
                        self._imports.add((statement, name))
                        module = "." * statement.level + (statement.module or "")
                        self._editor.source_of(statement).add_after(statement, f"from {module} import {name}")
                    return name
        raise NoEdit(
            f"what is added to {home.name} could not be reached from here", self._files.line_of(kernel)
        )
