"""Rewriting a kernel's whole-array operations on packed arrays into steps that numba can compile.

This holds for any numba function that is called on a packed array, so it is hooked into the compiler.
A call is first typed as it is on plain arrays. Once a function's types are known, each such call is rewritten
as `operations` says, and the function is typed again. Other functions pass through unchanged.
"""

import operator
from typing import Any

import numpy as np
from numba import njit, types
from numba.core import ir
from numba.core.ir_utils import _add_alias, alias_func_extensions, get_definition, guard
from numba.core.registry import cpu_target
from numba.core.typed_passes import NopythonTypeInference
from numba.parfors.array_analysis import ShapeEquivSet
from numba.stencils.stencil import StencilFunc

from layoutevo.packed.jit.bulk import (
    apply_ufunc,
    assign_all,
    in_c_order,
    plain_outline,
    plain_stand_in,
    strided_view,
)
from layoutevo.packed.jit.counters import bound_counter
from layoutevo.packed.jit.editing import Replacement, replace_statements
from layoutevo.packed.jit.indexing import changes_axes, indexed_type, is_basic
from layoutevo.packed.jit.operations import Treatment, Way, treatment_of
from layoutevo.packed.jit.overlaps import guard_overlaps, is_in_prange
from layoutevo.packed.jit.packed_type import (
    PackedType,
    is_array_type,
    packed_in,
    plain_type,
)
from layoutevo.packed.jit.replacements import (
    fill_packed,
    flipped_left_right,
    flipped_up_down,
    set_part,
    transposed,
    unchanged,
)

_OPERANDS = {
    "binop": ("lhs", "rhs"),
    "inplace_binop": ("lhs", "rhs"),
    "unary": ("value",),
    "getitem": ("value", "index"),
    "static_getitem": ("value", "index_var"),
}
_CONVERTERS = {Way.ON_OUTLINE: plain_outline, Way.ON_VALUES: plain_stand_in, Way.IN_C_ORDER: in_c_order}
_CONVERTERS[Way.CONTIGUOUS] = njit(lambda array: np.ascontiguousarray(in_c_order(array)))


def hook_into_numba() -> None:
    context = cpu_target.typing_context
    resolve, infer = context.resolve_function_type, NopythonTypeInference.run_pass

    def resolve_with_packed(function: Any, args: Any, kws: Any) -> Any:
        owner = [function.this] if isinstance(function, types.BoundFunction) else []
        if isinstance(function, str) or not packed_in([*owner, *args, *dict(kws).values()]):
            return resolve(function, args, kws)
        if _is_stencil(function) and packed_in([output := dict(kws).get("out", types.none)]):
            return resolve(function, args, kws).replace(return_type=output)
        return _signature(context, function, owner, args, dict(kws)) or resolve(function, args, kws)

    def infer_with_packed(self: Any, state: Any) -> bool:
        declared = state.return_type
        changed = infer(self, state)
        if packed_in([*state.typemap.values()]):
            # numba checks for dependences between loops only through its own arrays.
            if state.flags.auto_parallel.enabled:
                state.flags.auto_parallel.fusion = False
                if guard_overlaps(state):
                    infer(self, state)
            if replace_statements(state.func_ir, _Rewriter(state).edit):
                # numba cannot be told a generator's type, and a parallel stencil now gives C order.
                if state.func_ir.is_generator or state.flags.auto_parallel.enabled:
                    state.return_type = declared
                infer(self, state)
        return changed

    context.resolve_function_type, NopythonTypeInference.run_pass = resolve_with_packed, infer_with_packed
    _hide_from_shape_analysis()
    of_stencil = StencilFunc.get_return_type  # it insists on a plain array
    StencilFunc.get_return_type = lambda self, kinds: of_stencil(self, (*map(plain_type, kinds),))
    # Otherwise a parallel kernel would drop a store through such a view as dead code.
    for gives_view in (strided_view, transposed, unchanged, flipped_up_down, flipped_left_right):
        alias_func_extensions[gives_view.__name__, gives_view.__module__] = _view_is_alias


def _is_stencil(function: Any) -> bool:
    return isinstance(function, types.Function) and isinstance(function.typing_key, StencilFunc)


def _hide_from_shape_analysis() -> None:
    """A parallel kernel would take a packed variable for a number, and fail if it gets a plain array."""
    names_of = ShapeEquivSet._get_names

    def names_without_packed(self: Any, value: Any) -> Any:
        kind = self.typemap.get(value.name) if isinstance(value, ir.Var) else None
        return () if isinstance(kind, PackedType) else names_of(self, value)

    ShapeEquivSet._get_names = names_without_packed


def _view_is_alias(view: str, args: Any, aliases: Any, argument_aliases: Any) -> None:
    _add_alias(view, args[0].name, aliases, argument_aliases)


def _written(treatment: Treatment, function: Any, count: int, keywords: Any) -> int | None:
    """The position of the argument that a call changes, counting keywords after the `count` others."""
    if "out" in keywords:
        return count + [*keywords].index("out")
    if treatment.way is Way.UFUNC_OUTPUT:
        return treatment.function.nin if function.typing_key is treatment.function else 0
    return treatment.written if treatment.written is not None and treatment.written < count else None


def _signature(context: Any, function: Any, owner: list[Any], args: Any, kws: Any) -> Any:
    if not isinstance(function, types.Type):  # some operators come as they are
        function = context.resolve_value_type(function)
    given = [*owner, *args]
    if not (treatment := treatment_of(function, given, kws)):
        return None
    if treatment.way is Way.REPLACED:
        result = context.resolve_function_type(context.resolve_value_type(treatment.function), (*given,), kws)
        return result and result.return_type(*args, *kws.values())
    plain = context.resolve_getattr(owner[0].plain, function.typing_key) if packed_in(owner) else function
    keywords = {name: plain_type(kind) for name, kind in kws.items()}
    if not (signature := context.resolve_function_type(plain, (*map(plain_type, args),), keywords)):
        return None
    written, result = _written(treatment, function, len(given), kws), signature.return_type
    if written is not None and isinstance(result, types.Array):
        result = [*given, *kws.values()][written]
    return result(*args, *kws.values())


class _Rewriter:
    def __init__(self, state: Any) -> None:
        self._state, self._types = state, state.typemap
        self._has_skew = any(
            kind.addressing.skewed is not None for kind in packed_in([*self._types.values()])
        )

    def edit(self, label: int, statement: Any, new: Replacement) -> None:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self._assignment(statement, new)
        elif isinstance(statement, ir.SetAttr):
            self._field_assignment(statement, statement.attr, new)
        elif isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr):
            operation = statement.value
            if operation.op == "call":
                self._call(statement, new)
            elif operation.op in _OPERANDS:
                self._operator(label, statement, new)
        elif self._has_skew:
            bound_counter(self._state, statement, new)

    def _kinds(self, variables: Any) -> list[Any]:
        return [self._types[variable.name] for variable in variables]

    def _converted(self, variables: list[Any], way: Way, new: Replacement) -> list[Any]:
        kinds = self._kinds(variables)
        if (converter := _CONVERTERS.get(way)) is None:
            converter = strided_view if _views_will_do(kinds) else plain_stand_in
        return [new.call(converter, [one]) if packed_in(kind) else one for one, kind in zip(variables, kinds)]

    def _assignment(self, statement: Any, new: Replacement) -> None:
        index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
        variables = [statement.target, index, statement.value]
        if index is None or not packed_in(kinds := self._kinds(variables)):
            return
        target = getattr(kinds[0], "type", kinds[0])
        if not is_array_type(target):
            self._field_assignment(statement, getattr(kinds[1], "literal_value", None), new)
            return
        if isinstance(target, PackedType) and not _is_element(target, kinds[1]):
            if not target.addressing.is_strided:
                new.call(set_part, [variables[0], *self._assigned(variables, new)])
                return
            variables[0] = new.call(strided_view, variables[:1])
            if isinstance(getattr(kinds[2], "type", kinds[2]), PackedType) and changes_axes(kinds[1]):
                self._assignment_to_a_part(variables, new)
                return
        elif not packed_in(kinds[1:]):
            return
        new.statements.append(ir.SetItem(variables[0], *self._assigned(variables, new), new.location))

    def _assignment_to_a_part(self, variables: list[Any], new: Replacement) -> None:
        """Under such an index numba may miss that the value overlaps the target, depending on the strides."""
        target, (index, value) = variables[0], self._assigned(variables, new)
        if is_basic(self._types[variables[1].name]):
            target = new.assign(ir.Expr.getitem(target, index, new.location))
            index = new.assign(ir.Const(..., new.location))
        else:
            value = new.call(new.method(value, "copy"), [])
        new.statements.append(ir.SetItem(target, index, value, new.location))

    def _assigned(self, variables: list[Any], new: Replacement) -> list[Any]:
        """The index and the value of an assignment. numba reads the value in C order."""
        _, index, value = variables
        return [*self._converted([index], Way.IN_ORDER, new), *self._converted([value], Way.IN_C_ORDER, new)]

    def _field_assignment(self, statement: Any, name: Any, new: Replacement) -> None:
        """`record.name = values` for a subarray, where the record or the values are packed."""
        record, value = self._kinds([statement.target, statement.value])
        fields = plain_type(record).fields if isinstance(plain_type(record), types.Record) else {}
        if packed_in([record, value]) and name in fields and isinstance(fields[name].type, types.Array):
            new.call(fill_packed, [new.method(statement.target, name), statement.value])

    def _operator(self, label: int, statement: Any, new: Replacement) -> None:
        operation, fields = statement.value, _OPERANDS[statement.value.op]
        variables = [getattr(operation, field) for field in fields]
        if any(one is None for one in variables) or not packed_in(self._kinds(variables)):
            return
        function = self._state.typingctx.resolve_value_type(operation._kws.get("fn", operator.getitem))
        if not (treatment := treatment_of(function, self._kinds(variables), {})):
            return
        if treatment.way is Way.REPLACED:
            index = self._converted(variables[1:], Way.IN_ORDER, new)
            new.call(treatment.function, [variables[0], *index], target=statement.target)
        elif treatment.way is Way.UFUNC_OUTPUT and packed_in(self._kinds(variables[:1])):
            self._keep_reduction_right(label, variables[0])
            self._ufunc(treatment.function, [*variables, variables[0]], statement.target, new)
        else:
            converted = dict(zip(fields, self._converted(variables, treatment.way, new)))
            new.assign(ir.Expr(operation.op, operation.loc, **operation._kws | converted), statement.target)

    def _call(self, statement: Any, new: Replacement) -> None:
        call, function = statement.value, self._types[statement.value.func.name]
        method = guard(get_definition, self._state.func_ir, call.func)
        is_method = isinstance(function, types.BoundFunction) and getattr(method, "op", "") == "getattr"
        keywords, args = dict(call.kws), [method.value, *call.args] if is_method else [*call.args]
        if not packed_in(self._kinds([*args, *keywords.values(), *[call.vararg] * bool(call.vararg)])):
            return
        if call.vararg:
            count = len(self._types[call.vararg.name])
            args += [self._item(call.vararg, n, new) for n in range(count)]
        treatment = treatment_of(
            function, self._kinds(args), dict(zip(keywords, self._kinds(keywords.values())))
        )
        if _is_stencil(function) and self._state.flags.auto_parallel.enabled:
            treatment = Treatment(Way.CONTIGUOUS)
        variables = [*args, *keywords.values()]
        if not treatment:
            new.statements.clear()
        elif treatment.way is Way.REPLACED:
            new.call(treatment.function, args, keywords.items(), statement.target)
        elif treatment.way is Way.UFUNC_OUTPUT:
            self._ufunc(treatment.function, variables, statement.target, new)
        else:
            plain = self._converted(variables, treatment.way, new)
            callee = new.method(plain[0], method.attr) if is_method else call.func
            written = _written(treatment, function, len(args), keywords)
            result = new.call(callee, plain[is_method : len(args)], zip(keywords, plain[len(args) :]))
            if written is not None and packed_in(self._kinds([variables[written]])):
                new.call(assign_all, [variables[written], plain[written]])
                result = variables[written] if packed_in(self._types[statement.target.name]) else result
            new.assign(result, statement.target)

    def _item(self, items: Any, position: int, new: Replacement) -> Any:
        item = new.assign(ir.Expr.static_getitem(items, position, None, new.location))
        self._types[item.name] = self._types[items.name][position]
        return item

    def _ufunc(self, ufunc: np.ufunc, operands: list[Any], target: Any, new: Replacement) -> None:
        if _views_will_do(self._kinds(operands)):
            new.call(ufunc, self._converted(operands, Way.IN_ORDER, new))
        else:
            new.call(
                apply_ufunc, [new.constant(ufunc), new.assign(ir.Expr.build_tuple(operands, new.location))]
            )
        outputs = operands[ufunc.nin :]
        new.assign(outputs[0] if ufunc.nout == 1 else ir.Expr.build_tuple(outputs, new.location), target)

    def _keep_reduction_right(self, label: int, variable: Any) -> None:
        """In a `prange`, `A += x` is a reduction, which numba has only for its own arrays.

        Run such loops in turn.
        """
        function, options = self._state.func_ir, self._state.flags.auto_parallel
        if not options.enabled or getattr(guard(get_definition, function, variable), "op", "") != "phi":
            return
        if is_in_prange(self._state, label):
            options.prange = False


def _is_element(kind: PackedType, index: Any) -> bool:
    return is_basic(index) and not isinstance(indexed_type(kind, index), PackedType)


def _views_will_do(kinds: list[Any]) -> bool:
    """Whether strided views keep the meaning. An array in F order sways the order of loops and of results."""
    arrays = [plain_type(kind) for kind in [*kinds, *packed_in(kinds)] if is_array_type(plain_type(kind))]
    unswayed = all(array.ndim == 1 for array in arrays) or all(array.layout != "F" for array in arrays)
    return unswayed and all(kind.addressing.is_strided for kind in packed_in(kinds))
