"""A ufunc with `target="parallel"` is a bare NumPy ufunc. Its function has to be found in the source."""

import ast
import gc
import linecache
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
from numba import guvectorize, vectorize
from numba.core.environment import Environment

from layoutevo.errors import InputError
from layoutevo.program.fingerprint import codes_in

_NOT_COPIED = ("target", "cache")  # options


def is_parallel_ufunc(value: Any) -> bool:
    """As against NumPy's own, and those of other libraries."""
    owned = gc.get_referents(value) if isinstance(value, np.ufunc) else ()
    return any(type(one).__module__ == "numba" for one in owned)


def serial_form(ufunc: Any) -> Any:
    """The same definition for one thread. It is traced and read, and never gives a result."""
    name = ufunc.__name__
    scopes = {
        id(one.globals): one.globals
        for symbol, one in [*Environment._memo.items()]
        if f"{len(name)}{name}" in symbol and one.globals
    }
    found = [
        one
        for scope in scopes.values()
        for one in _definitions(name, scope)
        if (one.types, one.signature) == (ufunc.types, ufunc.signature)
    ]
    if len(found) != 1:
        raise InputError(
            f"numba keeps no Python function for {name}, which has target='parallel', and "
            f"{'several definitions fit' if found else 'its source was not found'}. Define it with the "
            "decorator at the top level of a file, under a name of its own, or tune it with target='cpu'."
        )
    return found[0]


def _definitions(name: str, scope: dict[str, Any]) -> Iterator[Any]:
    """Those that need nothing but the module's globals."""
    file = scope.get("__file__") or ""
    tree = ast.parse("".join(linecache.getlines(file, scope)))
    codes = {(one.co_name, one.co_firstlineno): one for one in codes_in(compile(tree, file, "exec"))}
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(decorator_list=[ast.Call() as call]) if node.name == name:
                code = codes.get((name, call.lineno))
                if code and not code.co_freevars and (decorator := _serial_decorator(call, scope)):
                    yield decorator(FunctionType(code, scope))


def _serial_decorator(call: ast.Call, scope: dict[str, Any]) -> Any:
    def value(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<decorator>", "eval"), {**scope})

    if not any(one.arg in ("target", None) for one in call.keywords):
        return None
    try:
        if (decorator := value(call.func)) not in (guvectorize, vectorize):
            return None
        options: dict[str, Any] = {}
        for one in call.keywords:
            options |= {one.arg: value(one.value)} if one.arg else value(one.value)
        args = [*map(value, call.args)]
    except NameError:  # a local variable of the function that made it
        return None
    kept = {key: option for key, option in options.items() if key not in _NOT_COPIED}
    return decorator(*args, **kept) if options.get("target") == "parallel" else None
