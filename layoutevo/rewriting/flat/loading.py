"""Shaped copies as dispatchers. Their files are drafts, so rewrites and patches build on them unawares."""

import ast
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from layoutevo.handover import drafts
from layoutevo.handover.source import PythonSource
from layoutevo.program.axes import Axes
from layoutevo.rewriting.flat.writing import Copy, Writer
from layoutevo.rewriting.loading import added_kernel


def shaped_copies(kernels: Mapping[Any, Axes | None]) -> dict[Any, Any]:
    """For each kernel its copy, or without axes itself as the drafts have it. Raises `NoEdit`."""
    writer = Writer()
    entries = {kernel: writer.kernel(kernel, axes).name for kernel, axes in kernels.items() if axes}
    files, names = writer.sources.edited(), {}
    for path in files:
        source = writer.sources[path]
        copies = [one for one in writer.copies.values() if one.function.source is source]
        own_name = copies[0].function.dispatcher.py_func.__code__.co_filename
        names[path] = drafts.register(source, own_name, _lines_as_written(source, copies))
    return {one: added_kernel(one, entries.get(one, ""), writer.sources, files, names) for one in kernels}


def _lines_as_written(source: PythonSource, copies: Sequence[Copy]) -> dict[int, int]:
    text = source.edited_text()
    blocks = SequenceMatcher(None, source.text.split("\n"), text.split("\n"), False).get_matching_blocks()
    lines = {new + n: old + n for old, new, count in blocks for n in range(1, count + 1)}
    definitions = {one.name: one for one in ast.walk(ast.parse(text)) if isinstance(one, ast.FunctionDef)}
    for copy in copies:
        node = definitions[copy.name]
        added = {*ast.walk(node.body[copy.test])} if copy.test is not None else set()
        statements = [one for one in ast.walk(node) if isinstance(one, ast.stmt) and one not in added]
        for new, old in zip(statements, copy.statements):  # an inner statement comes after its outer one
            for line in range(new.lineno, (new.end_lineno or 0) + 1):
                lines[line] = min(old.lineno + line - new.lineno, old.end_lineno or 0)
    return lines
