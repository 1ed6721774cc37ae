"""Calls of the Python functions of libraries, whose source is read as it was loaded in the first run."""

import ast
import sys
from collections.abc import Collection
from dataclasses import replace
from functools import cache, reduce
from types import FunctionType
from typing import Any

import numpy as np

from layoutevo.backends.numpy.blindness.summary import Summary, summary_of
from layoutevo.backends.numpy.blindness.values import ARRAY, OTHER, Reordered, constant
from layoutevo.backends.numpy.tape import Outline, Tape
from layoutevo.program import known
from layoutevo.script.flow.facts import Facts, Hazard
from layoutevo.script.flow.indexing import common, holds_only_numbers
from layoutevo.script.flow.values import (
    NUMBER,
    UNKNOWN,
    Argument,
    Array,
    Call,
    Constant,
    Elements,
    Order,
    Values,
    are_arrays,
    arrays_among,
)


def function_named(dotted: str) -> FunctionType | None:
    """A package that the run did not import is not imported for this."""
    package, *names = dotted.split(".")
    try:
        found = reduce(getattr, names, sys.modules[package])
    except Exception:  # a lazy package imports on demand, which may fail in any way
        return None
    return (
        found
        if isinstance(found, FunctionType) and package not in ("numpy", "numba", "cupy", "cupyx")
        else None
    )


def call_function(facts: Facts, call: Call, function: FunctionType) -> Values | None:
    """None unless it gets arrays, and beside them only numbers and texts."""
    files, arrays = facts.files, arrays_among(facts.within(call.values))
    if call.spreads or not arrays or not holds_only_numbers(facts, call.values):
        return None
    assert files.tape
    # What the run showed holds on other branches too, if the other arguments and the short axes are fixed.
    is_fixed = all(are_arrays(one.values) or _is_fixed(one) for one in call.arguments)
    outline = files.tape.results.get(files.span_of(call.node)) if is_fixed else None
    reordered = [one for one in arrays if one.is_reordered]
    if not (reordered or isinstance(outline, Outline)):
        return None
    lengths = set.intersection(*({*(one.shape or ())} for one in reordered or arrays))
    short = _short_lengths(files.tape, lengths) if outline else ()
    exact = frozenset(span for span, length in files.tape.short_sums.items() if length in short)
    kinds = tuple(
        (key, _kind(facts, one)) for key, one in (*enumerate(call.positional), *call.keywords.items())
    )
    summary = _summary(function, kinds, exact) if reordered else Summary((), False, False, False)
    if obstacle := summary.obstacle(files.may_round):
        facts.hazards.add(Hazard(call.node, f"in {function.__name__}, {obstacle}"))
    facts.write(call.node, {one for one in arrays if summary.writes or not one.is_reordered})
    is_in_c_order = all(one.order is Order.C for one in arrays)

    def result(outline: Any, role: str) -> Values:
        if type(outline) in (tuple, list):
            return {
                facts.tuple_of(call.node, [result(one, f"{role}{n}") for n, one in enumerate(outline)], role)
            }
        if not isinstance(outline, Outline):
            is_a_number = isinstance(outline, type) and issubclass(
                outline, int | float | np.number | np.bool_
            )
            unsure = {Array(call.node, is_reordered=True, is_certain=False)}
            return {NUMBER} if is_a_number else unsure if summary.is_reordered else {UNKNOWN}
        shape = tuple(n if n in lengths and n < known.PAIRWISE_FROM else None for n in outline.shape)
        order = Order.C if outline.is_in_c_order and is_in_c_order else Order.ANY
        made = Array(call.node, shape, Elements.NUMBERS, order, summary.is_reordered)
        facts.grow(facts.escaped, {replace(made, is_reordered=False)})  # the library may have kept it
        return {made} | {replace(made, memory=one.memory) for one in arrays if summary.is_view}

    return result(outline, "")


def _short_lengths(tape: Tape, fixed: set[Any]) -> Collection[int]:
    """Those of the axes that the source fixes, and of their slices if no other axis was short in the run."""
    seen = {n for slot in tape.sources for n in tape.stored[slot].shape if n < known.PAIRWISE_FROM}
    return range(max(seen) + 1) if seen and seen <= fixed else fixed


def _is_fixed(argument: Argument) -> bool:
    return isinstance(argument.node, ast.Constant) or isinstance(common(argument.values), Constant)


def _kind(facts: Facts, argument: Argument) -> Any:
    if isinstance(argument.node, ast.Constant) or isinstance(common(argument.values), Constant):
        return constant(getattr(common(argument.values), "value", getattr(argument.node, "value", ...)))
    if facts.is_reordered(argument.values):
        return Reordered() if are_arrays(argument.values) else frozenset((Reordered(), OTHER))
    return ARRAY if are_arrays(argument.values) else OTHER


@cache
def _summary(function: FunctionType, kinds: tuple[tuple[Any, Any], ...], exact: frozenset[Any]) -> Summary:
    given = {key: [*one] if isinstance(one, frozenset) else one for key, one in kinds}
    args = [one for key, one in given.items() if isinstance(key, int)]
    return summary_of(function, args, {key: one for key, one in given.items() if isinstance(key, str)}, exact)
