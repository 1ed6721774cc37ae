"""What each kind of expression may give, and what an assignment to one does."""

import ast
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from layoutevo.program import known
from layoutevo.script.flow.facts import ANY_KEY, RESULT, held
from layoutevo.script.flow.files import Files, parameters_of
from layoutevo.script.flow.indexing import holds_only_numbers, new_array
from layoutevo.script.flow.names import Names
from layoutevo.script.flow.numpy_calls import add_in_order
from layoutevo.script.flow.operations import DEFAULTS
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    Argument,
    Array,
    Call,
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
    is_of,
)

_MAKERS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Subscript, ast.Attribute)


class Expressions(Names):
    """Once the passes are `_settled`, an expression that still has no value is taken to be unknown."""

    def __init__(self, files: Files, reordered: Collection[Any], replaced: Mapping[Any, Any]) -> None:
        super().__init__(files)
        self._reordered, self._replaced, self._settled = reordered, replaced, False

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
        if self._is_frozen(node, found):
            self.facts.depends_on_order(node, found, "whether numba copies a global depends on its order")
        if self._settled and not found and not self.facts.values[node] and self._has_its_inputs(node):
            found = {UNKNOWN}
        self.facts.grow(self.facts.values[node], found)
        return {*self.facts.values[node]}

    def _is_frozen(self, node: Any, values: Values) -> bool:
        """Whether a kernel takes arrays from outside itself, as they are when it is compiled."""
        facts = self.facts
        if not (any(isinstance(one, Array | Container) for one in values) and facts.is_compiled(node)):
            return False
        owners = [owner for owner, _ in facts.loads.get(node, ()) if isinstance(owner, Module | Function)]
        return any(not (one in facts.compiled or facts.is_compiled(one)) for one in owners)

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
            case ast.Constant(value=value) if value is None or type(value) in (int, str):
                return {Constant(node.value)}  # type: ignore[arg-type]
            case ast.Constant(value=value):
                return {UNKNOWN if value is ... and not self._is_index(node) else NUMBER}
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
                restored = add_in_order(facts, sides, node, "`@` rounds by the order of memory")
                return new_array(node, None, arrays_among(every), order=Order.ANY, **restored)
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
                pairs = (
                    zip(node.keys, node.values) if isinstance(node, ast.Dict) else [(node.key, node.value)]
                )
                for key, value in pairs:
                    keys, values = self._value(key) if key else {UNKNOWN}, self._value(value)
                    if keys:
                        self.put(None, made, keys, values if key else self._options(value, values))
                return {made}
        parts = [one for one in ast.walk(node) if one is not node and isinstance(one, ast.expr)]
        return self.escape(node, set().union(*map(self._value, parts)))

    def _options(self, node: Any, mappings: Values) -> Values:
        """What `**` takes out."""
        plain = {one for one in mappings if is_of(one, Kind.DICT, Kind.DATA)}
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
        # The `__init__` of `object` keeps nothing, as `bool` does not.
        found: Values = {Library("builtins.bool")} if node.attr == "__init__" else set()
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

    def _give(self, function: Any, values: Values) -> None:
        """A temporary array stays so when it is returned."""
        self.facts.grow(self.facts.slots[function][RESULT], values)
