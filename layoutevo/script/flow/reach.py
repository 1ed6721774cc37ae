"""Questions about a stretch of code: what it runs, which memory it can touch, and what is bound before it."""

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import takewhile
from typing import Any

from layoutevo.program import known
from layoutevo.script.flow.facts import ANY_KEY, Facts
from layoutevo.script.flow.files import body_of, evaluated_in, names_bound_by, parameters_of
from layoutevo.script.flow.operations import DATACLASS, DEFAULTS, annotated_names
from layoutevo.script.flow.values import (
    UNKNOWN,
    UNPICKLED,
    Class,
    Container,
    Function,
    Kind,
    Library,
    Method,
    Module,
    Values,
    arrays_among,
    is_of,
)

Memory = set[Any]
"""Arrays by the expressions that allocate them, and `UNKNOWN` for those of code that is not followed."""


class Reach:
    def __init__(self, facts: Facts) -> None:
        self.facts, self._files = facts, facts.files
        self._escaped = {one.memory for one in arrays_among(facts.escaped)}
        self._nodes_of = cache(lambda function: [n for one in body_of(function) for n in evaluated_in(one)])

    def functions_run_by(self, nodes: Iterable[Any]) -> set[Function]:
        facts, found, waiting = self.facts, set[Function](), [*nodes]
        while waiting:
            node = waiting.pop()
            called = facts.calls.get(node, set()) | (facts.callbacks if node in facts.unknown_code else set())
            for function in called - found:
                found.add(function)
                waiting += self._nodes_of(function)
        return found

    def nodes_run_by(self, code: Any) -> list[Any]:
        own = [*evaluated_in(code)]
        return own + [node for function in self.functions_run_by(own) for node in self._nodes_of(function)]

    def callers_of(self, function: Function) -> list[Any]:
        return [node for node, called in self.facts.calls.items() if function in called]

    def memory_of(self, values: Values) -> Memory:
        """All that can be got at through the values. A generator may run any code."""
        found, waiting = set[Any](), [values]
        while waiting:
            for value in self.facts.within(waiting.pop()) - found:
                found.add(value)
                owner = (
                    value.node if isinstance(value, Class) else value if isinstance(value, Module) else None
                )
                waiting += self.facts.slots[owner].values() if owner else []
                waiting += [{value.of_class}] if getattr(value, "of_class", None) else []
        kinds = {one.kind for one in found if isinstance(one, Container)}
        return {one.memory for one in arrays_among(found)} | found & {UNKNOWN} | kinds & {Kind.GENERATOR}

    def aliases_of(self, memory: Memory) -> Memory:
        """What is unknown may be any array that has escaped."""
        more = self._escaped if UNKNOWN in memory else set()
        return memory | more | {Kind.GENERATOR} | ({UNKNOWN} if memory & self._escaped else set())

    def touches(self, code: Any, memory: Memory, apart_from: Collection[Any] = ()) -> bool:
        """Whether it can read or write the memory, other than through the expressions `apart_from`."""
        own, aliases = [*evaluated_in(code)], self.aliases_of(memory)
        if UNKNOWN in aliases and any(map(self._is_unknown_python, self.nodes_run_by(code))):
            return True
        values = self._named_in(own, apart_from) | self._outer_values(self.functions_run_by(own))
        return bool(aliases & self.memory_of(values))

    def _is_unknown_python(self, node: Any) -> bool:
        """Compiled code has only its arguments and globals, unless it enters Python by a `with`."""
        is_entered = isinstance(self._files.parents.get(node), ast.withitem)
        return node in self.facts.unknown_code and (is_entered or not self.facts.is_compiled(node))

    def may_write(self, code: Any, memory: Memory) -> bool:
        nodes, aliases = self.nodes_run_by(code), self.aliases_of(memory)
        held = self.memory_of(self._named_in(nodes))
        if Kind.GENERATOR in held or (UNKNOWN in aliases and not self.facts.unknown_code.isdisjoint(nodes)):
            return True
        return any(self.facts.writes.get(node, set()) & aliases for node in nodes)

    def _outer_values(self, functions: Iterable[Function]) -> Values:
        """What functions have without being given it."""
        found: Values = set()
        for function in functions:
            names = [one for one in self._nodes_of(function) if isinstance(one, ast.Name)]
            found |= self._named_in(one for one in names if not self._is_local(one, function))
            for parameter in parameters_of(function):
                found |= self.facts.slots[function][DEFAULTS, parameter.arg]
        return found

    def _is_local(self, name: ast.Name, function: Function) -> bool:
        owner = self._files.variable(self._files.scope_of(name), name.id)[0]
        return function in (owner, *self._files.ancestors(owner))

    def _named_in(self, nodes: Iterable[Any], apart_from: Collection[Any] = ()) -> Values:
        """For `self.dt`, only the values of that attribute count, and not all that `self` holds."""
        found: Values = set()
        for node in nodes:
            if isinstance(node, ast.Name):
                while node not in apart_from and self._is_narrowed(node):
                    node = self._files.parents[node]
                found |= set() if node in apart_from else self.facts.values[node]
        return found

    def _is_narrowed(self, node: ast.expr) -> bool:
        parent = self._files.parents[node]
        if isinstance(parent, ast.Call) and self.facts.values[parent.func] == {Library("builtins.len")}:
            return True
        if getattr(parent, "value", None) is not node or self.facts.calls.get(parent):
            return False
        is_container = all(isinstance(one, Container) for one in self.facts.values[node])
        return isinstance(parent, ast.Attribute) or (isinstance(parent, ast.Subscript) and is_container)

    def is_used_meanwhile(self, memory: Memory) -> bool:
        """Whether another thread or process may use the memory while a loop runs.

        A file's map is told by its type when the program runs, unless unknown code has had it.
        """
        facts, aliases = self.facts, self.aliases_of(memory)
        if UNKNOWN in memory and facts.shared & aliases:
            return True
        by_callbacks = facts.callbacks | self.functions_run_by(
            n for one in facts.callbacks for n in self._nodes_of(one)
        )
        is_given_away = UNKNOWN in aliases or bool(
            (aliases - {Kind.GENERATOR}) & self.memory_of(self._outer_values(by_callbacks))
        )
        return is_given_away and not facts.packages <= known.SEQUENTIAL_PACKAGES

    def rebinding(self, code: Any, variable: ast.expr) -> list[Any]:
        """The nodes by which the code can make a variable, such as `self.u`, mean another object or shape."""
        facts = self.facts
        slots = {slot for node in ast.walk(variable) for slot in facts.loads.get(node, ())}
        owners = set().union(*(facts.values[one] for one in [*ast.walk(variable)][1:]))
        is_open = UNKNOWN in owners or not facts.escaped.isdisjoint(owners | {owner for owner, _ in slots})
        # A key that is not known may be the variable's, as may any position in a list.
        slots |= {(owner, ANY_KEY) for owner, _ in slots}
        aliases = self.aliases_of(self.memory_of(facts.values[variable]))
        return [
            node
            for node in self.nodes_run_by(code)
            if (is_open and self._is_unknown_python(node))
            or (node in [*ast.walk(variable)] and facts.calls.get(node))
            or not slots.isdisjoint(facts.stores.get(node, ()))
            or (_reshapes_in_place(node) and aliases & self.memory_of(facts.values[node.value]))
        ]

    def may_be_caught(self, node: Any, seen: tuple[Any, ...] = ()) -> bool:
        """Whether any code of the program may run after an exception there."""
        function = self._files.function_of(node)
        guards = (ast.Try, ast.TryStar, ast.With, ast.AsyncWith, ast.GeneratorExp)
        is_lazy = any(is_of(one, Kind.GENERATOR) for one in self.facts.values.get(node, ()))
        if (
            is_lazy
            or self.facts.callbacks
            or any(isinstance(one, guards) for one in self._files.ancestors(node))
        ):
            return True
        if isinstance(function, ast.Module):
            return self._files.home_of(node).path != self._files.script
        callers = [] if function in seen else self.callers_of(function)
        return any(self.may_be_caught(one, (*seen, function)) for one in callers)

    def is_bound_before(self, variable: ast.expr, statement: ast.stmt) -> bool:
        """Whether a variable has a value on every path to a statement."""
        if isinstance(variable, ast.Attribute):
            owners = self.facts.values[variable.value]
            return self.is_bound_before(variable.value, statement) and all(
                self._has(one, variable.attr, statement) for one in owners
            )
        if isinstance(variable, ast.Subscript):
            owners, key = self.facts.values[variable.value], ast.literal_eval(variable.slice)
            return self.is_bound_before(variable.value, statement) and all(
                self._has(one, key, statement) for one in owners
            )
        assert isinstance(variable, ast.Name)
        owner, name = self._files.variable(self._files.scope_of(variable), variable.id)
        return not self._is_deleted(name) and self._is_assigned(owner, name, statement, ())

    def safely_read(self, variable: ast.expr) -> str:
        """The code for a variable that `is_bound_before`. It gives None for a key that a file lacks."""
        if isinstance(variable, ast.Subscript):
            owners = [one for one in self.facts.values[variable.value] if isinstance(one, Container)]
            if any(one.kind is Kind.DICT and one.site[1] == UNPICKLED for one in owners):
                return f"{ast.unparse(variable.value)}.get({ast.unparse(variable.slice)})"
        return ast.unparse(variable)

    def _is_deleted(self, name: Any) -> bool:
        nodes = (node for node in self._files.parents if isinstance(getattr(node, "ctx", None), ast.Del))
        return any(
            name in (getattr(one, "id", None), getattr(one, "attr", None)) or isinstance(one, ast.Subscript)
            for one in nodes
        )

    def _is_assigned(self, owner: Any, name: str, node: Any, seen: tuple[Any, ...]) -> bool:
        """In an outer scope, it must be so before the function is defined, or before each of its calls."""
        if self._files.scope_of(node) is owner or self._files.function_of(node) is owner:
            is_parameter = isinstance(owner, Function) and name in [one.arg for one in parameters_of(owner)]
            return is_parameter or any(_assigns(block, name) for block in self._blocks_before(node, owner))
        function = self._files.function_of(node)
        if isinstance(function, ast.Module):
            return isinstance(owner, ast.Module) and _assigns(owner.body, name)
        if function in seen or self._is_assigned(owner, name, function, seen):
            return True
        return all(
            one and self._is_assigned(owner, name, one, (*seen, function))
            for one in self.callers_of(function)
        )

    def _blocks_before(self, node: Any, scope: Any) -> Iterator[list[Any]]:
        """Statements that have run whenever a node is reached. A loop's target counts as one."""
        while node is not scope:
            parent = self._files.parents[node]
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(parent, field, None), list) and node in block:
                    is_in_loop = isinstance(parent, ast.For) and field == "body"
                    yield block[: block.index(node)] + (
                        [ast.Assign([parent.target], parent.iter)] if is_in_loop else []
                    )
            node = parent

    def _has(self, owner: Any, key: Any, statement: ast.stmt) -> bool:
        """Whether an object has an attribute or an item from its start, or `safely_read` needs none."""
        if self._is_deleted(key):
            return False
        if isinstance(owner, Module):
            source = self._files.sources.get(owner.path)
            return bool(source and _assigns(source.tree.body, key))
        if not isinstance(owner, Container):
            return False
        if not owner.of_class:
            site, role = owner.site
            keys = [getattr(one, "value", None) for one in getattr(site, "keys", ())]
            keys += [one.arg for one in getattr(site, "keywords", ())]
            return (
                role == UNPICKLED
                or (key in keys and not self._may_lose_keys(owner))
                or (isinstance(key, int) and 0 <= key < (owner.length or 0))
            )
        made_by = owner.of_class.node
        is_dataclass = self.facts.slots[made_by][DATACLASS]
        if key in (annotated_names(made_by) if is_dataclass else owner.of_class.fields):
            return True
        starts = [
            one
            for one in getattr(made_by, "body", ())
            if getattr(one, "name", "") in ("__init__", "__post_init__")
        ]

        def always_precedes(step: ast.stmt) -> bool:
            returns = any(isinstance(one, ast.Return) for one in evaluated_in(step))
            return not returns and statement not in self.nodes_run_by(step)

        return any(
            _assigns([*takewhile(always_precedes, one.body)], f"{one.args.args[0].arg}.{key}")
            for one in starts
        )

    def _may_lose_keys(self, owner: Container) -> bool:
        removals = {Method(owner, "pop"), Method(owner, "clear")}
        return owner in self.facts.escaped or any(removals & one for one in self.facts.values.values())


def _assigns(block: list[Any], variable: str) -> bool:
    """Whether a block that runs to its end has assigned a variable."""
    for statement in block:
        match statement:
            case ast.Assign(targets=targets):
                found = any(_is_stored(one, variable) for target in targets for one in ast.walk(target))
            case ast.AnnAssign(target=target, value=ast.expr()):
                found = _is_stored(target, variable)
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                found = any(variable in names_bound_by(one) for one in aliases)
            case ast.If():
                found = _assigns(statement.body, variable) and _assigns(statement.orelse, variable)
            case ast.With(items=items):  # any other than a file might swallow an exception
                called = [ast.unparse(getattr(one.context_expr, "func", one)) for one in items]
                found = all(one.endswith(("open", ".load")) for one in called) and _assigns(
                    statement.body, variable
                )
            case ast.Try():
                found = all(_assigns(body_of(one), variable) for one in (statement, *statement.handlers))
            case _:
                found = isinstance(statement, ast.Raise) or variable in names_bound_by(statement)
        if found:
            return True
    return False


def _reshapes_in_place(node: Any) -> bool:
    match node:
        case (
            ast.Attribute(attr="resize") | ast.Attribute(attr="shape" | "dtype" | "strides", ctx=ast.Store())
        ):
            return True
    return False


def _is_stored(node: Any, variable: str) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == variable
