"""Following flat buffers through a kernel and its helpers. Any use that is not listed keeps a buffer flat."""

import ast
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numba import types

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.effects import is_repeatable
from layoutevo.handover.functions import Function, Sources, is_jitted
from layoutevo.program.fingerprint import declared_signatures
from layoutevo.rewriting.flat.integers import Given, Integers
from layoutevo.rewriting.flat.polynomials import Polynomial, constant, operation, unknown

_LONGEST_QUOTE = 60  # characters of the user's code in an obstacle
_SAME_WITH_AXES = {"dtype", "itemsize", "nbytes", "fill", "max", "min", "flatten"}
_LIKE: dict[Any, str] = {np.empty_like: "empty", np.zeros_like: "zeros", np.ones_like: "ones"}


@dataclass(frozen=True)
class Grid:
    """A view of all of the kernel's parameter `root`. The shaped copy has axes where the kernel `is_flat`."""

    root: str
    is_flat: bool


@dataclass(frozen=True)
class Access:
    """`codes` has the expression or the variable for each value that is at hand there."""

    root: str
    index: Polynomial
    facts: tuple[Polynomial, ...]
    codes: dict[Polynomial, ast.expr | str]


@dataclass
class Findings:
    """What holds for a whole kernel. `roots` says which of the followed parameters have one axis.

    A buffer that is `reshaped` must get those extents, and the buffers of each of `ties` the same ones.
    `equal` has pairs that must be equal on entry, and `counts` what must not be negative.
    """

    roots: dict[str, bool]
    is_integer: Callable[[str], bool]
    may_assume: Callable[[Polynomial], bool]
    sources: Sources
    obstacles: dict[str, NoEdit] = field(default_factory=dict)
    reshaped: dict[str, tuple[Polynomial, ...]] = field(default_factory=dict)
    raveled: set[str] = field(default_factory=set)
    ties: set[tuple[str, str]] = field(default_factory=set)
    equal: set[tuple[str, str]] = field(default_factory=set)
    counts: set[Polynomial] = field(default_factory=set)


class Reading(Integers):
    """One function, as one caller calls it.

    `edits` has, inner nodes first, each access, the reading of each helper, and the code for other nodes.
    Such code is a template, with the node for its `{}`.
    """

    def __init__(self, function: Function, found: Findings, arguments: dict[str, Any], caller: Any = None):
        kernel, facts = (caller.kernel, caller.facts) if caller else (function, ())
        super().__init__(function, kernel, found.is_integer, {**arguments}, facts)
        self.found, self.arguments = found, arguments
        self.callers: list[Any] = [*(caller.callers if caller else ()), function.dispatcher]
        self.edits: dict[Any, Access | Reading | tuple[str, ast.expr]] = {}
        self.returns: dict[ast.Return, Any] = {}
        self._statement: Any = function.node
        odd = ast.NamedExpr | ast.Nonlocal | ast.Yield
        if function.dispatcher.locals or any(isinstance(one, odd) for one in ast.walk(function.node)):
            raise function.obstacle(function.node, f"the variables of {function.name} cannot be followed")
        self.block(function.node.body)

    def accesses(self) -> Iterator[Access]:
        for edit in self.edits.values():
            if isinstance(edit, Reading):
                yield from edit.accesses()
            elif isinstance(edit, Access):
                yield edit

    def refuse(self, value: Any, why: str = "needs it flat", node: Any = None) -> None:
        node = node or self._statement
        quote = ast.unparse(node).partition("\n")[0].removesuffix(":")[:_LONGEST_QUOTE]
        for one in flat_grids(value):
            self.found.obstacles.setdefault(one.root, self.function.obstacle(node, f"`{quote}` {why}"))

    def used(self, node: Any) -> Any:
        self.refuse(value := self.value(node))
        return self._unfollowed_value(value)

    def _unfollowed_value(self, value: Any) -> Any:
        if isinstance(value, Grid):
            return unknown() if value.is_flat or self.found.roots[value.root] else Given(value.root)
        return value

    def is_never_negative(self, count: Polynomial) -> bool:
        if count.number is None and not count.age and self.found.may_assume(count):
            self.found.counts.add(count)
        return count in self.found.counts or super().is_never_negative(count)

    def statement(self, node: ast.stmt) -> None:
        self._statement = node
        if isinstance(node, ast.Return):
            self.returns[node] = node.value and self.value(node.value)
        elif isinstance(node, ast.FunctionDef):
            self.evaluate(node)
        else:
            super().statement(node)

    def assign(self, target: ast.expr, value: Any) -> None:
        """Within a loop or a branch, a variable that holds a flat buffer may only take another."""
        is_taken_apart = isinstance(target, ast.Tuple) and len(target.elts) == len(_tuple(value))
        if isinstance(target, ast.Name):
            self.refuse(_tuple(value))
            is_certain = (
                isinstance(self._statement, ast.Assign) and self._statement in self.function.node.body
            )
            if target.id in self.variables and not is_certain:
                self._join(self.variables[target.id], value)
        elif not is_taken_apart or any(isinstance(one, ast.Starred) for one in getattr(target, "elts", ())):
            self.refuse(value)
        super().assign(target, value)

    def _join(self, one: Any, other: Any) -> None:
        if len(grids := flat_grids((one, other))) == 1:
            self.refuse(grids[0], "exchanges it with another array")
        elif grids and one != other:
            self.found.ties.add((one.root, other.root))
            self.found.equal.add((f"{min(one.root, other.root)}.size", f"{max(one.root, other.root)}.size"))

    def forget(self, names: Iterable[str]) -> None:
        super().forget([name for name in names if not flat_grids(self.variables.get(name))])

    def joined(self, one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        for name in one.keys() & other.keys():
            self._join(one[name], other[name])
        return super().joined(one, other) | {name: v for name, v in (one | other).items() if flat_grids(v)}

    def evaluate(self, node: Any) -> Any:
        match node:
            case (
                ast.Lambda()
                | ast.FunctionDef()
                | ast.ListComp()
                | ast.SetComp()
                | ast.DictComp()
                | ast.GeneratorExp()
            ):
                self.refuse(tuple(self.variables.get(getattr(one, "id", "")) for one in ast.walk(node)))
                return unknown()
            case ast.Call(function) if is_jitted(helper := self.function.value_of(function)):
                return self._helper(node, helper)
            case ast.Call(ast.Attribute(owner, "ravel" | "reshape" as name), arguments, []) if self._grid(
                owner
            ):
                return self._reshaped(node, owner, arguments if name == "reshape" else [])
            case ast.Call(ast.Attribute(owner, "copy"), [], []) if self._is_flat(owner):
                return self._edited(node, "{}.flatten()", owner, unknown())
            case ast.Call(function, [owner, *rest], []) if self._grid(owner):
                callee = self.function.value_of(function)
                if callee is np.reshape or callee is np.ravel:
                    return self._reshaped(node, owner, rest)
                if callee is len and self._is_flat(owner):
                    return self._size(node, owner)
                if (
                    not rest
                    and self._is_flat(owner)
                    and isinstance(function, ast.Attribute)
                    and callee in [*_LIKE]
                ):
                    code = f"{ast.unparse(function.value)}.{_LIKE[callee]}({{0}}.size, {{0}}.dtype)"
                    return self._edited(node, code, owner, unknown())
            case ast.Subscript(ast.Attribute(owner, "shape"), ast.Constant(0)) if self._is_flat(owner):
                return self._size(node, owner)
            case ast.Attribute(owner, name) if self._is_flat(owner):
                if name == "size":
                    return self.given(f"{self.value(owner).root}.size")
                if name == "shape":
                    return self._edited(node, "({}.size,)", owner, (self._length(self.value(owner)),))
                if name in _SAME_WITH_AXES:
                    return unknown()
            case ast.Subscript(owner, index) if self._is_flat(owner):
                return self._access(node, self.value(owner), index)
        return super().evaluate(node)

    def _grid(self, node: ast.expr) -> Grid | None:
        is_chain = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("ravel", "reshape")
        value = self.value(node) if is_chain or isinstance(node, ast.Name) else None
        return value if isinstance(value, Grid) else None

    def _is_flat(self, node: ast.expr) -> bool:
        return bool(flat_grids(self._grid(node)))

    def _edited(self, node: ast.AST, template: str, part: ast.expr, value: Any) -> Any:
        self.edits[node] = template, part
        return value

    def _length(self, grid: Grid) -> Any:
        return self.given(f"len({grid.root})" if self.found.roots[grid.root] else f"{grid.root}.size")

    def _size(self, node: ast.expr, owner: ast.expr) -> Any:
        return self._edited(node, "{}.size", owner, self._length(self.value(owner)))

    def _access(self, node: ast.Subscript, grid: Grid, index: ast.expr) -> Polynomial:
        statement = self.function.source.parents[node]
        is_filled = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
        if is_filled and ast.unparse(index) == ":":
            return unknown()
        if isinstance(index, ast.Slice | ast.Tuple) or not is_repeatable(self.function, [index]):
            self.refuse(grid, node=node)
        position = self.number(index)
        at_hand = [*self.variables.items(), *((one, self.values.get(one)) for one in ast.walk(index))]
        codes = {value: code for code, value in reversed(at_hand) if isinstance(value, Polynomial)}
        self.edits[node] = Access(grid.root, position, self.facts, codes)  # type: ignore[arg-type]
        return unknown()

    def _reshaped(self, node: ast.Call, owner: ast.expr, arguments: list[ast.expr]) -> Any:
        """Both the flat and the shaped view become the array itself."""
        grid, values = self.value(owner), tuple(map(self.used, arguments))
        shape = values[0] if len(values) == 1 and not isinstance(values[0], Polynomial) else values
        extents, size = self.items(shape), self.given(f"{grid.root}.size")
        is_known = bool(extents or not arguments) and isinstance(size, Polynomial)
        if is_known and len(extents) > 1 and grid.is_flat:
            rest = constant(1)
            for one in extents:
                rest *= 1 if one.number == -1 else one
            extents = [operation("//", size, rest) if one.number == -1 else one for one in extents]
            is_known = self.found.reshaped.setdefault(grid.root, (*extents[1:],)) == (*extents[1:],)
        declared = [kind for one in self.callers for sig in declared_signatures(one) for kind in sig.args]
        if any(getattr(kind, "layout", "C") != "C" for kind in declared):  # `ravel` then makes a copy
            self.refuse(grid, "may give a copy", node)
            return unknown()
        if not is_known or (len(extents) > 1 and not grid.is_flat):
            self.refuse(grid, "has extents that do not follow from the arguments", node)
            return unknown()
        if extents and extents != [constant(-1)]:
            product = constant(1)
            for one in extents:
                product *= one
            self.found.equal.add((str(size), str(product)))
        if isinstance(shape, Given):
            self.found.equal.add((f"len({shape.text})", str(len(extents))))
        self.found.raveled.add(grid.root)
        return self._edited(node, "{}", owner, Grid(grid.root, len(extents) < 2))

    def _helper(self, node: ast.Call, helper: Any) -> Any:
        """One that gets a buffer is read for its accesses, and one without branches for what it returns."""
        args, kwargs = (
            [*map(self.value, node.args)],
            {one.arg: self.value(one.value) for one in node.keywords},
        )
        given = (*args, *kwargs.values())
        try:
            function = Function(helper, self.found.sources)
            is_straight = all(isinstance(one, ast.Assign | ast.Expr) for one in function.node.body[:-1])
            if not (is_straight or any(isinstance(one, Grid) for one in given)):
                raise NoEdit("")
            bound = inspect.signature(helper.py_func).bind(*args, **kwargs).arguments  # type: ignore[arg-type]
            if helper in self.callers or any(isinstance(one, ast.Starred) for one in node.args):
                raise NoEdit("")
            arguments = {name: self._passed(function, name, bound.get(name)) for name in function.parameters}
            self.refuse(tuple(one for one in bound.values() if isinstance(one, tuple)))
            reading = Reading(function, self.found, arguments, self)
        except (NoEdit, TypeError):
            self.refuse(given, "cannot be followed", node)
            return unknown()
        reading.refuse(tuple(reading.returns.values()))
        self.edits[node] = reading
        is_exact = all(one.return_type == types.intp for one in function.declared)
        returned = reading.returns.get(function.node.body[-1]) if is_straight and is_exact else None  # type: ignore[call-overload]
        return returned if isinstance(returned, Polynomial) else unknown()

    @staticmethod
    def _passed(helper: Function, name: str, value: Any) -> Any:
        """An explicit signature may cast an integer to another."""
        kinds = {one.args[[*helper.parameters].index(name)] for one in helper.declared}
        return value if value and (isinstance(value, Grid) or kinds <= {types.intp}) else unknown()


def read(kernel: Function, found: Findings) -> Reading:
    """Raises `NoEdit` if the kernel cannot be followed at all."""
    entry = Integers(kernel, kernel, found.is_integer, {})
    arguments = {name: entry.given(name) for name in kernel.parameters}
    return Reading(kernel, found, arguments | {name: Grid(name, flat) for name, flat in found.roots.items()})


def flat_grids(value: Any) -> list[Grid]:
    if isinstance(value, tuple):
        return [grid for one in value for grid in flat_grids(one)]
    return [value] if isinstance(value, Grid) and value.is_flat else []


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else ()
