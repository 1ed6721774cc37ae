"""The source of the statements that allocate buffers, from which a report makes its one-line edits."""

import ast
import linecache
from collections.abc import Mapping

from layoutevo.program import Buffer


def allocating_statements(buffers: Mapping[str, Buffer]) -> dict[str, str]:
    """By buffer, for those whose site is an assignment in a file or notebook cell that can be read."""
    found = {name: _assignment_at(buffer.site) for name, buffer in buffers.items() if buffer.site}
    return {name: statement for name, statement in found.items() if statement}


def _assignment_at(site: str) -> str:
    file, _, line = site.rpartition(":")
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has changed since it was imported
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and node.lineno <= int(line) <= (node.end_lineno or 0):
            return ast.unparse(node)
    return ""
