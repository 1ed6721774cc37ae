"""Reading the expressions of a loop. What is not listed here keeps the loop as it is."""

import ast
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.dispatcher import Dispatcher
from numba.np.numpy_support import as_dtype, from_dtype

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, is_jitted
from layoutevo.handover.operations import ALLOCATORS, ALLOCATORS_LIKE
from layoutevo.handover.signs import assigned_names
from layoutevo.rewriting.loops import slices
from layoutevo.rewriting.loops.body import NUMBERS, Body, Input, kind_from, spelled
from layoutevo.rewriting.loops.slices import REDUCTIONS, Array, View
from layoutevo.rewriting.loops.syntax import (
    Check,
    Node,
    Require,
    assign,
    compare,
    found,
    integer_of,
    name,
    number,
)

Value = Any
"""A scalar's expression, an `Array`, a tuple of values, or None for Python's own."""

# `copysign` is left out: it would turn the sign of a NaN, which the compiler may change, into a number.
_EXACT = "ceil fabs floor isfinite isinf isnan sqrt trunc"
_ALSO_EXACT = "abs conj fmax fmin maximum minimum rint sign square"
_ROUNDED = "cos cosh exp expm1 hypot log log10 log1p log2 sin sinh tan tanh"
EXACT = {abs, bool, complex, float, int, max, min, round}
EXACT |= {getattr(module, one) for module in (math, np) for one in _EXACT.split()}
EXACT |= {getattr(np, one) for one in _ALSO_EXACT.split()}
# A vector library would round these otherwise than the scalar one does.
ROUNDED = {getattr(module, one) for module in (math, np) for one in _ROUNDED.split()}
ROUNDED |= {
    math.acos,
    math.asin,
    math.atan,
    math.atan2,
    math.erf,
    np.arccos,
    np.arcsin,
    np.arctan,
    np.arctan2,
}
_REDUCING = {getattr(np, one): one for one in REDUCTIONS} | {np.amin: "min", np.amax: "max"}
_FIRST_WITH_OUR_MEAN = (0, 68)  # numba's mean of float32 has had other types
_LONGEST_QUOTE = 50
_WORD_BITS = 64
UNSURE = object()
"""A variable that holds a view on some paths only."""


class Expressions(ABC):
    """For one function: the loop's own, or a helper. `values` has the variables that are no plain scalars."""

    def __init__(self, body: Body, function: Function, values: dict[str, Value]) -> None:
        self.body, self.function, self.values = body, function, values
        self.is_helper, self.is_parallel = function is not body.nest.function, function.is_parallel
        is_numpy = function.dispatcher.targetoptions.get("error_model") == "numpy"
        self.raises = not (is_numpy or (body.nest.threaded and not self.is_helper))

    @abstractmethod
    def variable(self, variable: str) -> Value: ...

    @abstractmethod
    def inlined(self, call: ast.Call, helper: Any) -> Value: ...

    def unknown(self, node: Node, why: str = "cannot run in lanes") -> NoEdit:
        return self.body.refusal(f"`{ast.unparse(node).splitlines()[0][:_LONGEST_QUOTE]}` {why}")

    def scalar(self, node: Node) -> Node:
        if not isinstance(value := self.value(node), ast.expr):
            raise self.unknown(node, "is no single number")
        return value

    def taken(self, given: Input) -> Value:
        known = self.body.take(given)
        if known in self.body.arrays:
            axes = range(getattr(given.kind, "ndim", 1))
            return View.whole(known, [self.body.extent(known, axis) for axis in axes])
        return None if given.kind == types.none else name(known)

    def value(self, node: Node) -> Value:
        match node:
            case ast.Constant(value=None):
                return None
            case ast.Constant(value=int() | float() | complex()):
                return ast.Constant(node.value)
            case ast.Name() | ast.Attribute() if (known := self.function.value_of(node)) is not None:
                return self._global(node, known)
            case ast.Name(id=variable):
                return self.variable(variable)
            case ast.Tuple(elts=parts):
                return tuple(map(self.value, parts))
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.BinOp(left=left, op=operator, right=right):
                return self.binary(self.value(left), operator, self.value(right), node)
            case ast.UnaryOp(op=operator, operand=operand):
                return self._applied(lambda one: ast.UnaryOp(operator, one), [self.value(operand)], node)
            case ast.Compare(left=left, ops=relations, comparators=[right, *others]):
                first, second = self.scalar(left), self.scalar(right)
                with self.body.block() as needed:
                    rest = [*map(self.scalar, others)]
                if not needed and not found([*relations], ast.Is | ast.IsNot | ast.In | ast.NotIn):
                    return ast.Compare(first, relations, [second, *rest])
            case ast.BoolOp() | ast.IfExp():
                return self._choice(node)
            case ast.Call():
                return self._call(node)
        raise self.unknown(node)

    def _spelling(self, node: Node, value: Any) -> str:
        """The text by which the lanes, which stand beside the loop's function, reach a global."""
        home, root = self.body.nest.function, found(node, ast.Name)[0].id
        binders = [_binder(one, root) for one in (home, self.function)]
        is_same = binders[0] is binders[1] or (
            all(isinstance(one, ast.Module) for one in binders) and home.value_of(node) is value
        )
        if is_same and root not in {*home.assigned, *home.parameters}:
            return ast.unparse(node)
        if getattr(np, member := getattr(node, "attr", root), None) is value:
            return f"{self.body.np}.{member}"
        raise self.unknown(node, f"means something else in {home.name}")

    def _global(self, node: Node, value: Any) -> Value:
        try:
            kind = kind_from(spelled(actual := numba.typeof(value)) + getattr(actual, "layout", ""))
        except ValueError:
            kind = None
        if kind is None:
            raise self.unknown(node, "is neither a number nor an array of numbers")
        if isinstance(node, ast.Attribute) and self.function.value_of(node.value) in (np, math):
            return self.body.constant(self._spelling(node, value), kind)
        if self.is_helper and (isinstance(kind, types.Array) or not self.function.is_set_once(node)):
            raise self.unknown(node, f"may have had another value when {self.function.name} was compiled")
        return self.taken(Input(self._spelling(node, value), kind, is_global=True))

    def _attribute(self, node: ast.Attribute) -> Value:
        match node.value:
            case ast.Name(id=owner) if self._is_a_holder(owner):
                return self.taken(Input(text := ast.unparse(node), self.body.kind_before(text)))
        match self.value(node.value), node.attr:
            case View() | slices.Computed() as array, "shape":
                return tuple(cut.length for cut in array.cuts)
            case View() | slices.Computed() as array, "size" if len(array.cuts) == 1:
                return array.cuts[0].length
            case ast.expr() as scalar, "real" | "imag":
                return ast.Attribute(scalar, node.attr, ast.Load())
        raise self.unknown(node)

    def _is_a_holder(self, variable: str) -> bool:
        """Such as a namedtuple, whose fields are taken one by one."""
        if self.is_helper or variable in assigned_names([self.body.nest.loop]):
            return False
        return self.body.kinds(variable) is None

    def _subscript(self, node: ast.Subscript) -> Value:
        owner, position = self.value(node.value), integer_of(node.slice)
        if isinstance(owner, tuple) and position is not None and -len(owner) <= position < len(owner):
            return deepcopy(owner[position]) if isinstance(owner[position], ast.expr) else owner[position]
        if not isinstance(owner, View):
            raise self.unknown(node)
        kind = self.body.arrays[owner.array]
        if isinstance(kind, types.UniTuple) and position is not None and -len(kind) <= position < len(kind):
            return self.body.constant(f"{owner.array}[{position}]", kind.dtype)
        parts = []
        for part in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
            if isinstance(part, ast.Slice) and not part.step and isinstance(kind, types.Array):
                parts.append(ast.Slice(*(bound and self.scalar(bound) for bound in (part.lower, part.upper))))
            else:
                parts.append(self.scalar(part))
        return slices.indexed(self.body, owner, parts)

    def _unfolded(self, operands: Sequence[Node], node: Node) -> Sequence[Node]:
        """Python works out an operation on constants by its own rules, which are not those of numba."""
        if isinstance(node, ast.Call | ast.AugAssign) or found([*operands], ast.Name):
            return operands
        if found(node, ast.Name):  # the constants are a helper's arguments
            return [self.body.held(operands[0], "constant"), *operands[1:]]
        folded = compile(ast.Expression(node), "", "eval").co_consts
        if any(isinstance(one, int) and one.bit_length() >= _WORD_BITS for one in folded) or any(
            isinstance(one.value, bool) for one in found(node, ast.Constant)
        ):
            raise self.unknown(node, "is a constant whose type the lanes do not follow")
        return operands

    def _applied(self, combine: Any, operands: Sequence[Value], node: Node) -> Value:
        if all(isinstance(one, ast.expr) for one in operands):
            return combine(*self._unfolded(operands, node))
        if not all(isinstance(one, ast.expr) or self.is_an_array(one) for one in operands):
            raise self.unknown(node)
        self.refuse_if_parallel(node)
        return slices.computed(self.body, combine, operands)

    def is_an_array(self, value: Value) -> bool:
        kinds = [self.body.arrays[one] for one in value.sources] if isinstance(value, Array) else [None]
        return all(isinstance(kind, types.Array) for kind in kinds)

    def refuse_if_parallel(self, node: Node) -> None:
        if self.is_parallel:
            raise self.unknown(node, "becomes a loop of numba's own under parallel=True")

    def binary(self, left: Value, operator: ast.operator, right: Value, node: Node) -> Value:
        is_constant = isinstance(right, ast.Constant)
        are_scalars = isinstance(left, ast.expr) and isinstance(right, ast.expr)
        if isinstance(operator, ast.Pow) and not (is_constant and (are_scalars or integer_of(right) == 2)):
            raise self.unknown(node, "has an exponent that may raise, or be computed in several ways")
        if isinstance(operator, ast.MatMult):
            raise self.unknown(node, "is summed in an order of the library's own")
        if isinstance(operator, ast.LShift | ast.RShift):  # vectors treat other counts in another way
            if not isinstance(right, ast.expr):
                raise self.unknown(node)
            self.body.add(Require(compare(right, ast.GtE, number(0))))
            self.body.add(Require(compare(right, ast.Lt, number(_WORD_BITS))))
        if not (are_scalars and isinstance(operator, ast.Div | ast.FloorDiv | ast.Mod)):
            return self._applied(lambda *pair: ast.BinOp(pair[0], operator, pair[1]), [left, right], node)
        if found(right, ast.Subscript) or (found(right, ast.Call) and not self.body.is_fixed(right)):
            right = self.body.held(right, "divisor")
        division = self._applied(lambda *pair: ast.BinOp(pair[0], operator, pair[1]), [left, right], node)
        if not (is_constant and right.value):
            is_before_threads = node in found(getattr(self.body.nest.threaded, "iter", []), ast.BinOp)
            self.body.add(
                Check(compare(right, ast.Eq, number(0)), False, division, self.raises or is_before_threads)
            )
        return division

    def _choice(self, node: Node) -> Node:
        """`and`, `or` and `if` in an expression. They become statements if a later part needs some."""
        if isinstance(node, ast.IfExp):
            test, later = self.scalar(node.test), [node.body, node.orelse]
        else:
            test, rest = self.scalar(node.values[0]), node.values[1:]
            later = [ast.BoolOp(node.op, rest) if rest[1:] else rest[0]]
        blocks, values = [], []
        for part in later:
            with self.body.block() as block:
                values.append(self.scalar(part))
            blocks.append(block)
        if not any(blocks):
            if isinstance(node, ast.IfExp):
                return ast.IfExp(test, *values)
            is_flat = isinstance(values[0], ast.BoolOp) and type(values[0].op) is type(node.op)
            return ast.BoolOp(node.op, [test, *(values[0].values if is_flat else values)])
        chosen = self.body.fresh("chosen")
        if isinstance(node, ast.BoolOp):
            self.body.add(assign(chosen, test))
            test = name(chosen) if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), name(chosen))
        branches = [[*block, assign(chosen, value)] for block, value in zip(blocks, values)]
        self.body.add(ast.If(test, branches[0], branches[1] if branches[1:] else []))
        return name(chosen)

    def _call(self, node: ast.Call) -> Value:
        callee = self.function.value_of(node.func)
        is_function = isinstance(callee, FunctionType | BuiltinFunctionType | np.ufunc | Dispatcher)
        if is_function and isinstance(node.func, ast.Name) and not self.function.is_fixed(node.func.id):
            raise self.unknown(node.func, "may stand for another function in another run")
        if is_jitted(callee):
            return self.inlined(node, callee)
        if any(callee is one for one in (*ALLOCATORS, *ALLOCATORS_LIKE)):
            return self._allocation(node, callee)
        if node.keywords or (callee is not None and not callable(callee)):
            raise self.unknown(node)
        if callee is None and getattr(node.func, "attr", "type") != "type":
            return self._method(node, node.func)
        arguments = [*map(self.value, node.args)]
        if callee is len and arguments and isinstance(arguments[0], Array):
            return arguments[0].cuts[0].length
        if callee in _REDUCING and len(arguments) == 1:
            return self._reduction(node, _REDUCING[callee], arguments[0])
        is_ufunc = isinstance(callee, np.ufunc) and callee.nin == len(arguments)
        if callee in EXACT or (callee in ROUNDED and not numba.config.USING_SVML):
            is_scalar = not isinstance(callee, np.ufunc) and all(isinstance(a, ast.expr) for a in arguments)
            if is_ufunc or is_scalar:
                text = self._spelling(node.func, callee)
                return self._applied(lambda *given: self.body.call(text, callee, *given), arguments, node)
        elif len(arguments) == 1 and isinstance(arguments[0], ast.expr) and (kind := self._dtype(node.func)):
            return self.body.cast(kind, arguments[0])
        raise self.unknown(node, "may have effects, or is not known to give the same bits in lanes")

    def _method(self, node: ast.Call, method: Node) -> Value:
        match self.value(method.value), method.attr, [*map(self.scalar, node.args)]:
            case owner, reduction, [] if reduction in slices.METHODS:
                return self._reduction(node, method.attr, owner)
            case View() as owner, "fill", [value]:
                return slices.fill(self.body, owner, value)
            case View() as owner, "copy", []:
                dtype, shape = self.body.arrays[owner.array].dtype, [cut.length for cut in owner.cuts]
                slices.fill(self.body, copy := slices.allocated(self.body, owner.array, shape, dtype), owner)
                return copy
            case ast.expr() as owner, "conjugate", []:
                return self.body.numpy("conj", owner)
        raise self.unknown(node)

    def _reduction(self, node: Node, function: str, value: Value) -> Node:
        if not self.is_an_array(value) or (
            function == "mean" and numba.version_info.short < _FIRST_WITH_OUR_MEAN
        ):
            raise self.unknown(node)
        self.refuse_if_parallel(node)
        return slices.reduced(self.body, function, value)

    def _dtype(self, node: Node) -> Any:
        """The type of number that an expression such as `np.float32` or `x.dtype.type` names, or None."""
        match node:
            case ast.Attribute(ast.Attribute(owner, "dtype"), "type") | ast.Attribute(owner, "dtype"):
                view = self.value(owner)
                return self.body.arrays[view.array].dtype if isinstance(view, View) else None
        value = self.function.value_of(node)
        is_scalar_type = isinstance(value, type) and issubclass(value, np.number | np.bool_)
        if isinstance(node, ast.Attribute) and self.function.value_of(node.value) in (np, numba, types):
            return (
                value
                if isinstance(value, NUMBERS)
                else from_dtype(np.dtype(value))
                if is_scalar_type
                else None
            )
        if isinstance(value, NUMBERS) and getattr(node, "id", "") == str(as_dtype(value)):
            return value
        if value is None or is_scalar_type or isinstance(value, np.dtype):  # its type is tested at entry
            kind = self.body.fixed.get(getattr(self.value(node), "id", ""))
            return kind.dtype if isinstance(kind, types.NumberClass | types.DType) else None
        return None

    def _plain_kind(self, node: Node) -> Any:
        """The type of a constant or of a value from outside the loop, or None."""
        match node:
            case ast.Constant(value=value):
                return numba.typeof(value)
            case ast.Name(id=text):
                return self.body.fixed.get(text)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                kind = self._plain_kind(operand)
                return kind if kind in (*types.real_domain, types.int64) else None
        return None

    def _allocation(self, node: ast.Call, callee: Any) -> View:
        allocator = (ALLOCATORS | ALLOCATORS_LIKE)[callee]
        order = ["shape", *["fill_value"] * (allocator == "full"), "dtype"]
        given = dict(zip(order, node.args)) | {one.arg: one.value for one in node.keywords}
        if not {*order[:-1]} <= given.keys() <= {*order} or len(node.args) > len(order):
            raise self.unknown(node)
        model, dtype = self.value(given["shape"]), None if allocator == "full" else types.float64
        shape = model if isinstance(model, tuple) else (model,)
        if callee in ALLOCATORS_LIKE and isinstance(model, View):
            shape, dtype = tuple(cut.length for cut in model.cuts), self.body.arrays[model.array].dtype
            self.body.ordered |= model.sources if shape[1:] else set()
        first = self.scalar(given["fill_value"]) if allocator == "full" else number(int(allocator == "ones"))
        dtype = self._dtype(given["dtype"]) if "dtype" in given else dtype or self._plain_kind(first)
        if not (dtype and shape and all(isinstance(one, ast.expr) for one in shape)):
            raise self.unknown(node)
        target = getattr(self.function.source.parents[node], "targets", [None])[0]
        view = slices.allocated(self.body, getattr(target, "id", "table"), shape, dtype)
        if allocator != "empty":
            slices.fill(self.body, view, first)
        return view


def _binder(function: Function, variable: str) -> ast.AST:
    """The function around this one that has a variable of that name, or else the module."""
    scope = function.source.parents[function.node]
    while not isinstance(scope, ast.Module):
        if isinstance(scope, ast.FunctionDef):
            own = [one for one in scope.body if not isinstance(one, ast.FunctionDef)]
            imported = {one.asname or one.name for one in found(own, ast.alias)}
            if variable in {*assigned_names(own), *imported, *(a.arg for a in found(scope.args, ast.arg))}:
                break
        scope = function.source.parents[scope]
    return scope
