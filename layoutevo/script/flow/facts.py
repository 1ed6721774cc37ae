"""What the analysis has found so far. Its sets only grow, so the passes over the source come to an end."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from layoutevo.script.flow.files import Files
from layoutevo.script.flow.values import (
    NUMBER,
    TEXT,
    Argument,
    Array,
    Container,
    Function,
    Kind,
    Method,
    Values,
    arrays_among,
)

ANY_KEY, KEYS, RESULT = "<any key>", "<keys>", "<result>"
"""Slots for what a container has under keys that are not known, for a dict's keys, and for a return value."""


@dataclass(frozen=True)
class Hazard:
    """A use of a reordered array that is not known to be blind to its order. `reason` is a clause."""

    node: Any
    reason: str


class Facts:
    """A *slot* is a variable of a scope, or a key or an attribute of a container.

    `values` has what each expression may give. By node, `stores` and `loads` have the slots that it assigns
    and reads, `writes` the memory that it changes, and `calls` the user's functions that it runs.
    `bindings` has each such call's arguments by parameter.

    A value has `escaped` if code that is not followed can reach it. The nodes in `unknown_code` run some.
    The expressions `to_restore` need a copy in C order, for a node that reads them in the order of memory.
    `shared` is the memory that other processes may use, and `packages` the libraries that are imported.
    """

    def __init__(self, files: Files) -> None:
        self.files, self.has_grown = files, False
        self.slots: dict[Any, dict[Any, Values]] = defaultdict(lambda: defaultdict(set))
        self.values: dict[Any, Values] = defaultdict(set)
        self.stores: dict[Any, set[tuple[Any, Any]]] = defaultdict(set)
        self.loads: dict[Any, set[tuple[Any, Any]]] = defaultdict(set)
        self.writes: dict[Any, set[Any]] = defaultdict(set)
        self.calls: dict[Any, set[Function]] = defaultdict(set)
        self.bindings: dict[tuple[Any, Any], dict[str, Argument]] = {}
        self.compiled: set[Function] = set()
        self.escaped: Values = set()
        self.callbacks: set[Function] = set()
        self.unknown_code: set[Any] = set()
        self.hazards: set[Hazard] = set()
        self.found_in_pass: dict[Hazard, int] = {}
        self.to_restore: dict[ast.expr, Any] = {}
        self.shared: set[Any] = set()
        self.packages: set[str] = set()

    def grow(self, known: set[Any], more: Iterable[Any]) -> None:
        count = len(known)
        known.update(more)
        self.has_grown |= len(known) > count

    def store(self, node: Any, owner: Any, key: Any, values: Values) -> None:
        self.stores[node].add((owner, key))
        self.grow(self.slots[owner][key], held(values))

    def load(self, node: Any, owner: Any, key: Any) -> Values:
        self.loads[node].add((owner, key))
        if not isinstance(owner, Container):
            return {*self.slots[owner][key]}
        slots = self.slots[owner]
        keys = [one for one in slots if one != KEYS] if key == ANY_KEY else [key, ANY_KEY]
        found = set().union(*(slots[one] for one in keys))
        return found | ({owner, NUMBER, TEXT} if owner.kind is Kind.DATA else set())

    def container(self, node: Any, kind: Kind, items: Values, role: str = "") -> Container:
        """`role` tells apart the containers that one node makes."""
        self.store(None, made := Container((node, role), kind), ANY_KEY, items)
        return made

    def tuple_of(self, node: Any, items: list[Values], role: str = "") -> Container:
        made = Container((node, role), Kind.TUPLE, len(items))
        for position, values in enumerate(items):
            self.store(None, made, position, values)
        return made

    def within(self, values: Values) -> Values:
        """The values, and all that they hold, however deep."""
        found, waiting = set(), [*values]
        while waiting:
            if (value := waiting.pop()) not in found:
                found.add(value)
                if isinstance(value, Container):
                    waiting += [one for slot in self.slots[value].values() for one in slot]
                elif isinstance(value, Method):
                    waiting.append(value.receiver)
        return found

    def is_reordered(self, values: Values) -> bool:
        return any(one.is_reordered for one in arrays_among(self.within(values)))

    def is_compiled(self, node: Any) -> bool:
        return any(one in self.compiled for one in self.files.ancestors(node))

    def depends_on_order(self, node: Any, values: Values, reason: str) -> None:
        if self.is_reordered(values):
            self.hazards.add(Hazard(node, reason))

    @property
    def first_hazard(self) -> Hazard | None:
        """One that was found later may only follow from what an earlier one let escape."""
        return min(
            self.hazards,
            key=lambda one: (self.found_in_pass[one], self.files.position_of(one.node), one.reason),
            default=None,
        )

    def write(self, node: Any, values: Values) -> None:
        self.writes[node] |= {one.memory for one in arrays_among(values)}


def held(values: Values) -> Values:
    """The values, once something refers to them."""
    return {*map(_held, values)}


def _held(value: Any) -> Any:
    if isinstance(value, Method):
        return replace(value, receiver=_held(value.receiver))
    return replace(value, is_temporary=False) if isinstance(value, Array) and value.is_temporary else value
