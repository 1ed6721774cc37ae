"""The user's files: which an import loads, and which variable a name means."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from layoutevo.backends.numpy.tape import Tape
from layoutevo.handover.source import PythonSource, Span
from layoutevo.script.flow.values import Function, LibraryKernel
from layoutevo.script.launch import is_own
from layoutevo.script.notebooks import line_in
from layoutevo.script.starts import Script

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Files:
    """A script, and the modules in its folder. `loaded` has those that a run imported, the last first.

    `kernels` has what is known of libraries' kernels, by their dotted names. The functions in `proved` ran
    in the proof, which has judged their rounding. With the `tape` of the run's NumPy lines, arrays are
    followed into libraries. If the program `may_round`, its sums may go in any order.
    """

    def __init__(self, script: Script, loaded: Iterable[Path] = ()) -> None:
        self.script, folder = script.file, script.folder
        self.folder, self.module = folder, script.module
        self.loaded = loaded = [one.resolve() for one in loaded if is_own(str(one), folder)][::-1]
        above = {one for path in loaded for one in path.parents if one.is_relative_to(folder)}
        self._roots = [folder, *sorted(one for one in above - {folder} if not (one / "__init__.py").exists())]
        self.sources: dict[Path, PythonSource] = {}
        self.kernels: dict[str, LibraryKernel] = {}
        self.proved: set[Function] = set()
        self.tape: Tape | None = None
        self.may_round = False
        self.parents: dict[ast.AST, Any] = {}
        self._homes: dict[ast.AST, PythonSource] = {}
        self.scope_of, self.variable = cache(self._scope_of), cache(self._variable)
        self.bound_in = cache(self._bound_in)

    def source(self, path: Path) -> PythonSource:
        if path not in self.sources:
            # A library that is run by `-m` is followed no further than any other.
            is_library = path == self.script and self.module and not is_own(str(path), self.folder)
            content = f"import {self.module}".encode() if is_library else None
            source = self.sources[path] = PythonSource(path, content)
            self.parents |= source.parents
            self._homes[source.tree] = source
        return self.sources[path]

    def home_of(self, node: ast.AST) -> PythonSource:
        return self._homes[[node, *self.ancestors(node)][-1]]

    def line_of(self, node: Any) -> str:
        return line_in(self.home_of(node).path, getattr(node, "lineno", 1))

    def position_of(self, node: Any) -> tuple[Path, int, int]:
        return self.home_of(node).path, getattr(node, "lineno", 0), getattr(node, "col_offset", 0)

    def span_of(self, node: Any) -> Span:
        return Span.of(str(self.home_of(node).path), node)

    def call_at(self, span: Span) -> ast.Call | None:
        """By its end, since Python starts a method's call at the method's name if that has its own line."""
        source = self.sources.get(Path(span.file).resolve())
        calls = [one for one in ast.walk(source.tree) if isinstance(one, ast.Call)] if source else []
        return next((one for one in calls if (one.end_lineno, one.end_col_offset) == span.end), None)

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        while node in self.parents:
            yield (node := self.parents[node])

    def module_named(self, name: str, within: Path | None = None) -> Path | None:
        """The file or the folder of a top-level module, or of one `within` a package."""
        if name == "__main__" and not within:
            return self.script
        for root in (roots := [within] if within else self._roots):
            if (root / name / "__init__.py").is_file():
                return root / name
            if (file := root / f"{name}.py").is_file():
                return file
        folders = [root / name for root in roots if any((root / name).glob("*.py"))]
        # An installed package comes before a mere folder, which has no file of its own.
        is_installed = folders and not within and getattr(find_spec(name), "origin", None)
        return folders[0] if folders and not is_installed else None

    def _scope_of(self, node: ast.AST) -> Any:
        """The module, class, function or comprehension whose code evaluates a node."""
        path = [node, *self.ancestors(node)]
        for n, (child, parent) in enumerate(pairwise(path)):
            if isinstance(parent, COMPREHENSIONS):
                if not (child is parent.generators[0] and n and path[n - 1] is child.iter):
                    return parent
            elif isinstance(parent, Function | ast.ClassDef | ast.Module) and child in body_of(parent):
                return parent
        return node

    def function_of(self, node: ast.AST) -> Any:
        """The function or the module in whose run a node is evaluated."""
        while not isinstance(node := self.scope_of(node), Function | ast.Module):
            pass
        return node

    def _variable(self, scope: Any, name: str) -> tuple[Any, str]:
        """The scope that owns a name which code in `scope` uses, with the name."""
        owner = scope
        while not isinstance(owner, ast.Module):
            if owner is scope or not isinstance(owner, ast.ClassDef):
                if name in _declared(owner, ast.Global):
                    return self.home_of(owner).tree, name
                if name in self.bound_in(owner) - _declared(owner, ast.Nonlocal):
                    break
            owner = self.scope_of(owner)
        return owner, name

    def _bound_in(self, scope: Any) -> set[str]:
        if isinstance(scope, COMPREHENSIONS):
            targets = [node for one in scope.generators for node in ast.walk(one.target)]
            return {name for node in targets for name in names_bound_by(node)}
        names = {one.arg for one in parameters_of(scope)} if isinstance(scope, Function) else set()
        nodes = [one for one in own_nodes(scope) if not isinstance(self.scope_of(one), COMPREHENSIONS)]
        nodes += [one.target for one in own_nodes(scope) if isinstance(one, ast.NamedExpr)]
        return names.union(*map(names_bound_by, nodes))


def body_of(scope: Any) -> list[Any]:
    return scope.body if isinstance(scope.body, list) else [scope.body]


def parameters_of(function: Function) -> list[ast.arg]:
    found = function.args
    return [*found.posonlyargs, *found.args, *found.kwonlyargs, *filter(None, (found.vararg, found.kwarg))]


def evaluated_in(node: ast.AST) -> Iterator[Any]:
    """A node and all within it, but for the bodies of the functions that it defines."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, Function) and child in body_of(node)):
            yield from evaluated_in(child)


def own_nodes(scope: Any) -> list[Any]:
    """The nodes in the body of a scope, without the bodies of its functions and classes."""
    found, waiting = [], [*body_of(scope)]
    while waiting:
        found.append(node := waiting.pop())
        inner = body_of(node) if isinstance(node, Function | ast.ClassDef) else []
        waiting += [child for child in ast.iter_child_nodes(node) if child not in inner]
    return found


def is_generator(function: Any) -> bool:
    return any(isinstance(one, ast.Yield | ast.YieldFrom) for one in own_nodes(function))


def names_bound_by(node: Any) -> set[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
            return {name}
        case ast.alias(name=name, asname=other):
            return {other or name.partition(".")[0]}
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return {node.name} if node.name else set()
        case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
            return {name}
    return set()


def _declared(scope: Any, kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    nodes = [] if isinstance(scope, COMPREHENSIONS) else own_nodes(scope)
    return {name for one in nodes if isinstance(one, kind) for name in one.names}
