"""numba's `astype` walks every array in C order. One in column order is cast along its columns instead."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numba import njit
from numba.core import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.ir_utils import get_definition, guard
from numba.core.untyped_passes import IRProcessing

from layoutevo.handover.functions import Function, Sources, free_name
from layoutevo.packed.clones import Clones
from layoutevo.packed.containers import arrays_in
from layoutevo.packed.jit.editing import Replacement, replace_statements
from layoutevo.program.fingerprint import Reach
from layoutevo.program.rewrite import Rewrite, RewriteKind, Rewrites
from layoutevo.rewriting.interface import Allele, Rewriter, Survey

_METHOD = "astype"
_SMALLEST_BYTES = 1 << 16  # a smaller array stays in the near caches in any walk
_HOPE = 2.0
_HELPER = """\
@{njit}
def {name}(array, dtype):
    # numba's astype goes row by row, which is slow for an array in column order.
    if array.flags.c_contiguous or not array.flags.f_contiguous:
        return array.astype(dtype)
    result = {np}.empty_like(array, dtype)
    target, source = result.T.flat, array.T.flat
    for n in range(array.size):
        target[n] = source[n]
    return result"""


class Casts(Rewriter):
    def survey(self, kernel: Any, values: Mapping[str, Any], typed: Any) -> Survey:
        arrays = [array for name, value in values.items() for _, array in arrays_in(value, name)]
        if not any(one.nbytes >= _SMALLEST_BYTES and np.isfortran(one) for one in arrays):
            return Survey()
        codes = [one.py_func.__code__ for one in _casting([kernel])]
        if not codes:
            return Survey()
        line = f"{codes[0].co_filename}:{codes[0].co_firstlineno}"
        words = "astype walks arrays in column order along their columns"
        return Survey((Allele(Rewrite(RewriteKind.CAST, _METHOD, "in order", (), words, line), _HOPE),))

    def edit(self, kernels: Sequence[Any], rewrites: Rewrites, sources: Sources) -> None:
        functions = sorted((Function(one, sources) for one in _casting(kernels)), key=lambda f: f.node.lineno)
        names = {}
        for function in functions:
            source = function.source
            for call, array in _casts_in(function):
                if source not in names:
                    names[source] = _add_helper(function)
                source.surround_range(*source.range_of(call), f"{names[source]}(", "")
                start = source.text.rindex(".", source.range_of(array)[1], source.range_of(call.func)[1])
                source.replace_range(start, source.text.index("(", start) + 1, ", ")

    def build(self, kernel: Any, rewrites: Rewrites) -> Any:
        return Clones(kernel, pipeline=_Pipeline).root


def _casting(kernels: Sequence[Any]) -> list[Any]:
    reached = dict.fromkeys(one for kernel in kernels for one in Reach(kernel).dispatchers)
    return [one for one in reached if _METHOD in one.py_func.__code__.co_names]


def _casts_in(function: Function) -> Iterator[tuple[ast.Call, ast.expr]]:
    """A type that is given by its name would no longer be a constant in the helper."""
    for node in ast.walk(function.node):
        match node:
            case ast.Call(ast.Attribute(array, "astype"), [ast.Name() | ast.Attribute() as dtype], []):
                if not isinstance(function.value_of(dtype), str):
                    yield node, array


def _add_helper(function: Function) -> str:
    source = function.source
    (numpy, first), (decorator, second) = (
        source.name_for("numpy", short="np"),
        source.name_for("numba", "njit"),
    )
    name = free_name("cast_in_order", source.words)
    source.add_definition_before(
        source.outermost(function.node), _HELPER.format(njit=decorator, np=numpy, name=name)
    )
    for statement in filter(None, (first, second)):
        source.add_import(statement)
    return name


def _compiled_helper() -> Any:
    scope = {"np": np, "njit": njit, "__name__": __name__}
    exec(_HELPER.format(njit="njit", np="np", name="cast"), scope)
    return scope["cast"]


@register_pass(mutates_CFG=False, analysis_only=False)
class _CallTheHelper(FunctionPass):
    _name, _helper = "layoutevo_casts", _compiled_helper()

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        def edit(label: int, statement: Any, new: Replacement) -> None:
            call = statement.value if isinstance(statement, ir.Assign) else None
            if getattr(call, "op", "") == "call" and call and len(call.args) == 1 and not call.kws:
                method = guard(get_definition, state.func_ir, call.func)
                if getattr(method, "op", "") == "getattr" and method.attr == _METHOD:
                    new.call(type(self)._helper, [method.value, *call.args], target=statement.target)

        return replace_statements(state.func_ir, edit)


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.add_pass_after(_CallTheHelper, IRProcessing)
        manager.finalize()
        return [manager]
