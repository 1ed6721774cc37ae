"""Adding statements to a function in numba's intermediate form."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.core import ir
from numba.core.ir_utils import build_definitions, mk_unique_var


class Replacement:
    """The statements that take the place of one. It keeps its source line."""

    def __init__(self, scope: Any, original: Any) -> None:
        self._scope, self.location, self.statements = scope, original.loc, list[Any]()

    def assign(self, value: Any, target: Any = None) -> Any:
        target = target or self._scope.define(mk_unique_var("$packed"), self.location)
        self.statements.append(ir.Assign(value, target, self.location))
        return target

    def constant(self, value: Any) -> Any:
        return self.assign(ir.Global(getattr(value, "__name__", "constant"), value, self.location))

    def call(self, function: Any, args: Sequence[Any], kws: Any = (), target: Any = None) -> Any:
        callee = function if isinstance(function, ir.Var) else self.constant(function)
        return self.assign(ir.Expr.call(callee, [*args], [*kws], self.location), target)

    def method(self, owner: Any, name: str) -> Any:
        return self.assign(ir.Expr.getattr(owner, name, self.location))


def replace_statements(function: Any, edit: Callable[[Any, Any, Replacement], None]) -> bool:
    """Offer `edit` each statement, after its block's label. Returns whether it replaced any."""
    changed = False
    for label, block in function.blocks.items():
        body = []
        for statement in block.body:
            replacement = Replacement(block.scope, statement)
            edit(label, statement, replacement)
            body += replacement.statements or [statement]
            changed |= bool(replacement.statements)
        block.body = body
    if changed:
        function._definitions = build_definitions(function.blocks)
    return changed
