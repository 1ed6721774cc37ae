"""Whether code may be run twice, or in another order, with nothing else noticing."""

import ast
from collections.abc import Iterable

import numpy as np
from numba import types

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, is_jitted
from layoutevo.handover.operations import ALLOCATORS, METHODS, effect_of

_QUIET_NAMES = ("complex", "divmod", "enumerate", "get_num_threads", "pow", "prange", "range", "round", "zip")


def is_repeatable(function: Function, nodes: Iterable[ast.AST], may_store: bool = False) -> bool:
    """It calls only what is known to draw no random number and print nothing. It `may_store` into arrays."""
    seen = {function.dispatcher}

    def is_quiet(function: Function, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            return may_store
        if isinstance(node, ast.With | ast.Yield | ast.NamedExpr):
            return False
        if not isinstance(node, ast.Call):
            return True
        if not is_jitted(callee := function.value_of(node.func)):
            return _is_known(function, node)
        if callee in seen:
            return True
        seen.add(callee)
        try:
            helper = Function(callee, Sources())
        except NoEdit:
            return False
        return all(is_quiet(helper, one) for statement in helper.node.body for one in ast.walk(statement))

    return all(is_quiet(function, one) for node in nodes for one in ast.walk(node))


def _is_known(function: Function, call: ast.Call) -> bool:
    callee = function.value_of(call.func)
    if callee is None and isinstance(call.func, ast.Attribute):
        return call.func.attr in (*METHODS, "type")
    if callee is None:
        return _is_a_scalar_type(function, call.func)
    return (
        (isinstance(callee, type) and issubclass(callee, np.generic | Exception))
        or isinstance(callee, types.Number)
        or function.standard_name(call.func) in _QUIET_NAMES
        or effect_of(callee, len(call.args), [one.arg for one in call.keywords]) is not None
        or any(callee is one for one in (*ALLOCATORS, np.arange, np.around, np.linspace, np.round))
    )


def _is_a_scalar_type(function: Function, name: ast.expr) -> bool:
    """As `real` is after `real = A.dtype.type`."""
    stores = [
        function.source.parents[one]
        for one in ast.walk(function.node)
        if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store) and one.id == ast.unparse(name)
    ]
    match stores:
        case [ast.Assign(value=ast.Attribute(attr="type", value=ast.Attribute(attr="dtype")))]:
            return True
    return False
