"""A notebook as one Python text, which is run, analysed and edited as a script is, and the way back.

The code in `%time` and `%timeit` stays code, so that a patch can edit it. Other magics become calls of
IPython. A comment ends each such line, and says how it was written.
"""

import ast
import builtins
import difflib
import json
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from layoutevo.errors import InputError
from layoutevo.handover.edit import NoEdit

SUFFIX = ".ipynb"
_HEADING, _HEADINGS = "#%% layoutevo: cell {}\n\n", re.compile(r"^#%% layoutevo: cell \d+\n\n", re.MULTILINE)
_MARK, _INDENT = "  #%layoutevo:", "    "
_MAGIC = re.compile(r"(\s*)([\w., ()]+= *)?([%!?].*|(?:pip|conda) .*|[\w.*]+\?+\s*)")
_TIMING = re.compile(r"%%?(time|timeit)\b(?: +(?:-[nrp] *\d+|-[tcq]\b))* *(?![- ])")
_TIMEIT_RUNS = 7  # IPython's default. It chooses the loops in each by the clock, and no two runs would agree.
_TRANSPARENT = ("time", "prun", "capture")  # these run their cell once, as it is
_SKIPPED = re.compile(  # installing, help, and what concerns only the display or later edits
    r"[%!]?\s*(python3? -m |uv )?(pip3?|conda|mamba)\b|%(matplotlib|config|autoreload|aimport)\b|"
    r"%(re)?load_ext +autoreload|\?|[\w.*]+\?"
)
_WITHOUT_VARIABLES = re.compile(
    r"!|%%?(cd|pwd|ls|cat|mkdir|rm|cp|mv|env|set_env|precision|load_ext|reload_ext|watermark|"
    r"writefile|file|bash|sh|html|markdown|latex|javascript|svg)\b"
)
_EXPANDS, _EXPANDS_CODE = re.compile(r"[{$]"), re.compile(r"\{(?!\w+\})|\$\w+\.")


class Notebook:
    """Raises `InputError` unless the file is a notebook in Python. Only code cells are counted."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self._content = path, content
        self._written: list[tuple[str, str | None]] = []  # how a marked line starts in Python and in its cell
        try:
            document = json.loads(content)
            self._sources = ["".join(cell["source"]) for cell in _code_cells(document)]
            language = document.get("metadata", {}).get("kernelspec", {}).get("language", "python").lower()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise InputError(f"{path.name} is no notebook of format 4. Save it again from Jupyter.") from None
        if not language.startswith("python"):
            raise InputError(f"{path.name} is in {language}. Give a notebook in Python.")
        self._cells: list[tuple[str, str]] = []
        for number, source in enumerate(self._sources, 1):
            try:
                self._cells.append(self._as_python(source))
            except (SyntaxError, ValueError) as error:
                raise InputError(
                    f"Cell {number} of {path.name} cannot be read: {getattr(error, 'msg', error)}. "
                    "Make the notebook run from top to bottom first."
                ) from None
        self.python = "".join(f"{_HEADING.format(n)}{code}\n" for n, (_, code) in enumerate(self._cells, 1))

    def _marked(self, start: str, written: str | None, rest: str = "") -> str:
        self._written.append((start, written))
        return f"{start}{rest}{_MARK}{len(self._written) - 1}"

    def _as_python(self, source: str) -> tuple[str, str]:
        """The line of a cell magic, if its cell stays code, and the code."""
        first, _, body = source.lstrip().partition("\n")
        if not first.startswith("%%"):
            return "", self._without_magics(source)
        name, _, options = first[2:].strip().partition(" ")
        if name == "timeit" and (timing := _TIMING.match(first)):
            lines = [self._marked(first[timing.end() :].strip() or "pass", None)]
            lines += self._without_magics(body).split("\n")
            opening, closing = (self._marked(one, None) for one in _timed_function(timing[0]))
            return f"{first}\n", "\n".join([opening, *(_INDENT + line for line in lines), closing])
        if name in _TRANSPARENT and not (name == "capture" and re.search(r"(^| )\w", options)):
            return f"{first}\n", self._without_magics(body)
        return "", self._marked(f"{_shell_for(first)}.run_cell_magic{name, options, body!r}", source)

    def _without_magics(self, source: str) -> str:
        """Python's parser finds them, since a line of a string or of a long sum may look like one."""
        lines = source.split("\n")
        while True:
            try:
                ast.parse(code := "\n".join(lines))
                return code
            except SyntaxError as error:
                at = min(error.lineno or 1, len(lines)) - 1
                while lines[at].endswith("\\") and at + 1 < len(lines):
                    lines[at : at + 2] = [f"{lines[at][:-1]} {lines[at + 1]}"]
                if _MARK in lines[at] or not (found := _MAGIC.fullmatch(lines[at])):
                    raise
                lines[at : at + 1] = [found[1] + one for one in self._line_magic(*found.groups(""))]

    def _line_magic(self, indent: str, target: str, magic: str) -> list[str]:
        if (timing := _TIMING.match(magic)) and (code := magic[timing.end() :]):
            if timing[1] == "time":
                return [self._marked(target, target + timing[0], code)]
            definition, loop = _timed_function(timing[0])
            if not target and all(isinstance(one, ast.Expr) for one in ast.parse(code).body):
                return [self._marked(loop.removesuffix("_timed()"), timing[0], code)]
            if not target:  # what it assigns is its own
                return [self._marked(f"{definition} ", timing[0], code), self._marked(loop, None)]
        name, _, options = magic[1:].partition(" ")
        if not target and _SKIPPED.match(magic):
            call = "pass"
        elif magic.startswith("!"):
            call = (
                f"{_shell_for(indent + magic)}.{'getoutput' if target else 'system'}({magic.lstrip('!')!r})"
            )
        else:
            call = f"{_shell_for(indent + magic)}.run_line_magic{name, options!r}"
        return [self._marked(target + call, target + magic)]

    def _as_written(self, header: str, code: str) -> Iterator[str]:
        for line in code.split("\n"):
            line = line.removeprefix(_INDENT) if header.startswith("%%timeit") else line
            text, is_marked, number = line.partition(_MARK)
            start, written = self._written[int(number)] if is_marked and number.isdecimal() else ("", "")
            if written is not None:
                indent = text[: len(text) - len(text.lstrip())]
                yield indent + text.lstrip().replace(start, written, 1)

    def _edited_sources(self, python: bytes) -> list[str]:
        """Raises `NoEdit` unless these cells run exactly that text."""
        sources = [*self._sources]
        for n, edited in enumerate(one.removesuffix("\n") for one in _HEADINGS.split(python.decode())[1:]):
            header, code = self._cells[n]
            if edited != code:
                sources[n] = header + "\n".join(self._as_written(header, edited))
                try:
                    fits = ast.dump(ast.parse(self._as_python(sources[n])[1])) == ast.dump(ast.parse(edited))
                except SyntaxError:
                    fits = False
                if not fits:
                    raise NoEdit("the edit does not fit into a magic", f"cell {n + 1} of {self.path.name}")
        return sources

    def patched(self, python: bytes) -> bytes:
        """The file with the cells of an edited text, laid out as it was. Raises `NoEdit`."""
        document = json.loads(self._content)
        for cell, old, new in zip(_code_cells(document), self._sources, self._edited_sources(python)):
            if new != old:
                cell["source"] = new if isinstance(cell["source"], str) else new.splitlines(keepends=True)
        opening = re.match(rb"\{(\r?\n)([ \t]*)", self._content)
        line_end, indent = (opening[1], opening[2].decode()) if opening else (b"\n", None)
        text = json.dumps(document, indent=indent, ensure_ascii=self._content.isascii())
        ending = self._content[len(self._content.rstrip()) :]
        return text.encode(errors="backslashreplace").replace(b"\n", line_end) + ending

    def changed_cells(self, python: bytes) -> Iterator[str]:
        for number, (old, new) in enumerate(zip(self._sources, self._edited_sources(python)), 1):
            if new != old:
                lines = [*difflib.unified_diff(old.split("\n"), new.split("\n"), lineterm="")][3:]
                yield from (f"Cell {number}:", *(" ..." if one[:2] == "@@" else one for one in lines))


def _code_cells(document: Any) -> list[Any]:
    return [cell for cell in document["cells"] if cell["cell_type"] == "code"]


def _timed_function(magic: str) -> tuple[str, str]:
    counts = {"n": "1", "r": str(_TIMEIT_RUNS)} | dict(re.findall(r"-([nr]) *(\d+)", magic))
    return "def _timed():", f"for _timing in range({int(counts['n']) * int(counts['r'])}): _timed()"


def _shell_for(line: str) -> str:
    """The analysis takes `get_ipython` to reach every variable, and `_shell` to reach none."""
    reads_arrays = (_EXPANDS if line[0].isspace() else _EXPANDS_CODE).search(line)
    return "_shell()" if _WITHOUT_VARIABLES.match(line.lstrip()) and not reads_arrays else "get_ipython()"


def line_in(file: Path, line: int) -> str:
    """A line of a Python file, or of a notebook's text, as its author would look for it."""
    if file.suffix != SUFFIX:
        return f"{file.name}:{line}"
    above = _HEADINGS.findall("".join(file.read_text().splitlines(keepends=True)[:line]))
    return f"cell {len(above)} of {file.name}"


def run_cells(file: str, folder: str, main: ModuleType) -> None:
    """As Jupyter does: in the notebook's folder, and showing the value that a cell ends with."""

    @cache
    def shell() -> Any:
        config = import_module("traitlets.config").Config({"HistoryManager": {"enabled": False}})
        made = import_module("IPython").InteractiveShell.instance(config=config, user_module=main)
        made.system = made.system_raw  # its usual way needs a terminal
        return made

    os.chdir(folder)
    sys.path.insert(0, folder)
    vars(builtins).update(get_ipython=shell, _shell=shell, display=lambda *shown, **_: print(*shown))
    line = 0
    for cell in _HEADINGS.split(SourceFileLoader("", file).get_data(file).decode())[1:]:
        body = ast.increment_lineno(ast.parse(cell), line := line + _HEADING.count("\n")).body
        shown = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), file, "exec"), vars(main))
        exec(compile(ast.Interactive(shown), file, "single"), vars(main))
        line += cell.count("\n")
