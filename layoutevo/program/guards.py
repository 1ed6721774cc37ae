"""The functions with which rewritten loops test their arguments. A patch holds this very text."""

from types import CodeType
from typing import Any

from numba import njit
from numba.core.registry import CPUDispatcher

BUILTINS = ("abs", "all", "isinstance", "len", "map", "max", "min", "range", "str")
"""Those that these functions use, and that their file must leave as they are."""

HAS_TYPES = '''\
def {has_types}(wanted, *values):
    """True if the values have the wanted types. Otherwise None, for which numba drops the lanes."""


@{overload}({has_types}, prefer_literal=True)
def {has_types}_compiled(wanted, *values):
    def matches(text, kind):
        if isinstance(kind, {types}.Array):
            return text.removesuffix(kind.layout) == f"{{kind.dtype}}[{{kind.ndim}}]"
        return text == str({types}.unliteral(kind))

    fits = all(map(matches, wanted.literal_value.split(", "), values)) or None
    return lambda wanted, *values: fits'''

SPAN_OF = '''\
@{njit}
def {span_of}(array):
    """The addresses between which an array lies, and whether its elements are all apart."""
    low = high = {np}.intp(array.ctypes.data)
    is_distinct = True
    for axis in range(array.ndim):
        step, inner = abs(array.strides[axis]), array.itemsize
        for other in range(array.ndim):
            if other != axis and abs(array.strides[other]) <= step:
                inner += abs(array.strides[other]) * (array.shape[other] - 1)
        is_distinct &= array.shape[axis] < 2 or inner <= step
        reach = array.strides[axis] * (array.shape[axis] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high + array.itemsize, is_distinct'''

ARE_APART = '''\
@{njit}
def {are_apart}(spans, written):
    """Whether the first arrays, which are written, share no memory with themselves or the others."""
    for n in range(written):
        low, high, is_apart = spans[n]
        for other in range(n + 1, len(spans)):
            is_apart &= high <= spans[other][0] or spans[other][1] <= low
        if not is_apart:
            return False
    return True'''


def _outline(code: CodeType) -> tuple[Any, ...]:
    texts = tuple(one for one in code.co_consts if isinstance(one, str))
    return code.co_varnames, texts


def _outline_of(text: str) -> tuple[Any, ...]:
    names = dict.fromkeys(("has_types", "overload", "types", "njit", "np", "span_of", "are_apart"), "name")
    module = compile(text.format(**names), "", "exec", dont_inherit=True)
    return _outline(next(one for one in module.co_consts if isinstance(one, CodeType)))


_SPAN_OF, _ARE_APART, _HAS_TYPES = map(_outline_of, (SPAN_OF, ARE_APART, HAS_TYPES))
_shared: dict[Any, Any] = {}


def is_span_of(function: Any) -> bool:
    """It asks where an array lies only to compare that with others, so an array's storage may stand in."""
    return hasattr(function, "py_func") and _outline(function.py_func.__code__) == _SPAN_OF


def is_guard(function: Any) -> bool:
    return isinstance(function, CPUDispatcher) and _outline(function.py_func.__code__) in (
        _SPAN_OF,
        _ARE_APART,
    )


def shared_guard(dispatcher: Any) -> Any:
    """One for all with the same code. Compiling each anew would add a third to every form of a loop."""
    code = dispatcher.py_func.__code__
    return _shared.setdefault((code.co_code, code.co_consts, code.co_names), njit(dispatcher.py_func))


def is_has_types(function: Any) -> bool:
    return isinstance(code := getattr(function, "__code__", None), CodeType) and _outline(code) == _HAS_TYPES
