"""Views, array expressions and small reductions, as loops over single elements."""

import ast
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from numba import types

from layoutevo.rewriting.loops.body import Body
from layoutevo.rewriting.loops.syntax import (
    Allocate,
    Like,
    Node,
    Require,
    added,
    assign,
    compare,
    counting,
    element,
    integer_of,
    name,
    number,
)

METHODS = ("sum", "mean", "min", "max", "argmin", "argmax")
REDUCTIONS = (*METHODS, "nansum", "nanmean")


class Cut(NamedTuple):
    """The stretch of an axis that a view has."""

    start: Node
    stop: Node
    is_whole: bool = False

    @property
    def length(self) -> Node:
        return added(self.stop, self.start, -1)


@dataclass(frozen=True, eq=False)
class View:
    """For each axis of the array, an index or a `Cut`."""

    array: str
    axes: tuple[Node, ...]

    @classmethod
    def whole(cls, array: str, shape: Sequence[Node]) -> "View":
        return cls(array, tuple(Cut(number(0), extent, True) for extent in shape))

    @property
    def cuts(self) -> list[Cut]:
        return [one for one in self.axes if isinstance(one, Cut)]

    @property
    def sources(self) -> set[str]:
        return {self.array}

    @property
    def text(self) -> str:
        parts = [one[:2] if isinstance(one, Cut) else [one] for one in self.axes]
        return str([self.array, [[*map(ast.unparse, part)] for part in parts]])

    def at(self, indices: Sequence[Node]) -> Node:
        given = iter(indices)
        return element(
            self.array, [added(one.start, next(given)) if isinstance(one, Cut) else one for one in self.axes]
        )


@dataclass(frozen=True, eq=False)
class Computed:
    """An array expression, whose elements are computed where they are used."""

    cuts: list[Cut]
    at: Callable[[Sequence[Node]], Node]
    views: tuple[View, ...]

    @property
    def sources(self) -> set[str]:
        return {one.array for one in self.views}


Array = View | Computed


def views_of(value: Array) -> tuple[View, ...]:
    return (value,) if isinstance(value, View) else value.views


def indexed(body: Body, view: View, parts: Sequence[Node]) -> View | Node:
    """`parts` are scalars, or slices whose bounds are scalars."""
    if len(parts) > len(view.cuts):
        raise body.refusal("a subscript has too many parts")
    is_element = len(parts) == len(view.cuts) and not any(isinstance(one, ast.Slice) for one in parts)
    axes, given = [], [*parts]
    for axis in view.axes:
        if isinstance(axis, Cut) and given:
            part = given.pop(0)
            if isinstance(part, ast.Slice):
                axis = _sliced(body, axis, part)
            else:
                axis = _index(body, view, axis, part if is_element else body.steady(part, "index"))
        axes.append(axis)
    return element(view.array, axes) if is_element else View(view.array, tuple(axes))


def _from_start(cut: Cut, index: Node) -> Node:
    return added(cut.length, index) if (integer_of(index) or 0) < 0 else index


def _index(body: Body, view: View, cut: Cut, index: Node) -> Node:
    if isinstance(body.arrays[view.array], types.UniTuple):  # it raises where an array would not
        body.add(Require(compare(index, ast.Lt, cut.stop)))
    elif cut.is_whole:
        return index
    body.add(Require(compare(index := _from_start(cut, index), ast.GtE, number(0))))
    return added(cut.start, index)


def _sliced(body: Body, cut: Cut, part: Node) -> Cut:
    """A slice that numba would have to clip is left to the loops as written."""
    if not (part.lower or part.upper):
        return cut
    start = _from_start(cut, body.steady(part.lower, "low")) if part.lower else number(0)
    stop = _from_start(cut, body.steady(part.upper, "high")) if part.upper else cut.length
    for low, high in ((number(0), start), (start, stop), (stop, cut.length)):
        body.add(Require(compare(low, ast.LtE, high)))
    return Cut(added(cut.start, start), added(cut.start, stop))


def _alike(body: Body, arrays: Sequence[Array]) -> None:
    for other in arrays[1:]:
        if len(other.cuts) != len(arrays[0].cuts):
            raise body.refusal("an array is broadcast")
        for ours, theirs in zip(arrays[0].cuts, other.cuts):
            body.add(Require(compare(ours.length, ast.Eq, theirs.length)))


def computed(body: Body, combine: Callable[..., Node], operands: Sequence[Array | Node]) -> Computed:
    """`combine` makes the node for one element. It is marked with the operands that are arrays."""
    arrays = [one for one in operands if isinstance(one, Array)]
    _alike(body, arrays)
    steady = [one if isinstance(one, Array) else body.steady(one, "operand") for one in operands]

    def at(indices: Sequence[Node]) -> Node:
        node = combine(*(one.at(indices) if isinstance(one, Array) else deepcopy(one) for one in steady))
        node.of_arrays = [isinstance(one, Array) for one in steady]
        return node

    return Computed(arrays[0].cuts, at, sum(map(views_of, arrays), ()))


def for_each(body: Body, cuts: Sequence[Cut], act: Callable[[list[Node]], None]) -> None:
    """Add loops in C order. `act` adds the statements for the element at some indices."""

    def nested(indices: list[Node]) -> None:
        if len(indices) == len(cuts):
            return act(indices)
        cut, counter = cuts[len(indices)], body.fresh("at")
        with body.block() as inner:
            nested([*indices, added(name(counter), cut.start, -1)])
        loop = counting(counter, cut.start, cut.stop, number(1), inner)
        loop.is_a_slice = not indices
        return body.add(loop)

    nested([])


def fill(body: Body, target: View, value: Array | Node) -> None:
    if not isinstance(value, Array):
        same = body.steady(value, "value")
        return for_each(body, target.cuts, lambda at: body.add(assign(target.at(at), deepcopy(same))))
    if any(one.array == target.array and one.text != target.text for one in views_of(value)):
        raise body.refusal(f"a slice of {target.array} is written from another")
    _alike(body, [target, value])
    return for_each(body, target.cuts, lambda at: body.add(assign(target.at(at), value.at(at))))


def allocated(body: Body, wanted: str, shape: Sequence[Node], dtype: types.Type) -> View:
    shape, array = [body.steady(one, "length") for one in shape], body.fresh(f"{wanted}_lanes")
    for extent in shape:
        body.add(Require(compare(extent, ast.GtE, number(0))))
    body.add(Allocate(array, deepcopy(shape)))
    body.arrays[array] = types.Array(dtype, len(shape), "C")
    body.local.add(array)
    return View.whole(array, shape)


def reduced(body: Body, function: str, value: Array) -> Node:
    """Each does what numba's own does, in its order and with its types."""
    finds_place, function = function.startswith("arg"), function.removeprefix("arg")
    if finds_place and len(value.cuts) > 1:
        raise body.refusal("a place is sought in a slice of several axes")
    body.ordered |= value.sources if len(value.cuts) > 1 else set()
    total, count, item = (
        body.fresh("total"),
        body.fresh("place" if finds_place else "items"),
        body.fresh("item"),
    )
    if function in ("mean", "min", "max"):
        for cut in value.cuts:
            body.add(Require(compare(cut.length, ast.Gt, number(0))))
    zero = Like(number(0), None)
    first = {"nanmean": ast.Constant(0.0)}.get(function, zero)
    body.add(assign(total, value.at([number(0)] * len(value.cuts)) if function in ("min", "max") else first))
    if function == "nanmean" or finds_place:
        body.add(assign(count, number(0)))

    def gather(indices: list[Node]) -> None:
        zero.model = value.at(indices)
        zero.model.is_reduced = True
        body.add(assign(item, zero.model))
        with body.block() as taking:
            is_sum = function not in ("min", "max")
            body.add(assign(total, ast.BinOp(name(total), ast.Add(), name(item)) if is_sum else name(item)))
            if function == "nanmean":
                body.add(assign(count, added(name(count), number(1))))
            elif finds_place:
                body.add(assign(count, deepcopy(indices[0])))
        if function in ("sum", "mean"):
            return body.add(taking[0])
        test = compare(name(item), ast.Eq, name(item))
        if not is_sum:  # the first NaN wins
            beaten = compare(name(item), ast.GtE if function == "min" else ast.LtE, name(total))
            is_number = compare(name(total), ast.Eq, name(total))
            test = ast.BoolOp(ast.And(), [is_number, ast.UnaryOp(ast.Not(), beaten)])
        return body.add(ast.If(test, taking, []))

    for_each(body, value.cuts, gather)
    if finds_place:
        return name(count)
    if function == "mean":
        size = reduce(lambda a, b: ast.BinOp(a, ast.Mult(), b), [cut.length for cut in value.cuts])
        return body.held(Like(ast.BinOp(name(total), ast.Div(), size), zero.model), "mean")
    return ast.BinOp(name(total), ast.Div(), name(count)) if function == "nanmean" else name(total)
