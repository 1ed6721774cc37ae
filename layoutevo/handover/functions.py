"""A jitted function in its source file: its syntax tree, and what its names stand for."""

import ast
import builtins
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from layoutevo.handover.drafts import as_written
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.signs import Indices, assigned_names, proved_indices
from layoutevo.handover.source import PythonSource


class Sources(dict[Path, PythonSource]):
    """The files of one patch, each read when it is first asked for. `drafts` are those edited before."""

    def __init__(self, drafts: Mapping[Path, bytes] | None = None) -> None:
        self.drafts = dict(drafts or {})
        self.signatures: dict[Any, list[Any]] = {}  # by dispatcher, where an edit changes them

    def __missing__(self, path: Path) -> PythonSource:
        """A notebook's cell is in no file, but Python keeps its lines."""
        content = None if path.is_file() else "".join(linecache.getlines(str(path))).encode()
        return self.setdefault(path, PythonSource(path, self.drafts.get(path, content)))

    def edited(self) -> dict[Path, bytes]:
        """Raises `NoEdit` if some odd formatting or encoding leaves a file that Python could not read."""
        files = {**self.drafts}
        for path, source in self.items():
            try:
                if source.is_edited:
                    files[path] = source.edited()
                if source.is_edited and isinstance(source, PythonSource):
                    ast.parse(files[path])
            except (SyntaxError, UnicodeError) as error:
                raise NoEdit("the edit does not fit the way this file is written", str(path)) from error
        return files


def is_jitted(value: Any) -> bool:
    return hasattr(value, "py_func") and hasattr(value, "targetoptions")


def original_of(dispatcher: Any) -> Any:
    """The user's own dispatcher, of which this may be a clone."""
    return original_of(dispatcher.original) if hasattr(dispatcher, "original") else dispatcher


def scope_of(function: Any, with_defaults: bool = False) -> dict[str, Any]:
    """A Python function's globals, the variables of its closure, and if asked its defaults."""
    scope = {**function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            scope[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters.values() if with_defaults else ()
    return scope | {one.name: one.default for one in parameters}


def free_name(wanted: str, taken: Iterable[str]) -> str:
    names = {*taken}
    return next(name for n in count(1) if (name := wanted + f"_{n}" * (n > 1)) not in names)


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """The nodes that give a name a value within a scope, and not within the functions in it."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Name(id=bound, ctx=ast.Store()) | ast.arg(arg=bound) | ast.FunctionDef(name=bound):
                yield from [node] * (bound == name)
            case ast.alias():
                yield from [node] * ((node.asname or node.name) == name)
            case _:
                yield from _bindings(node, name)


class Function:
    """Raises `NoEdit` unless the dispatcher's function is a `def` in a file."""

    def __init__(self, dispatcher: Any, sources: Sources) -> None:
        self.dispatcher, code = dispatcher, dispatcher.py_func.__code__
        self.name, where = code.co_name, f"{code.co_filename}:{code.co_firstlineno}"
        try:
            path = Path(code.co_filename)
            self.source = sources[path.resolve() if path.is_file() else path]
        except (OSError, SyntaxError, ValueError):
            raise NoEdit(f"the source of {self.name} is not in a file that can be read", where) from None
        found = [
            node
            for node in ast.walk(self.source.tree)
            if isinstance(node, ast.FunctionDef) and node.name == self.name
            if code.co_firstlineno == min([node.lineno, *(one.lineno for one in node.decorator_list)])
        ]
        if not found:
            raise NoEdit(f"{self.name} has no `def` in a file as it now stands", where)
        self.node = found[0]
        arguments = self.node.args
        self.parameters = {
            one.arg: one for one in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
        }
        self.assigned = assigned_names(self.node.body)
        self.words = set(re.findall(r"\w+", ast.unparse(self.node)))
        self.makes_slices = any(
            isinstance(one, ast.Call) and self.value_of(one.func) is slice for one in ast.walk(self.node)
        )

    @cached_property
    def scope(self) -> dict[str, Any]:
        """Its globals and the variables of its closure."""
        return scope_of(self.dispatcher.py_func)

    @property
    def text(self) -> str:
        return self.source.text[slice(*self.source.lines_of(self.node))]

    @cached_property
    def public_name(self) -> str:
        """What its module calls the dispatcher, as in `fast = njit(slow)`."""
        own = self.dispatcher, original_of(self.dispatcher)
        names = [name for name, value in self.scope.items() if any(value is one for one in own)]
        return self.name if self.node.decorator_list or not names else names[0]

    @cached_property
    def indices(self) -> Indices:
        return proved_indices(self.node, self.standard_name)

    @cached_property
    def index_tuples(self) -> set[str]:
        """The variables that only ever count through `np.ndindex`."""
        nodes = [*ast.walk(self.node)]
        counters = {
            one.target
            for one in nodes
            if isinstance(one, ast.For) and isinstance(one.iter, ast.Call)
            if self.value_of(one.iter.func) is np.ndindex
        }
        stores = [one for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)]
        return self.assigned - {one.id for one in stores if one not in counters} - {*self.parameters}

    @property
    def is_parallel(self) -> bool:
        return bool(self.dispatcher.targetoptions.get("parallel"))

    @property
    def declared(self) -> list[Any]:
        """Its explicit signatures."""
        if hasattr(self.dispatcher, "original"):
            return [*self.dispatcher.declared]
        is_open = getattr(self.dispatcher, "_can_compile", True)
        return [] if is_open else [*getattr(self.dispatcher, "nopython_signatures", ())]

    def value_of(self, node: ast.expr) -> Any:
        """What a global, a builtin or a member of a module stands for. None for all else."""
        if isinstance(node, ast.Attribute) and isinstance(module := self.value_of(node.value), ModuleType):
            return getattr(module, node.attr, None)
        code = self.dispatcher.py_func.__code__
        if isinstance(node, ast.Name) and node.id not in {
            *code.co_varnames,
            *code.co_cellvars,
            *self.assigned,
        }:
            return self.scope.get(node.id, getattr(builtins, node.id, None))
        return None

    def is_fixed(self, name: str) -> bool:
        """Whether a name from outside it is one function in every run: it has one `def`, or one import."""
        made = [one for one in self._outer_bindings(name) if not self._compiles_a_def(one, name)]
        return len(made) <= 1 and all(isinstance(one, ast.FunctionDef | ast.alias) for one in made)

    def is_set_once(self, node: ast.expr) -> bool:
        """Whether it is a name from outside that its file gives one value, in no loop."""
        others = (one for one in ast.walk(self.source.tree) if isinstance(one, ast.Global | ast.Nonlocal))
        if not isinstance(node, ast.Name) or any(node.id in one.names for one in others):
            return False
        match self._outer_bindings(node.id):
            case [ast.arg()]:
                return True
            case [binding]:
                statement = self.source.statement_of(binding)
                is_outermost = isinstance(self.source.parents[statement], ast.Module | ast.FunctionDef)
                return is_outermost and not isinstance(statement, ast.For)
        return False

    def _outer_bindings(self, name: str) -> list[ast.AST]:
        scope: ast.AST = self.node
        bindings: list[ast.AST] = []
        while not bindings and scope is not self.source.tree:
            scope = self.source.parents[scope]
            if isinstance(scope, ast.FunctionDef | ast.Module):
                bindings = [*_bindings(scope, name)]
        return bindings

    def _compiles_a_def(self, binding: ast.AST, name: str) -> bool:
        """As `fast = njit(slow)` does, outside any condition."""
        match statement := self.source.parents[binding]:
            case ast.Assign(value=ast.Call(args=[ast.Name(id=compiled), *_])):
                is_certain = isinstance(self.source.parents[statement], ast.FunctionDef | ast.Module)
                is_own = compiled == self.scope[name].py_func.__name__
                return isinstance(binding, ast.Name) and is_certain and is_own
        return False

    @property
    def is_nested(self) -> bool:
        """Whether another function makes it, so that the module has no name for a copy."""
        outer = ast.walk(self.source.outermost(self.node))
        functions = (one for one in outer if isinstance(one, ast.FunctionDef) and one is not self.node)
        return any(self.node in ast.walk(one) for one in functions)

    @property
    def is_method(self) -> bool:
        return isinstance(self.source.parents[self.node], ast.ClassDef) and not self.node.decorator_list

    def add_beside(self, text: str, comes_first: bool = False) -> None:
        """A copy with signatures compiles at once, so it must not come before the function's helpers do."""
        if self.is_method:
            raise self.obstacle(self.node, f"{self.name} is a method, so no function can go beside it")
        siblings = getattr(self.source.parents[self.node], "body", [])
        compiling = [
            one
            for one in siblings
            if one.lineno > self.node.lineno and not isinstance(one, ast.FunctionDef)
            if any(getattr(part, "id", "") == self.name for part in ast.walk(one))
        ]
        if compiling and self.declared and not self.node.decorator_list:
            self.source.add_definition_before(compiling[0], text)
        elif comes_first:
            self.source.add_definition_before(self.node, text)
        else:
            self.source.add_definition_after(self.node, text)

    def standard_name(self, node: ast.expr) -> str:
        """`range`, `prange` or `grid` for a builtin or a function of numba's, whatever the file calls it."""
        value = self.value_of(node)
        package = str(getattr(value, "__module__", "")).partition(".")[0]
        if value is np.uintp:
            return "uintp"
        return getattr(value, "__name__", "") if package in ("builtins", "numba", "numba_cuda") else ""

    def line_of(self, node: Any) -> str:
        return as_written(f"{self.dispatcher.py_func.__code__.co_filename}:{node.lineno}")

    def obstacle(self, node: Any, reason: str) -> NoEdit:
        return NoEdit(reason, self.line_of(node))
