"""Passes over a program's statements, which go on until no expression gains a value.

The order of statements and the conditions of branches play no part, so what is found holds on every path.
"""

import ast
from collections.abc import Collection, Mapping
from typing import Any

from layoutevo.script.flow.expressions import Expressions
from layoutevo.script.flow.facts import ANY_KEY, Facts
from layoutevo.script.flow.files import Files
from layoutevo.script.flow.indexing import check_interleaving, check_power, holds_only_numbers
from layoutevo.script.flow.operations import BASES, annotated_names
from layoutevo.script.flow.values import (
    NONE,
    UNKNOWN,
    Argument,
    Array,
    Call,
    Class,
    Code,
    Kind,
    Library,
    Values,
    arrays_among,
    is_collection,
    is_of,
    is_scalar,
)


def analyse(
    files: Files, reordered: Collection[Any] = (), replaced: Mapping[Any, Any] | None = None
) -> Facts:
    """The facts if the `reordered` expressions gave other strides, and the `replaced` ones other values."""
    return _Analysis(files, reordered, replaced or {}).run()


class _Analysis(Expressions):
    def __init__(self, files: Files, reordered: Collection[Any], replaced: Mapping[Any, Any]) -> None:
        super().__init__(files, reordered, replaced)
        self._classes: set[Class] = set()
        self._passes = 0
        self._called_from_outside: list[Any] = []

    def run(self) -> Facts:
        files = self._files
        if files.module:  # its packages are imported first
            self._module(files.source(files.script).tree, files.module)
        self._converge()
        for path in files.loaded:  # what no import leads to was loaded by a library, as a test is by pytest
            if path.suffix == ".py" and files.source(path).tree not in self._modules:
                self._load(tree := files.source(path).tree, path.parent if path.stem == "__init__" else path)
                self._called_from_outside.append(tree)
                self._converge()
        self._settled = True
        self._converge()
        return self.facts

    def _converge(self) -> None:
        self.facts.has_grown = True
        while self.facts.has_grown:
            self._pass()

    def _pass(self) -> None:
        facts = self.facts
        facts.has_grown, facts.hazards, facts.to_restore = False, set(), {}
        self.start_pass()
        for tree in [*self._modules]:
            self._block(tree.body)
        for function in sorted(self.reached, key=self._files.position_of):
            if isinstance(function, ast.Lambda):
                self._give(function, self._value(function.body))
            else:
                self._block(function.body)
                self._give(function, set() if _always_leaves(function.body) else {NONE})
        for tree in self._called_from_outside:
            self.escape(tree, self._defined_in(tree), "a library calls that file, and may use it in any way")
        for node in self.unpickling:
            self.escape(node, self._classes)
        for node in [*self.reflection]:
            every = {
                value for slots in [*facts.slots.values()] for values in slots.values() for value in values
            }
            self.escape(
                node, every | {*self._modules.values()}, f"`{ast.unparse(node)}` can reach any variable"
            )
            facts.shared.add(UNKNOWN)
        self._passes += 1
        for hazard in facts.hazards:
            facts.found_in_pass.setdefault(hazard, 0 if hazard.node in self.reflection else self._passes)

    def _defined_in(self, tree: ast.Module) -> Values:
        """What a library may find in a module and call. A kernel has its arrays from the program."""
        named = set().union(*self.facts.slots[self._modules[tree]].values())
        code = {one for one in named if isinstance(one, Code | Class) and one.node not in self.facts.compiled}
        return {one for one in code if self._files.home_of(one.node).tree is tree}

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: Any) -> None:
        match node:
            case ast.Assign() if pairs := _pairs(node):
                for (target, _), values in zip(pairs, [self._value(value) for _, value in pairs]):
                    self._assign(target, values)
            case ast.Assign():
                values = self._value(node.value)
                for target in node.targets:
                    self._assign(target, values)
            case ast.AnnAssign():
                if node.value:
                    self._assign(node.target, self._value(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.Return():
                self._give(self._files.function_of(node), self._value(node.value) if node.value else {NONE})
            case ast.For() | ast.AsyncFor():
                self._assign(node.target, self.items(node.iter, self._value(node.iter)))
                self._block(node.body + node.orelse)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    self._enter(item)
                self._block(node.body)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._bind(node, node.name, self._decorated(node, self._function(node)))
            case ast.ClassDef():
                self._class(node)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.Delete():
                for target in node.targets:
                    self._assign(target, set())
            case _:
                self._children(node)

    def _enter(self, item: ast.withitem) -> None:
        """An open file or archive gives itself."""
        values = self._value(item.context_expr)
        others = {
            one for one in values if not (is_scalar(one) or isinstance(one, Array) or is_of(one, Kind.DATA))
        }
        entered = values - others | (self.escape(item.context_expr, others) if others else set())
        if item.optional_vars:
            self._assign(item.optional_vars, entered)

    def _children(self, node: Any) -> None:
        """For a statement that keeps nothing, or else hands it to code that is not followed."""
        is_blind = isinstance(node, ast.Expr | ast.If | ast.While)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._statement(child)
            elif not isinstance(child, ast.expr):
                self._children(child)
            elif not isinstance(getattr(child, "ctx", None), ast.Store):
                values = self._value(child)
                if not (is_blind or child is getattr(node, "test", None)):
                    self.escape(child, values)
        for name in {getattr(node, "name", None), getattr(node, "rest", None)} - {None}:
            self._bind(node, str(name), {UNKNOWN})

    def _update(self, node: ast.AugAssign) -> None:
        facts, old, change = self.facts, self._value(node.target), self._value(node.value)
        arrays = {*arrays_among(old)}
        facts.write(node, arrays)
        if isinstance(node.op, ast.MatMult) or not holds_only_numbers(facts, change):
            self.escape(node, arrays | change)
        if isinstance(node.op, ast.Pow):
            check_power(facts, node, [old, change])
        if isinstance(node.op, ast.Mult | ast.Div):
            check_interleaving(
                facts, node, "multiply", Argument(node.target, old), [Argument(node.value, change)]
            )
        is_sliced = any(isinstance(one, ast.Slice) for one in ast.walk(node))
        overlapping = {one for one in arrays for other in arrays_among(change) if one.memory == other.memory}
        if facts.is_compiled(node) and (is_sliced or any((one.rank or 0) > 1 for one in overlapping)):
            facts.depends_on_order(
                node, overlapping, "numba updates overlapping slices in the order of memory"
            )
        for one in filter(is_collection, old) if isinstance(node.op, ast.Add | ast.BitOr) else ():
            dicts = {other for other in change if is_of(other, Kind.DICT)}
            facts.store(node, one, ANY_KEY, self._options(node, dicts) | self.items(node, change - dicts))
        if old - arrays:
            self._assign(node.target, self.operate(node, node.op, [old - arrays, change]))
        elif isinstance(node.target, ast.Subscript):
            self.set_item(node.target, {*arrays_among(facts.values[node.target.value])}, set(), change)

    def _decorated(self, node: Any, values: Values) -> Values:
        for decorator in reversed(node.decorator_list):
            values = self.call(Call(decorator, [Argument(node, values)], {}), self._value(decorator))
        return values

    def _class(self, node: ast.ClassDef) -> None:
        bases = set().union(*map(self._value, node.bases))
        self.facts.store(None, node, BASES, bases)
        self._block(node.body)
        if all(map(self.facts.values.get, node.bases)):
            made = Class(node, annotated_names(node) if Library("typing.NamedTuple") in bases else ())
            self.facts.grow(self._classes, [made])
            if not self.is_plain(made):  # a library may make instances of it
                self.escape(node, {made})
            self._bind(node, node.name, self._decorated(node, {made}))


def _pairs(statement: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    """Each target with its value, in a statement such as `a, b = b, a`."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            if not any(isinstance(one, ast.Starred) for one in (*targets, *values)):
                return [*zip(targets, values)] if len(targets) == len(values) else []
    return []


def _always_leaves(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Return() | ast.Raise()]:
            return True
        case [ast.If(body=body, orelse=orelse)]:
            return _always_leaves(body) and _always_leaves(orelse)
        case [ast.With(body=body)]:
            return _always_leaves(body)
    return False
