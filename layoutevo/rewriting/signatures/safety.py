"""Whether a function does the same when numba knows that its arrays are contiguous.

numba walks an array of any strides in C order, and makes new ones in C order. So C order shows only in what
gives a view or a copy by the type, and where an array in F order takes part.
"""

import ast
import dis
from contextlib import suppress
from typing import Any

import numpy as np
from numba import types

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, original_of
from layoutevo.handover.operations import BLIND_ATTRIBUTES
from layoutevo.packed.clones import inner_types
from layoutevo.program import known
from layoutevo.program.fingerprint import Reach, codes_in, declared_signatures, values_named_by
from layoutevo.program.guards import is_guard, is_has_types
from layoutevo.rewriting.signatures.text import AS_DECLARED, with_orders

_OTHER_SAFE_NAMES = """argsort asarray ceil cumprod e fill finfo iinfo imag inf interp nan ndenumerate ndindex
    newaxis nonzero pi random real searchsorted unique"""
_SAFE_NAMES = frozenset(_OTHER_SAFE_NAMES.split()).union(
    *(known.ALLOCATING, known.ALLOCATING_ALIKE, known.COPYING, known.OF_FIXED_RANK, known.ELEMENTWISE),
    *(known.SELECTING, known.ADDING, known.JOINING, known.READING, known.SCALAR_TYPES, BLIND_ATTRIBUTES),
)
_INHERITED_OPTIONS = ("fastmath", "error_model")


def line_of(dispatcher: Any) -> str:
    code = dispatcher.py_func.__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def refuse_visible_orders(dispatcher: Any, orders: str, sources: Sources) -> None:
    function = None
    with suppress(NoEdit):  # as for a lambda
        function = Function(dispatcher, sources)
    if function and _uses_only_elements(function, orders):
        return
    name, reach = dispatcher.__name__, Reach(dispatcher)
    kinds = [kind for one in declared_signatures(dispatcher) for kind in one.args]
    if "F" in orders or any(map(_holds_f_order, kinds)):
        raise NoEdit(f"a contiguous signature could let {name} see an array's F order", line_of(dispatcher))
    # The guards of new loops only choose between two ways to the same answer.
    guards = [one for one in reach.templates if is_has_types(one.key)]
    guarding = [one._overload_func for one in guards] + [
        one.py_func for one in filter(is_guard, reach.dispatchers)
    ]
    is_overloaded = any(not _is_jitable(one) and one not in guards for one in reach.templates)
    if is_overloaded or reach.calls_python or reach.calls_c:
        reason = f"{name} calls code that could act otherwise under a contiguous signature"
        raise NoEdit(reason, line_of(dispatcher))
    for one in (one for one in reach.functions if one not in guarding):
        _refuse_unlisted_names(one)
    for helper in (one for one in reach.dispatchers[1:] if not is_guard(one)):
        _refuse_another_form(helper, reach.dispatchers)


def _uses_only_elements(function: Function, orders: str) -> bool:
    """Then no other array, and no other function, can learn their order."""
    kinds = dict(zip(function.parameters, zip(*(one.args for one in function.declared))))
    names = {name for name, order in zip(function.parameters, orders) if order != AS_DECLARED}

    def is_blind(node: ast.Name) -> bool:
        match function.source.parents[node]:
            case ast.Subscript(value=owner, slice=index) if owner is node:
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                is_sliced = any(isinstance(one, ast.Slice | ast.Starred) or _is_gap(one) for one in parts)
                return not is_sliced and all(getattr(one, "ndim", 0) == len(parts) for one in kinds[node.id])
            case ast.Attribute(attr=attribute):
                return attribute in BLIND_ATTRIBUTES
            case ast.Call(func=callee):
                return function.value_of(callee) is len
        return False

    uses = [one for one in ast.walk(function.node) if isinstance(one, ast.Name) and one.id in names]
    return not function.makes_slices and all(map(is_blind, uses))


def _is_gap(index: ast.expr) -> bool:
    return ast.unparse(index).rpartition(".")[2] in ("", "None", "newaxis")  # the first is `...`


def _holds_f_order(kind: Any) -> bool:
    return getattr(kind, "layout", "") == "F" or any(map(_holds_f_order, inner_types(kind)))


def _is_jitable(template: Any) -> bool:
    """Its code is among the functions in reach, and is the same for all types."""
    return getattr(template, "_overload_func", template).__module__ == "numba.core.extending"


def _refuse_unlisted_names(function: Any) -> None:
    """Any name of NumPy's counts, whatever it is used on."""
    values = values_named_by(function)
    for code in codes_in(function.__code__):
        for one in dis.get_instructions(code):
            name, value = one.argval, None
            if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                value = values.get(name)
                is_numpys = str(getattr(value, "__module__", "")).startswith("numpy")
                name = getattr(value, "__name__", "") if is_numpys else ""
            elif one.opname not in ("LOAD_ATTR", "LOAD_METHOD") or name not in {*vars(np), *vars(np.ndarray)}:
                continue
            if (name and name not in _SAFE_NAMES) or (isinstance(value, np.ndarray) and np.isfortran(value)):
                line = f"{code.co_filename}:{one.positions and one.positions.lineno}"
                raise NoEdit(f"`{one.argval}` could act otherwise under a contiguous signature", line)


def _refuse_another_form(helper: Any, callers: list[Any]) -> None:
    """A helper that is passed other types must still be the same code, for its other callers too."""
    name, declared = helper.__name__, declared_signatures(helper)
    kinds = {one.args for one in declared}
    loose = {with_orders(one, "A" * len(one.args)).args for one in declared}
    if len(kinds) > 1 and kinds & loose and loose - kinds:
        raise NoEdit(f"contiguous arrays would choose another signature of {name}", line_of(helper))
    compiled = [*original_of(helper).overloads]
    takes_arrays = not compiled or any(isinstance(kind, types.Array) for one in compiled for kind in one)
    options = helper.targetoptions
    if takes_arrays and not declared and options.get("inline") != "always":
        for option in _INHERITED_OPTIONS:
            if option not in options and any(one.targetoptions.get(option) for one in callers):
                reason = f"{name} sets no {option}, so a new signature would give it that for other callers"
                raise NoEdit(reason, line_of(helper))
