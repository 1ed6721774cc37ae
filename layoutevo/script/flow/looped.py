"""numba's ufuncs, stencils and jitclasses, as decorators and in calls."""

import ast
import re
from dataclasses import replace
from typing import Any

from layoutevo.script.flow import indexing
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.values import (
    NUMBER,
    Argument,
    Array,
    Call,
    Class,
    Code,
    Library,
    Options,
    Values,
    arrays_among,
    constant_of,
    is_scalar,
)

_STENCIL, _GUFUNC, _JITCLASS = "numba.stencil", "numba.guvectorize", "numba.experimental.jitclass"
DECORATORS = (_STENCIL, _GUFUNC, _JITCLASS, "numba.vectorize")
_ORDERED_TYPE = re.compile(r",\s*::\s*1\s*\]|\[\s*::\s*1\s*,|\b(Array|typeof)(\(| as )|\blayout\s*=")
_ORDERED_ROW = re.compile(r"\[\s*::\s*1\s*\]")


def decorated(facts: Facts, call: Call, decorator: Library) -> Values | None:
    """Types are objects that are not followed, so one with an order in any file counts as this one's."""
    given, name, options = call.given(0) or set(), decorator.name, decorator.options
    definitions = {one for one in given if isinstance(one, Code | Class)}
    if not options.loops:
        cores = constant_of(call.positional[-1].values) if name == _GUFUNC and call.positional else ""
        if call.spreads or not isinstance(cores, str) or {"target", "forceobj"} & call.keywords.keys():
            return None
        patterns = [_ORDERED_TYPE] * (name in (_GUFUNC, _JITCLASS)) + [_ORDERED_ROW] * (name == _GUFUNC)
        is_ordered = any(p.search(one.text) for p in patterns for one in facts.files.sources.values())
        # The order of a ufunc's loops may show too. Tuning rules that out for those that it has proved.
        options = Options(is_ordered, name != _STENCIL, name, cores)
    if not definitions:
        return {replace(decorator, options=options)}
    if definitions != given or (name == _JITCLASS and options.has_signature):
        return None
    if name == _JITCLASS:
        nodes = [node for one in definitions for node in ast.walk(one.node)]
        facts.grow(facts.compiled, (one for one in nodes if isinstance(one, ast.FunctionDef)))
        return definitions
    facts.grow(facts.compiled, (one.node for one in definitions))
    return {Code(one.node, options) for one in definitions}


def result(facts: Facts, call: Call, code: Code) -> Values | None:
    """Binds the operands, and hands their parts to the core. None for a call that is not followed."""
    function, options = code.node, code.options
    names = [one.arg for one in (*function.args.posonlyargs, *function.args.args)]
    sides = [re.findall(r"\((.*?)\)", side) for side in options.cores.split("->")]
    ranks = [len(re.findall(r"\w+", core)) for side in sides for core in side] or [0] * (len(names) + 1)
    count = len(sides[0]) or len(names)
    names += ["out"] * (not options.cores)
    bound = dict(zip(names, call.positional))
    bound |= {names[-1]: call.keywords["out"]} if "out" in call.keywords else {}
    operands = {one for argument in bound.values() for one in argument.values}
    is_known = call.keywords.keys() <= {"out", "axis"} and len(names) == len(ranks) == count + 1
    if call.spreads or not is_known or not all(is_scalar(one) or isinstance(one, Array) for one in operands):
        return None
    facts.bindings[call.node, function] = bound
    is_stencil = options.loops == _STENCIL
    for name, rank in zip(names, ranks):
        values = bound.get(name, Argument(None, set())).values
        parts: set[Any] = {
            indexing.view(one, indexing.shape_of_rank(rank or 1)) for one in arrays_among(values)
        }
        fresh = indexing.new_array(call.node, indexing.shape_of_rank(rank or 1))
        parts = parts | fresh | {NUMBER} if options.cores else {NUMBER}
        facts.store(None, function, name, values if is_stencil else parts)
    is_used = not isinstance(facts.files.parents[call.node], ast.Return | ast.Expr)
    if is_stencil and is_used and facts.is_compiled(call.node):
        facts.depends_on_order(
            call.node, operands, "numba takes a stencil's result to have its operand's order"
        )
    outputs = {*arrays_among(bound[names[-1]].values)} if names[-1] in bound else set()
    facts.write(call.node, outputs)
    loops = [
        None if getattr(one, "rank", 0) is None else getattr(one, "rank", rank) - rank
        for name, rank in zip(names[:count], ranks)
        for one in bound.get(name, Argument(None, set())).values
    ]
    shape = None if None in loops else indexing.shape_of_rank(max(loops, default=0) + ranks[-1])  # type: ignore
    is_certain = outputs and outputs == bound[names[-1]].values
    models = [] if is_stencil else arrays_among(operands)
    return outputs | (set() if is_certain else indexing.new_array(call.node, shape, models))
