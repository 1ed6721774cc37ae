"""Telling the compiler that a loop's counter never falls below its start.

It can then drop the test for an index that counts from the end. On a skewed array, that test is all that
keeps a sweep along a diagonal from being a plain walk through memory, in vectors.
"""

from typing import Any

from numba import types
from numba.core import ir
from numba.core.ir_utils import get_definition, guard, require
from numba.extending import intrinsic

from layoutevo.packed.jit.editing import Replacement


@intrinsic
def _assume_at_least(typing_context: Any, counter: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.assume(builder.icmp_signed(">=", *args))
        return context.get_dummy_value()

    return types.none(types.intp, types.intp), generate


def bound_counter(state: Any, statement: Any, new: Replacement) -> None:
    """Follow `i = next(...)` in `for i in range(start, stop)` with what is known of `i`."""
    is_copy = isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var)
    if not is_copy or not statement.value.is_temp or statement.target.is_temp:
        return
    if state.typemap[statement.target.name] == types.intp and (
        bounds := guard(_range_of, state, statement.value)
    ):
        new.statements.append(statement)
        start = bounds[0] if len(bounds) == 2 else new.assign(ir.Const(0, new.location))
        new.call(_assume_at_least, [statement.target, start])


def _range_of(state: Any, variable: Any) -> list[Any]:
    for operation in ("pair_first", "iternext", "getiter", "call"):
        definition = get_definition(state.func_ir, variable)
        require(isinstance(definition, ir.Expr) and definition.op == operation)
        variable = definition.func if operation == "call" else definition.value
    require(getattr(state.typemap[variable.name], "typing_key", None) is range and len(definition.args) < 3)
    require(definition.vararg is None)
    require(all(len(state.func_ir._definitions[bound.name]) == 1 for bound in definition.args))
    return definition.args
