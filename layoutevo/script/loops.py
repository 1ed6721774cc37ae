"""Working on a converted copy for the length of a loop or a call, where other code needs the array as it was.

    water_packed = np.asfortranarray(water)
    for day in range(days):
        trickle(water_packed)
    water[...] = water_packed

This module decides whether that keeps the program's meaning, and what each statement in the loop then needs.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.script.births import refuse_hazards
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.facts import ANY_KEY, RESULT, Facts
from layoutevo.script.flow.files import evaluated_in, is_generator, parameters_of
from layoutevo.script.flow.indexing import common, shape_of_rank
from layoutevo.script.flow.reach import Memory, Reach
from layoutevo.script.flow.values import (
    NUMBER,
    UNKNOWN,
    Array,
    Elements,
    Function,
    Library,
    Values,
    arrays_among,
    is_scalar,
)
from layoutevo.script.locations import Use

_LOOPS = (ast.For, ast.While)
_ARITHMETIC = (ast.AugAssign, ast.BinOp, ast.Compare, ast.FormattedValue)
NUMPY = "\0"
"""Stands for the file's name for NumPy in a condition."""


@dataclass(frozen=True)
class Variable:
    """A `node` such as `u` or `self.u`, which holds the buffer of a `use` when it is passed to a `call`."""

    node: ast.expr
    use: Use
    call: ast.Call


@dataclass
class Region:
    """A `statement`, in which each of the `variables` has a converted copy. They go by their text.

    Some of them are `passed` to kernels, and the others trade arrays with those.
    The `renamed` expressions use the copies, which take part in the `swaps` too. Before a statement that
    `needs_plain` arrays, the copies are written back. If its value there is true, it may change the arrays.
    The copies are made only if the `conditions` hold. Otherwise each is its array itself.
    """

    statement: ast.stmt
    passed: list[Variable]
    variables: dict[str, Variable]
    renamed: list[ast.expr] = field(default_factory=list)
    swaps: list[ast.Assign] = field(default_factory=list)
    needs_plain: dict[ast.stmt, bool] = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    written: set[str] = field(default_factory=set)

    def with_their_partners(self, texts: set[str]) -> set[str]:
        """With all the variables that they trade arrays with."""
        for swap in self.swaps * len(self.swaps):
            partners = {*map(ast.unparse, swapped(swap))}
            texts = texts | partners if texts & partners else texts
        return texts


def regions_for(reach: Reach, uses: Sequence[Use], are_views: bool) -> list[Region]:
    """The outermost that serves each use. Copies that `are_views` can stand in for their arrays anywhere."""
    options: dict[ast.stmt, list[Variable]] = {}
    choices = {id(use): [*_options(reach, use, use.argument.node, use.call, are_views)] for use in uses}
    for statement, variable in (pair for pairs in choices.values() for pair in pairs):
        options.setdefault(statement, []).append(variable)
    regions: list[Region] = []
    for use in uses:
        statements = [statement for statement, _ in choices[id(use)]]
        if any(region.statement in statements for region in regions):
            continue
        error = NoEdit(f"{use.buffer} is not passed as a plain variable", reach.facts.files.line_of(use.call))
        for statement in statements:
            try:
                found = _Planner(reach, statement, options[statement], are_views).region()
            except NoEdit as refusal:
                error = refusal
                continue
            inner = [one for one in regions if statement in reach.facts.files.ancestors(one.statement)]
            regions = [one for one in regions if one not in inner] + [found]
            break
        else:
            raise error
    return regions


def _options(
    reach: Reach, use: Use, node: Any, call: ast.Call, are_views: bool, depth: int = 0
) -> Iterator[tuple[ast.stmt, Variable]]:
    """The loops around a call and around its sole caller, outermost first, and then its own statement."""
    files = reach.facts.files
    while are_views and isinstance(node, ast.Subscript) and _is_slice(node.slice):
        node = node.value
    if use.place.path or not _is_variable(reach.facts, node):
        return
    function = files.function_of(call)
    if (
        are_views
        and isinstance(function, Function)
        and isinstance(node, ast.Name)
        and depth < len(reach.facts.calls)
    ):
        callers = reach.callers_of(function)
        if (
            len(callers) == 1
            and isinstance(callers[0], ast.Call)
            and node.id in [one.arg for one in parameters_of(function)]
        ):
            passed = reach.facts.bindings[callers[0], function][node.id].node
            yield from (
                one
                for one in _options(reach, use, passed, callers[0], True, depth + 1)
                if isinstance(one[0], _LOOPS)
            )
    variable, ancestors = Variable(node, use, call), [*files.ancestors(call)]
    loops = [one for one in ancestors[: ancestors.index(function)] if isinstance(one, _LOOPS)]
    yield from ((loop, variable) for loop in reversed(loops))
    if isinstance(ancestors[0], ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return):
        yield ancestors[0], variable


def _is_slice(index: ast.expr) -> bool:
    return all(isinstance(one, ast.Slice) for one in getattr(index, "elts", [index]))


def _is_variable(facts: Facts, node: Any) -> bool:
    """Such as `u`, `self.u` or `state["u"]`, but not the field of a record."""
    if isinstance(node, ast.Attribute) or (
        isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    ):
        is_plain = not facts.calls.get(node) and not arrays_among(facts.values[node.value])
        return is_plain and _is_variable(facts, node.value)
    return isinstance(node, ast.Name)


def swapped(statement: Any) -> list[ast.expr]:
    """The variables of a statement such as `u, v = v, u`."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            old, new = (sorted(map(ast.unparse, side)) for side in (values, targets))
            return values if old == new and len({*old}) == len(old) else []
    return []


def _parts(statement: Any) -> Iterator[Any]:
    """The simple statements within one, and the expressions in the headers of the others."""
    has_parts = hasattr(statement, "body") or isinstance(statement, ast.Match | ast.withitem)
    if not has_parts or isinstance(statement, Function | ast.ClassDef):
        yield statement
        return
    for child in ast.iter_child_nodes(statement):
        yield from [child] if isinstance(child, ast.expr) else _parts(child)


class _Planner:
    def __init__(self, reach: Reach, statement: ast.stmt, passed: list[Variable], are_views: bool) -> None:
        self._reach, self._facts, self._files, self._are_views = (
            reach,
            reach.facts,
            reach.facts.files,
            are_views,
        )
        self._passed, self._calls = passed, {one.call for one in passed}
        self._region = Region(statement, passed, {ast.unparse(one.node): one for one in passed})
        self._parts = [*_parts(statement)]
        self._numbers: dict[ast.expr, Any] = {}
        self._add_swaps()
        self._variables = self._region.variables
        self._memory = set().union(*map(self._memory_of, self._variables.values()))

    def _memory_of(self, variable: Variable) -> Memory:
        return self._reach.memory_of(self._facts.values[variable.node])

    def _refusal(self, node: Any, reason: str) -> NoEdit:
        return NoEdit(reason, self._files.line_of(node))

    def _add_swaps(self) -> None:
        region = self._region
        for part in self._parts * len(self._parts):
            nodes = swapped(part)
            model = next(filter(None, (region.variables.get(ast.unparse(one)) for one in nodes)), None)
            if model and part not in region.swaps and all(_is_variable(self._facts, one) for one in nodes):
                region.swaps.append(part)
                for node in nodes:
                    region.variables.setdefault(ast.unparse(node), Variable(node, model.use, model.call))

    def region(self) -> Region:
        """Raises `NoEdit`."""
        region, statement = self._region, self._region.statement
        if not self._files.home_of(statement).has_its_own_lines(statement) or isinstance(
            self._files.scope_of(statement), ast.ClassDef
        ):
            raise self._refusal(statement, "the call has no line of its own")
        if pauses := [
            one for one in evaluated_in(statement) if isinstance(one, ast.Yield | ast.YieldFrom | ast.Await)
        ]:
            raise self._refusal(pauses[0], "other code runs in the middle of the loop")
        if self._reach.is_used_meanwhile(self._memory):
            names = " or ".join(self._variables)
            raise self._refusal(statement, f"another thread or process may use {names} meanwhile")
        self._assume_numbers()
        for variable in self._variables.values():
            self._check_is_fixed(variable.node)
        bystanders = self._add_conditions()
        for part in self._parts:
            if part not in region.swaps and not self._is_count(part):
                self._place(part, bystanders)
        region.written = region.with_their_partners(region.written)
        self._require_own_elements()
        hides_type = "type" in self._files.bound_in(
            self._files.variable(self._files.scope_of(statement), "type")[0]
        )
        if region.conditions and (hides_type or not self._are_views):
            raise self._refusal(
                statement, f"it is not certain that `{region.conditions[0].replace(NUMPY, 'np')}`"
            )
        return region

    def _require_own_elements(self) -> None:
        """What is written back must take it. A library's array may be read-only, or repeat its elements."""
        may_be_locked = any({"writeable", "setflags"} & {*one.words} for one in self._files.sources.values())
        for text, variable in self._variables.items():
            is_unknown = UNKNOWN in self._facts.values[variable.node]
            if text in self._region.written or not self._are_views:
                self._region.conditions += [f"{text}.flags.forc"] * is_unknown
                self._region.conditions += [f"{text}.flags.writeable"] * (is_unknown or may_be_locked)

    def _assume_numbers(self) -> None:
        """A counter from a file could be one of the arrays, unless the patch tests that it is a number."""
        statement, nodes = self._region.statement, [*evaluated_in(self._region.statement)]
        variables = {ast.unparse(one): one for one in nodes if self._may_be_a_number(one)}.values()
        numbers = {one: NUMBER for variable in variables for one in self._occurrences(nodes, variable)}
        if not numbers:
            return
        after = analyse(self._files, replaced=numbers)
        changes = [one for variable in variables for one in self._reach.rebinding(statement, variable)]
        # Each of `numbers` that is assigned is the target of a statement such as `time += dt`.
        if all(
            one in numbers and all(map(is_scalar, after.values[self._files.parents[one].value]))
            for one in changes
        ):
            self._reach, self._facts, self._numbers = Reach(after), after, numbers
            self._region.conditions += [
                f"{NUMPY}.isscalar({self._reach.safely_read(one)})" for one in variables
            ]

    def _may_be_a_number(self, node: Any) -> bool:
        """An unknown variable in arithmetic, which might be an alias and which no kernel got as an array."""
        if not (
            self._are_views
            and isinstance(self._files.parents[node], _ARITHMETIC)
            and _is_variable(self._facts, node)
        ):
            return False
        uses = [one.use for one in self._passed]
        arrays = [
            given.node for use in uses for name, given in use.arguments.items() if name in use.step.arrays
        ]
        if ast.unparse(node) in {*self._variables, *map(ast.unparse, filter(None, arrays))}:
            return False
        may_alias = (
            self._reach.memory_of(self._facts.values[node])
            == {UNKNOWN}
            <= self._reach.aliases_of(self._memory)
        )
        return may_alias and self._reach.is_bound_before(node, self._region.statement)

    def _check_is_fixed(self, node: ast.expr) -> None:
        statement, swapping = self._region.statement, {n for one in self._region.swaps for n in ast.walk(one)}
        if others := [one for one in self._reach.rebinding(statement, node) if one not in swapping]:
            raise self._refusal(others[0], f"{ast.unparse(node)} may become another array in the loop")
        if isinstance(statement, _LOOPS) and not self._reach.is_bound_before(node, statement):
            raise self._refusal(statement, f"{ast.unparse(node)} may have no value before the loop")

    def _is_count(self, part: Any) -> bool:
        """The loop's own `range`, which is evaluated before anything has changed."""
        if part is not getattr(self._region.statement, "iter", None) or not isinstance(part, ast.Call):
            return False
        calls = [one for one in ast.walk(part) if isinstance(one, ast.Call) or self._facts.calls.get(one)]
        return calls == [part] and self._facts.values[part.func] == {Library("builtins.range")}

    def _add_conditions(self) -> set[ast.expr]:
        """What the source leaves open is tested in the patch. Gives the other arguments that are tested."""
        conditions, arrays, bystanders = self._region.conditions, dict(self._variables), set()
        for variable in self._variables.values():
            if not all(map(self._is_plain_array, self._facts.values[variable.node])):
                conditions.append(f"type({self._reach.safely_read(variable.node)}) is {NUMPY}.ndarray")
        for use in (one.use for one in self._passed if one.call is one.use.call):
            for parameter, (node, values) in use.arguments.items():
                if node not in bystanders and self._is_bystander(node, values):
                    self._check_is_fixed(node)
                    bystanders.add(node)
                    if parameter in use.step.arrays:
                        arrays[ast.unparse(node)] = Variable(node, use, use.call)
                        conditions += [f"type({self._reach.safely_read(node)}) is {NUMPY}.ndarray"] * (
                            UNKNOWN in values
                        )
                    else:
                        conditions.append(f"{NUMPY}.isscalar({self._reach.safely_read(node)})")
        for (first, one), (second, other) in combinations(arrays.items(), 2):
            if first in self._variables and not self._are_apart(one, other):
                conditions.append(f"not {NUMPY}.may_share_memory({first}, {second})")
        return bystanders

    def _is_plain_array(self, value: Any) -> bool:
        """Only the functions that pack for an edited kernel also take arrays on a GPU."""
        return (
            isinstance(value, Array)
            and value.is_certain
            and (value.library == "numpy" or not self._are_views)
        )

    def _is_bystander(self, node: Any, values: Values) -> bool:
        """An argument that is not converted, and may itself be one of the converted arrays."""
        if not _is_variable(self._facts, node) or ast.unparse(node) in self._variables:
            return False
        holders = {one for one in values if not isinstance(one, Array) and one is not UNKNOWN}
        may_alias = self._reach.memory_of(values) & self._reach.aliases_of(self._memory)
        return bool(may_alias) and not self._reach.memory_of(holders)

    def _are_apart(self, one: Variable, other: Variable) -> bool:
        """Variables that only ever get new arrays, or trade them, never hold the same."""
        facts = self._facts
        if not self._reach.aliases_of(self._memory_of(one)) & self._memory_of(other):
            return True
        first, second = (facts.loads[variable.node] for variable in (one, other))
        both = first | second | {(owner, ANY_KEY) for owner, _ in first | second}
        targets = [node for node, slots in facts.stores.items() if slots & both]
        is_unknown = UNKNOWN in self._memory_of(one) | self._memory_of(other)
        return not first & second and not is_unknown and all(map(self._is_new_or_swapped, targets))

    def _is_new_or_swapped(self, target: Any) -> bool:
        if not isinstance(target, ast.expr):
            return False
        statement = self._files.home_of(target).statement_of(target)
        if getattr(statement, "targets", None) != [target]:
            return statement in self._region.swaps
        return all(getattr(one, "is_temporary", False) for one in self._facts.values[statement.value])

    def _place(self, part: Any, bystanders: set[ast.expr]) -> None:
        """A part uses the copies if it can, and otherwise the arrays, brought up to date."""
        region, nodes = self._region, [*evaluated_in(part)]
        if not self._reach.touches(part, self._memory):
            return
        is_hot = not self._calls.isdisjoint(nodes)
        try:
            mentions = (
                self._mentions(nodes)
                if self._are_views
                else [one.node for one in self._passed if one.node in nodes]
            )
            after, ranks = self._with_copies(mentions) if mentions and self._are_views else (self._facts, {})
            if not mentions or Reach(after).touches(part, self._memory, {*mentions, *bystanders}):
                raise self._refusal(part, f"{' or '.join(self._variables)} may be reached under another name")
            region.written |= {
                one for written in after.writes.values() for one in written if isinstance(one, str)
            }
            region.conditions += [f"{text}.ndim == {rank}" for text, rank in ranks.items()]
            region.renamed += mentions
        except NoEdit:
            if (
                is_hot
                or not isinstance(part, ast.stmt)
                or not self._files.home_of(part).has_its_own_lines(part)
            ):
                raise
            region.needs_plain[part] = self._reach.may_write(part, self._memory)

    def _mentions(self, nodes: list[Any]) -> list[ast.expr]:
        return [
            one for variable in self._variables.values() for one in self._occurrences(nodes, variable.node)
        ]

    def _occurrences(self, nodes: list[Any], variable: ast.expr) -> list[ast.expr]:
        """A generator expression may run after the loop, and a comprehension has names of its own."""
        slots, text = self._facts.loads[variable], ast.unparse(variable)
        found = [one for one in nodes if self._facts.loads.get(one) == slots and ast.unparse(one) == text]
        return [
            one
            for one in found
            if not any(isinstance(up, ast.GeneratorExp) for up in self._files.ancestors(one))
        ]

    def _with_copies(self, mentions: list[ast.expr]) -> tuple[Facts, dict[str, int]]:
        """The facts with copies in these places, and the numbers of axes that the patch must test."""
        try:
            return self._tried(mentions, {}), {}
        except NoEdit:
            ranks = {
                text: len(one.use.step.buffers[one.use.buffer].shape) for text, one in self._variables.items()
            }
            ranks = {text: rank for text, rank in ranks.items() if self._rank_of(text) != rank}
            if not ranks:
                raise
            return self._tried(mentions, ranks), ranks

    def _rank_of(self, text: str) -> int | None:
        return common({getattr(one, "rank", None) for one in self._facts.values[self._variables[text].node]})  # type: ignore[no-any-return]

    def _tried(self, mentions: list[ast.expr], ranks: Mapping[str, int]) -> Facts:
        """Raises `NoEdit` unless the copies are used blindly, and no view of one outlives its statement.

        The memory of a copy goes by the text of its variable.
        """
        copies = {}
        for node in mentions:
            variable = self._variables[text := ast.unparse(node)]
            elements = (
                Elements.ANY if variable.use.step.buffers[variable.use.buffer].fields else Elements.NUMBERS
            )
            copies[node] = Array(
                text, shape_of_rank(ranks.get(text, self._rank_of(text))), elements, is_reordered=True
            )
        after = analyse(self._files, replaced=copies | self._numbers)
        refuse_hazards(after)
        own = self._files.function_of(self._region.statement)
        for owner, slots in [*after.slots.items()]:
            is_passing = isinstance(owner, Function) and owner is not own and not is_generator(owner)
            is_passing = is_passing and not any(
                isinstance(one, Function | ast.GeneratorExp) for one in [*ast.walk(owner)][1:]
            )
            for key, values in slots.items():
                if not is_passing and any(
                    isinstance(one.memory, str) for one in arrays_among(after.within(values))
                ):
                    how = "returned" if key == RESULT else "kept"
                    raise self._refusal(mentions[0], f"{ast.unparse(mentions[0])} or a view of it is {how}")
        return after
