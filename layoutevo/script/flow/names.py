"""What a name means: a variable of some scope, a built-in, or what an import has bound."""

import ast
import builtins
import math
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.files import COMPREHENSIONS, Files
from layoutevo.script.flow.libraries import Libraries
from layoutevo.script.flow.values import (
    TEXT,
    UNKNOWN,
    Class,
    Code,
    Library,
    Module,
    Values,
)

_STARS = "<imported with *>"
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__doc__")
_IN_NOTEBOOKS = ("get_ipython", "display")


class Names(Libraries):
    """`_modules` has the user's modules that some branch imports, by their trees."""

    def __init__(self, files: Files) -> None:
        super().__init__(Facts(files))
        self._files = files
        self._modules: dict[Any, Module] = {files.source(files.script).tree: Module(files.script)}

    def _owner(self, node: Any, name: str) -> Any:
        scope = self._files.scope_of(node)
        leaves_comprehensions = node is getattr(parent := self._files.parents.get(node), "target", None)
        while (
            leaves_comprehensions and isinstance(parent, ast.NamedExpr) and isinstance(scope, COMPREHENSIONS)
        ):
            scope = self._files.scope_of(scope)
        owner = self._files.variable(scope, name)[0]
        return self._modules.get(owner, owner)

    def _bind(self, node: Any, name: str, values: Values) -> None:
        self.facts.store(node, self._owner(node, name), name, values)

    def _read(self, node: ast.Name) -> Values:
        name, owner = node.id, self._owner(node, node.id)
        if not isinstance(owner, Module | ast.ClassDef):
            return self.facts.load(node, owner, name)
        found: Values = set()
        if isinstance(owner, ast.ClassDef):  # until the class has the name, it is an outer one
            outer = self._files.variable(self._files.function_of(owner), name)[0]
            found = self.facts.load(node, owner, name) | self.facts.load(node, outer, name)
            owner = self._modules[self._files.home_of(node).tree]
        found |= self.of_module(node, owner, name)
        is_builtin = (hasattr(builtins, name) or name in _IN_NOTEBOOKS) and name not in _MODULE_ATTRIBUTES
        if is_builtin and not any(isinstance(one, Code | Class) for one in found):
            found |= self.named(node, f"builtins.{name}")
        return found

    def of_module(self, node: Any, module: Module, name: str, seen: tuple[Module, ...] = ()) -> Values:
        found = self.facts.load(node, module, name)
        if name in _MODULE_ATTRIBUTES:
            return {TEXT}
        for source in self.facts.load(None, module, _STARS) - {module, *seen}:
            if isinstance(source, Module):
                found |= self.of_module(node, source, name, (*seen, module))
            elif source not in (Library("numpy"), Library("math")):
                found.add(UNKNOWN)
            elif name in (np.__all__ if source.name == "numpy" else dir(math)):
                found |= self.named(node, f"{source.name}.{name}")
        return found

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                last = self._module(node, alias.name)
                first = alias.name.partition(".")[0]
                self._bind(alias, alias.asname or first, last if alias.asname else self._module(node, first))
                continue
            folder = self._files.home_of(node).path.parents[node.level - 1] if node.level else None
            modules = self._module(node, node.module or "", folder)
            if alias.name == "*":
                self._bind(alias, _STARS, modules)
                continue
            for one in modules:
                if isinstance(one, Module) and self._files.module_named(alias.name, one.path):
                    self._module(node, alias.name, one.path)
            self._bind(alias, alias.asname or alias.name, self.attribute(alias, modules, alias.name))

    def _module(self, node: Any, dotted: str, folder: Path | None = None) -> Values:
        """Loads a module of the user's with the packages above it, or names a library's."""
        path = folder
        for name in filter(None, dotted.split(".")):
            parent, path = path, self._files.module_named(name, path)
            if not path and parent:
                return {UNKNOWN}
            if not path:
                self.facts.packages.add(name)
                if not (dotted == "IPython.display" and isinstance(node, ast.ImportFrom)):
                    self.named(node, name)  # the package may be one that reflects
                return self.named(node, dotted)
            if parent:
                self.facts.store(None, Module(parent), name, {Module(path)})
            self._load(node, path)
        return {Module(path)} if path else {UNKNOWN}

    def _load(self, node: Any, path: Path) -> None:
        file = path / "__init__.py" if path.is_dir() else path
        try:
            if file.exists() and (tree := self._files.source(file.resolve()).tree) not in self._modules:
                self._modules[tree], self.facts.has_grown = Module(path), True
        except (SyntaxError, ValueError, OSError):
            self.reflection.add(node)
