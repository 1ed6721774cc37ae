"""The source of running code."""

import ast
import linecache
import os
from contextlib import suppress
from functools import cache, lru_cache
from types import CodeType
from typing import Any

real_path = cache(os.path.realpath)
"""A span of NumPy code has its file by this name."""


@lru_cache(maxsize=64)
def _nodes(text: str) -> list[Any]:
    with suppress(SyntaxError, ValueError):
        return [*ast.walk(ast.parse(text))]
    return []


def _nodes_in(file: str) -> list[Any]:
    linecache.checkcache(file)
    return _nodes("".join(linecache.getlines(file)))


@lru_cache(maxsize=1024)
def definition_of(code: CodeType, file: str) -> Any:
    """None unless it is certain. A lambda is given as a function that returns its expression."""
    found = [
        one
        for one in _nodes_in(file)
        if isinstance(one, ast.FunctionDef | ast.Lambda) and getattr(one, "name", "<lambda>") == code.co_name
        if [*getattr(one, "decorator_list", ()), one][0].lineno == code.co_firstlineno
    ]
    match found:
        case [ast.Lambda(args, body)]:
            return ast.FunctionDef("", args, [ast.copy_location(ast.Return(body), body)], [])  # type: ignore[call-overload]
    return found[0] if len(found) == 1 else None


def start_of(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def statements_in(file: str) -> dict[int, list[ast.stmt]]:
    """Those on each line, from left to right. A compound statement has the lines before its body."""
    found: dict[int, list[ast.stmt]] = {}
    for node in sorted((one for one in _nodes_in(file) if isinstance(one, ast.stmt)), key=start_of):
        body = node.cases[0].body if isinstance(node, ast.Match) else getattr(node, "body", None)
        last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno
        for line in range(node.lineno, (last or 0) + 1):
            found.setdefault(line, []).append(node)
    return found


@lru_cache(maxsize=64)
def positions_in(code: CodeType) -> dict[int, Any]:
    """By an instruction's offset: its first and last line, and then its first and last column."""
    return {2 * n: position for n, position in enumerate(code.co_positions())}
