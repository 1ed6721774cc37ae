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


def statements_in(file: str) -> dict[int, ast.stmt]:
    """By line. A compound statement has the lines before its body."""
    found: dict[int, ast.stmt] = {}
    for node in (one for one in _nodes_in(file) if isinstance(one, ast.stmt)):
        last = max(node.body[0].lineno - 1, node.lineno) if hasattr(node, "body") else node.end_lineno
        for line in range(node.lineno, (last or 0) + 1):
            found.setdefault(line, node)
    return found
