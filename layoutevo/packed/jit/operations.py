"""The list of what a kernel may do with a whole packed array, and how each is done. The rest is refused."""

import operator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numba.core.typing import npydecl
from numba.np.ufunc.dufunc import DUFunc
from numba.stencils.stencil import StencilFunc

from layoutevo.packed.jit.attributes import MethodType, method_name
from layoutevo.packed.jit.indexing import is_basic
from layoutevo.packed.jit.packed_type import PackedType, is_array_type, packed_in, plain_type
from layoutevo.packed.jit.replacements import (
    fill_packed,
    flipped_left_right,
    flipped_up_down,
    get_picked,
    span_of_storage,
    transposed,
    unchanged,
)
from layoutevo.packed.jit.walking import enumerated
from layoutevo.program.guards import is_has_types, is_span_of


class Way(Enum):
    IN_ORDER = auto()  # numba's own code, which only visits elements in C order: any strides will do
    IN_C_ORDER = auto()  # the same, and an array in F order sways neither its loops nor its result
    CONTIGUOUS = auto()  # numba's own code, which needs an array of its own in C order
    ON_VALUES = auto()  # numba's own code, on arrays of exactly the plain types
    ON_OUTLINE = auto()  # numba's own code, which needs only a shape and a type
    UFUNC_OUTPUT = auto()  # a ufunc that writes into its arguments
    REPLACED = auto()  # another function, which is compiled for the packed arrays


@dataclass(frozen=True)
class Treatment:
    """`written` is the position of an argument that changes. `function` is the ufunc or the replacement."""

    way: Way
    written: int | None = None
    function: Any = None


_IN_ORDER = "all any amax amin argmax argmin astype copy max mean min prod sum where"
_IN_C_ORDER = "cumprod cumsum flatten"
_FRESH = """allclose angle append argpartition argsort argwhere around array array_equal average bincount clip
    column_stack concatenate conj conjugate convolve corrcoef correlate count_nonzero cov cross delete diag
    diagflat diff digitize dot dstack ediff1d extract flatnonzero histogram hstack in1d interp intersect1d
    isclose iscomplex isin isneginf isposinf isreal item kron median nanargmax nanargmin nancumprod nancumsum
    nanmax nanmean nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar nonzero outer
    partition percentile ptp quantile repeat resize roll roots round searchsorted setdiff1d sinc sort stack
    std take take_along_axis trace trapezoid trapz tril triu union1d unique unwrap vander var vdot vstack
    linalg.cholesky linalg.cond linalg.det linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh linalg.inv
    linalg.lstsq linalg.matrix_rank linalg.norm linalg.pinv linalg.qr linalg.slogdet linalg.solve linalg.svd
    random.choice random.permutation"""
_OUTLINED = "empty_like full_like iscomplexobj isrealobj ndim ones_like shape size zeros_like"
_OUT_POSITIONS = {"around": 2, "clip": 3, "dot": 2, "outer": 2, "round": 2}

_BY_NAME = {name: Treatment(Way.IN_ORDER) for name in _IN_ORDER.split()}
_BY_NAME |= {name: Treatment(Way.IN_C_ORDER) for name in _IN_C_ORDER.split()}
_BY_NAME |= {name: Treatment(Way.ON_VALUES, _OUT_POSITIONS.get(name)) for name in _FRESH.split()}
_BY_NAME |= {name: Treatment(Way.ON_OUTLINE) for name in _OUTLINED.split()}
_BY_NAME |= dict.fromkeys(("fill_diagonal", "random.shuffle"), Treatment(Way.ON_VALUES, 0))
_BY_NAME["transpose"] = Treatment(Way.REPLACED, function=transposed)
_BY_NAME["ndenumerate"] = Treatment(Way.REPLACED, function=enumerated)
_BY_NAME["flipud"] = Treatment(Way.REPLACED, function=flipped_up_down)
_BY_NAME["fliplr"] = Treatment(Way.REPLACED, function=flipped_left_right)

_METHODS = _BY_NAME | {
    "copy": Treatment(Way.IN_C_ORDER),  # unlike `np.copy`
    "sort": Treatment(Way.ON_VALUES, 0),
    "fill": Treatment(Way.REPLACED, function=fill_packed),
}
_FUNCTIONS: dict[Any, Treatment] = {}
for _name, _treatment in _BY_NAME.items():
    with suppress(AttributeError):  # only a method, or not in this version of NumPy
        _FUNCTIONS[operator.attrgetter(_name)(np)] = _treatment
_OPERATORS = [*npydecl.NumpyRulesArrayOperator._op_map, *npydecl.NumpyRulesUnaryArrayOperator._op_map]
_ON_ARRAYS_THEMSELVES = {function: Treatment(Way.IN_ORDER) for function in _OPERATORS}
_ON_ARRAYS_THEMSELVES |= dict.fromkeys(
    (operator.matmul, operator.contains, operator.truth, operator.not_, bool, sum, min, max, float, int),
    Treatment(Way.ON_VALUES),
)
_ON_ARRAYS_THEMSELVES[isinstance] = Treatment(Way.ON_OUTLINE)
_ON_ARRAYS_THEMSELVES |= {
    function: Treatment(Way.UFUNC_OUTPUT, function=getattr(np, name))
    for function, name in npydecl.NumpyRulesInplaceArrayOperator._op_map.items()
}
_KEEPS_ORDER = {np.asarray: "CFA", np.ascontiguousarray: "C", np.asfortranarray: "F"}


def treatment_of(function: Any, args: Any, kws: Any) -> Treatment | None:
    """How a call with packed arrays is done. None where numba may go ahead, since it sees only their type.

    A method's `args` start with its owner.
    """
    refusal = packed_in([*args, *kws.values()])[0].addressing.refusal
    if isinstance(function, types.BoundFunction):
        name = method_name(function)
        if isinstance(function, MethodType) and name not in _METHODS:
            raise refusal(f".{name}()")
        return _METHODS.get(name) if is_array_type(function.this) else None
    if isinstance(function, types.ObjModeDispatcher):  # Python code may need a real array
        raise refusal("objmode")
    if isinstance(function, types.Dispatcher) and is_span_of(function.dispatcher):
        return Treatment(Way.REPLACED, function=span_of_storage)
    if not isinstance(function, types.Function):
        return None
    key = function.typing_key
    if isinstance(key, StencilFunc):
        return None  # numba writes its loops over elements, and compiles them for these types
    if is_has_types(key):
        return Treatment(Way.ON_OUTLINE)
    if key is operator.getitem:
        return _indexing(*args)
    if key in _ON_ARRAYS_THEMSELVES:
        arrays = any(isinstance(getattr(kind, "type", kind), PackedType) for kind in args)
        treatment = _ON_ARRAYS_THEMSELVES[key] if arrays else None
        in_place = treatment and treatment.way is Way.UFUNC_OUTPUT
        return Treatment(Way.IN_ORDER) if in_place and not is_array_type(plain_type(args[0])) else treatment
    if isinstance(key, np.ufunc | DUFunc):
        has_output = len(args) + len(kws) > key.nin
        return Treatment(Way.UFUNC_OUTPUT, function=key) if has_output else Treatment(Way.IN_ORDER)
    if key in _KEEPS_ORDER and len(args) + len(kws) == 1 and isinstance(args[0], PackedType):
        if args[0].plain.layout in _KEEPS_ORDER[key]:
            return Treatment(Way.REPLACED, function=unchanged)
    elif key in _FUNCTIONS:
        return _FUNCTIONS[key]
    elif not str(getattr(key, "__module__", "")).startswith("numpy") and _is_python(key):
        return _extension(function, args, kws, refusal)
    raise refusal(f"{getattr(key, '__name__', type(key).__name__)}()")


def _is_python(key: Any) -> bool:
    """As against generalized ufuncs, which are objects with array code of their own."""
    return isinstance(key, FunctionType | BuiltinFunctionType | type | str) or hasattr(key, "_defn")


def _indexing(kind: Any, index: Any) -> Treatment | None:
    if not is_array_type(plain_type(kind)) or is_basic(index) or types.unliteral(index) == types.unicode_type:
        return None
    strided = not isinstance(kind, PackedType) or kind.addressing.is_strided
    return Treatment(Way.IN_ORDER) if strided else Treatment(Way.REPLACED, function=get_picked)


def _extension(function: types.Function, args: Any, kws: Any, refusal: Any) -> Treatment | None:
    """An `@overload` picks its code by the plain types, as it would have.

    An `@intrinsic` cannot be trusted.
    """
    for template in function.templates:
        author = getattr(template, "_definition_func", None) or getattr(template, "_overload_func", None)
        module = getattr(function.typing_key if "ov_wrap" in repr(author) else author, "__module__", "numba")
        if module.partition(".")[0] == "numba" or module.startswith("layoutevo.packed."):
            return None
        if not hasattr(template, "_overload_func"):
            break
        plain = {name: plain_type(kind) for name, kind in kws.items()}
        dispatcher, _ = template(cpu_target.typing_context)._get_impl(tuple(map(plain_type, args)), plain)
        if dispatcher is not None:
            return Treatment(Way.REPLACED, function=dispatcher)
    raise refusal(f"{getattr(function.typing_key, '__name__', 'This function')}()")
