"""Editing a call that allocates an array inside a kernel."""

import ast

from layoutevo.handover.effects import is_repeatable
from layoutevo.handover.expressions import Expressions
from layoutevo.handover.functions import Function
from layoutevo.handover.operations import ALLOCATORS, ALLOCATORS_LIKE
from layoutevo.handover.storage import as_tuple, grouped
from layoutevo.handover.values import Array, Stored
from layoutevo.layout.source import EXTENT_NAMES


def is_allocation(function: Function, node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    callee = function.value_of(node.func)
    is_copy = isinstance(node.func, ast.Attribute) and node.func.attr == "copy" and not node.args
    return is_copy or (bool(node.args) and any(callee is one for one in (*ALLOCATORS, *ALLOCATORS_LIKE)))


def edited_allocation(scope: Expressions, variable: str, call: ast.Call, array: Array) -> str:
    """The new array or, if that is edited, its storage, followed by its shape where that is needed."""
    if array.buffer.fields:
        raise scope.refusal(call, "allocates records, which an edit can take apart only in an argument")
    if not is_repeatable(scope.function, [call]):
        raise scope.refusal(call, "has an argument with effects of its own")
    code, shape = _fresh(scope, variable, call, array) if call.args else _copied(scope, call, array)
    if call.args and not array.is_edited:
        return array.storage.view(code)
    return f"{code}, {shape}" if array.needs_shape else code


def _copied(scope: Expressions, call: ast.Call, array: Array) -> tuple[str, str]:
    assert isinstance(call.func, ast.Attribute)
    model = scope.value(call.func.value)
    is_alike = (
        isinstance(model, Stored) and model.array.storage == array.storage and not model.array.buffer.fields
    )
    if isinstance(model, Stored) and is_alike and array.is_edited and model.is_whole:
        return f"{model.base}.copy()", scope.code.shape(model)
    scope.as_plain(call.func.value, model)
    text = scope.text(call.func.value)
    return f"{scope.support.pack(array, in_kernel=True)}({text})", f"{grouped(text)}.shape"


def _fresh(scope: Expressions, variable: str, call: ast.Call, array: Array) -> tuple[str, str]:
    callee, first, rank = scope.function.value_of(call.func), call.args[0], array.storage.rank
    for one in (*call.args[1:], *call.keywords):
        scope.untracked(one, call)
    name, rest = scope.text(call.func), [*map(scope.text, [*call.args[1:], *call.keywords])]
    if callee in ALLOCATORS_LIKE:
        shape, dtype = _shape_and_dtype(scope, first)
        name = f"{scope.support.np}.{ALLOCATORS_LIKE[callee]}"
        rest += [f"dtype={dtype}"] * (len(rest) == (ALLOCATORS_LIKE[callee] == "full"))
    else:
        scope.untracked(first, call)
        shape = scope.text(first)
    if isinstance(first, ast.Tuple) and len(first.elts) == rank:
        written = [*map(scope.text, first.elts)]
    elif array.storage.is_f_order and not array.is_edited:
        return f"{name}({', '.join([f'{grouped(shape)}[::-1]', *rest])})", shape
    else:  # unlike subscripts of the shape, this does not compile for another number of axes
        written = [scope.code.variable(variable, extent) for extent in EXTENT_NAMES[:rank]]
        statement = scope.function.source.statement_of(call)
        unpacked = as_tuple(written)[1:-1]
        scope.draft.add_before(statement, f"{unpacked} = {' '.join(shape.split())}")
    stored = array.storage.extents(written)
    return f"{name}({', '.join([as_tuple(stored), *rest])})", shape


def _shape_and_dtype(scope: Expressions, node: ast.expr) -> tuple[str, str]:
    model = scope.value(node)
    if isinstance(model, Stored) and not model.is_cut and not model.is_records:
        return scope.code.shape(model), f"{scope.code.storage(model)}.dtype"
    scope.as_plain(node, model)
    return f"{grouped(scope.text(node))}.shape", f"{grouped(scope.text(node))}.dtype"
