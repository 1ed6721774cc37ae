"""Following changed arrays through the statements of one function, and into its helpers."""

import ast
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from layoutevo.handover.allocations import edited_allocation, is_allocation
from layoutevo.handover.expressions import Expressions, item_of
from layoutevo.handover.functions import Function
from layoutevo.handover.storage import as_tuple
from layoutevo.handover.subscripts import as_scalar
from layoutevo.handover.support import Support
from layoutevo.handover.values import Array, Holder, Plain, Stored, Subscript, Value, identifier, merged


@dataclass(frozen=True)
class Callee:
    """A helper for some arguments: the name of its edited copy if it needs one, and what it returns."""

    name: str = ""
    returned: Plain | None = None
    is_being_followed: bool = False


Follow = Callable[[Function, ast.Call, Any, dict[str, Value], frozenset[str]], Callee]
"""Takes the caller, the call, the helper, its changed parameters, and those that are known to be arrays."""


class Statements(Expressions):
    """One pass over a function. `sites` has the changed arrays that it allocates, by their variables."""

    def __init__(
        self,
        function: Function,
        support: Support,
        variables: dict[str, Value],
        arrays: frozenset[str],
        sites: Mapping[str, Array],
        follow: Follow,
    ) -> None:
        super().__init__(function, support, variables, arrays)
        self._sites, self._follow = sites, follow
        names = (one for one in ast.walk(function.node) if isinstance(one, ast.Name))
        self._stores = Counter(
            [*(one.id for one in names if isinstance(one.ctx, ast.Store)), *function.parameters]
        )
        self.allocated: set[Array] = set()
        self.returns: list[tuple[ast.Return, Value]] = []

    def statement(self, node: Any) -> None:
        self.operands = set()
        match node:
            case (
                ast.Assign(targets=[target], value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                self._assign(target, value)
                if isinstance(node, ast.AnnAssign) and isinstance(self.value_named(target), Stored):
                    # Its annotation no longer fits, and several variables cannot share one.
                    self.draft.replace(node, f"{self.text(target)} = {self._enclosed(value)}")
            case ast.AugAssign():
                self._update(node)
            case ast.For(target=target, iter=iterated):
                self._iterate(target, iterated)
            case ast.Return(value=ast.expr() as value):
                self.returns.append((node, self._returned(value)))
            case ast.Expr(value=value):
                self.as_plain(value, self.value(value))
            case ast.FunctionDef():
                return self.untracked(node, node)
            case _:
                for child in ast.iter_child_nodes(node):
                    if not isinstance(child, ast.stmt | ast.ExceptHandler):
                        self.untracked(child, node)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler):
                self.statement(child)
        return None

    def _enclosed(self, node: ast.expr) -> str:
        return f"({self.text(node)})" if "\n" in self.text(node) else self.text(node)

    def _assign(self, target: ast.expr, source: ast.expr) -> None:
        match target, source:
            case ast.Tuple(elts=targets), ast.Tuple(elts=sources) if len(targets) == len(sources):
                for pair in zip(targets, sources):
                    self._assign(*pair)
                if self.operands and not all(isinstance(one, ast.Name) for one in targets):
                    raise self.refusal(target, "assigns several slices at once")
            case _, ast.IfExp(test=test, body=body, orelse=orelse) if self._are_plain_variables(target):
                self.untracked(test, source)
                self._assign(target, body)
                self._assign(target, orelse)
            case ast.Name(id=name), ast.Call() if name in self._sites and is_allocation(
                self.function, source
            ):
                self._allocate(target, source, self._sites[name])
            case ast.Name(id=name), ast.Call(func=callee, args=[ast.Name(id=same)], keywords=[]) if (
                name == same
                and self.function.value_of(callee) is np.asarray
                and _is_one_storage(self.variables.get(name))
            ):
                pass
            case ast.Name(id=name), _:
                if self._stores[name] == 1 and is_allocation(self.function, source):
                    self.arrays.add(name)
                self._name(target, source, self.value(source))
            case ast.Tuple(elts=targets), _:
                value = self.value(source)
                whole = value if isinstance(value, Holder) else self.kept(source, value)
                for position, one in enumerate(targets):
                    self._bind(one, _item(whole, position))
            case _:
                self._store(target, source, self.operand(source))

    def _are_plain_variables(self, target: ast.expr) -> bool:
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        return all(isinstance(one, ast.Name) and one.id not in self._sites for one in targets)

    def _allocate(self, target: ast.Name, call: ast.Call, array: Array) -> None:
        self.allocated.add(array)
        array.written.add("")
        self.draft.replace(call, edited_allocation(self, target.id, call, array))
        if array.is_edited:
            self.draft.replace(target, ", ".join(self.code.variables(array, target.id)))
        plain = Plain(array.storage.rank, frozenset([(array, "")]))
        self._bind(target, Stored.whole(array, target.id) if array.is_edited else plain)

    def _name(self, target: ast.Name, source: ast.expr, value: Value) -> None:
        if not isinstance(value, Stored):
            return self._bind(target, self.kept(source, value) if isinstance(value, Plain) else value)
        if value.is_whole:
            variables = self.code.variables(value.array, value.base)
            is_a_branch = isinstance(self.function.source.parents[source], ast.IfExp) and len(variables) > 1
            self.draft.replace(source, as_tuple(variables) if is_a_branch else ", ".join(variables))
            self.draft.replace(target, ", ".join(self.code.variables(value.array, target.id)))
            return self._bind(target, replace(value, base=target.id))
        if not _needs_a_position(value):
            return self._bind(target, self.kept(source, value))
        self.draft.replace(source, _position(value))
        return self._bind_position(target, value)

    def _bind_position(self, target: ast.Name, value: Stored) -> None:
        """The variable of a row or a record holds where that lies, so its array must stay the same."""
        is_set_once = value.base in self.function.parameters or any(
            value.base in [getattr(one, "id", "") for one in getattr(statement, "targets", ())]
            for statement in self.function.node.body
        )
        if self._stores[value.base] > 1 or (self._stores[value.base] and not is_set_once):
            raise self.refusal(target, f"keeps a part of {value.base}, which is replaced")
        if self._stores[target.id] > 1:
            value = replace(value, index=tuple(Subscript(one.code, bounds=one.bounds) for one in value.index))
        self._bind(target, value.held_in(target.id))

    def _bind(self, target: ast.expr, value: Value) -> None:
        """A variable stands for one kind of value throughout its function."""
        if not isinstance(target, ast.Name):
            for one in getattr(target, "elts", ()):
                self._bind(one, _item(value, None))
            if not isinstance(target, ast.Tuple | ast.List) and (self.value(target) or value):
                raise self.refusal(target, "keeps a changed array where it cannot be followed")
            return
        old = self.variables.get(target.id)
        if old is None and isinstance(value, Stored) and target.id in self.function.parameters:
            raise self.refusal(target, "holds an edited array at one time, and another value at another")
        if isinstance(old, Plain) and not isinstance(value, Stored | Holder):
            self.variables[target.id] = merged(old, value or Plain(0))
        elif old is None or old == value:
            self.variables[target.id] = value
        elif isinstance(old, Stored) and isinstance(value, Stored) and _are_alike(old, value):
            old.array.tie(value.array)
        else:
            raise self.refusal(target, "holds an edited array at one time, and another value at another")

    def _store(self, target: ast.expr, source: ast.expr, value: Plain | None, operator: str = "") -> None:
        """Into an element or a slice. With an `operator`, the target may be a whole array too."""
        reads, self.operands = self.operands, set()
        place = self.value(target)
        self.operands = reads
        if place is None:
            takes_numbers = value and value.rank == 1 and isinstance(getattr(target, "slice", 0), ast.Slice)
            if value and not takes_numbers and not self._is_in_an_array(target):
                raise self.refusal(target, "keeps a changed array where it cannot be followed")
            return
        if isinstance(place, Holder) or (isinstance(place, Stored) and place.is_records):
            raise self.refusal(target, "needs its records or its container whole")
        views = place.views if isinstance(place, Plain) else frozenset([(place.array, place.field)])
        Plain(0, views).note_written()
        is_fused = self.function.is_parallel
        if views & (reads if is_fused else value.views if value else set()) and not _are_in_step(
            target, source
        ):
            raise self.refusal(target, "may overlap what is assigned to it")
        if isinstance(place, Stored):
            self._store_into_storage(target, source, place, operator)

    def _store_into_storage(self, target: ast.expr, source: ast.expr, place: Stored, operator: str) -> None:
        statement = self.function.source.parents[target]
        if place.array.storage.is_strided:
            self.as_plain(target, place)
            view = self.text(target)
            self.draft.replace(target, view if view.endswith("]") else f"{view}[:]")
        elif isinstance(statement, ast.stmt):
            is_bare = isinstance(source, ast.Tuple) and not self.text(source).endswith(")")
            stored = f"({self.text(source)})" if is_bare else self.text(source)
            self.draft.replace(statement, self.code.part(place, stored, operator))
        else:
            raise self.refusal(target, "assigns several slices at once")

    def _is_in_an_array(self, target: ast.expr) -> bool:
        if not isinstance(target, ast.Subscript):
            return False
        has_slices = isinstance(target.slice, ast.Tuple) and any(
            isinstance(s, ast.Slice) for s in target.slice.elts
        )
        is_known = getattr(target.value, "id", "") in self.arrays
        return has_slices or is_known or isinstance(self.value_named(target.value), Plain | Stored)

    def _update(self, node: ast.AugAssign) -> None:
        value = self.operand(node.value)
        if not isinstance(node.target, ast.Name) or self.variables.get(node.target.id):
            operator = ast.unparse(ast.BinOp(ast.Name("a"), node.op, ast.Name("b"))).split()[1]
            self._store(node.target, node.value, value, operator)
        elif value and value.rank > 1 and node.target.id not in self.arrays:
            self._bind(node.target, Plain(value.rank))

    def _iterate(self, target: ast.expr, iterated: ast.expr) -> None:
        match target, iterated:
            case ast.Tuple(elts=targets), ast.Call(func=function, args=arguments, keywords=[]):
                name = self.function.standard_name(function)
                if name == "enumerate" and len(arguments) == 1 and len(targets) == 2:
                    self._bind(targets[0], None)
                    return self._iterate(targets[1], arguments[0])
                if name == "zip" and len(arguments) == len(targets):
                    return [*map(self._iterate, targets, arguments)][-1]
        value = self.value(iterated)
        if isinstance(value, Stored) and not value.fixed and isinstance(target, ast.Name):
            row = replace(value, index=(Subscript(target.id, True), *value.index[1:]))
            if _needs_a_position(row) and not value.is_cut and (row.free_axes or row.is_records):
                self.draft.replace(iterated, f"range({self.code.extent(value, 0)})")
                return self._bind_position(target, row)
        return self._bind(
            target, _item(value if isinstance(value, Holder) else self.kept(iterated, value), None)
        )

    def _returned(self, node: ast.expr) -> Value:
        """An array that this function allocates goes back into its old order."""
        if isinstance(node, ast.Tuple):
            if any(map(self._returned, node.elts)):
                raise self.refusal(node, "returns an array whose order would show")
            return None
        value, name = self.value(node), getattr(node, "id", "")
        if name not in self._sites or value is None or self._stores[name] > 1:
            return value
        array = self._sites[name]
        is_fortran = array.buffer.order != tuple(range(array.storage.rank))
        code = name
        if isinstance(value, Stored):
            plain = f"{self.support.np}.empty({self.code.shape(value)}, {name}.dtype)"
            code = f"{self.support.unpack(array, in_kernel=True)}({name}, {plain})"
        if is_fortran or not isinstance(value, Stored):
            code = f"{self.support.np}.{'asfortranarray' if is_fortran else 'ascontiguousarray'}({code})"
        self.draft.replace(node, code)
        return None

    def returned(self) -> Plain | None:
        """What a helper gives its caller."""
        values = [
            plain for node, value in self.returns if node.value and (plain := self.kept(node.value, value))
        ]
        return reduce(merged, values) if values else None

    def helper_call(self, call: ast.Call, helper: Any) -> Value:
        names = helper.py_func.__code__.co_varnames[: helper.py_func.__code__.co_argcount]
        given = [*zip(names, call.args), *((one.arg or "", one.value) for one in call.keywords)]
        if any(isinstance(one, ast.Starred) for one in call.args) or len(call.args) > len(names):
            given = [("", one) for one in (*call.args, *(one.value for one in call.keywords))]
        changed: dict[str, Value] = {}
        for name, node in given:
            if (value := self._argument(name, node, is_positional=node in call.args)) and not name:
                raise self.refusal(call, "passes a changed array among starred arguments")
            changed |= {name: value} if value else {}
        arrays = frozenset(name for name, node in given if getattr(node, "id", "") in self.arrays)
        callee = self._follow(self.function, call, helper, changed, arrays)
        if callee.name:
            self.draft.replace(call.func, callee.name)
        return callee.returned

    def _argument(self, parameter: str, node: ast.expr, is_positional: bool) -> Value:
        """The value as the helper sees it. A part's storage has no name there yet."""
        value = self.value(node)
        if not isinstance(value, Stored):
            return self.kept(node, value) if isinstance(value, Plain) else value
        is_whole = value.is_whole
        if not is_positional or not (is_whole or _needs_a_position(value)):
            return self.kept(node, value)
        variables = self.code.variables(value.array, value.base)
        self.draft.replace_argument(node, ", ".join(variables + [_position(value)] * (not is_whole)))
        return replace(value, base=parameter) if is_whole else replace(value.held_in(parameter), base="")

    def with_parameters(self, changed: Mapping[str, Value]) -> None:
        """Start from these parameters, and give an edited array's parameter the variables that it needs."""
        arguments = self.function.node.args
        positional = [*arguments.posonlyargs, *arguments.args]
        required = positional[: len(positional) - len(arguments.defaults)]
        for name, value in changed.items():
            if isinstance(value, Stored):
                if (node := self.function.parameters[name]) not in required:
                    raise self.refusal(node, "is an optional or a keyword-only parameter")
                value = replace(
                    value, base=value.base or self.code.variable(identifier(value.array.name), name)
                )
                variables = self.code.variables(value.array, value.base)
                kinds = [self.text(node.annotation)] * len(value.array.fields) if node.annotation else []
                kinds += ["tuple[int, ...]"] * bool(kinds and value.array.needs_shape)
                variables = [
                    *(f"{one}: {kind}" for one, kind in zip(variables, kinds)),
                    *variables[len(kinds) :],
                ]
                has_a_line = self.function.source.text[
                    slice(*self.draft.line_range(node.lineno, node.lineno))
                ].strip(" \t,") == self.text(node)
                comma = f",\n{self.draft.indentation_of(node)}" if has_a_line else ", "
                self.draft.replace(node, comma.join([*variables, *[name] * bool(value.fixed)]))
            self.variables.setdefault(name, value)


def _needs_a_position(value: Stored) -> bool:
    """Whether it is a row or a record for which there is no view."""
    has_no_view = value.is_records or not value.array.storage.is_strided
    return has_no_view and bool(value.fixed) and not value.is_cut


def _position(value: Stored) -> str:
    return replace(value, index=tuple(replace(s, code=as_scalar(s)) for s in value.fixed)).fixed_code


def _item(value: Value, position: int | None) -> Value:
    if isinstance(value, Holder):
        return item_of(value, position)
    return Plain(value.rank - 1, value.views) if isinstance(value, Plain) and value.rank > 1 else None


def _are_alike(first: Stored, second: Stored) -> bool:
    ours, theirs = (
        (one.array.storage, one.array.buffer.fields, one.base, one.index, one.field)
        for one in (first, second)
    )
    return ours == theirs


def _are_in_step(target: ast.expr, source: ast.expr) -> bool:
    """Two parts of one array with the same slices, such as `A[0, 1:]` and `A[1, 1:]`, are equal or apart."""

    def outline(node: ast.expr) -> list[str]:
        if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
            return []
        parts = getattr(node.slice, "elts", [node.slice])
        return [
            node.value.id,
            *(ast.unparse(one) * isinstance(one, ast.Slice) for one in parts if ast.unparse(one)),
        ]

    has_ellipsis = "..." in ast.unparse(target) + ast.unparse(source)
    return bool(outline(target)) and outline(target) == outline(source) and not has_ellipsis


def _is_one_storage(value: Value) -> bool:
    return isinstance(value, Stored) and value.is_whole and not value.is_records
