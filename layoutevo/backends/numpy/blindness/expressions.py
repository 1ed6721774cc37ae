"""What each kind of expression may give, and what it does to the arrays that may be reordered."""

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from layoutevo.backends.numpy.blindness.values import (
    ARRAY,
    OTHER,
    Box,
    Findings,
    Live,
    Reordered,
    Values,
    arrays_among,
    boxes_among,
    constant,
    items_of,
    made,
    reordered_in,
    share_memory,
)
from layoutevo.program import known

Given = Mapping[Any, Values]
"""Arguments by position and by keyword. Under None is what could go to any parameter."""
_DESCRIBING = known.NUMBER_ATTRIBUTES | {"shape", "dtype", "device", "__class__"}
_ASKING = {len, isinstance, int, float, bool, str, repr, print, type, hasattr, range}
_COLLECTING = {tuple, list, reversed, zip, enumerate}
_REFLECTING = {eval, exec, locals, vars, sys._getframe, inspect.currentframe}
_KEYWORDS = known.HARMLESS_KEYWORDS | {
    "out",
    "copy",
    "where",
    "casting",
    "ndmin",
    "subok",
    "initial",
    "device",
}
_ALIASING = known.VIEWING | known.SCALAR_TYPES | known.GIVING_ITSELF


def _live(value: Any) -> Values:
    """What is not local is taken as it is now only if it is a module or a function."""
    is_fixed = isinstance(value, ModuleType | FunctionType | type | type(len)) or known.numpy_name(value)
    return {Live(value) if is_fixed else OTHER}


def _bare(node: ast.expr) -> str:
    """Its text, without an `asarray` that gives the same view."""
    match node:
        case ast.Call(func=ast.Attribute(attr="asarray"), args=[array], keywords=[]):
            return ast.unparse(array)
    return ast.unparse(node)


class Expressions(Findings):
    def run(self, node: Any, function: Any, given: Given) -> Values:
        raise NotImplementedError

    def assign(self, target: Any, values: Values) -> None:
        raise NotImplementedError

    def unknown(self, node: Any) -> Values:
        """It may do anything with what it names."""
        for one in ast.walk(node):
            if isinstance(one, ast.Name):
                self.escape(node, {*self.scope.slots[one.id]})
            name = getattr(one, "asname", None) or getattr(one, "name", None)
            if name or isinstance(getattr(one, "ctx", None), ast.Store):
                self.grow(self.scope, name or getattr(one, "id", ""), {OTHER})
        return {OTHER}

    def truths(self, test: Any) -> set[bool]:
        """A branch is left out only if constants rule it out."""
        match test:
            case ast.Compare(ast.Name() as name, [op], [ast.Constant(None | str() as other)]):
                kinds = ast.Eq | ast.NotEq if other is not None else ast.Is | ast.IsNot
                if isinstance(op, kinds) and (values := self._constants(name)):
                    return {(one == other) == isinstance(op, ast.Is | ast.Eq) for one in values}
            case ast.Name() if values := self._constants(test):
                return {*map(bool, values)}
        self.value(test)
        return {True, False}

    def _constants(self, name: ast.Name) -> list[Any]:
        values = self.value(name)
        return [one.value for one in values] if all(isinstance(one, Live) for one in values) else []

    def operate(self, node: Any, op: Any, *operands: Values) -> Values:
        every = set().union(*operands)
        if isinstance(op, ast.MatMult) or (isinstance(op, ast.Pow) and reordered_in(operands[1])):
            self.rounds(node, every)
        is_logic = isinstance(op, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Invert)
        is_mask = isinstance(op, ast.cmpop) or (is_logic and all(one.is_mask for one in reordered_in(every)))
        found = made(node, every, is_mask) if reordered_in(every) or ARRAY in every else {OTHER}
        return found | (self._copied(node, every) if isinstance(op, ast.Add | ast.Mult) else set())

    def _copied(self, node: Any, values: Values) -> Values:
        return self.box(node, {None: items_of(boxes)}) if (boxes := boxes_among(values)) else set()

    def value(self, node: Any) -> Values:
        match node:
            case ast.Constant():
                return {constant(node.value)}
            case ast.Name():
                return self._variable(node.id)
            case ast.Attribute():
                return self._attribute(node, self.value(node.value), node.attr)
            case ast.Subscript(slice=ast.Constant(key)):
                return items_of(self.value(node.value), key)
            case ast.Subscript():
                values, index = self.value(node.value), self.value(node.slice)
                found = items_of(values) | (made(node, index) if reordered_in(index) else set())
                return found | (self._copied(node, values) if isinstance(node.slice, ast.Slice) else set())
            case ast.BinOp():
                return self.operate(node, node.op, self.value(node.left), self.value(node.right))
            case ast.UnaryOp():
                return self.operate(node, node.op, self.value(node.operand))
            case ast.Compare():
                return self.operate(node, node.ops[0], *map(self.value, (node.left, *node.comparators)))
            case ast.BoolOp():
                return set().union(*map(self.value, node.values))
            case ast.IfExp():
                branches = [node.body if one else node.orelse for one in self.truths(node.test)]
                return set().union(*map(self.value, branches))
            case ast.Tuple() | ast.List():
                return self.box(node, self._arguments(node.elts))
            case ast.ListComp() | ast.GeneratorExp():
                for loop in node.generators:
                    self.assign(loop.target, items_of(self.value(loop.iter)))
                    [*map(self.value, loop.ifs)]
                return self.box(node, {None: self.value(node.elt)})
            case ast.Slice() | ast.JoinedStr() | ast.FormattedValue():
                [*map(self.value, ast.iter_child_nodes(node))]
                return {OTHER}
            case ast.Call():
                return self._call(node, self._arguments([*node.args, *node.keywords]))
        return self.unknown(node)

    def _variable(self, name: str) -> Values:
        function, code = self.scope.function, self.scope.function.__code__
        if name in (*code.co_varnames, *code.co_cellvars):
            return {*self.scope.slots[name]}
        outer = (
            function.__builtins__.get(name)
            if name not in function.__globals__
            else function.__globals__[name]
        )
        with suppress(ValueError):  # unless it is a free variable that has a value
            outer = (
                function.__closure__[code.co_freevars.index(name)].cell_contents
                if function.__closure__
                else outer
            )
        # A comprehension or an inner function may have a variable of the same name.
        is_inner = self.scope.slots[name] and outer is None
        return self.scope.slots[name] | (set() if is_inner else _live(outer))

    def _attribute(self, node: Any, values: Values, name: str) -> Values:
        found: Values = set()
        for one in values:
            if isinstance(one, Live) and isinstance(one.value, ModuleType):
                found |= _live(vars(one.value).get(name))
            elif arrays_among({one}) and name in ("T", "mT", "real", "imag"):
                found.add(one)
            else:
                found |= {OTHER} if name in _DESCRIBING else self.escape(node, {one})
        return found

    def _arguments(self, nodes: Sequence[Any]) -> Given:
        """A container whose keys are known is spread by those."""
        given: dict[Any, Values] = defaultdict(set)
        for node in nodes:
            count, is_spread = (
                sum(isinstance(key, int) for key in given),
                isinstance(node, ast.Starred | ast.keyword),
            )
            values = self.value(node.value if is_spread else node)
            closed = [box for box in boxes_among(values) if box.is_closed and len(values) == 1]
            if not is_spread or getattr(node, "arg", None):
                given[getattr(node, "arg", None if None in given else count)] |= values
            elif closed and None not in given:
                given |= {k + count if isinstance(k, int) else k: {*v} for k, v in closed[0].slots.items()}
            else:
                given[None] |= items_of(values)
        return dict(given)

    def _call(self, node: ast.Call, given: Given) -> Values:
        if not isinstance(node.func, ast.Attribute):
            return set().union(*(self._call_of(node, one, given) for one in self.value(node.func)))
        receivers, name, found = self.value(node.func.value), node.func.attr, set[Any]()
        arrays, boxes = arrays_among(receivers), boxes_among(receivers)
        if arrays and name == "copy" and not given:
            found.add(ARRAY)
        elif arrays:
            shifted = {key + 1 if isinstance(key, int) else key: one for key, one in given.items()}
            found |= self._numpy(node, "" if name == "sort" else name, {0: arrays} | shifted)
        for box in boxes:
            found |= self._method(node, box, name, given)
        callees = self._attribute(node.func, receivers - arrays - boxes, name)
        return found.union(*(self._call_of(node, one, given) for one in callees))

    def _method(self, node: ast.Call, box: Box, name: str, given: Given) -> Values:
        every = set().union(*given.values())
        if name in ("append", "extend", "insert"):
            self.put(node, box, items_of(every) if name == "extend" else every)
            return {OTHER}
        if name == "get" and isinstance(key := node.args[0], ast.Constant):
            default = given.get(1, {Live(None)})
            return (
                default
                if box.is_closed and key.value not in box.slots
                else items_of({box}, key.value) | default
            )
        return self.escape(node, every | {box})

    def _call_of(self, node: ast.Call, callee: Any, given: Given) -> Values:
        function, every = callee.value if isinstance(callee, Live) else None, set().union(*given.values())
        dotted = f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"
        if (
            name := "absolute"
            if function is abs
            else known.numpy_name(function) or known.LIKE_NUMPYS.get(dotted)
        ):
            return self._numpy(
                node, name, given if dotted not in known.LIKE_NUMPYS else {0: every, "copy": set()}
            )
        if dotted.endswith(known.NAMING_THE_LIBRARY) and reordered_in(every):
            return (
                self.box(node, {0: {Live(np)}, 1: {OTHER}})
                if dotted.endswith("get_namespace")
                else {Live(np)}
            )
        if function in _COLLECTING:
            items = items_of(every) | ({OTHER} if function is enumerate else set())
            return self.box(
                node, {None: self.box(node.func, {None: items}) if function in (zip, enumerate) else items}
            )
        if (isinstance(function, FunctionType) and reordered_in(every)) or isinstance(callee, Box):
            return self.run(node, function or callee, given)
        return (
            {OTHER}
            if function in _ASKING
            else self.escape(node, {self.scope} if function in _REFLECTING else every)
        )

    def _numpy(self, node: ast.Call, name: str, given: Given) -> Values:
        first, every, out = given.get(0, set()), set().union(*given.values()), given.get("out", set())
        if not reordered_in(every):
            is_array = name in known.POSITIONAL or name in known.VIEWING | known.RESHAPING
            return {ARRAY} if is_array else self.escape(node, every)
        count, keywords = (
            sum(isinstance(key, int) for key in given),
            {key for key in given if not isinstance(key, int)},
        )
        is_listed = keywords <= _KEYWORDS and given.get("order", set()) <= {Live("C"), Live("F")}
        is_listed &= count <= known.POSITIONAL.get(name, 1 if name == "ravel" else count) and name != "view"
        if not is_listed or (name == "reshape" and {Live("A"), Live("F")} & every):
            return self.escape(node, every)
        self.write(out | (first if name in ("fill", "nan_to_num") and len(given) > 1 else set()))
        output = next((_bare(one.value) for one in node.keywords if one.arg == "out"), None)
        others = [self.value(one) for one in node.args if reordered_in(out) and _bare(one) != output]
        if any(share_memory(out, one) for one in others):
            self.rounds(node, out)
        same = {one for one in first if isinstance(one, Reordered)}
        if name in known.RESHAPING or ("order" in given and (name.endswith("array") or "copy" in given)):
            obstacle = self.obstacle(node, "gives a view or a copy, by the order")
            self.perhaps_copied[node, obstacle] |= {one.origin for one in same}
            return made(node, every) | same
        if name in known.DESCRIBING or name in ("shape", "fill", "tolist", "result_type", "iscomplexobj"):
            return {OTHER}
        if name not in known.POSITIONAL and name not in _ALIASING:
            return self.escape(node, every)
        if name in known.ADDING | {*known.READING} or (
            name.startswith("pow") and reordered_in(given.get(1, ()))
        ):
            self.rounds(node, every)
        if name in known.SELECTING | known.ADDING and len(given) == 1:
            return {OTHER}
        is_mask = name.startswith(("is", "logical_", "any", "all"))
        is_mask |= (
            name in known.VIEWING
            and count + len(keywords) == 1
            and all(one.is_mask for one in reordered_in(first))
        )
        return (
            out - {Live(None)}
            | made(node, every, is_mask)
            | (same if name in _ALIASING or "copy" in given else set())
        )
