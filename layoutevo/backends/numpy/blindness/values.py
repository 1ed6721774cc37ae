"""What an expression may give, and what has been found so far. Its sets only grow."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from layoutevo.backends.numpy.source import real_path
from layoutevo.handover.source import Span
from layoutevo.program.obstacle import Obstacle, ObstacleKind

Values = set[Any]
ARRAY, OTHER, GIVEN = "an array in its own order", "anything else", "the memory of an argument"
ESCAPED = "<escaped>"


class Reordered(NamedTuple):
    """An array that may have other strides. `origin` is `GIVEN`, or the node that makes it."""

    origin: Any = GIVEN
    is_mask: bool = False


class Live(NamedTuple):
    """A module, a function or a constant."""

    value: Any


@dataclass(eq=False)
class Box:
    """A container, or the variables of a `function`. What has no known key is under None."""

    function: Any = None
    slots: dict[Any, Values] = field(default_factory=lambda: defaultdict(set))

    @property
    def is_closed(self) -> bool:
        return not {None, ESCAPED} & self.slots.keys()


def constant(value: Any) -> Any:
    return Live(value) if value is None or type(value) in (bool, int, float, str) else OTHER


def arrays_among(values: Values) -> Values:
    return {one for one in values if one == ARRAY or isinstance(one, Reordered)}


def boxes_among(values: Values) -> set[Box]:
    return {one for one in values if isinstance(one, Box)}


def items_of(values: Values, key: Any = None) -> Values:
    """What a subscript or iteration gives. A part of an array counts as that array."""
    boxes, found = boxes_among(values), arrays_among(values)
    found |= {OTHER} if values - found - boxes else set()
    for box in boxes:
        found.update(*([box.slots[key]] if key in box.slots and box.is_closed else box.slots.values()))
    return found


def reordered_in(values: Iterable[Any]) -> set[Reordered]:
    found, waiting = set(), [*values]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += set().union(*value.slots.values()) if isinstance(value, Box) else ()
    return {one for one in found if isinstance(one, Reordered)}


def share_memory(first: Values, second: Values) -> bool:
    return not {one.origin for one in reordered_in(first)}.isdisjoint(
        one.origin for one in reordered_in(second)
    )


def made(node: Any, operands: Values, is_mask: bool = False) -> Values:
    """A new array, which takes the order of its operands."""
    return {Reordered(node, is_mask)} if reordered_in(operands) else {ARRAY}


class Findings:
    """`written` has origins. So has `perhaps_copied`, for each call that gives a view or a copy of them."""

    def __init__(self, exact_sums: Collection[Span]) -> None:
        self.has_grown, self.scope, self._exact_sums = True, Box(), exact_sums
        self.obstacles: dict[Obstacle, None] = {}
        self.written: set[Any] = set()
        self.perhaps_copied: dict[tuple[Any, Obstacle], set[Any]] = defaultdict(set)
        self.boxes: dict[Any, Box] = {}

    def grow(self, box: Box, key: Any, values: Values) -> None:
        self.has_grown |= not values <= box.slots[key]
        box.slots[key] |= values

    def box(self, site: Any, items: Mapping[Any, Values]) -> Values:
        box = self.boxes.setdefault((self.scope, site), Box())
        for key, values in items.items():
            self.grow(box, key, values)
        return {box}

    def put(self, node: Any, box: Box, values: Values) -> None:
        self.grow(box, None, values)
        if ESCAPED in box.slots:
            self.escape(node, values)

    def write(self, values: Values) -> None:
        self.written |= {one.origin for one in values if isinstance(one, Reordered)}

    def obstacle(self, node: Any, clause: str, kind: ObstacleKind = ObstacleKind.USE) -> Obstacle:
        text = ast.unparse(getattr(node, "func", node)).partition("\n")[0][:60]
        file = Path(self.scope.function.__code__.co_filename).name
        return Obstacle(f"`{text}` {clause}", f"{file}:{node.lineno}", True, kind)

    def escape(self, node: Any, values: Values) -> Values:
        """Code that is not followed gets the values. It may keep a container, or add to it."""
        if reordered_in(values):
            self.obstacles[self.obstacle(node, "is not known to be blind to the order")] = None
        for box in boxes_among(values):
            self.grow(box, ESCAPED, {OTHER})
        return {OTHER}

    def rounds(self, node: Any, values: Values) -> None:
        span = Span.of(real_path(self.scope.function.__code__.co_filename), node)
        if reordered_in(values) and span not in self._exact_sums:
            self.obstacles[self.obstacle(node, "rounds by the order of memory", ObstacleKind.ROUNDING)] = None
