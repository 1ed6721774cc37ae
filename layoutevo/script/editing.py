"""Changing a Python file in a few places, with all else as it was, and the diff of that."""

import ast
import difflib
import io
import os
import re
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layoutevo.script.births import Span

Position = tuple[int, int]


class SourceFile:
    """Positions are those of `ast`. Edits wait until `edited`, so that all refer to the old text."""

    def __init__(self, path: Path) -> None:
        self.path, content = path, path.read_bytes()
        self._encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        text = content.decode(self._encoding)
        self._lines = [line.encode() for line in io.StringIO(text, newline="")]
        self._line_end = "\r\n" if "\r\n" in text else "\n"
        self.tree, self.words = ast.parse(text), set(re.findall(r"\w+", text))
        self._edits: list[tuple[Position, int, Position, str]] = []
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def node_at(self, span: Span) -> Any:
        """The expression there, or None."""
        nodes = (node for node in ast.walk(self.tree) if isinstance(node, ast.expr))
        return next((node for node in nodes if Span.of(span.file, node) == span), None)

    def statement_of(self, node: Any) -> Any:
        while not isinstance(node, ast.stmt):
            node = self._parents[node]
        return node

    def text_of(self, node: Any) -> str:
        return ast.get_source_segment(b"".join(self._lines).decode(), node) or ""

    def surround(self, node: Any, before: str, after: str) -> None:
        """Of two nodes that start or end together, the longer one has its text outside."""
        span = Span.of("", node)
        length = len(self.text_of(node))
        self._edits += [
            (span.start, -length, span.start, before),
            (span.end, length - (1 << 30), span.end, after),
        ]

    def replace(self, node: Any, text: str) -> None:
        span = Span.of("", node)
        self._edits.append((span.start, 0, span.end, text))

    def replace_line(self, number: int, text: str) -> None:
        self._edits.append(((number, 0), 0, (number, len(self._lines[number - 1].rstrip(b"\r\n"))), text))

    def add_argument(self, call: ast.Call, text: str) -> None:
        """For a call on one line."""
        line, end = Span.of("", call).end
        comma = "" if self.text_of(call)[:-1].rstrip()[-1] in "(," else ","
        self._edits.append(
            ((line, end - 1), 0, (line, end - 1), f"{comma} {text}".removeprefix(" " * (not call.args)))
        )

    def add_after(self, statement: Any, text: str) -> None:
        """On a line of its own, unless the statement shares one."""
        span = Span.of("", statement)
        before, last = self._lines[span.start[0] - 1][: span.start[1]], self._lines[span.end[0] - 1]
        if before.strip() or last[span.end[1] :].strip()[:1] not in (b"", b"#"):
            self._edits.append((span.end, 1, span.end, f"; {text}"))
        else:
            end = span.end[0], len(last.rstrip(b"\r\n"))
            self._edits.append((end, 1, end, f"{self._line_end}{before.decode()}{text}"))

    def add_import(self, text: str) -> None:
        """After NumPy's or numba's, which settings may have to precede, or else after the opening ones."""
        first_edit = min(edit[0] for edit in self._edits)
        for statement in self.tree.body:
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            if (
                is_import
                and statement.lineno < first_edit[0]
                and re.search(r"\b(numpy|numba)\b", ast.unparse(statement))
            ):
                return self.add_after(statement, text)
        opening = None
        for n, statement in enumerate(self.tree.body):
            if not (
                isinstance(statement, ast.Import | ast.ImportFrom) or (not n and ast.get_docstring(self.tree))
            ):
                break
            opening = statement
        if opening:
            return self.add_after(opening, text)
        first = self.tree.body[0]
        start = min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))), 0
        return self._edits.append((start, -(1 << 31), start, text + self._line_end))

    @property
    def is_edited(self) -> bool:
        return bool(self._edits)

    def edited(self) -> bytes:
        whole, done, parts = b"".join(self._lines), 0, []
        for start, _, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            parts += [whole[done : self._offset(start)], text.encode()]
            done = self._offset(end)
        return b"".join([*parts, whole[done:]]).decode().encode(self._encoding)

    def _offset(self, position: Position) -> int:
        return sum(map(len, self._lines[: position[0] - 1])) + position[1]


def unified_diff(files: Mapping[Path, bytes], folder: Path) -> bytes:
    """For `patch -p1` in the folder. New files come last, since the edits are what a reader wants to see."""
    lines = []
    for path, new in sorted(files.items(), key=lambda item: (not item[0].exists(), item[0])):
        name = os.fsencode(path.relative_to(folder)) + b"\t" * (" " in str(path.relative_to(folder)))
        old, old_name = (path.read_bytes(), b"a/" + name) if path.exists() else (b"", b"/dev/null")
        before, after = (io.BytesIO(content).readlines() for content in (old, new))
        for line in difflib.diff_bytes(difflib.unified_diff, before, after, old_name, b"b/" + name):
            lines.append(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n")
    return b"".join(lines)
