"""Passes over a program's statements, which go on until no expression gains a value.

The order of statements and the conditions of branches play no part, so what is found holds on every path.
"""

import ast
import builtins
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.script.flow import known
from layoutevo.script.flow.facts import ANY_KEY, RESULT, Facts, held
from layoutevo.script.flow.files import Files, parameters_of
from layoutevo.script.flow.indexing import holds_only_numbers, new_array
from layoutevo.script.flow.libraries import Libraries
from layoutevo.script.flow.numpy_calls import read_in_order
from layoutevo.script.flow.operations import BASES, DEFAULTS, annotated_names
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    Argument,
    Array,
    Call,
    Class,
    Code,
    Constant,
    Container,
    Function,
    Kind,
    Library,
    Module,
    Order,
    Values,
    arrays_among,
)

_STARS = "<imported with *>"
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__doc__")
_MAKERS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute)


def analyse(
    files: Files, reordered: Collection[Any] = (), replaced: Mapping[Any, Array] | None = None
) -> Facts:
    """The facts if the `reordered` expressions gave other strides, and the `replaced` ones other arrays."""
    return _Analysis(files, reordered, replaced or {}).run()


class _Analysis(Libraries):
    def __init__(self, files: Files, reordered: Collection[Any], replaced: Mapping[Any, Array]) -> None:
        super().__init__(Facts(files))
        self._files, self._reordered, self._replaced = files, reordered, replaced
        self._modules: dict[Any, Module] = {files.source(files.script).tree: Module(files.script)}
        self._classes: set[Class] = set()
        self._is_settled, self._passes = False, 0

    def run(self) -> Facts:
        """An expression that still has no value when the passes settle is taken to be unknown."""
        for self._is_settled in (False, True):
            self.facts.has_grown = True
            while self.facts.has_grown:
                self._pass()
        return self.facts

    def _pass(self) -> None:
        facts = self.facts
        facts.has_grown, facts.hazards, facts.to_restore = False, set(), set()
        self.start_pass()
        for tree in [*self._modules]:
            self._block(tree.body)
        for function in sorted(self.reached, key=self._files.position_of):
            if isinstance(function, ast.Lambda):
                self._give(function, self._value(function.body))
            else:
                self._block(function.body)
                self._give(function, set() if _always_leaves(function.body) else {NONE})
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

    def _give(self, function: Any, values: Values) -> None:
        """A temporary array stays so when it is returned."""
        self.facts.grow(self.facts.slots[function][RESULT], values)

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: Any) -> None:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(
                targets
            ) == len(values) and not any(isinstance(one, ast.Starred) for one in (*targets, *values)):
                for target, found in zip(targets, [*map(self._value, values)]):
                    self._assign(target, found)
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
                    values = self._value(item.context_expr)
                    plain = {
                        one
                        for one in values
                        if one in (TEXT, NUMBER)
                        or isinstance(one, Array)
                        or getattr(one, "kind", None) is Kind.DATA
                    }
                    entered = plain | (
                        self.escape(item.context_expr, values - plain) if values - plain else set()
                    )
                    if item.optional_vars:
                        self._assign(item.optional_vars, entered)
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
        is_sliced = any(isinstance(one, ast.Slice) for one in ast.walk(node))
        overlapping = {one for one in arrays for other in arrays_among(change) if one.memory == other.memory}
        if facts.is_compiled(node) and (is_sliced or any((one.rank or 0) > 1 for one in overlapping)):
            facts.depends_on_order(
                node, overlapping, "numba updates overlapping slices in the order of memory"
            )
        for one in old:
            if (
                isinstance(one, Container)
                and one.kind is not Kind.OBJECT
                and isinstance(node.op, ast.Add | ast.BitOr)
            ):
                more = {
                    value
                    for other in change
                    if isinstance(other, Container)
                    for value in facts.load(node, other, ANY_KEY)
                }
                facts.store(node, one, ANY_KEY, more | self.items(node, change - {*filter(_is_dict, change)}))
        if old - arrays:
            self._assign(node.target, self.operate(node, node.op, [old - arrays, change]))
        elif isinstance(node.target, ast.Subscript):
            self.set_item(node.target, {*arrays_among(facts.values[node.target.value])}, set(), change)

    def _assign(self, target: Any, values: Values) -> None:
        match target:
            case ast.Name():
                self._bind(target, target.id, values)
            case ast.Attribute():
                self.set_attribute(target, self._value(target.value), target.attr, values)
            case ast.Subscript():
                self.set_item(target, self._value(target.value), self._value(target.slice), values)
            case ast.Starred():
                self._assign(target.value, {self.facts.container(target, Kind.LIST, values)})
            case _:
                is_fixed = not any(isinstance(one, ast.Starred) for one in target.elts)
                for position, one in enumerate(target.elts):
                    self._assign(one, self.items(target, values, position if is_fixed else None))

    def _owner(self, node: Any, name: str) -> Any:
        scope = self._files.scope_of(node)
        while (
            isinstance(self._files.parents.get(node), ast.NamedExpr)
            and isinstance(getattr(node, "ctx", None), ast.Store)
            and hasattr(scope, "generators")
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
        is_builtin = hasattr(builtins, name) and name not in _MODULE_ATTRIBUTES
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
        path, first = folder, dotted.partition(".")[0]
        for name in filter(None, dotted.split(".")):
            parent, path = path, self._files.module_named(name, path)
            if (
                path
                and not parent
                and path.is_dir()
                and not (path / "__init__.py").exists()
                and find_spec(name)
            ):
                path = None  # an installed package comes before a mere folder
            if not path:
                self.facts.packages.add(first)
                return (
                    self.named(node, dotted) | (self.named(node, first) - {Library(first)})
                    if not parent
                    else {UNKNOWN}
                )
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

    def _function(self, node: Function) -> Values:
        declared = node.args
        positional = [*declared.posonlyargs, *declared.args]
        pairs = [
            *zip(reversed(positional), reversed(declared.defaults)),
            *zip(declared.kwonlyargs, declared.kw_defaults),
        ]
        for parameter, default in pairs:
            if default:
                self.facts.store(None, node, (DEFAULTS, parameter.arg), self._value(default))
        return {Code(node)}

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

    def _value(self, node: Any) -> Values:
        found = self._evaluated(node)
        if isinstance(node, _MAKERS):
            found = {
                replace(one, birthplace=node) if getattr(one, "is_temporary", False) else one for one in found
            }
        if node in self._reordered:
            found = {replace(one, is_reordered=True) if isinstance(one, Array) else one for one in found}
        if node in self._replaced:
            found = {self._replaced[node]}
        if self._is_settled and not found and not self.facts.values[node] and self._has_its_inputs(node):
            found = {UNKNOWN}
        self.facts.grow(self.facts.values[node], found)
        return {*self.facts.values[node]}

    def _has_its_inputs(self, node: Any) -> bool:
        """Not so a variable that is assigned only where nothing runs, as in a loop over an empty list."""
        if isinstance(node, ast.Name):
            owner = self._files.variable(self._files.scope_of(node), node.id)[0]
            return node.id not in self._files.bound_in(owner)
        inputs = (
            [node.func, *node.args]
            if isinstance(node, ast.Call)
            else [node.value]
            if isinstance(node, ast.Attribute)
            else [None]
        )
        return all(self.facts.values.get(one) for one in inputs)

    def _evaluated(self, node: Any) -> Values:
        facts = self.facts
        match node:
            case ast.Constant(value=value):
                is_kept = value is None or type(value) in (int, str)
                return {
                    Constant(value)
                    if is_kept
                    else UNKNOWN
                    if value is ... and not self._is_index(node)
                    else TEXT
                    if isinstance(value, bytes)
                    else NUMBER
                }  # type: ignore[arg-type]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
                return {Constant(-value)}
            case ast.Name():
                return self._read(node)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"), args=[])) if (
                found := self._inherited(node)
            ):
                return found
            case ast.Attribute():
                if node.attr in known.FRAME_ATTRIBUTES:
                    self.reflection.add(node)
                return self.attribute(node, self._value(node.value), node.attr)
            case ast.Subscript():
                values, index = self._value(node.value), self._value(node.slice)
                is_ready = all(facts.values[one] for one in getattr(node.slice, "elts", [node.slice]))
                return self.subscript(node, values, index) if is_ready else set()
            case ast.Call():
                return self.call(self._arguments_of(node), self._value(node.func))
            case ast.BinOp(op=ast.MatMult()):
                sides = [Argument(one, self._value(one)) for one in (node.left, node.right)]
                if not holds_only_numbers(facts, every := sides[0].values | sides[1].values):
                    return self.escape(node, every)
                read_in_order(facts, sides, node, "`@` rounds by the order of memory")
                return new_array(node, None, arrays_among(every), order=Order.ANY, is_reordered=False)
            case ast.BinOp():
                return self.operate(node, node.op, [self._value(node.left), self._value(node.right)])
            case ast.UnaryOp() if not isinstance(node.op, ast.Not):
                return self.operate(node, node.op, [self._value(node.operand)])
            case ast.Compare():
                operands = [*map(self._value, (node.left, *node.comparators))]
                if all(isinstance(one, ast.Is | ast.IsNot) for one in node.ops):
                    return {NUMBER}
                found = self.operate(node, node.ops[0], operands)
                return {NUMBER} if all(isinstance(one, ast.In | ast.NotIn) for one in node.ops) else found
            case ast.BoolOp():
                return set().union(*map(self._value, node.values))
            case ast.IfExp():
                self._value(node.test)
                return self._value(node.body) | self._value(node.orelse)
            case ast.NamedExpr():
                self._assign(node.target, values := held(self._value(node.value)))
                return values
            case ast.Lambda():
                return self._function(node)
            case ast.Starred():
                return self.items(node, self._value(node.value))
            case ast.Yield() | ast.YieldFrom():
                values = self._value(node.value) if node.value else {NONE}
                values = self.items(node, values) if isinstance(node, ast.YieldFrom) else values
                self._give(self._files.function_of(node), held(values))
                return {UNKNOWN}
            case ast.UnaryOp() | ast.Slice() | ast.JoinedStr() | ast.FormattedValue():
                parts = [
                    Argument(one, self._value(one))
                    for one in ast.iter_child_nodes(node)
                    if isinstance(one, ast.expr)
                ]
                return self.described(
                    Call(node, parts, {}), TEXT if isinstance(node, ast.JoinedStr) else NUMBER
                )
        return self._display(node)

    def _is_index(self, node: ast.expr) -> bool:
        parent = self._files.parents[node]
        return isinstance(
            self._files.parents[parent] if isinstance(parent, ast.Tuple) else parent, ast.Subscript
        )

    def _display(self, node: Any) -> Values:
        facts = self.facts
        for loop in getattr(node, "generators", ()):
            self._assign(loop.target, self.items(loop.iter, self._value(loop.iter)))
            for condition in loop.ifs:
                self._value(condition)
        match node:
            case ast.Tuple(elts=items) if not any(isinstance(one, ast.Starred) for one in items):
                return {facts.tuple_of(node, [*map(self._value, items)])}
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return {facts.container(node, Kind.LIST, set().union(*map(self._value, items)))}
            case ast.ListComp(elt=item) | ast.SetComp(elt=item) | ast.GeneratorExp(elt=item):
                kind = Kind.GENERATOR if isinstance(node, ast.GeneratorExp) else Kind.LIST
                return {facts.container(node, kind, self._value(item))}
            case ast.Dict() | ast.DictComp():
                made = facts.container(node, Kind.DICT, set())
                for key, value in (
                    zip(node.keys, node.values) if isinstance(node, ast.Dict) else [(node.key, node.value)]
                ):
                    keys, values = self._value(key) if key else {UNKNOWN}, self._value(value)
                    if keys:
                        self.put(None, made, keys, values if key else self._options(value, values))
                return {made}
        parts = [one for one in ast.walk(node) if one is not node and isinstance(one, ast.expr)]
        return self.escape(node, set().union(*map(self._value, parts)))

    def _options(self, node: Any, mappings: Values) -> Values:
        """What `**` takes out."""
        plain = {one for one in mappings if getattr(one, "kind", None) in (Kind.DICT, Kind.DATA)}
        found = set().union(*(self.facts.load(node, one, ANY_KEY) for one in plain))
        return found | (self.escape(node, mappings - plain) if mappings - plain else set())

    def _arguments_of(self, node: ast.Call) -> Call:
        call = Call(node, [], {})
        for one in node.args:
            if isinstance(one, ast.Starred) or call.spreads:
                call.spread = (call.spread or set()) | self._value(one)
            else:
                call.positional.append(Argument(one, self._value(one)))
        for keyword in node.keywords:
            values = self._value(keyword.value)
            if keyword.arg:
                call.keywords[keyword.arg] = Argument(keyword.value, values)
            else:
                call.spread = (call.spread or set()) | self._options(keyword.value, values)
        return call

    def _inherited(self, node: ast.Attribute) -> Values:
        """`super().name`, which may be that of any other class in an instance's lineage."""
        function = self._files.function_of(node)
        if not (isinstance(function, Function) and parameters_of(function)):
            return set()
        found: Values = (
            {Library("builtins.bool")} if node.attr == "__init__" else set()
        )  # that of `object` does nothing
        for one in self.facts.load(node, function, parameters_of(function)[0].arg):
            if not getattr(one, "of_class", None):
                found |= self.escape(node, {one})
                continue
            others = [
                base for base in self.lineage(one.of_class) if base.node is not self._files.scope_of(function)
            ]
            members = set().union(*(self.facts.slots[base.node][node.attr] for base in others))
            found |= self.bound(node, members, one)
            found |= {UNKNOWN} if one in self.facts.escaped else set()
        return found


def _is_dict(value: Any) -> bool:
    return getattr(value, "kind", None) is Kind.DICT


def _always_leaves(block: list[ast.stmt]) -> bool:
    match block[-1:]:
        case [ast.Return() | ast.Raise()]:
            return True
        case [ast.If(body=body, orelse=orelse)]:
            return _always_leaves(body) and _always_leaves(orelse)
        case [ast.With(body=body)]:
            return _always_leaves(body)
    return False
