"""Changing a source file in a few places, with all else as it was."""

import ast
import copy
import io
import re
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from asttokens import ASTText, LineNumbers


@dataclass(frozen=True, order=True)
class Span:
    """A stretch of a file, by lines from 1 and by UTF-8 bytes from 0, as `ast` counts."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]

    @classmethod
    def of(cls, file: str, node: ast.expr | ast.stmt) -> "Span":
        return cls(file, (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0))


class _Change(NamedTuple):
    """Changes that start at one character are made in the order of their `rank`."""

    start: int
    rank: tuple[int, int]
    end: int
    text: str


_CLOSING, _INSERTING, _OPENING, _REPLACING = range(4)
_HEADER_LINES = 2  # a comment there may name the interpreter or the encoding
_STARRED = ("njit", "objmode")  # what an edit uses of `from numba import *`


class Source:
    """A text in any language. Positions count characters of `text`, which no edit changes.

    >>> source = Source(Path("scale.cu"), "A[i] *= 2;")
    >>> source.surround_range(2, 3, "at(", ")")
    >>> source.replace_range(8, 9, "3")
    >>> source.edited_text()
    'A[at(i)] *= 3;'
    """

    def __init__(self, path: Path, text: str, encoding: str = "utf-8") -> None:
        self.path, self.text, self.encoding = path, text, encoding
        self.words = set(re.findall(r"\w+", text))
        self._line_end = "\r\n" if "\r\n" in text else "\n"
        self._changes: list[_Change] = []

    def replace_range(self, start: int, end: int, text: str) -> None:
        """This undoes the earlier replacements within the range."""
        self._changes = [
            one
            for one in self._changes
            if one.rank[0] != _REPLACING or not start <= one.start <= one.end <= end
        ]
        self._change(start, (_REPLACING, 0), end, text)

    def insert(self, position: int, text: str) -> None:
        """Several insertions at one position stay in the order in which they were made."""
        self._change(position, (_INSERTING, len(self._changes)), position, text)

    def surround_range(self, start: int, end: int, before: str, after: str) -> None:
        """Of two ranges that start or end together, the longer one has its text outside."""
        self._change(start, (_OPENING, start - end), start, before)
        self._change(end, (_CLOSING, end - start), end, after)

    def _change(self, start: int, rank: tuple[int, int], end: int, text: str) -> None:
        self._changes.append(_Change(start, rank, end, re.sub(r"\r?\n", self._line_end, text)))

    @property
    def is_edited(self) -> bool:
        return bool(self._changes)

    def draft(self) -> Self:
        """The same text with no edits, from which an edited copy of a part can be taken."""
        draft = copy.copy(self)
        draft._changes = []
        return draft

    def edited_text(self, start: int = 0, end: int | None = None) -> str:
        """All of it, or a range with the edits that lie within."""
        done, end, parts = start, len(self.text) if end is None else end, []
        for change in sorted(self._changes, key=lambda change: change[:2]):
            if start <= change.start and change.end <= end:
                assert change.start >= done, "two edits overlap"
                parts += [self.text[done : change.start], change.text]
                done = change.end
        return "".join([*parts, self.text[done:end]])

    def edited(self) -> bytes:
        return self.edited_text().encode(self.encoding)


class PythonSource(Source):
    """A Python file, edited by the nodes of its `tree`. `content` stands in for what is on the disk."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        content = path.read_bytes() if content is None else content
        encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        super().__init__(path, content.decode(encoding), encoding)
        self.tree = ast.parse(self.text)
        self._positions, self._lines = ASTText(self.text, self.tree), LineNumbers(self.text)
        self._imports: set[str] = set()
        self.parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def node_at(self, span: Span) -> Any:
        """The expression there, or None."""
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.expr))
        return next((node for node in nodes if Span.of(span.file, node) == span), None)

    def statement_of(self, node: Any) -> Any:
        while not isinstance(node, ast.stmt):
            node = self.parents[node]
        return node

    def range_of(self, node: Any) -> tuple[int, int]:
        """That of a function starts with its first decorator, after the `@`."""
        return self._positions.get_text_range(node, padded=False)

    def line_range(self, first: int, last: int) -> tuple[int, int]:
        """From the start of one line to the end of another, without its line break."""
        start, following = (self._lines.line_to_offset(line, 0) for line in (first, last + 1))
        return start, start + len(re.sub(r"\r?\n\Z", "", self.text[start:following]))

    def lines_of(self, statement: Any) -> tuple[int, int]:
        """The range of a statement's whole lines, with its decorators and a comment at its end."""
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        return self.line_range(first, statement.end_lineno)

    def text_of(self, node: Any) -> str:
        return self.text[slice(*self.range_of(node))]

    def edited_text_of(self, node: Any) -> str:
        return self.edited_text(*self.range_of(node))

    def indentation_of(self, statement: Any) -> str:
        line = self.text[slice(*self.line_range(statement.lineno, statement.lineno))]
        return line[: len(line) - len(line.lstrip())]

    def has_its_own_lines(self, statement: Any) -> bool:
        (start, end), (first, last) = self.range_of(statement), self.lines_of(statement)
        return self.text[first:start].strip() in ("", "@") and self.text[end:last].strip()[:1] in ("", "#")

    def surround(self, node: Any, before: str, after: str) -> None:
        self.surround_range(*self.range_of(node), before, after)

    def replace(self, node: Any, text: str) -> None:
        self.replace_range(*self.range_of(node), text)

    def replace_argument(self, node: ast.expr, text: str) -> None:
        """By several. Parentheses around it go too, since they would make a tuple of those."""
        call, (start, end) = self.parents[node], self.range_of(node)
        opening = self.text.index("(", self.range_of(getattr(call, "func", call))[1])
        while (before := self.text[:start].rstrip()).endswith("(") and len(before) > opening + 1:
            start, end = len(before) - 1, self.text.index(")", end) + 1
        self.replace_range(start, end, text)

    def add_argument(self, call: ast.Call, text: str) -> None:
        """For a call on one line."""
        last = self.text_of(call)[:-1].rstrip()[-1]
        self.insert(self.range_of(call)[1] - 1, {"(": "", ",": " "}.get(last, ", ") + text)

    def add_before(self, statement: Any, text: str) -> None:
        """On lines of its own, unless the statement shares one."""
        if not self.has_its_own_lines(statement):
            return self.insert(self.range_of(statement)[0], "".join(f"{one}; " for one in text.split("\n")))
        return self.insert(self.lines_of(statement)[0], f"{self._indented(text, statement)}\n")

    def add_after(self, statement: Any, text: str) -> None:
        """On lines of its own, unless the statement shares one."""
        if not self.has_its_own_lines(statement):
            return self.insert(self.range_of(statement)[1], "".join(f"; {one}" for one in text.split("\n")))
        return self.insert(self.lines_of(statement)[1], f"\n{self._indented(text, statement)}")

    def add_definition_before(self, statement: Any, text: str) -> None:
        """Set off by blank lines. `text` is indented already."""
        self.insert(self.start_with_comments(statement), text + self._gap(statement))

    def start_with_comments(self, statement: Any) -> int:
        """The start of a statement's first line, or of the comment just above that."""
        line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        while (
            line > _HEADER_LINES + 1
            and self.text[slice(*self.line_range(line - 1, line - 1))].lstrip()[:1] == "#"
        ):
            line -= 1
        return self.line_range(line, line)[0]

    def add_definition_after(self, statement: Any, text: str) -> None:
        self.insert(self.lines_of(statement)[1], self._gap(statement) + text)

    def _gap(self, statement: Any) -> str:
        return "\n\n" if statement.col_offset else "\n\n\n"

    def outermost(self, node: Any) -> Any:
        """The statement of the module that holds a node."""
        while self.parents[node] is not self.tree:
            node = self.parents[node]
        return node

    def _indented(self, text: str, statement: Any) -> str:
        return "\n".join(self.indentation_of(statement) * bool(line) + line for line in text.split("\n"))

    def name_for(self, module: str, member: str = "", short: str = "") -> tuple[str, str]:
        """What the file calls a module or a member of one, and the import that it still needs for that.

        Only its opening imports count, since the name must be there wherever an edit uses it.
        """
        for statement in self.tree.body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                break
            for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
                name, package = alias.asname or alias.name, getattr(statement, "module", None)
                if (package, alias.name) == (module, member):
                    return name, ""
                if (package, alias.name) == ("numba", "*") and module == "numba" and member in _STARRED:
                    return member, ""
                if isinstance(statement, ast.Import) and alias.name == module:
                    return f"{name}.{member}".rstrip("."), ""
        usual = member or short or module
        name = next(
            one for one in (usual, member or module, f"{usual}_") if one not in self.words or "_" in one[-1]
        )
        statement_text = f"from {module} import {member}" if member else f"import {module}"
        return name, statement_text + f" as {name}" * (name != (member or module))

    def add_import(self, text: str) -> None:
        """After NumPy's or numba's, which settings may have to precede, or else after the opening ones."""
        if text in self._imports:
            return None
        self._imports.add(text)
        first_edit = min((change.start for change in self._changes), default=len(self.text))
        imports = [one for one in self.tree.body if isinstance(one, ast.Import | ast.ImportFrom)]
        earlier = [one for one in imports if self.range_of(one)[1] <= first_edit]
        origin, _, names = text.rpartition("import ")
        for one in earlier:
            if origin and re.fullmatch(rf"{origin}import [\w, ]+", self.text_of(one)):
                end = self.range_of(one)[1]  # before any line that was added after this one
                return self._change(end, (_CLOSING, 0), end, f", {names}")
        for one in reversed(earlier):
            if _packages(one) & {"numpy", "numba"}:
                return self.add_after(one, text)
        opening = None
        for n, statement in enumerate(self.tree.body):
            if statement not in imports and (n or not ast.get_docstring(self.tree)):
                break
            opening = statement
        if opening:
            return self.add_after(opening, text)
        start = self.lines_of(self.tree.body[0])[0]
        return self._change(start, (_CLOSING, 0), start, f"{text}\n")


def _packages(statement: ast.Import | ast.ImportFrom) -> set[str]:
    is_from = isinstance(statement, ast.ImportFrom)
    modules = [getattr(statement, "module", "") or ""] if is_from else [one.name for one in statement.names]
    return {module.partition(".")[0] for module in modules}
