"""Running an edit's functions without its files, whose other statements must not run again."""

import __future__

import ast
import linecache
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from numba.core.registry import CPUDispatcher

from layoutevo.handover.functions import Function, original_of
from layoutevo.handover.kernels import KernelEditor, Rewrite
from layoutevo.handover.source import PythonSource
from layoutevo.program.guards import is_guard, shared_guard

_AS_BEFORE = "__compiled_as_before__"


def loaded(editor: KernelEditor) -> dict[PythonSource, dict[str, Any]]:
    """For each file, its globals as they are after the patch. Nothing goes to numba's disk cache."""
    modules = {source: ModuleType(source.path.stem) for source in editor.supports}
    for rewrite in editor.rewrites.values():
        vars(modules[rewrite.function.source]).update(rewrite.function.scope)
    scopes = {source: vars(module) for source, module in modules.items()}
    by_path = {source.path: module for source, module in modules.items()}
    for scope in scopes.values():
        for name, value in [*scope.items()]:
            if isinstance(value, ModuleType):
                scope[name] = by_path.get(Path(vars(value).get("__file__") or "").resolve(), value)
            elif is_guard(value):
                scope[name] = shared_guard(value)
    kinds = [type(original_of(one.function.dispatcher)) for one in editor.entries]
    with patch.object(
        next((k for k in kinds if hasattr(k, "enable_caching")), CPUDispatcher), "enable_caching"
    ):
        for source, support in editor.supports.items():
            _run("\n".join([*support.imports, *support.texts]), source, scopes[source])
        for rewrite in editor.rewrites.values():
            for name, old, new in _defined(rewrite, scopes[rewrite.function.source]):
                for scope in scopes.values():
                    scope |= dict.fromkeys(_names_of(old, scope) if old else [name], new)
                # No global holds the result of `njit(f)` within a function.
                scopes[rewrite.function.source][name or rewrite.function.public_name] = new
    return scopes


def _names_of(dispatcher: Any, scope: dict[str, Any]) -> list[str]:
    own = dispatcher, original_of(dispatcher)
    return [name for name, value in scope.items() if any(value is one for one in own)]


def _defined(rewrite: Rewrite, scope: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each new function's name, the dispatcher that it replaces if any, and its own."""
    function = rewrite.function
    if rewrite.is_kept:
        kernel = function.dispatcher
        name = kernel.__qualname__ if function.is_method else function.public_name
        scope[name] = kernel if function.is_method else kernel.original
    for name in [*rewrite.copies, ""] if rewrite.copies_come_first else ["", *rewrite.copies]:
        if not (text := rewrite.copies.get(name, "" if rewrite.is_kept else rewrite.text)):
            continue
        if not (name and (function.declared or rewrite.is_kept)) and (
            decorator := _decorator_out_of_reach(function)
        ):
            text = text.replace(f"@{decorator}", f"@{_AS_BEFORE}", 1)
            scope[_AS_BEFORE] = partial(_compiled_like, function)
        _run(text, function.source, scope)
        new, old = scope[name or function.name], None if name else function.dispatcher
        yield name, old, _compiled_like(function, new) if old and not function.node.decorator_list else new


def _decorator_out_of_reach(function: Function) -> str:
    """Its text, if it uses variables of the function that made the kernel. Those are gone by now."""
    for decorator in function.node.decorator_list[:1]:
        names = [one for one in ast.walk(decorator) if isinstance(one, ast.Name)]
        if function.is_nested and any(function.value_of(one) is None for one in names):
            return function.source.text_of(decorator)
    return ""


def _compiled_like(function: Function, python_function: Any) -> Any:
    old = function.dispatcher
    on_gpu = "device" in old.targetoptions
    new = type(original_of(old))(python_function, *([] if on_gpu else [old.locals]), old.targetoptions)
    for signature in function.declared:
        new.compile(signature)
    new.disable_compile(bool(function.declared))
    return new


def _run(text: str, source: PythonSource, scope: dict[str, Any]) -> None:
    text = "if True:\n" * text[:1].isspace() + text + "\n"
    name = f"<{source.path.name}, patched {len(linecache.cache)}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec", __future__.annotations.compiler_flag, dont_inherit=True), scope)
