"""Kernels as they are after an edit of their files. Of those files, only what the edit added is run."""

import __future__

import ast
import copy
import dis
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any
from unittest.mock import patch

from numba.core.registry import CPUDispatcher

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.handover.source import PythonSource
from layoutevo.packed.clones import Clone, Clones
from layoutevo.program.fingerprint import declared_signatures

# How a call is prepared depends on whether its module was compiled whole, which a notebook's cell is not.
_CALL_PREPARATIONS = {"PUSH_NULL": "", "EXTENDED_ARG": "", "NOP": "", "LOAD_METHOD": "LOAD_ATTR"}
Address = tuple[tuple[str, int], ...]
"""Where a definition is, whatever its line: the names down to it, each with its count among its namesakes."""


def edited_kernels(kernels: Sequence[Any], before: Sources, files: Mapping[Path, bytes]) -> list[Any]:
    """Clones whose code is that of the new `files`, which `Sources(files)` reads. Raises `NoEdit`."""
    return [_EditedClones(kernel, before, files).root for kernel in kernels]


def added_kernel(
    kernel: Any, name: str, before: Sources, files: Mapping[Path, bytes], aliases: Mapping[Path, str]
) -> Any:
    """The same for a function with this `name`, if any, that was added beside a kernel.

    The code gives the `aliases` for the names of its files.
    """
    clones = _EditedClones(kernel, before, files, aliases, {kernel: name} if name else {})
    clones.root.original = clones._scopes[0][name] if name else kernel
    return clones.root


class _EditedClones(Clones):
    def __init__(
        self,
        kernel: Any,
        before: Sources,
        files: Mapping[Path, bytes],
        aliases: Mapping[Path, str] = {},
        added: Mapping[Any, str] = {},
    ) -> None:
        self._aliases, self._in_place_of = aliases, added
        self._before, self._after, self._added = before, Sources(files), set[int]()
        self._changed = {path for path, content in files.items() if content != before.drafts.get(path)}
        self._scopes: list[dict[str, Any]] = []  # they keep what was added alive, and so its ids apart
        super().__init__(kernel)

    def _guard(self, dispatcher: Any) -> Any:
        """Further edits read each function from these very files."""
        return self._clone(dispatcher)

    def _model_for(self, dispatcher: Any) -> Any:
        path = Path(dispatcher.py_func.__code__.co_filename)
        path = path.resolve() if path.is_file() else path
        if path not in self._changed or id(dispatcher) in self._added:
            return dispatcher
        try:
            function = Function(dispatcher, self._before)
        except NoEdit:  # such as a lambda, which no edit changes
            return dispatcher
        try:
            with patch.object(CPUDispatcher, "enable_caching"):
                return self._edited(function, self._after[path])
        except (NameError, LookupError, ImportError) as error:
            raise function.obstacle(function.node, f"the edited {function.name} cannot be loaded") from error

    def _edited(self, function: Function, source: PythonSource) -> Any:
        old, dispatcher = function.dispatcher.py_func, function.dispatcher
        name = self._aliases.get(source.path, old.__code__.co_filename)
        as_written = _instructions(_code_of(function.node, function.source, name))
        if function.source.path not in self._before.drafts and as_written != _instructions(old.__code__):
            raise function.obstacle(function.node, f"the file has changed since {function.name} was defined")
        were, are = dict(_definitions(function.source.tree)), dict(_definitions(source.tree))
        address = next(one for one, node in were.items() if node is function.node)
        homes = [(were[address[:depth]], are[address[:depth]]) for depth in range(len(address))]
        scope = self._with_additions(function, homes, name)
        if added := self._in_place_of.get(dispatcher):
            address = (*address[:-1], (added, 0))
        code = _code_of(are[address], source, name)
        cells = tuple(CellType(scope[free]) for free in code.co_freevars)
        new = FunctionType(code, scope, added or old.__name__, old.__defaults__, cells)
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
        decorators = are[address].decorator_list
        declared = self._before.signatures.get(dispatcher)
        if not declared and [*map(ast.dump, decorators)] != [*map(ast.dump, function.node.decorator_list)]:
            return eval(compile(ast.Expression(decorators[-1]), name, "eval"), scope)(new)
        model = Clone(new, dispatcher.locals, dispatcher.targetoptions)
        model.declared = declared or declared_signatures(dispatcher)
        return model

    def _with_additions(
        self, function: Function, homes: Sequence[tuple[Any, Any]], name: str
    ) -> dict[str, Any]:
        """The function's scope, after the new statements of the module and the functions around it."""
        scope = {**function.dispatcher.py_func.__globals__}
        known = {id(value) for value in function.scope.values()}
        closure = {free: function.scope[free] for free in function.dispatcher.py_func.__code__.co_freevars}
        for depth, (old, new) in enumerate(homes):
            scope = scope | closure if depth == 1 else scope
            module = ast.Module([*_added_statements(old, new)], [])
            exec(compile(module, name, "exec", __future__.annotations.compiler_flag, True), scope)
        self._added |= {id(value) for value in scope.values()} - known
        self._scopes.append(scope)
        return scope


def _statements_of(home: Any) -> Iterator[ast.stmt]:
    """Those of one scope, also under its conditions."""
    for node in ast.iter_child_nodes(home):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.expr):
            yield from _statements_of(node)


def _definitions(home: Any, address: Address = ()) -> Iterator[tuple[Address, Any]]:
    yield address, home
    names: list[str] = []
    for node in _statements_of(home):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _definitions(node, (*address, (node.name, names.count(node.name))))
            names.append(node.name)


def _added_statements(old: Any, new: Any) -> Iterator[ast.stmt]:
    """Those that bind a name which nothing bound before. Of an import, only the new names are taken."""
    bound = {name for node in _statements_of(old) for name in _bound_by(node)}
    for node in _statements_of(new):
        if isinstance(node, ast.Import | ast.ImportFrom):
            added = copy.copy(node)
            added.names = [one for one in node.names if (one.asname or one.name) not in bound]
            yield from [added] * bool(added.names)
        elif _bound_by(node) - bound:
            yield node


def _bound_by(node: ast.stmt) -> set[str]:
    match node:
        case ast.Import() | ast.ImportFrom():
            return {one.asname or one.name for one in node.names}
        case ast.FunctionDef():
            return {node.name}
        case ast.Assign():
            return {*map(ast.unparse, node.targets)}
    return set()


def _code_of(node: ast.FunctionDef, source: PythonSource, file_name: str) -> CodeType:
    """The whole file is compiled, so that the function's closure and line numbers are the real ones."""
    first = min([node.lineno, *(one.lineno for one in node.decorator_list)])
    codes = [compile(ast.Module([*source.tree.body], []), file_name, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_name, code.co_firstlineno) == (node.name, first):
            return code
        codes += [one for one in code.co_consts if isinstance(one, CodeType)]
    raise LookupError(node.name)


def _instructions(code: CodeType) -> list[Any]:
    def operand(one: dis.Instruction) -> Any:
        if isinstance(one.argval, CodeType):
            return _instructions(one.argval)
        return None if one.opcode in (*dis.hasjrel, *dis.hasjabs) else repr(one.argval)

    named = [(_CALL_PREPARATIONS.get(one.opname, one.opname), one) for one in dis.get_instructions(code)]
    return [(name, operand(one)) for name, one in named if name]
